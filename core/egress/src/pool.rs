//! The connection pool: keeps connections by origin, and sends each request on an idle connection or a new one.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Once, Weak},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, header::HOST};
use http_body_util::Full;
use hyper::client::conn::{TrySendError, http2};
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    Error, Target,
    body::Body,
    connect::{BoxError, Connector},
    http1::Http1Connection,
    proxy::Proxy,
    target::UrlParts,
};

/// Node and uvicorn close a connection that has been idle for 5 s. A request that is sent just as they close has an
/// unknown outcome, so we close idle connections first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type OutgoingRequest = Request<Full<Bytes>>;
type Origins = HashMap<Arc<str>, Arc<OriginPool>>;

pub(crate) struct Pool {
    connector: Connector,
    origins: Arc<Mutex<Origins>>,
    /// Starts [`close_idle_connections`] with the first connection, because a pool may be built outside a runtime.
    start_cleanup: Once,
}

/// The available connections to one origin. The most recently used is last.
#[derive(Default)]
struct OriginPool {
    idle: Mutex<Vec<IdleConnection>>,
}

struct IdleConnection {
    connection: Connection,
    last_used: Instant,
}

enum Connection {
    /// Carries one request at a time, and is out of the pool while it does.
    Http1(Box<Http1Connection>),
    /// Carries all requests to its origin at once, and stays in the pool while it does.
    Http2(http2::SendRequest<Full<Bytes>>),
}

/// An HTTP/1 connection that is in use. Dropping it returns the connection to the pool, if its response has ended.
pub(crate) struct PooledConnection {
    connection: Option<Box<Http1Connection>>,
    origin: Arc<OriginPool>,
}

impl Pool {
    pub(crate) fn new(connector: Connector) -> Self {
        Self { connector, origins: Arc::default(), start_cleanup: Once::new() }
    }

    /// Sends a request to `target`, and waits for the response's head. Redirects are not followed.
    ///
    /// If a reused connection turns out to be closed before any of the request was written, the next one is tried.
    pub(crate) async fn send(&self, target: &Target, mut request: OutgoingRequest) -> Result<Response<Body>, Error> {
        let parts = target.parts.as_ref().map_err(Error::clone)?;
        loop {
            let origin = self.origin(&parts.origin);
            let idle = origin.take();
            let is_reused = idle.is_some();
            let connection = match idle {
                Some(connection) => connection,
                None => {
                    // Boxed, so that the large future for connecting does not enlarge the future of every request.
                    let connected = Box::pin(self.connect(parts, &origin)).await;
                    connected.map_err(|error| Error::before_send(&*error, &target.url))?
                }
            };

            let sent = match connection {
                Connection::Http1(connection) => {
                    self.address_for_http1(&mut request, parts);
                    PooledConnection { connection: Some(connection), origin }.send(request).await
                }
                Connection::Http2(mut sender) => {
                    *request.uri_mut() = parts.absolute.clone();
                    sender.try_send_request(request).await.map(|response| response.map(Body::Http2))
                }
            };
            let mut failure = match sent {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };

            // hyper gives the request back only if it has written none of it.
            match failure.take_message() {
                Some(unwritten) if is_reused => request = unwritten,
                Some(_) => return Err(Error::before_send(&failure.into_error(), &target.url)),
                None => return Err(Error::after_send(&failure.into_error(), &target.url)),
            }
        }
    }

    /// Sets the request's target and `Host`. A server expects only the path, and a forwarding proxy the whole URL.
    fn address_for_http1(&self, request: &mut OutgoingRequest, parts: &UrlParts) {
        match &self.connector {
            Connector::Proxied(proxy) if Proxy::forwards(&parts.absolute) => {
                *request.uri_mut() = parts.absolute.clone();
                proxy.authorize(request);
            }
            _ => *request.uri_mut() = parts.path.clone(),
        }
        request.headers_mut().entry(HOST).or_insert_with(|| parts.host.clone());
    }

    fn origin(&self, origin: &Arc<str>) -> Arc<OriginPool> {
        let mut origins = self.origins.lock();
        match origins.get(origin) {
            Some(known) => known.clone(),
            None => origins.entry(origin.clone()).or_default().clone(),
        }
    }

    async fn connect(&self, parts: &UrlParts, origin: &OriginPool) -> Result<Connection, BoxError> {
        self.start_cleanup.call_once(|| {
            tokio::spawn(close_idle_connections(Arc::downgrade(&self.origins)));
        });

        let socket = self.connector.connect(parts.absolute.clone()).await?;
        if !socket.connected().is_negotiated_h2() {
            return Ok(Connection::Http1(Box::new(Http1Connection::open(socket).await?)));
        }

        let (sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
        tokio::spawn(connection);
        // If several requests connected at once, the pool keeps the last connection. The others close when their own
        // requests end.
        *origin.idle.lock() = vec![IdleConnection::new(Connection::Http2(sender.clone()))];
        Ok(Connection::Http2(sender))
    }
}

/// Closes the connections that have been idle for too long, and forgets unused origins. Ends when the pool is dropped.
async fn close_idle_connections(origins: Weak<Mutex<Origins>>) {
    loop {
        sleep(IDLE_TIMEOUT).await;
        let Some(origins) = origins.upgrade() else { return };
        origins.lock().retain(|_, origin| {
            let mut idle = origin.idle.lock();
            idle.retain(|connection| connection.last_used.elapsed() < IDLE_TIMEOUT);
            let is_in_use = Arc::strong_count(origin) > 1;
            !idle.is_empty() || is_in_use
        });
    }
}

impl IdleConnection {
    fn new(connection: Connection) -> Self {
        Self { connection, last_used: Instant::now() }
    }
}

impl OriginPool {
    /// Takes the most recently used connection that is still open.
    fn take(&self) -> Option<Connection> {
        let now = Instant::now();
        loop {
            let mut idle = self.idle.lock();
            let IdleConnection { connection, last_used } = idle.pop()?;
            if now - last_used >= IDLE_TIMEOUT {
                // The rest have been idle for even longer.
                return None;
            }

            match connection {
                Connection::Http1(mut connection) => {
                    drop(idle);
                    if connection.is_ready() {
                        return Some(Connection::Http1(connection));
                    }
                }
                Connection::Http2(sender) if sender.is_closed() => {}
                Connection::Http2(sender) => {
                    idle.push(IdleConnection { connection: Connection::Http2(sender.clone()), last_used: now });
                    return Some(Connection::Http2(sender));
                }
            }
        }
    }
}

impl PooledConnection {
    pub(crate) fn connection(&mut self) -> &mut Http1Connection {
        self.connection.as_mut().expect("only `drop` takes the connection")
    }

    async fn send(mut self, request: OutgoingRequest) -> Result<Response<Body>, TrySendError<OutgoingRequest>> {
        let mut response = pin!(self.connection().sender.try_send_request(request));
        let head = poll_fn(|context| self.connection().poll_until(context, |context| response.as_mut().poll(context)));
        Ok(head.await?.map(|body| Body::Http1(body, self)))
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        // The first check is the cheap one. The second polls the connection, which may not have seen the body end yet.
        if connection.sender.is_ready() || connection.is_ready() {
            self.origin.idle.lock().push(IdleConnection::new(Connection::Http1(connection)));
        }
    }
}
