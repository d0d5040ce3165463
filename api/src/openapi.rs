//! The OpenAPI description: what each route declares, and what all of them share.

use std::sync::LazyLock;

use utoipa::{
    IntoParams, OpenApi,
    openapi::{
        self, Content, Ref, RefOr, ResponseBuilder,
        path::{Operation, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use crate::{problem, routes};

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

/// The OpenAPI 3.1 description of all routes, as JSON.
pub fn description() -> &'static str {
    static DESCRIPTION: LazyLock<String> =
        LazyLock::new(|| build().to_pretty_json().expect("the description has a JSON form") + "\n");
    &DESCRIPTION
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
