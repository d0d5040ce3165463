use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use toolway_gateway::{
    Error, Page, Paging,
    runs::{Run, RunEvent, RunFilter, RunRequest},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    body::{Object, PAYLOAD},
    extract::{As, Listing, Node, Wishes},
    problem::Result,
    reply::RUN_ID,
    sse::EventStream,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(create_run, list_runs))
        .routes(routes!(get_run, delete_run))
        .routes(routes!(cancel_run))
        .routes(routes!(stream_run_events))
}

/// Run a tool loop
///
/// A dropped connection does not stop the run. Send `Accept: text/event-stream` for its events as they happen; that
/// stream stays open while an action waits.
#[utoipa::path(post, path = "/v1/runs", tag = "Runs", request_body = RunRequest,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "Gives the same run for 24 hours.")),
    responses(
        (status = OK, description = "The run, once it has ended or needs an action.",
            content((Run = "application/json"), (RunEvent = "text/event-stream")),
            headers(("Toolway-Run-Id" = String, description = "The run's id."))),
        (status = ACCEPTED, description = "The run, which goes on: it is a `background` one, or the node is stopping.",
            body = Run),
    ))]
async fn create_run(
    gateway: State<Node>,
    As(caller): As,
    wishes: Wishes,
    Object(request): Object<RunRequest, PAYLOAD>,
) -> Result<Response> {
    let (key, is_background) = (wishes.idempotency_key.as_deref(), request.background);
    if wishes.stream {
        let (id, frames) = gateway.stream_run(&caller, request, key).await?;
        return Ok(([(RUN_ID, id)], EventStream(frames)).into_response());
    }
    let run = gateway.create_run(&caller, request, key).await?;
    let goes_on = is_background || run.status.is_under_way();
    Ok((if goes_on { StatusCode::ACCEPTED } else { StatusCode::OK }, [(RUN_ID, run.id.clone())], Json(run))
        .into_response())
}

/// List runs
#[utoipa::path(get, path = "/v1/runs", tag = "Runs", params(Paging, RunFilter),
    responses((status = OK, description = "The runs, the newest first.", body = Page<Run>)))]
async fn list_runs(
    gateway: State<Node>,
    As(caller): As,
    Listing(paging, filter): Listing<RunFilter>,
) -> Result<Json<Page<Run>>> {
    Ok(Json(gateway.list_runs(&caller, &filter, &paging).await?))
}

/// Get a run
#[utoipa::path(get, path = "/v1/runs/{id}", tag = "Runs",
    responses((status = OK, description = "The run.", body = Run)))]
async fn get_run(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<Json<Run>> {
    Ok(Json(gateway.get_run(&caller, &id).await?))
}

/// Delete a run that has ended
///
/// Its calls stay in the call log, without their arguments and results.
#[utoipa::path(delete, path = "/v1/runs/{id}", tag = "Runs",
    responses((status = NO_CONTENT, description = "Deleted.")))]
async fn delete_run(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<StatusCode> {
    gateway.delete_run(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Cancel a run and its calls
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", tag = "Runs",
    responses((status = OK, description = "The run. One that had ended stays as it was.", body = Run)))]
async fn cancel_run(gateway: State<Node>, As(caller): As, Path(id): Path<String>) -> Result<Json<Run>> {
    Ok(Json(gateway.cancel_run(&caller, &id).await?))
}

/// Stream a run's events
///
/// Any node gives the stored events with no gap and no repeat, up to the run's last.
#[utoipa::path(get, path = "/v1/runs/{id}/events", tag = "Runs",
    params(("Last-Event-ID" = Option<String>, Header, nullable = false, description = "The id to go on after.")),
    responses((status = OK, description = "The events.", content_type = "text/event-stream", body = RunEvent)))]
async fn stream_run_events(
    gateway: State<Node>,
    As(caller): As,
    Path(id): Path<String>,
    wishes: Wishes,
) -> Result<EventStream> {
    let after = wishes.last_event_id.filter(|id| !id.is_empty()).map_or(Ok(0), |id| id.parse());
    let after = after.map_err(|_| Error::invalid("Last-Event-ID is not the id of one of this run's events"))?;
    Ok(EventStream(gateway.run_events(&caller, &id, after).await?))
}
