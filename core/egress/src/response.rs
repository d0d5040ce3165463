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
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use sse_stream::SseByteStream;

use crate::{
    Claim, Error,
    body::Body,
    decompress::{self, Chunks, Coding},
};

/// A body or an event up to this length needs no room in the budget, so long ones cannot crowd it out.
const SHORT: usize = 64 * 1024;

/// A peer that floods its stream holds the reader's thread, and delays its timers, for only this many events.
const EVENTS_IN_A_TURN: usize = 32;

/// A response whose body can only be read under a limit.
pub struct Response(http::Response<Body>, Claim);

impl Response {
    pub(crate) fn new(response: http::Response<Body>, claim: Claim) -> Self {
        Self(response, claim)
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
    /// Decompressed, it is longer than `limit` bytes or too much for the budget; or it is corrupt, or the connection breaks.
    pub async fn bytes(self, limit: usize) -> Result<Bytes, Error> {
        let declared = usize::try_from(self.0.body().declared_length()).unwrap_or(usize::MAX);
        if declared > limit {
            return Err(Error::TooLarge(limit));
        }
        let (mut chunks, room) = self.into_chunks();
        let mut body = Vec::new();
        while let Some(chunk) = chunks.next().await.transpose()? {
            if body.len() + chunk.len() > limit {
                return Err(Error::TooLarge(limit));
            }
            claim(&room, body.len(), chunk.len())?;
            body.reserve(declared.saturating_sub(body.len()));
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// Reads the body as server-sent events of at most `limit` bytes each.
    pub fn events(self, limit: usize) -> Events {
        let (chunks, room) = self.into_chunks();
        let unparsed = Arc::new((AtomicUsize::new(0), room));
        let shared = unparsed.clone();
        // The parser has no limit of its own, so it is refused more input once an event is overdue.
        let chunks = chunks.map(move |chunk| {
            let chunk = chunk?;
            match shared.0.fetch_add(chunk.len(), Relaxed) {
                before if before > limit => Err(Error::TooLarge(limit)),
                before => claim(&shared.1, before, chunk.len()).map(|()| chunk),
            }
        });
        Events { parser: SseByteStream::new(chunks.boxed()), unparsed, count: 0 }
    }

    /// The body, decompressed where it has to be.
    fn into_chunks(self) -> (Either<Body, Chunks>, Claim) {
        let Self(response, room) = self;
        if !response.headers().contains_key(CONTENT_ENCODING) {
            return (Either::Left(response.into_body()), room);
        }
        let codings = Coding::all_in(response.headers());
        (Either::Right(decompress::expand(&codings, response.into_body().boxed(), &room)), room)
    }
}

/// Claims room for `more` bytes that follow those from `before`.
fn claim(claim: &Claim, before: usize, more: usize) -> Result<(), Error> {
    if before + more <= SHORT { Ok(()) } else { claim.add(more).map_err(Error::NoRoom) }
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
    /// The bytes since the last event, and their room.
    unparsed: Arc<(AtomicUsize, Claim)>,
    count: usize,
}

impl Events {
    /// The next event, or `None` at the end of the body. Safe to cancel.
    ///
    /// # Errors
    /// An event is too large or not UTF-8, the body is corrupt, or the connection breaks.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        self.count += 1;
        if self.count.is_multiple_of(EVENTS_IN_A_TURN) {
            tokio::task::yield_now().await;
        }
        let event = self.parser.next().await.transpose().map_err(|error| match error {
            sse_stream::Error::Body(cause) => {
                cause.downcast::<Error>().map_or_else(|other| Error::Interrupted(other.to_string()), |ours| *ours)
            }
            other => Error::Interrupted(format!("the event stream is malformed: {other}")),
        })?;
        self.unparsed.0.store(0, Relaxed);
        self.unparsed.1.release();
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
