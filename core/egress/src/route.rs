//! The two ways to a peer, each with a pool of connections. Neither follows a redirect.

use std::{
    io,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, Uri};
use http_body_util::Full;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use reqwest::{Body, redirect, retry};
use rustls::ClientConfig;
use tokio::time::timeout;
use tower_service::Service;
use url::{Position, Url};

use crate::{Error, error::root_cause, guard::Guard};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Node and uvicorn close a connection that idles for 5 s. A request that crosses their close has an unknown
/// outcome, so we let go first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// A stream can be silent for hours, so only TCP's probes show that its peer is gone.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
const PROBES: u32 = 3;
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) enum Route {
    /// On hyper itself, since reqwest copies the headers and parses the URL several times for each request.
    Direct(Box<legacy::Client<Dialler, Full<Bytes>>>),
    Proxied(reqwest::Client),
}

impl Route {
    pub(crate) fn direct(guard: Guard, tls: ClientConfig) -> Self {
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
        #[expect(clippy::disallowed_methods, reason = "its resolver is the guard")]
        let mut client = legacy::Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT);
        Self::Direct(Box::new(client.build(Dialler((tcp, tls).into()))))
    }

    pub(crate) fn proxied(proxy: &Url, tls: ClientConfig) -> Result<Self, Error> {
        let invalid = |error: reqwest::Error| Error::Options(root_cause(&error.without_url()));
        #[expect(clippy::disallowed_methods, reason = "the client checks the host before it takes this route")]
        let client = reqwest::Client::builder()
            .proxy(reqwest::Proxy::all(proxy.clone()).map_err(invalid)?)
            .redirect(redirect::Policy::none())
            .retry(retry::never())
            .tls_backend_preconfigured(tls)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        client.build().map(Self::Proxied).map_err(invalid)
    }

    pub(crate) async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Body>, Error> {
        match self {
            Self::Direct(client) => {
                let (mut request, uri) = (Request::new(Full::new(body)), url[..Position::AfterQuery].parse());
                *request.uri_mut() = uri.map_err(|error| Error::from_send(&error, true, url))?;
                (*request.method_mut(), *request.headers_mut()) = (method, headers);
                let sent = client.request(request).await;
                Ok(sent.map_err(|error| Error::from_send(&error, error.is_connect(), url))?.map(Body::wrap))
            }
            Self::Proxied(client) => {
                let mut request = reqwest::Request::new(method, url.clone());
                *request.headers_mut() = headers;
                *request.body_mut() = (!body.is_empty()).then(|| body.into());
                client.execute(request).await.map(Response::from).map_err(|error| {
                    let is_unsent = error.is_connect() || error.is_builder();
                    Error::from_send(&error.without_url(), is_unsent, url)
                })
            }
        }
    }
}

type Connector = HttpsConnector<HttpConnector<Guard>>;

/// Puts the look-up, the connection and the TLS handshake under one deadline.
#[derive(Clone)]
pub(crate) struct Dialler(Connector);

impl Service<Uri> for Dialler {
    type Response = <Connector as Service<Uri>>::Response;
    type Error = <Connector as Service<Uri>>::Error;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let dialling = timeout(CONNECT_TIMEOUT, self.0.call(uri));
        Box::pin(async { dialling.await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))? })
    }
}
