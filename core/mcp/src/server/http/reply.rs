//! HTTP responses, as one JSON body or as an event stream.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderValue, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use tokio::time::timeout;

use crate::{RawJson, RpcError, headers::SESSION_ID, message};

/// The interval of heartbeats on a silent stream. It is well under the minute after which proxies tend to drop one.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// The body of a response.
pub type Body = UnsyncBoxBody<Bytes, Infallible>;

/// The answer to an HTTP request. It converts into an [`http::Response`].
#[non_exhaustive]
pub enum Reply {
    /// A complete response.
    Whole {
        /// The status.
        status: StatusCode,
        /// The id of a session that has just begun.
        session: Option<String>,
        /// The message, if there is one.
        message: Option<RawJson>,
    },
    /// An event stream, with one event for each message.
    Stream(BoxStream<'static, RawJson>),
}

/// The kinds of response that a client accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Accepts {
    /// An event stream, or JSON.
    EventStream,
    /// Only JSON, so the client gets no notifications or questions before the response.
    JsonOnly,
}

/// A message for the client of one request.
pub(super) enum ResponseMessage {
    /// A notification or question that comes before the response.
    Interim(RawJson),
    /// The JSON-RPC response. The HTTP status applies only if no message came before it.
    Final(StatusCode, RawJson),
}

impl ResponseMessage {
    pub(super) fn message(self) -> RawJson {
        let (Self::Interim(message) | Self::Final(_, message)) = self;
        message
    }
}

pub(super) type ResponseStream = BoxStream<'static, ResponseMessage>;

impl Reply {
    pub(super) fn empty(status: StatusCode) -> Self {
        Self::Whole { status, session: None, message: None }
    }

    pub(super) fn json(status: StatusCode, message: RawJson) -> Self {
        Self::Whole { status, session: None, message: Some(message) }
    }

    pub(super) fn refusal(status: StatusCode, id: Option<&RawJson>, error: &RpcError) -> Self {
        let mut message = message::envelope(256);
        if let Some(id) = id {
            message.raw("id", id);
        }
        message.raw("error", error.as_json());
        Self::json(status, message.finish())
    }

    /// A JSON-RPC "invalid request" error without an id, for a fault in the HTTP request as a whole.
    pub fn invalid(status: StatusCode, detail: impl AsRef<str>) -> Self {
        Self::refusal(status, None, &RpcError::new(RpcError::INVALID_REQUEST, detail))
    }

    /// Builds the HTTP response for one request's messages. If the first message is the final one and comes soon, it is
    /// sent as plain JSON, which is cheaper for both sides. Otherwise the response is an event stream.
    pub(super) async fn of(mut messages: ResponseStream, accepts: Accepts) -> Self {
        let first = match accepts {
            Accepts::JsonOnly => messages.next().await,
            Accepts::EventStream => match timeout(HEARTBEAT, messages.next()).await {
                Ok(first) => first,
                // Open the stream now, so that heartbeats keep the connection alive.
                Err(_) => return Self::Stream(messages.map(ResponseMessage::message).boxed()),
            },
        };
        match first {
            Some(ResponseMessage::Final(status, message)) => Self::json(status, message),
            Some(interim) => {
                Self::Stream(stream::iter([interim]).chain(messages).map(ResponseMessage::message).boxed())
            }
            // The request was cancelled, and has no response.
            None if accepts == Accepts::EventStream => Self::Stream(stream::empty().boxed()),
            None => Self::empty(StatusCode::ACCEPTED),
        }
    }
}

impl From<Reply> for Response<Body> {
    fn from(reply: Reply) -> Self {
        let (status, session, message) = match reply {
            Reply::Whole { status, session, message } => (status, session, message),
            Reply::Stream(messages) => return event_stream(": open\n\n".into(), messages),
        };

        let bytes = message.as_ref().map(|message| message.as_bytes().clone()).unwrap_or_default();
        let mut response = Response::new(Full::new(bytes).boxed_unsync());
        *response.status_mut() = status;
        let headers = response.headers_mut();
        if message.is_some() {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }

        if let Some(id) = session.and_then(|id| HeaderValue::try_from(id).ok()) {
            headers.insert(SESSION_ID, id);
        }

        if status == StatusCode::METHOD_NOT_ALLOWED {
            headers.insert(header::ALLOW, HeaderValue::from_static("POST"));
        }
        response
    }
}

/// Sends `opening`, and then each message as an event, with heartbeats between them.
pub(super) fn event_stream(
    opening: Bytes,
    messages: impl Stream<Item = RawJson> + Send + Unpin + 'static,
) -> Response<Body> {
    let events = stream::unfold(messages, async |mut messages| {
        let chunks = match timeout(HEARTBEAT, messages.next()).await {
            Ok(message) => {
                ["event: message\ndata: ".into(), message?.one_line().as_bytes().clone(), "\n\n".into()].into()
            }
            Err(_) => vec![Bytes::from(": heartbeat\n\n")],
        };
        Some((stream::iter(chunks), messages))
    });
    let chunks = stream::iter([opening]).chain(events.flatten());
    let mut response = Response::new(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync());

    for (name, value) in
        [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")]
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
