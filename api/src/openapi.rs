//! Builds the OpenAPI description of the REST API, from the handlers' annotations and the parts that all routes share.

use serde_json::{Value, json};
use utoipa::{
    IntoParams, OpenApi, ToSchema,
    openapi::{
        self, Content, Ref, RefOr, ResponseBuilder,
        path::{Operation, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use crate::{
    component::{nested_name, reference},
    problem,
};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Toolway",
        description = "Toolway is a multi-tenant MCP gateway.\n\nMCP objects pass through exactly as their server sent \
            them. A request with an unknown field is rejected. New enum values, error codes and event types may be \
            added to responses, so clients should tolerate those that they do not know.\n\nThe schema of a \
            `text/event-stream` response describes a single event, with its `event` and `data` lines as properties.",
    ),
    components(schemas(problem::ProblemBody, crate::webhook_payload::WebhookPayload))
)]
struct Base;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the headers that `TenantAuth` reads")]
struct ActingHeaders {
    /// For the operator: the name of the tenant to act for.
    #[param(rename = "Toolway-Tenant", nullable = false)]
    tenant: Option<String>,
    /// The id of the end user to act as. It can be any text of up to 256 visible characters.
    #[param(rename = "Toolway-User", nullable = false)]
    user: Option<String>,
    /// Requests with the same value share their MCP sessions, separately from all other requests. Use it to give each
    /// conversation its own state on the servers.
    #[param(rename = "Toolway-Session", nullable = false)]
    session: Option<String>,
    /// More attributes of the caller, as a flat JSON object. Only a key that is not bound to a user may send it.
    #[param(rename = "Toolway-Attributes", nullable = false)]
    attributes: Option<String>,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(crate) struct Binary(#[expect(dead_code, reason = "it only describes a body")] Vec<u8>);

/// The OpenAPI 3.1 description of all routes.
pub(crate) struct Description {
    pub(crate) document: Value,
    /// The document as `/openapi.json` serves it.
    pub(crate) text: String,
}

impl Description {
    /// Completes `routes`, which holds what the handlers' annotations declare.
    pub(crate) fn new(routes: openapi::OpenApi) -> Self {
        let mut api = Base::openapi().merge_from(routes);
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        api.components.get_or_insert_default().add_security_scheme("bearer", bearer);
        for (path, item) in &mut api.paths.paths {
            let operations = [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete];
            for operation in operations.into_iter().flatten() {
                add_common_parts(path, operation);
            }
        }

        let mut document = json!(api);
        patch_document(&mut document);
        Self { text: format!("{document:#}\n"), document }
    }
}

/// Adds the error response to an operation and, where they apply, bearer authentication and the `Toolway-*` headers.
fn add_common_parts(path: &str, operation: &mut Operation) {
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new()
        .description("The request failed. The body is an RFC 9457 problem that says why.")
        .content(problem::MEDIA_TYPE, content)
        .build();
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

/// Makes the changes to the description that utoipa's annotations cannot express.
fn patch_document(document: &mut Value) {
    let schemas = &mut document["components"]["schemas"];
    // utoipa omits a field that is serialized but never deserialized.
    let about = "If the code is `action_required`, this lists the actions that must be answered.";
    schemas["Failure"]["properties"]["actions"] =
        json!({"type": "array", "items": reference("Action"), "description": about});
    for union in ["CallEvent", "RunEvent", "ServerEvent"] {
        name_events(schemas, union);
    }

    values_mut(&mut document["paths"]).for_each(describe_edits);

    document["paths"]["/v1/rules/{name}/test"]["post"]["requestBody"]["required"] = false.into();
    // utoipa describes an optional body as nullable, but the routes reject `null`.
    for operation in values_mut(&mut document["paths"]).flat_map(values_mut) {
        if let Some(body_type) = operation.pointer_mut("/requestBody/content/application~1json/schema/type")
            && *body_type == json!(["object", "null"])
        {
            *body_type = "object".into();
        }
    }
}

/// Marks the body of a route's `PUT` as optional. If the `PUT` accepts `If-Match`, also adds the `ETag` header to the
/// route's JSON responses.
fn describe_edits(route: &mut Value) {
    if let Some(body) = route.pointer_mut("/put/requestBody") {
        body["required"] = false.into();
    }

    let parameters = route["put"]["parameters"].as_array();
    if !parameters.is_some_and(|parameters| parameters.iter().any(|it| it["name"] == "If-Match")) {
        return;
    }
    for responses in values_mut(route).filter_map(|operation| operation.get_mut("responses")) {
        for response in values_mut(responses).filter(|response| response["content"]["application/json"].is_object()) {
            let about = "The tag of the stored version. Send it in `If-Match`. A dry run returns no tag.";
            response["headers"] = json!({"ETag": {"description": about, "schema": {"type": "string"}}});
        }
    }
}

fn values_mut(object: &mut Value) -> impl Iterator<Item = &mut Value> {
    object.as_object_mut().into_iter().flat_map(|members| members.values_mut())
}

/// Turns each variant of an event union into a named component. Client generators would otherwise number the variants,
/// or fail on the objects nested in them.
fn name_events(schemas: &mut Value, union: &str) {
    let Value::Array(mut events) = schemas[union]["oneOf"].take() else { return };
    for event in &mut events {
        let name = nested_name(union, event["properties"]["event"]["enum"][0].as_str().unwrap_or_default());
        schemas[&name] = std::mem::replace(event, reference(&name));
    }
    schemas[union]["oneOf"] = events.into();
}
