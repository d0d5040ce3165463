//! The connections that are dialled directly, kept by origin for the next request.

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
use hyper_util::{client::legacy::connect::Connection as _, rt::TokioExecutor};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use url::Url;

use crate::{
    Error,
    body::Body,
    dial::{AnyError, Dialler},
    http1::Http1,
    target::Parts,
};

/// Node and uvicorn close a connection that idles for 5 s. A request that crosses their close has an unknown
/// outcome, so we let go first.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type Outgoing = Request<Full<Bytes>>;

enum Connection {
    /// It carries one request at a time, and is out of the pool meanwhile.
    Http1(Box<Http1>),
    /// It carries all of its origin's requests.
    Http2(http2::SendRequest<Full<Bytes>>),
}

/// The connections to one origin, with when each was last used. The latest is last.
type Idle = Vec<(Connection, Instant)>;
type Shelves = HashMap<Arc<str>, Arc<Shelf>>;

#[derive(Default)]
struct Shelf(Mutex<Idle>);

pub(crate) struct Pool {
    dialler: Dialler,
    shelves: Arc<Mutex<Shelves>>,
    sweeper: Once,
}

/// An HTTP/1 connection in use. It goes back when it is dropped, if its response has ended.
pub(crate) struct Loan {
    connection: Option<Box<Http1>>,
    shelf: Arc<Shelf>,
}

impl Pool {
    pub(crate) fn new(dialler: Dialler) -> Self {
        Self { dialler, shelves: Arc::default(), sweeper: Once::new() }
    }

    /// A request that a used connection gives back unwritten goes on to the next.
    pub(crate) async fn send(&self, url: &Url, to: &Parts, mut request: Outgoing) -> Result<Response<Body>, Error> {
        loop {
            let shelf = self.shelf(&to.origin);
            let (connection, is_used) = match shelf.take() {
                Some(connection) => (connection, true),
                None => {
                    let dialled = Box::pin(self.dial(to, &shelf)).await;
                    (dialled.map_err(|error| Error::from_send(&*error, true, url))?, false)
                }
            };
            let sent = match connection {
                Connection::Http1(connection) => Loan { connection: Some(connection), shelf }.send(to, request).await,
                Connection::Http2(mut sender) => {
                    *request.uri_mut() = to.whole.clone();
                    sender.try_send_request(request).await.map(|response| response.map(Body::Http2))
                }
            };
            let mut failure = match sent {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            match failure.take_message() {
                Some(unwritten) if is_used => request = unwritten,
                unwritten => return Err(Error::from_send(&failure.into_error(), unwritten.is_some(), url)),
            }
        }
    }

    fn shelf(&self, origin: &Arc<str>) -> Arc<Shelf> {
        let mut shelves = self.shelves.lock();
        shelves.get(origin).cloned().unwrap_or_else(|| shelves.entry(origin.clone()).or_default().clone())
    }

    async fn dial(&self, to: &Parts, shelf: &Shelf) -> Result<Connection, AnyError> {
        self.sweeper.call_once(|| drop(tokio::spawn(sweep(Arc::downgrade(&self.shelves)))));
        let socket = self.dialler.dial(to.whole.clone()).await?;
        if !socket.connected().is_negotiated_h2() {
            return Ok(Connection::Http1(Box::new(Http1::open(socket).await?)));
        }
        let (sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
        tokio::spawn(connection);
        // Of several that were dialled at once, the others end with their own requests.
        *shelf.0.lock() = vec![(Connection::Http2(sender.clone()), Instant::now())];
        Ok(Connection::Http2(sender))
    }
}

/// Closes idle connections, for as long as their pool lasts.
async fn sweep(shelves: Weak<Mutex<Shelves>>) {
    loop {
        sleep(IDLE_TIMEOUT).await;
        let Some(shelves) = shelves.upgrade() else { return };
        shelves.lock().retain(|_, shelf| {
            let mut idle = shelf.0.lock();
            idle.retain(|(_, used_at)| used_at.elapsed() < IDLE_TIMEOUT);
            !idle.is_empty() || Arc::strong_count(shelf) > 1
        });
    }
}

impl Shelf {
    fn take(&self) -> Option<Connection> {
        let now = Instant::now();
        loop {
            let mut idle = self.0.lock();
            match idle.pop().filter(|(_, used_at)| now - *used_at < IDLE_TIMEOUT)?.0 {
                Connection::Http1(mut connection) => {
                    drop(idle);
                    if connection.is_ready() {
                        return Some(Connection::Http1(connection));
                    }
                }
                Connection::Http2(sender) if sender.is_closed() => {}
                Connection::Http2(sender) => {
                    idle.push((Connection::Http2(sender.clone()), now));
                    return Some(Connection::Http2(sender));
                }
            }
        }
    }
}

impl Loan {
    pub(crate) fn connection(&mut self) -> &mut Http1 {
        self.connection.as_mut().expect("it is taken only when the loan is dropped")
    }

    async fn send(mut self, to: &Parts, mut request: Outgoing) -> Result<Response<Body>, TrySendError<Outgoing>> {
        *request.uri_mut() = to.path.clone();
        request.headers_mut().entry(HOST).or_insert_with(|| to.host.clone());
        let mut response = pin!(self.connection().sender.try_send_request(request));
        let head = poll_fn(|context| self.connection().poll_until(context, |it| response.as_mut().poll(it))).await?;
        Ok(head.map(|body| Body::Http1(body, self)))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take_if(|it| it.sender.is_ready() || it.is_ready()) {
            self.shelf.0.lock().push((Connection::Http1(connection), Instant::now()));
        }
    }
}
