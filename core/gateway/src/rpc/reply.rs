//! The forms in which the output of a request is sent back.

use std::{convert::Infallible, future::ready};

use axum::{body::Body, response::Response};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::sync::CancellationToken;
use toolway_mcp::RawJson;

use super::Incoming;
use crate::base::{Frame, Lifecycle, json};

/// An output that one node can write as an HTTP response, and another can read back.
pub(crate) trait Reply: Sized + Send {
    fn write(self, lifecycle: &Lifecycle) -> Response;

    /// Returns `None` if the reply breaks off or cannot be parsed.
    fn read(incoming: Incoming) -> impl Future<Output = Option<Self>> + Send;
}

/// A reply that is one JSON value.
pub(crate) struct Json<T>(pub(crate) T);

impl<T: Serialize + DeserializeOwned + Send> Reply for Json<T> {
    fn write(self, _: &Lifecycle) -> Response {
        Response::new(json::to_text(&self.0).into())
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        json::from_stored(&incoming.bytes().await?, "reply of another node").ok().map(Self)
    }
}

/// A server's JSON is passed on without being copied.
impl Reply for RawJson {
    fn write(self, _: &Lifecycle) -> Response {
        Response::new(self.as_bytes().clone().into())
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        Self::parse(incoming.bytes().await?).ok()
    }
}

/// A reply that is a stream of server-sent events. If the connection breaks, the stream ends without an error.
pub(crate) struct FrameStream(pub(crate) BoxStream<'static, Frame>);

impl Reply for FrameStream {
    fn write(self, lifecycle: &Lifecycle) -> Response {
        let next = async |(mut frames, stopped): (BoxStream<'static, Frame>, CancellationToken)| {
            // Frames that are ready are still sent after the node has stopped.
            let frame = tokio::select! {
                biased;
                frame = frames.next() => frame?,
                () = stopped.cancelled() => return None,
            };
            Some((stream::iter(frame.chunks()).map(Ok::<_, Infallible>), (frames, stopped)))
        };
        let chunks = stream::unfold((self.0, lifecycle.stopped.clone()), next).flatten();
        Response::new(Body::from_stream(chunks))
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let frame = |event: toolway_egress::Event| Some(Frame::new(&event.name?, RawJson::parse(event.data).ok()?));
        Some(Self(incoming.events().filter_map(move |event| ready(frame(event))).boxed()))
    }
}
