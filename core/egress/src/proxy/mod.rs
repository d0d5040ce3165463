//! Talks to the operator's HTTP proxy.
//!
//! A request for an `http` URL is sent to the proxy, which forwards it. A request for an `https` URL goes through a
//! `CONNECT` tunnel, so the proxy cannot read it. The [`EgressPolicy`](crate::EgressPolicy) decides which hosts use the
//! proxy.

use bytes::Bytes;
use http::{
    HeaderValue, Request, Uri,
    header::{HOST, PROXY_AUTHORIZATION},
    uri::Scheme,
};
use http_body_util::Empty;
use hyper::{client::conn::http1, upgrade::Upgraded};
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, dns::GaiResolver, proxy::Tunnel as TunnelConnector},
        proxy::matcher::Matcher,
    },
    rt::TokioIo,
};
use rustls::ClientConfig;
use tower_service::Service;
use url::Url;

use crate::{
    Error,
    connect::{BoxError, Socket, https_connector},
};

/// A connection to a host through the proxy.
pub type Tunnel = TokioIo<Upgraded>;

pub(crate) struct Proxy {
    /// The proxy's address, without its credentials.
    uri: Uri,
    /// The value of the `Proxy-Authorization` header.
    credentials: Option<HeaderValue>,
    /// Connects to the proxy itself. It has no guard: the operator chose the proxy, so it may be at a private address.
    to_proxy: HttpsConnector<HttpConnector>,
    /// Connects to the proxy, asks it for a tunnel, and starts TLS with the destination inside that tunnel.
    through_tunnel: HttpsConnector<TunnelConnector<HttpsConnector<HttpConnector>>>,
}

impl Proxy {
    pub(crate) fn new(url: &Url, tls: &ClientConfig) -> Result<Self, Error> {
        // hyper-util reads the credentials in a proxy's URL only through a matcher. This one matches every destination.
        let matcher = Matcher::builder().all(url.as_str()).build();
        let Some(parsed) = matcher.intercept(&Uri::from_static("https://any")) else {
            return Err(Error::Options("the proxy's URL cannot be used".into()));
        };
        let uri = parsed.uri().clone();
        let credentials = parsed.basic_auth().cloned();

        let mut tls_to_proxy = tls.clone();
        tls_to_proxy.alpn_protocols = vec![b"http/1.1".into()];
        let to_proxy = https_connector(GaiResolver::new(), tls_to_proxy);

        let mut tunnel = TunnelConnector::new(uri.clone(), to_proxy.clone());
        if let Some(credentials) = &credentials {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let through_tunnel = HttpsConnector::from((tunnel, tls.clone()));

        Ok(Self { uri, credentials, to_proxy, through_tunnel })
    }

    /// Whether the proxy reads and forwards the requests for `destination`. Otherwise they go through a tunnel.
    pub(crate) fn forwards(destination: &Uri) -> bool {
        destination.scheme() == Some(&Scheme::HTTP)
    }

    /// Opens a connection that carries HTTP requests to `destination`.
    pub(crate) async fn connect(&self, destination: Uri) -> Result<Socket, BoxError> {
        if Self::forwards(&destination) {
            Ok(Box::new(self.to_proxy.clone().call(self.uri.clone()).await?))
        } else {
            Ok(Box::new(self.through_tunnel.clone().call(destination).await?))
        }
    }

    /// The `Proxy-Authorization` for a request that the proxy reads. Never send it inside a tunnel, where the destination
    /// would see it.
    pub(crate) fn credentials(&self) -> Option<&HeaderValue> {
        self.credentials.as_ref()
    }

    /// Opens a tunnel to `host:port` for any protocol.
    ///
    /// In some protocols the server speaks first, as a database does with its greeting, and those bytes can arrive
    /// together with the proxy's answer. hyper's upgrade keeps them. [`TunnelConnector`] does not, so it suits only
    /// TLS.
    pub(crate) async fn open_tunnel(&self, authority: &str) -> Result<Tunnel, BoxError> {
        let mut request = Request::connect(authority).header(HOST, authority).body(Empty::<Bytes>::new())?;
        request.headers_mut().extend(self.credentials().map(|credentials| (PROXY_AUTHORIZATION, credentials.clone())));

        let socket = self.to_proxy.clone().call(self.uri.clone()).await?;
        let (mut sender, connection) = http1::handshake(socket).await?;
        let exchange = async {
            let response = sender.send_request(request).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            Ok::<_, BoxError>(hyper::upgrade::on(response).await?)
        };
        let drive_connection = async { Ok(connection.with_upgrades().await?) };

        let (upgraded, ()) = tokio::try_join!(exchange, drive_connection)?;
        Ok(TokioIo::new(upgraded))
    }
}

#[cfg(test)]
mod tests;
