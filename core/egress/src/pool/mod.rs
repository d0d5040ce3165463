//! The connection pool: keeps connections by origin, and sends each request on one that has room or on a new one.
//!
//! Each tokio runtime has connections of its own. A socket wakes the runtime that opened it, so a request from any other
//! would pass between threads.

mod origin;

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Once, Weak},
    time::Duration,
};

use ahash::HashMap;
use http::{Response, uri::Scheme};
use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    time::sleep,
};

use self::origin::{Acquired, Channel, OriginPool};
use crate::{
    Error, SendTracker, Target,
    body::Body,
    connect::Connector,
    error::SendFailure,
    http1::{Address, Http1Connection},
    proxy::Proxy,
    request::Request,
    target::UrlParts,
};

/// Node and uvicorn close a connection that has been idle for 5 s. A request that is sent just as they close has an
/// unknown outcome, so we close idle connections first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type Origins = HashMap<(runtime::Id, Arc<str>), Arc<OriginPool>>;

pub(crate) struct Pool {
    connector: Arc<Connector>,
    /// Whether the connector's TLS offers HTTP/2.
    offers_http2: bool,
    origins: Arc<Mutex<Origins>>,
    /// Starts [`close_idle_connections`] with the first origin, because a pool may be built outside a runtime.
    start_cleanup: Once,
}

/// An HTTP/1 connection that is in use. Dropping it returns the connection to the pool, if its response has ended.
pub(crate) struct PooledConnection {
    connection: Option<Box<Http1Connection>>,
    origin: Arc<OriginPool>,
}

impl Pool {
    pub(crate) fn new(connector: Connector, offers_http2: bool) -> Self {
        Self { connector: Arc::new(connector), offers_http2, origins: Arc::default(), start_cleanup: Once::new() }
    }

    /// Sends a request to `target`, and waits for the response's head. Redirects are not followed.
    ///
    /// If a reused connection turns out to be unusable before any of the request was written, the next one is tried.
    pub(crate) async fn send(
        &self,
        target: &Target,
        request: &Request<'_>,
        tracker: &impl SendTracker,
    ) -> Result<Response<Body>, Error> {
        let parts = target.parts.as_ref().map_err(Error::clone)?;
        loop {
            let origin = self.origin(parts);
            let Acquired { channel, is_new } = match origin.take_http1() {
                Some(connection) => Acquired::reused(Channel::Http1(PooledConnection::new(connection, origin))),
                None => origin.acquire(&self.connector, &parts.absolute, &target.url).await?,
            };

            if !tracker.mark_sent() {
                return Err(Error::Withdrawn);
            }
            let sent = match channel {
                Channel::Http1(connection) => connection.send(request, self.address_for_http1(parts)).await,
                Channel::Http2(slot) => {
                    // Boxed, so that it does not enlarge the future of every request.
                    let sent = Box::pin(slot.send(request.for_http2(&parts.absolute), &target.url)).await;
                    sent.map(|response| response.map(|body| Body::Http2(Box::new(body))))
                }
            };

            match sent {
                Ok(response) => return Ok(response),
                Err(SendFailure::ConnectionUnusable(_)) if !is_new => tracker.mark_unsent(),
                Err(SendFailure::ConnectionUnusable(error) | SendFailure::Failed(error)) => {
                    if !error.dispatched() {
                        tracker.mark_unsent();
                    }
                    return Err(error);
                }
            }
        }
    }

    /// A server expects only the path, and a forwarding proxy the whole URL.
    fn address_for_http1<'a>(&'a self, parts: &'a UrlParts) -> Address<'a> {
        let direct = Address { origin: "", path: &parts.path, host: &parts.host, proxy_credentials: None };
        match &*self.connector {
            Connector::Proxied(proxy) if Proxy::forwards(&parts.absolute) => {
                Address { origin: &parts.origin, proxy_credentials: proxy.credentials(), ..direct }
            }
            _ => direct,
        }
    }

    fn origin(&self, parts: &UrlParts) -> Arc<OriginPool> {
        let key = (Handle::current().id(), parts.origin.clone());
        let mut origins = self.origins.lock();
        if let Some(known) = origins.get(&key) {
            return known.clone();
        }

        self.start_cleanup.call_once(|| {
            tokio::spawn(close_idle_connections(Arc::downgrade(&self.origins)));
        });
        let may_speak_http2 = self.offers_http2 && parts.absolute.scheme() == Some(&Scheme::HTTPS);
        let origin = Arc::new(OriginPool::new(may_speak_http2));
        origins.insert(key, origin.clone());
        origin
    }
}

/// Closes the connections that have been idle for too long, and forgets unused origins. Ends when the pool is dropped.
async fn close_idle_connections(origins: Weak<Mutex<Origins>>) {
    loop {
        sleep(IDLE_TIMEOUT).await;
        let Some(origins) = origins.upgrade() else { return };
        origins.lock().retain(|_, origin| {
            // Checked first: a request that ends after this check may still return its connection.
            let is_in_use = Arc::strong_count(origin) > 1;
            origin.close_idle();
            is_in_use || origin.has_connections()
        });
    }
}

impl PooledConnection {
    fn new(connection: Box<Http1Connection>, origin: Arc<OriginPool>) -> Self {
        Self { connection: Some(connection), origin }
    }

    async fn send(mut self, request: &Request<'_>, address: Address<'_>) -> Result<Response<Body>, SendFailure> {
        match Http1Connection::send(&mut self, request, address).await {
            Ok(response) => Ok(response.map(|()| Body::Http1(self))),
            Err(error) => Err(SendFailure::Failed(Error::interrupted(&error))),
        }
    }
}

const HAS_CONNECTION: &str = "only `drop` takes the connection";

impl Deref for PooledConnection {
    type Target = Http1Connection;

    fn deref(&self) -> &Http1Connection {
        self.connection.as_ref().expect(HAS_CONNECTION)
    }
}

impl DerefMut for PooledConnection {
    fn deref_mut(&mut self) -> &mut Http1Connection {
        self.connection.as_mut().expect(HAS_CONNECTION)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take_if(|connection| connection.is_reusable()) {
            self.origin.put_http1(connection);
        }
    }
}

#[cfg(test)]
mod tests;
