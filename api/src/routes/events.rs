use std::sync::Arc;

use axum::extract::{RawQuery, State};
use serde::Deserialize;
use toolway_gateway::{Frame, Gateway, notifications::ServerEvent};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{
    extract::{TenantAuth, parse_query},
    problem::Result,
    sse::EventStream,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(stream_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct EventFilter {
    /// Only this server's notifications are streamed. By default, those of all servers are.
    server: Option<String>,
    /// The URI of a resource whose updates to subscribe to, on the server named by `server`. Repeat the parameter for
    /// several resources.
    #[serde(default)]
    resource: Vec<String>,
}

/// Stream servers' notifications
///
/// The stream stays open until its key or server is deleted, its token expires, or its node shuts down. It then ends
/// with an `error` event, whose data is a problem.
#[utoipa::path(get, path = "/v1/events", tag = "Servers", params(EventFilter),
    responses((status = OK, description = "Streams the events.", content_type = "text/event-stream",
        body = ServerEvent)))]
async fn stream_events(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    RawQuery(query): RawQuery,
) -> Result<EventStream> {
    // `serde_urlencoded` cannot read a repeated parameter into a struct field, so `resource` is read separately.
    let mut filter: EventFilter = parse_query(query.as_deref(), |name| name != "resource")?;
    let resources: Vec<(String, String)> = parse_query(query.as_deref(), |name| name == "resource")?;
    filter.resource.extend(resources.into_iter().map(|(_, uri)| uri));
    let events = gateway.notifications.listen(&caller, filter.server, filter.resource).await?;
    Ok(EventStream::new(events, |event| Frame::of(&event)))
}
