//! The connections to one origin, and the decision to make another.
//!
//! With HTTP/1, a request that finds no idle connection makes its own. With HTTP/2, and while the protocol is unknown,
//! the requests that find no room wait together, and only as many connections are made as they need.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{BoxFuture, OptionFuture};
use http::Uri;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, timeout},
};
use url::Url;

use super::{IDLE_TIMEOUT, PooledConnection};
use crate::{
    Error,
    connect::{CONNECT_TIMEOUT, Connector},
    http1::Http1Connection,
    http2::{Http2Connection, MAX_STREAMS, StreamSlot},
};

/// Requests stop counting on a connection that has taken this long, and make another. So one stalled handshake does
/// not hold up all of them.
const SLOW_CONNECT: Duration = Duration::from_secs(2);
/// A request that waits for the connections of others gives up when this many of those have failed.
const MAX_SHARED_FAILURES: usize = 2;

pub(super) struct OriginPool {
    /// The most recently used is last.
    idle_http1: Mutex<Vec<IdleConnection>>,
    shared: Mutex<SharedConnections>,
    /// How many requests are in [`OriginPool::wait_or_connect`].
    waiting: AtomicUsize,
    /// Notified when a slot may have become free, and when an attempt to connect has ended.
    changed: Arc<Notify>,
}

struct IdleConnection {
    connection: Box<Http1Connection>,
    last_used: Instant,
}

/// The HTTP/2 connections, and the attempts to make more.
struct SharedConnections {
    /// The oldest is first. They are filled in this order, so that those which a burst has added fall idle.
    open: Vec<Http2Connection>,
    /// What the next connection is expected to be, from the last one.
    expected: Protocol,
    /// When each attempt that is under way began.
    attempts: Vec<Instant>,
    /// How many attempts have failed so far.
    failures: usize,
    last_failure: Option<Error>,
}

#[derive(Clone, Copy)]
enum Protocol {
    Http1,
    Http2 { streams: usize },
}

/// What carries one request.
pub(super) enum Channel {
    Http1(PooledConnection),
    Http2(StreamSlot),
}

pub(super) struct Acquired {
    pub(super) channel: Channel,
    /// Whether its connection was made for this request.
    pub(super) is_new: bool,
}

impl Acquired {
    pub(super) fn reused(channel: Channel) -> Self {
        Self { channel, is_new: false }
    }
}

