//! The forms in which a reply crosses the hop.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use toolway_mcp::RawJson;

use super::send::Incoming;
use crate::{Error, Frame, Frames, Gateway, credentials::Need, db};

/// The errand has run and failed.
pub(super) const FAILED: StatusCode = StatusCode::UNPROCESSABLE_ENTITY;
/// The errand has not run.
pub(super) const DECLINED: StatusCode = StatusCode::MISDIRECTED_REQUEST;

pub(crate) trait Reply: Sized + Send {
    fn write(self, gateway: &Gateway) -> Response;
    /// `None` means that it broke off.
    fn read(incoming: Incoming) -> impl Future<Output = Option<Self>> + Send;
}

pub(crate) struct Json<T>(pub(crate) T);

impl<T: Serialize + DeserializeOwned + Send> Reply for Json<T> {
    fn write(self, _: &Gateway) -> Response {
        Response::new(db::json(&self.0).into())
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        db::from_stored(&incoming.bytes().await?, "reply of another node").ok().map(Self)
    }
}

/// A server's JSON, which is not copied.
impl Reply for RawJson {
    fn write(self, _: &Gateway) -> Response {
        Response::new(self.as_bytes().clone().into())
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        Self::parse(incoming.bytes().await?).ok()
    }
}

/// Server-sent events. A stream has no error of its own: it just ends, and so does one that breaks.
impl Reply for Frames {
    fn write(self, gateway: &Gateway) -> Response {
        let next = async |(mut frames, stopped): (Frames, tokio_util::sync::CancellationToken)| {
            let frame = tokio::select! {
                biased;
                frame = frames.next() => frame?.ok()?,
                () = stopped.cancelled() => return None,
            };
            Some((stream::iter(frame.chunks()).map(Ok::<_, Infallible>), (frames, stopped)))
        };
        Response::new(Body::from_stream(stream::unfold((self, gateway.stopped.clone()), next).flatten()))
    }

    async fn read(incoming: Incoming) -> Option<Self> {
        let frame = |event: toolway_egress::Event| Some(Frame::new(&event.name?, RawJson::parse(event.data).ok()?));
        Some(incoming.events().filter_map(move |event| std::future::ready(frame(event).map(Ok))).boxed())
    }
}

/// An error, with what a run needs in order to wait for a login.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failed {
    error: Error,
    need: Option<WantedLogin>,
}

#[derive(Serialize, Deserialize)]
struct WantedLogin {
    owner: String,
    url: Option<String>,
    tried_ago: Duration,
    timeout: Duration,
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        let need = error.need.as_deref().map(|Need { owner, url, tried_at, timeout }| WantedLogin {
            owner: owner.clone(),
            url: url.clone(),
            tried_ago: tried_at.elapsed(),
            timeout: *timeout,
        });
        Self { error, need }
    }
}

impl Failed {
    /// Counting back from when the errand was sent errs on the early side, which at worst costs one more try.
    pub(crate) fn into_error(self, sent_at: Instant) -> Error {
        let need = self.need.map(|WantedLogin { owner, url, tried_ago, timeout }| {
            let latest = Instant::now().checked_sub(tried_ago).unwrap_or(sent_at);
            Arc::new(Need { owner, url, tried_at: latest.min(sent_at), timeout })
        });
        self.error.with(|failure| failure.need = need)
    }
}

impl IntoResponse for Failed {
    fn into_response(self) -> Response {
        (FAILED, db::json(&self)).into_response()
    }
}
