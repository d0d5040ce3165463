//! Makes connections, to the addresses that the guard permits.

use std::{error::Error, io, time::Duration};

use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use rustls::ClientConfig;
use tokio::{net::TcpStream, time::timeout};
use tower_service::Service;

use crate::guard::Guard;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream can be silent for hours, so only TCP's probes show that its peer is gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
const PROBES: u32 = 3;
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;
pub(crate) type AnyError = Box<dyn Error + Send + Sync>;

pub(crate) struct Dialler(HttpsConnector<HttpConnector<Guard>>);

impl Dialler {
    pub(crate) fn new(guard: Guard, tls: ClientConfig) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(guard);
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // It is shared among a name's addresses, so that a silent one leaves time for the next.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(PROBE_INTERVAL));
        tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
        tcp.set_keepalive_retries(Some(PROBES));
        #[cfg(target_os = "linux")]
        tcp.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIMEOUT));
        Self((tcp, tls).into())
    }

    /// The look-up, the connection and the TLS handshake share one deadline.
    pub(crate) async fn dial(&self, uri: Uri) -> Result<Socket, AnyError> {
        let dialling = timeout(CONNECT_TIMEOUT, self.0.clone().call(uri));
        dialling.await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
    }
}
