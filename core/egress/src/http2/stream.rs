//! One request and its response on an HTTP/2 connection.

use std::{
    sync::atomic::Ordering::SeqCst,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream};
use http::{
    HeaderMap, HeaderName, Method, Request, Response,
    header::{CONNECTION, CONTENT_LENGTH, TE, TRANSFER_ENCODING, UPGRADE},
};
use tokio::{sync::oneshot, time::Instant};
use url::Url;

use super::{
    Http2Connection,
    driver::{DEAD_AFTER, NewStream},
};
use crate::{Error, MAX_UNCOUNTED_BYTES, Reservation, Share, error::SendFailure};

/// The headers that HTTP/2 forbids (RFC 9113, section 8.2.2). It allows `TE: trailers`, but we read no trailers.
const CONNECTION_HEADERS: [HeaderName; 6] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

/// A request's body up to this length is one frame. A longer one may still be on its way when the response ends.
const FRAME_BYTES: usize = 16 * 1024;

/// The right to one of a connection's streams. Dropping it gives that back.
pub(crate) struct StreamSlot(pub(super) Http2Connection);

/// A response's body. It holds its slot until it ends or is dropped.
pub(crate) struct Http2Body {
    stream: Option<OpenStream>,
    /// The `Content-Length`, or zero if the response has none.
    pub(crate) declared_length: u64,
}

/// Fields drop in this order, so h2 has ended the stream before another request gets the slot.
struct OpenStream {
    download: RecvStream,
    /// Counts the data that has arrived and has not been read.
    unread: Option<Reservation>,
    _upload: Option<LongUpload>,
    slot: StreamSlot,
}

/// Resets its stream when dropped. If a server answers without reading the whole request, h2 would otherwise keep the
/// stream open for the rest of it.
struct LongUpload(SendStream<Bytes>);

impl StreamSlot {
    /// Sends a request to `url`, and waits for the response's head.
    pub(crate) async fn send(self, mut request: Request<Bytes>, url: &Url) -> Result<Response<Http2Body>, SendFailure> {
        let length = request.body().len();
        let is_head = request.method() == Method::HEAD;
        let headers = request.headers_mut();
        for name in CONNECTION_HEADERS {
            headers.remove(name);
        }

        let (opened, answer) = oneshot::channel();
        // If the driver has ended, this drops `opened`.
        let _ = self.0.new_streams.send(NewStream { request, opened }).await;
        let (response, upload) = match answer.await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return Err(SendFailure::Failed(Error::before_send(&error, url))),
            Err(_) => return Err(SendFailure::ConnectionUnusable(Error::declined(url))),
        };
        let upload = (length > FRAME_BYTES).then(|| LongUpload(upload));

        let response = response.await.map_err(|error| {
            SendFailure::Failed(self.silence(&error).unwrap_or_else(|| Error::after_send(&error, url)))
        })?;
        let declared_length = if is_head { 0 } else { content_length(response.headers()).unwrap_or(0) };
        Ok(response.map(|download| Http2Body {
            stream: Some(OpenStream { download, unread: None, _upload: upload, slot: self }),
            declared_length,
        }))
    }

    /// The error to report if the stream broke while its server did not answer pings. h2 calls that a broken pipe.
    fn silence(&self, error: &h2::Error) -> Option<Error> {
        let is_silent = error.is_io() && self.0.capacity.is_silent.load(SeqCst);
        is_silent.then(|| Error::Interrupted(format!("the server stopped answering pings, for up to {DEAD_AFTER:?}")))
    }
}

fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        let capacity = &self.0.capacity;
        *capacity.last_used.lock() = Instant::now();
        capacity.in_use.fetch_sub(1, SeqCst);
        capacity.has_room.notify_one();
    }
}

impl Drop for LongUpload {
    fn drop(&mut self) {
        // h2 sends nothing if both sides of the stream have ended.
        self.0.send_reset(Reason::CANCEL);
    }
}

impl OpenStream {
    /// Lets the server send as much again as was just read, and counts what is still unread. A server that sends faster
    /// than its reader reads can keep a whole window there.
    fn mark_read(&mut self, bytes: usize) -> Result<(), Error> {
        let window = self.download.flow_control();
        // This fails only for more bytes than were received.
        let _ = window.release_capacity(bytes);

        let Some(reservation) = &self.unread else { return Ok(()) };
        reservation.resize(window.used_capacity().saturating_sub(MAX_UNCOUNTED_BYTES)).map_err(Error::OverBudget)
    }
}

impl Http2Body {
    pub(crate) fn count_unread_against(&mut self, memory: &Share) {
        if let Some(stream) = &mut self.stream {
            stream.unread = Some(memory.reserve());
        }
    }

    pub(crate) fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, Error>>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(None) };
        let error = match ready!(stream.download.poll_data(context)) {
            Some(Ok(chunk)) => match stream.mark_read(chunk.len()) {
                Ok(()) => return Poll::Ready(Some(Ok(chunk))),
                Err(error) => Some(error),
            },
            Some(Err(error)) => Some(stream.slot.silence(&error).unwrap_or_else(|| Error::interrupted(&error))),
            None => None,
        };
        self.stream = None;
        Poll::Ready(error.map(Err))
    }
}
