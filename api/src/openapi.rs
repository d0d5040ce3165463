//! The OpenAPI description: what each route declares, and what all of them share.

use std::sync::LazyLock;

use serde_json::{Value, json};
use utoipa::{
    IntoParams, OpenApi, ToSchema,
    openapi::{
        self, Content, Ref, RefOr, ResponseBuilder,
        path::{Operation, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use crate::{problem, routes};

/// In generated code a component's name becomes a file's name.
const MAX_NAME_LENGTH: usize = 100;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Toolway",
        description = "A multi-tenant MCP gateway.\n\nMCP objects pass through as their server sent them. Unknown \
            fields in a request are refused. Enums, codes and events in a response are open: more may be added.\n\n\
            The schema of a `text/event-stream` describes each event, by its `event` and `data` lines.",
    ),
    components(schemas(problem::Document, toolway_gateway::webhooks::WebhookPayload))
)]
struct Base;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the headers that `extract::As` reads")]
struct ActingHeaders {
    /// The tenant that the operator acts for.
    #[param(rename = "Toolway-Tenant", nullable = false)]
    tenant: Option<String>,
    /// The end user to act as: any id of up to 256 visible characters.
    #[param(rename = "Toolway-User", nullable = false)]
    user: Option<String>,
    /// Gives a conversation sessions of its own.
    #[param(rename = "Toolway-Session", nullable = false)]
    session: Option<String>,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(crate) struct Binary(#[expect(dead_code, reason = "it only describes a body")] Vec<u8>);

/// The OpenAPI 3.1 description of all routes, as JSON.
pub fn description() -> &'static str {
    static DESCRIPTION: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", document()));
    &DESCRIPTION
}

pub(crate) fn document() -> &'static Value {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
        let mut document = json!(build());
        mend(&mut document);
        document
    });
    &DOCUMENT
}

/// A schema that is the component of this name.
pub(crate) fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

/// `parent`, followed by the words of `child` in PascalCase.
pub(crate) fn nested(parent: &str, child: &str) -> String {
    let capitalized = child.split(|character: char| !character.is_ascii_alphanumeric()).flat_map(|word| {
        word.chars().enumerate().map(|(place, letter)| if place == 0 { letter.to_ascii_uppercase() } else { letter })
    });
    parent.chars().chain(capitalized).take(MAX_NAME_LENGTH).collect()
}

fn build() -> openapi::OpenApi {
    let mut api = Base::openapi().merge_from(routes::all().into_openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("bearer", bearer);
    for (path, item) in &mut api.paths.paths {
        for operation in [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete] {
            operation.iter_mut().for_each(|operation| complete(path, operation));
        }
    }
    api
}

fn complete(path: &str, operation: &mut Operation) {
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new().description("A problem.").content(problem::MEDIA_TYPE, content).build();
    operation.responses.responses.insert("default".into(), RefOr::T(problem));
    if !path.starts_with("/v1/") {
        return;
    }
    operation.security = Some(vec![SecurityRequirement::new("bearer", [""; 0])]);
    if !path.starts_with("/v1/tenants") && !path.starts_with("/v1/shared/") {
        let headers = ActingHeaders::into_params(|| Some(ParameterIn::Header));
        operation.parameters.get_or_insert_default().extend(headers.into_iter().map(Into::into));
    }
}

/// What annotations cannot say.
fn mend(document: &mut Value) {
    let schemas = &mut document["components"]["schemas"];
    // utoipa leaves out a field that is written but never read.
    let about = "With `action_required`: the actions to answer.";
    schemas["Failure"]["properties"]["actions"] =
        json!({"type": "array", "items": reference("Action"), "description": about});
    for union in ["CallEvent", "RunEvent", "ServerEvent"] {
        name_events(schemas, union);
    }
    members(&mut document["paths"]).for_each(describe_edits);
    // A body that may be left out may still not be `null`.
    for operation in members(&mut document["paths"]).flat_map(members) {
        let kind = operation.pointer_mut("/requestBody/content/application~1json/schema/type");
        kind.filter(|kind| **kind == json!(["object", "null"])).into_iter().for_each(|kind| *kind = "object".into());
    }
}

/// A `PUT` needs no body. What takes `If-Match` is answered with an `ETag`.
fn describe_edits(route: &mut Value) {
    if let Some(body) = route.pointer_mut("/put/requestBody") {
        body["required"] = false.into();
    }
    let parameters = route["put"]["parameters"].as_array();
    if !parameters.is_some_and(|parameters| parameters.iter().any(|it| it["name"] == "If-Match")) {
        return;
    }
    for responses in members(route).filter_map(|operation| operation.get_mut("responses")) {
        for response in members(responses).filter(|response| response["content"]["application/json"].is_object()) {
            let about = "The stored version, for `If-Match`. A dry run has none.";
            response["headers"] = json!({"ETag": {"description": about, "schema": {"type": "string"}}});
        }
    }
}

fn members(object: &mut Value) -> impl Iterator<Item = &mut Value> {
    object.as_object_mut().into_iter().flat_map(|members| members.values_mut())
}

/// Makes each event a component. A generator would number them, or fail on the objects within them.
fn name_events(schemas: &mut Value, union: &str) {
    let Value::Array(mut events) = schemas[union]["oneOf"].take() else { return };
    for event in &mut events {
        let name = nested(union, event["properties"]["event"]["enum"][0].as_str().unwrap_or_default());
        schemas[&name] = std::mem::replace(event, reference(&name));
    }
    schemas[union]["oneOf"] = events.into();
}
