//! A response, and the two ways to read its body under a size limit: whole, or as server-sent events.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::Either};
use http::{
    HeaderMap, StatusCode,
    header::{AsHeaderName, CONTENT_ENCODING, CONTENT_TYPE},
};
use sse_stream::SseByteStream;

use crate::{
    Error, Reservation,
    body::Body,
    decompress::{self, Chunks, Coding},
};

/// A body or an event up to this length does not count against the budget, so large ones can never crowd it out.
pub const MAX_UNCOUNTED_BYTES: usize = 64 * 1024;

/// The reader yields to the runtime after this many events. Otherwise a peer that floods its stream would hold the
/// reader's thread and delay its timers.
const EVENTS_BETWEEN_YIELDS: usize = 32;

/// A response whose body can be read only with a size limit.
pub struct Response {
    inner: http::Response<Body>,
    /// Counts the body against the budget while it is read.
    reservation: Reservation,
}

impl Response {
    pub(crate) fn new(mut inner: http::Response<Body>, reservation: Reservation) -> Self {
        if let Body::Http2(body) = inner.body_mut() {
            body.count_unread_against(reservation.share());
        }
        Self { inner, reservation }
    }

    /// The status code.
    pub fn status(&self) -> StatusCode {
        self.inner.status()
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        self.inner.headers()
    }

    /// The value of a header, if it is present and is text.
    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    /// Whether the body is declared as `text/event-stream`.
    pub fn is_event_stream(&self) -> bool {
        let media_type = self.header(CONTENT_TYPE).and_then(|value| value.split(';').next());
        media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("text/event-stream"))
    }

    /// Reads the whole body.
    ///
    /// # Errors
    /// The decompressed body is longer than `limit` bytes or exceeds the budget, the body is corrupt, or the connection
    /// breaks.
    pub async fn bytes(self, limit: usize) -> Result<Bytes, Error> {
        let declared = usize::try_from(self.inner.body().declared_length()).unwrap_or(usize::MAX);
        if declared > limit {
            return Err(Error::TooLarge(limit));
        }

        let (mut chunks, reservation) = self.into_chunks();
        let mut body = Vec::new();
        while let Some(chunk) = chunks.next().await.transpose()? {
            if body.len() + chunk.len() > limit {
                return Err(Error::TooLarge(limit));
            }
            reserve_if_large(&reservation, body.len(), chunk.len())?;
            body.reserve(declared.saturating_sub(body.len()));
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Reads the body as server-sent events of at most `limit` bytes each.
    pub fn events(self, limit: usize) -> Events {
        let (chunks, reservation) = self.into_chunks();
        let pending = Arc::new(PendingEvent { bytes: AtomicUsize::new(0), reservation });

        // The parser has no size limit of its own. So it gets an error in place of more input once it has taken more
        // than `limit` bytes without completing an event.
        let counted = pending.clone();
        let chunks = chunks.map(move |chunk| {
            let chunk = chunk?;
            let before = counted.bytes.fetch_add(chunk.len(), Relaxed);
            if before > limit {
                return Err(Error::TooLarge(limit));
            }
            reserve_if_large(&counted.reservation, before, chunk.len())?;
            Ok(chunk)
        });
        Events { parser: SseByteStream::new(chunks.boxed()), pending, count: 0 }
    }

    /// The body's chunks, decompressed if necessary, and the reservation to count them against.
    fn into_chunks(self) -> (Either<Body, Chunks>, Reservation) {
        let Self { inner, reservation } = self;
        if !inner.headers().contains_key(CONTENT_ENCODING) {
            return (Either::Left(inner.into_body()), reservation);
        }
        let codings = Coding::from_headers(inner.headers());
        (Either::Right(decompress::decode(&codings, inner.into_body().boxed(), &reservation)), reservation)
    }
}

/// Counts `more` bytes against the budget, unless the body or event is still small with them. `before` is its length so
/// far.
fn reserve_if_large(reservation: &Reservation, before: usize, more: usize) -> Result<(), Error> {
    if before + more <= MAX_UNCOUNTED_BYTES { Ok(()) } else { reservation.add(more).map_err(Error::OverBudget) }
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
    parser: SseByteStream<Chunks>,
    pending: Arc<PendingEvent>,
    /// How often [`Events::next`] has been called.
    count: usize,
}

/// The input that the parser has taken since its last complete event.
struct PendingEvent {
    bytes: AtomicUsize,
    reservation: Reservation,
}

impl Events {
    /// The next event, or `None` at the end of the body. Safe to cancel.
    ///
    /// # Errors
    /// An event is too large or not UTF-8, the body is corrupt, or the connection breaks.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        self.count += 1;
        if self.count.is_multiple_of(EVENTS_BETWEEN_YIELDS) {
            tokio::task::yield_now().await;
        }

        let event = self.parser.next().await.transpose().map_err(|error| match error {
            sse_stream::Error::Body(cause) => {
                cause.downcast::<Error>().map_or_else(|other| Error::Interrupted(other.to_string()), |ours| *ours)
            }
            other => Error::Interrupted(format!("the event stream is malformed: {other}")),
        })?;
        self.pending.bytes.store(0, Relaxed);
        self.pending.reservation.release();

        Ok(event.map(|event| Event {
            name: event.event,
            data: event.data.unwrap_or_default(),
            id: event.id,
            retry: event.retry.map(Duration::from_millis),
        }))
    }

    /// Reads the rest of the body in the background, for at most a second and 16 events. A connection can be reused
    /// only after its body has ended.
    pub fn drain(mut self) {
        let has_ended = matches!(self.parser.next().now_or_never(), Some(None));
        if !has_ended {
            let rest = self.parser.take(16).count();
            tokio::spawn(tokio::time::timeout(Duration::from_secs(1), rest));
        }
    }
}
