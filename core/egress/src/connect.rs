//! Opens connections, directly or through the proxy, with TLS where the URL asks for it.

use std::{error::Error, io, sync::Arc, time::Duration};

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use rustls::ClientConfig;
use tokio::time::timeout;
use tower_service::Service;

use crate::{guard::Guard, proxy::Proxy};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// An event stream can be silent for hours, so only TCP keep-alive probes reveal that its peer is gone.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const KEEPALIVE_RETRIES: u32 = 3;
/// How long sent data may stay unacknowledged before the kernel closes the connection.
#[cfg(target_os = "linux")]
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

/// An open connection: plain TCP, TLS, or TLS inside a proxy's tunnel.
pub(crate) type Socket = Box<dyn Io>;

pub(crate) trait Io: Read + Write + Connection + Send + Sync + Unpin {}

impl<T: Read + Write + Connection + Send + Sync + Unpin> Io for T {}

/// How a pool opens its connections.
pub(crate) enum Connector {
    /// Connects to the destination itself. The guard is the DNS resolver, so a name leads only to permitted addresses.
    Direct(HttpsConnector<HttpConnector<Guard>>),
    /// Connects through the proxy. Nothing is checked here: the client asks the policy before it uses this connector.
    Proxied(Arc<Proxy>),
}

impl Connector {
    pub(crate) fn direct(guard: Guard, tls: ClientConfig) -> Self {
        Self::Direct(https_connector(guard, tls))
    }

    /// Opens a connection for requests to `uri`. One deadline covers the DNS look-up, TCP, the proxy's tunnel and TLS.
    pub(crate) async fn connect(&self, uri: Uri) -> Result<Socket, BoxError> {
        let connecting = async {
            match self {
                Self::Direct(connector) => Ok(Box::new(connector.clone().call(uri).await?) as Socket),
                Self::Proxied(proxy) => proxy.connect(uri).await,
            }
        };
        timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
    }
}

/// A connector for `http` and `https` URLs, with the TCP settings that all of our connections have.
pub(crate) fn https_connector<R>(resolver: R, tls: ClientConfig) -> HttpsConnector<HttpConnector<R>> {
    let mut tcp = HttpConnector::new_with_resolver(resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // hyper divides this time among a name's addresses, so an address that never answers leaves time for the next.
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_RETRIES));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(TCP_USER_TIMEOUT));

    HttpsConnector::from((tcp, tls))
}
