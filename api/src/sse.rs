//! Server-sent events.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::timeout;
use toolway_gateway::{Frame, Frames};

use crate::{context, problem};

/// Well under the minute after which proxies tend to drop a silent connection.
const HEARTBEAT: Duration = Duration::from_secs(10);
const HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")];

/// A stream that begins at once. An error becomes its last event, `error`, with the problem as its data.
pub(crate) struct EventStream(pub(crate) Frames);

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        let request_id = context::request_id();
        let problem = move |error| Frame::new("error", problem::document(error, request_id.clone()));
        respond(self.0.map(move |frame| frame.unwrap_or_else(&problem).chunks().into()).boxed())
    }
}

/// Sends events, each as its chunks, with heartbeats between them.
pub(crate) fn respond(events: BoxStream<'static, Vec<Bytes>>) -> Response {
    let chunks = stream::unfold(events, async |mut events| {
        let chunks =
            timeout(HEARTBEAT, events.next()).await.unwrap_or(Some(vec![Bytes::from_static(b": heartbeat\n\n")]))?;
        Some((stream::iter(chunks), events))
    });
    let body = stream::iter([Bytes::from_static(b": open\n\n")]).chain(chunks.flatten());
    (HEADERS, Body::from_stream(body.map(Ok::<_, Infallible>))).into_response()
}
