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
use toolway_gateway::{Failure, Frame};

use crate::{context, problem};

/// The time after which an idle stream gets a heartbeat. Proxies often drop a connection that is silent for a minute.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
const HEADERS: [(&str, &str); 3] =
    [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")];

/// A response that streams events. Its headers are sent at once, so a later error cannot change the status. It becomes
/// the last event instead, named `error`, with the problem as its data.
pub(crate) struct EventStream(BoxStream<'static, Vec<Bytes>>);

impl EventStream {
    /// This is where typed events become text.
    pub(crate) fn new<T: 'static, E: Into<Failure> + 'static>(
        events: BoxStream<'static, Result<T, E>>,
        to_frame: fn(T) -> Frame,
    ) -> Self {
        let request_id = context::request_id();
        let frames = events.map(move |event| match event {
            Ok(event) => to_frame(event),
            Err(error) => Frame::new("error", problem::to_json(error.into(), request_id.clone())),
        });
        Self(frames.map(|frame| frame.chunks().into()).boxed())
    }
}

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        respond(self.0)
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
