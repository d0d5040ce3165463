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

/// The time after which an idle stream gets a heartbeat. Proxies often drop a connection that is silent for a minute.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")];

/// A response that streams events. Its headers are sent at once, so a later error cannot change the status. It becomes
/// the last event instead, named `error`, with the problem as its data.
pub(crate) struct EventStream(pub(crate) Frames);

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        let request_id = context::request_id();
        let error_frame = move |error| Frame::new("error", problem::to_json(error, request_id.clone()));
        respond(self.0.map(move |frame| frame.unwrap_or_else(&error_frame).chunks().into()).boxed())
    }
}

/// Builds a streaming response from events, each given as the chunks of its text. Heartbeats fill the pauses.
pub(crate) fn respond(events: BoxStream<'static, Vec<Bytes>>) -> Response {
    let chunks = stream::unfold(events, async |mut events| {
        let chunks = match timeout(HEARTBEAT_INTERVAL, events.next()).await {
            Ok(event) => event?,
            Err(_) => vec![Bytes::from_static(b": heartbeat\n\n")],
        };
        Some((stream::iter(chunks), events))
    });
    let body = stream::iter([Bytes::from_static(b": open\n\n")]).chain(chunks.flatten());
    (HEADERS, Body::from_stream(body.map(Ok::<_, Infallible>))).into_response()
}
