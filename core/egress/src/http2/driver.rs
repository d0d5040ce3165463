//! The task that reads and writes an HTTP/2 connection, opens its streams and pings its server.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::{
    Ping, PingPong, SendStream,
    client::{Builder, Connection, ResponseFuture, SendRequest},
};
use http::Request;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{mpsc, oneshot},
    task::unconstrained,
    time::{sleep, timeout},
};
use url::Url;

use super::{Capacity, MAX_STREAMS};
use crate::{Error, connect::CONNECT_TIMEOUT};

/// How much of one response the server may send ahead of its reader.
const STREAM_WINDOW: u32 = 1024 * 1024;
/// Larger than the windows of all streams together, so that responses which nobody reads cannot stall another.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * (MAX_STREAMS as u32 + 1);
const MAX_HEADER_BYTES: u32 = 16 * 1024;

/// TCP's keep-alive probes reach only as far as the next proxy, so the server itself is pinged.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
/// When a ping has had no answer for this long, the connection gets no new requests until the answer comes.
pub(super) const SILENT_AFTER: Duration = Duration::from_secs(5);
/// When a ping has had no answer for this long, the connection is closed. That fails the calls on it, so a server that
/// is only busy gets much more time.
pub(super) const DEAD_AFTER: Duration = Duration::from_secs(60);
/// The time for writing the last frames of a connection that is no longer needed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A request for the driver to send.
pub(super) struct NewStream {
    pub(super) request: Request<Bytes>,
    /// Dropped without an answer if the connection can no longer take the request. None of it has been written then.
    pub(super) opened: oneshot::Sender<Result<(ResponseFuture, SendStream<Bytes>), h2::Error>>,
}

pub(super) struct Driver<T> {
    connection: Connection<T>,
    sender: SendRequest<Bytes>,
    capacity: Arc<Capacity>,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Driver<T> {
    /// Exchanges settings with the server, and waits until they allow a stream.
    pub(super) async fn handshake(socket: T, url: &Url, capacity: Arc<Capacity>) -> Result<Self, Error> {
        let mut builder = Builder::new();
        builder
            // The server's limit is unknown until its first `SETTINGS` arrive.
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEADER_BYTES)
            .enable_push(false);

        let handshake = async {
            let (sender, connection) =
                builder.handshake(socket).await.map_err(|error| Error::before_send(&error, url))?;
            let mut driver = Self { connection, sender, capacity };
            poll_fn(|context| match driver.poll_connection(context) {
                Poll::Ready(Ok(())) => Poll::Ready(Err(Error::declined(url))),
                Poll::Ready(Err(error)) => Poll::Ready(Err(Error::before_send(&error, url))),
                Poll::Pending if driver.capacity.limit.load(SeqCst) > 0 => Poll::Ready(Ok(())),
                Poll::Pending => Poll::Pending,
            })
            .await?;
            Ok(driver)
        };
        timeout(CONNECT_TIMEOUT, handshake).await.unwrap_or_else(|_| {
            Err(Error::connect(url, format!("the server has allowed no HTTP/2 stream for {CONNECT_TIMEOUT:?}")))
        })
    }

    /// Drives the connection until it ends, its server is dead, or nothing can use it any more.
    pub(super) async fn run(mut self, mut new_streams: mpsc::Receiver<NewStream>) {
        let pings = self.connection.ping_pong().expect("nothing else takes the connection's pings");
        // `unconstrained`, here and below, because a server that sends without pause uses up the task's Tokio budget.
        let mut server_is_dead = pin!(unconstrained(ping_until_dead(pings, self.capacity.clone())));
        let mut batch = Vec::new();

        loop {
            tokio::select! {
                // Reading comes first, so that a stream is opened under the latest limit that the server has sent.
                biased;
                // h2 reports the connection's error through each of its streams.
                _ = poll_fn(|context| self.poll_connection(context)) => return,
                () = &mut server_is_dead => return,
                count = unconstrained(new_streams.recv_many(&mut batch, MAX_STREAMS)) => {
                    if count == 0 {
                        break;
                    }
                    batch.drain(..).for_each(|new| self.open_stream(new));
                }
            }
        }

        // h2 sends `GOAWAY` and closes the socket once its last sender is gone.
        drop(self.sender);
        let _ = timeout(CLOSE_TIMEOUT, self.connection).await;
    }

    /// Polls the connection, and publishes the limit that it has afterwards.
    fn poll_connection(&mut self, context: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        let ended = self.connection.poll_unpin(context);
        // The sender fails after a `GOAWAY`, and when the stream ids have run out.
        let takes_streams = ended.is_pending() && matches!(self.sender.poll_ready(context), Poll::Ready(Ok(())));
        let limit = if takes_streams { self.sender.current_max_send_streams().min(MAX_STREAMS) } else { 0 };
        if self.capacity.limit.swap(limit, SeqCst) < limit {
            self.capacity.has_room.notify_waiters();
        }
        ended
    }

    fn open_stream(&self, NewStream { request, opened }: NewStream) {
        // The limit may have fallen since the request got its slot. h2 would queue it until other streams end.
        let is_over_limit = self.capacity.in_use.load(SeqCst) > self.capacity.limit.load(SeqCst);
        if is_over_limit || opened.is_closed() {
            return;
        }
        let _ = opened.send(self.send(request));
    }

    /// Queues a request's frames. They are written when the connection is polled next.
    fn send(&self, request: Request<Bytes>) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let (head, body) = request.into_parts();
        // A clone, because a sender that has opened the last allowed stream is not ready until h2 has written it.
        let (response, mut upload) =
            self.sender.clone().send_request(Request::from_parts(head, ()), body.is_empty())?;
        if !body.is_empty() {
            // This fails only if the stream has been reset, which the response then reports.
            let _ = upload.send_data(body, true);
        }
        Ok((response, upload))
    }
}

/// Pings the server, and marks the connection as silent while an answer is overdue. Returns if none comes.
async fn ping_until_dead(mut pings: PingPong, capacity: Arc<Capacity>) {
    loop {
        sleep(PING_INTERVAL).await;
        let mut pong = pin!(pings.ping(Ping::opaque()));
        if timeout(SILENT_AFTER, &mut pong).await.is_ok() {
            continue;
        }

        capacity.is_silent.store(true, SeqCst);
        if timeout(DEAD_AFTER - SILENT_AFTER, pong).await.is_err() {
            return;
        }
        capacity.is_silent.store(false, SeqCst);
        capacity.has_room.notify_waiters();
    }
}
