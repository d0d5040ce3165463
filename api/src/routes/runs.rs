use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use toolway_gateway::{
    Error, Gateway, Page, Paging,
    runs::{Run, RunEvent, RunFilter, RunRequest, RunStreamItem},
};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, RUN_LIMIT},
    context,
    extract::{ListQuery, Query, RequestOptions, TenantAuth, WaitQuery},
    problem::Result,
    reply::RUN_ID,
    sse::EventStream,
    state::Routes,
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
/// The run continues even if your connection drops. Send `Accept: text/event-stream` to receive its events as they
/// happen. That stream stays open while the run waits for an action to be answered.
#[utoipa::path(post, path = "/v1/runs", tag = "Runs", request_body = RunRequest,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "For 24 hours, a request with the same key returns the same run instead of starting a new one.")),
    responses(
        (status = OK, description = "Returns the run once it has ended or needs an action.",
            content((Run = "application/json"), (RunEvent = "text/event-stream")),
            headers(("Toolway-Run-Id" = String, description = "The run's id."))),
        (status = ACCEPTED, body = Run,
            description = "Returns the unfinished run, because `background` is set or the node is stopping."),
    ))]
async fn create_run(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    options: RequestOptions,
    JsonBody(request): JsonBody<RunRequest, RUN_LIMIT>,
) -> Result<Response> {
    context::release_memory();
    let key = options.idempotency_key.as_deref();
    if options.stream {
        let (Run { id, .. }, events) = gateway.runs.stream(&caller, request, key).await?;
        return Ok(([(RUN_ID, id.to_string())], EventStream::new(events, RunStreamItem::into_frame)).into_response());
    }

    let is_background = request.background;
    let run = gateway.runs.create(&caller, request, key).await?;
    let status = if is_background || run.status.is_under_way() { StatusCode::ACCEPTED } else { StatusCode::OK };
    Ok((status, [(RUN_ID, run.id.to_string())], Json(run)).into_response())
}

/// List runs
#[utoipa::path(get, path = "/v1/runs", tag = "Runs", params(Paging, RunFilter),
    responses((status = OK, description = "Returns the runs, newest first.", body = Page<Run>)))]
async fn list_runs(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, filter): ListQuery<RunFilter>,
) -> Result<Json<Page<Run>>> {
    Ok(Json(gateway.runs.list(&caller, &filter, &paging).await?))
}

/// Get a run
#[utoipa::path(get, path = "/v1/runs/{id}", tag = "Runs", params(WaitQuery),
    responses((status = OK, description = "Returns the run.", body = Run)))]
async fn get_run(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    Query(query): Query<WaitQuery>,
) -> Result<Json<Run>> {
    Ok(Json(gateway.runs.get_at_rest(&caller, &id.as_str().into(), query.duration()).await?))
}

/// Delete a run that has ended
///
/// The run's calls stay in the call log, without their arguments and results.
#[utoipa::path(delete, path = "/v1/runs/{id}", tag = "Runs",
    responses((status = NO_CONTENT, description = "The run was deleted.")))]
async fn delete_run(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    gateway.runs.delete(&caller, &id.as_str().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Cancel a run and its calls
#[utoipa::path(post, path = "/v1/runs/{id}/cancel", tag = "Runs",
    responses((status = OK, description = "Returns the run. A run that had already ended is unchanged.", body = Run)))]
async fn cancel_run(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
) -> Result<Json<Run>> {
    Ok(Json(gateway.runs.cancel(&caller, &id.as_str().into()).await?))
}

/// Stream a run's events
///
/// The stream delivers the run's stored events with no gaps or duplicates, and ends after the run's last event. Any
/// node can serve it.
#[utoipa::path(get, path = "/v1/runs/{id}/events", tag = "Runs",
    params(("Last-Event-ID" = Option<String>, Header, nullable = false,
        description = "The stream resumes after the event with this id.")),
    responses((status = OK, description = "Streams the events.", content_type = "text/event-stream", body = RunEvent)))]
async fn stream_run_events(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(id): Path<String>,
    options: RequestOptions,
) -> Result<EventStream> {
    let after = match options.last_event_id.as_deref() {
        None | Some("") => 0,
        Some(id) => {
            id.parse().map_err(|_| Error::invalid("Last-Event-ID is not the id of one of this run's events"))?
        }
    };
    let events = gateway.runs.events(&caller, &id.as_str().into(), after).await?;
    Ok(EventStream::new(events, RunStreamItem::into_frame))
}
