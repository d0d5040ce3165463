use axum::extract::{RawQuery, State};
use serde::Deserialize;
use toolway_gateway::events::ServerEvent;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Node, parse_query},
    problem::Result,
    sse::EventStream,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(stream_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Source {
    /// The server to hear. By default all of them.
    server: Option<String>,
    /// A resource of that server to subscribe to. It may be repeated.
    #[serde(default)]
    resource: Vec<String>,
}

/// Stream servers' notifications
///
/// The stream stays open. It ends with an `error` event, whose data is a problem, if its key or server is deleted, its
/// token expires or its node stops.
#[utoipa::path(get, path = "/v1/events", tag = "Servers", params(Source),
    responses((status = OK, description = "The events.", content_type = "text/event-stream", body = ServerEvent)))]
async fn stream_events(gateway: State<Node>, As(caller): As, RawQuery(query): RawQuery) -> Result<EventStream> {
    // A struct cannot be read from a query that repeats a name.
    let mut source: Source = parse_query(query.as_deref(), |name| name != "resource")?;
    let resources: Vec<(String, String)> = parse_query(query.as_deref(), |name| name == "resource")?;
    source.resource.extend(resources.into_iter().map(|(_, uri)| uri));
    Ok(EventStream(gateway.listen(&caller, source.server, source.resource).await?))
}
