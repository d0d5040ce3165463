use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use sse_stream::SseByteStream;

use crate::{Error, body::Body};

/// A response whose body can only be read under a limit.
pub struct Response(http::Response<Body>);

impl Response {
    pub(crate) fn new(response: http::Response<Body>) -> Self {
        Self(response)
    }

    /// The status code.
    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        self.0.headers()
    }

    /// One header, if it is there and is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    /// Whether the body is declared as `text/event-stream`.
    pub fn is_event_stream(&self) -> bool {
        let media_type = self.header(CONTENT_TYPE.as_str()).and_then(|value| value.split(';').next());
        media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("text/event-stream"))
    }

    /// Reads the whole body.
    ///
    /// # Errors
    /// It is longer than `limit` bytes, or the connection breaks.
    pub async fn bytes(self, limit: usize) -> Result<Bytes, Error> {
        let declared = usize::try_from(self.0.body().declared_length()).unwrap_or(usize::MAX);
        if declared > limit {
            return Err(Error::TooLarge(limit));
        }
        let (mut body, mut chunks) = (Vec::with_capacity(declared), self.0.into_body());
        while let Some(chunk) = chunks.next().await.transpose()? {
            if body.len() + chunk.len() > limit {
                return Err(Error::TooLarge(limit));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Reads the body as server-sent events of at most `limit` bytes each.
    pub fn events(self, limit: usize) -> Events {
        let unparsed = Arc::new(AtomicUsize::new(0));
        let counter = unparsed.clone();
        // The parser has no limit of its own, so it is refused more input once an event is overdue.
        let chunks = self.0.into_body().map(move |chunk| {
            let chunk = chunk?;
            if counter.fetch_add(chunk.len(), Relaxed) > limit { Err(Error::TooLarge(limit)) } else { Ok(chunk) }
        });
        Events { parser: SseByteStream::new(chunks.boxed()), unparsed }
    }
}

/// One server-sent event.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The `event` field.
    pub name: Option<String>,
    /// The `data` lines, joined.
    pub data: String,
    /// The `id` field.
    pub id: Option<String>,
    /// The `retry` field.
    pub retry: Option<Duration>,
}

/// A body that is being read as server-sent events.
pub struct Events {
    parser: SseByteStream<BoxStream<'static, Result<Bytes, Error>>>,
    unparsed: Arc<AtomicUsize>,
}

impl Events {
    /// The next event, or `None` at the end of the body. Safe to cancel.
    ///
    /// # Errors
    /// An event is too large or not UTF-8, or the connection breaks.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        let event = self.parser.next().await.transpose().map_err(|error| match error {
            sse_stream::Error::Body(cause) => {
                cause.downcast::<Error>().map_or_else(|other| Error::Interrupted(other.to_string()), |ours| *ours)
            }
            other => Error::Interrupted(format!("the event stream is malformed: {other}")),
        })?;
        self.unparsed.store(0, Relaxed);
        Ok(event.map(|event| Event {
            name: event.event,
            data: event.data.unwrap_or_default(),
            id: event.id,
            retry: event.retry.map(Duration::from_millis),
        }))
    }

    /// Reads what is left in the background, for a moment. A connection is reused only once its body has ended.
    pub fn drain(mut self) {
        if !matches!(self.parser.next().now_or_never(), Some(None)) {
            let rest = self.parser.take(16).count();
            tokio::spawn(tokio::time::timeout(Duration::from_secs(1), rest));
        }
    }
}