/// Counts a request in [`OriginPool::waiting`] until it is dropped.
struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    fn new(waiting: &'a AtomicUsize) -> Self {
        waiting.fetch_add(1, Relaxed);
        Self(waiting)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl OriginPool {
    pub(super) fn new(may_speak_http2: bool) -> Self {
        let expected = if may_speak_http2 { Protocol::Http2 { streams: MAX_STREAMS } } else { Protocol::Http1 };
        let shared =
            SharedConnections { open: Vec::new(), expected, attempts: Vec::new(), failures: 0, last_failure: None };
        Self { idle_http1: Mutex::default(), shared: Mutex::new(shared), waiting: 0.into(), changed: Arc::default() }
    }

    /// Takes the most recently used HTTP/1 connection that is still open.
    pub(super) fn take_http1(&self) -> Option<Box<Http1Connection>> {
        loop {
            let IdleConnection { mut connection, last_used } = self.idle_http1.lock().pop()?;
            if last_used.elapsed() >= IDLE_TIMEOUT {
                // The rest have been idle for even longer.
                return None;
            }
            if connection.is_quiet() {
                return Some(connection);
            }
        }
    }

    pub(super) fn put_http1(&self, connection: Box<Http1Connection>) {
        self.idle_http1.lock().push(IdleConnection { connection, last_used: Instant::now() });
    }

    /// Gets a stream of an HTTP/2 connection, or a new connection.
    pub(super) fn acquire<'a>(
        self: Arc<Self>,
        connector: &'a Arc<Connector>,
        uri: &'a Uri,
        url: &'a Url,
    ) -> BoxFuture<'a, Result<Acquired, Error>> {
        Box::pin(async move {
            let error = match self.wait_or_connect(connector, uri, url).await {
                Ok(acquired) => return Ok(acquired),
                Err(error) => error,
            };

            // A server that takes no further connection may still be answering on those that it has.
            let is_answering = self.shared.lock().open.iter().any(|connection| connection.limit() > 0);
            if is_answering && let Ok(slot) = timeout(CONNECT_TIMEOUT, self.wait_for_slot()).await {
                return Ok(Acquired::reused(Channel::Http2(slot)));
            }
            Err(error)
        })
    }

    /// Waits for a slot, and starts a connection if those that are being made are too few for all who wait.
    async fn wait_or_connect(
        self: &Arc<Self>,
        connector: &Arc<Connector>,
        uri: &Uri,
        url: &Url,
    ) -> Result<Acquired, Error> {
        let waiter = Waiter::new(&self.waiting);
        let earlier_failures = self.shared.lock().failures;
        let mut own_attempt = None;

        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            {
                let mut shared = self.shared.lock();
                if let Some(slot) = shared.take_slot() {
                    return Ok(Acquired::reused(Channel::Http2(slot)));
                }
                if own_attempt.is_none() {
                    let Protocol::Http2 { streams } = shared.expected else { break };
                    if shared.failures - earlier_failures >= MAX_SHARED_FAILURES
                        && let Some(error) = &shared.last_failure
                    {
                        return Err(error.clone());
                    }
                    let promising = shared.attempts.iter().filter(|began| began.elapsed() < SLOW_CONNECT).count();
                    if self.waiting.load(Relaxed) > promising * streams {
                        own_attempt = Some(self.start_attempt(&mut shared, connector, uri, url));
                    }
                }
            }

            tokio::select! {
                biased;
                Some(joined) = OptionFuture::from(own_attempt.as_mut()) => {
                    return joined.unwrap_or_else(|error| Err(Error::before_send(&error, url)));
                }
                _ = timeout(SLOW_CONNECT, changed) => {}
            }
        }

        drop(waiter);
        Box::pin(self.connect(connector, uri, url)).await
    }

    async fn wait_for_slot(&self) -> StreamSlot {
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            if let Some(slot) = self.shared.lock().take_slot() {
                return slot;
            }
            changed.await;
        }
    }

    /// Connects in a task, which goes on for the other requests if the one that started it leaves.
    fn start_attempt(
        self: &Arc<Self>,
        shared: &mut SharedConnections,
        connector: &Arc<Connector>,
        uri: &Uri,
        url: &Url,
    ) -> JoinHandle<Result<Acquired, Error>> {
        let began = Instant::now();
        shared.attempts.push(began);

        let (origin, connector, uri, url) = (self.clone(), connector.clone(), uri.clone(), url.clone());
        tokio::spawn(async move {
            let connected = origin.connect(&connector, &uri, &url).await;
            origin.shared.lock().end_attempt(began, connected.as_ref().err());
            origin.changed.notify_waiters();
            connected
        })
    }

    /// Makes a connection. If it is HTTP/2, other requests can use the rest of its streams.
    async fn connect(self: &Arc<Self>, connector: &Connector, uri: &Uri, url: &Url) -> Result<Acquired, Error> {
        let socket = connector.connect(uri.clone()).await.map_err(|error| Error::before_send(&*error, url))?;
        let channel = if socket.connected().is_negotiated_h2() {
            let (connection, slot) = Http2Connection::open(TokioIo::new(socket), url, self.changed.clone()).await?;
            self.shared.lock().add(connection);
            Channel::Http2(slot)
        } else {
            let connection = Http1Connection::new(socket);
            self.shared.lock().expected = Protocol::Http1;
            Channel::Http1(PooledConnection::new(Box::new(connection), self.clone()))
        };
        Ok(Acquired { channel, is_new: true })
    }

    /// Closes the connections that have been idle for too long.
    pub(super) fn close_idle(&self) {
        self.idle_http1.lock().retain(|idle| idle.last_used.elapsed() < IDLE_TIMEOUT);
        self.shared.lock().remove_unusable();
    }

    pub(super) fn has_connections(&self) -> bool {
        !self.idle_http1.lock().is_empty() || !self.shared.lock().open.is_empty()
    }
}

impl SharedConnections {
    fn take_slot(&self) -> Option<StreamSlot> {
        let mut usable = self.open.iter().filter(|connection| !connection.has_been_idle_for(IDLE_TIMEOUT));
        usable.find_map(Http2Connection::take_slot)
    }

    fn add(&mut self, connection: Http2Connection) {
        self.remove_unusable();
        self.expected = Protocol::Http2 { streams: connection.limit().max(1) };
        self.open.push(connection);
    }

    fn remove_unusable(&mut self) {
        self.open.retain(|connection| !connection.is_closed() && !connection.has_been_idle_for(IDLE_TIMEOUT));
    }

    fn end_attempt(&mut self, began: Instant, failure: Option<&Error>) {
        if let Some(index) = self.attempts.iter().position(|attempt| *attempt == began) {
            self.attempts.swap_remove(index);
        }
        if let Some(error) = failure {
            self.failures += 1;
            self.last_failure = Some(error.clone());
        }
    }
}
