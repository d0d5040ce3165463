//! The two ways to a peer, each with a pool of connections. Neither follows a redirect.

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::Full;
use reqwest::{redirect, retry};
use rustls::ClientConfig;
use url::Url;

use crate::{
    Error, Target,
    body::Body,
    dial::{CONNECT_TIMEOUT, Dialler},
    error::root_cause,
    guard::Guard,
    pool::{IDLE_TIMEOUT, Pool},
};

pub(crate) enum Route {
    Direct(Box<Pool>),
    Proxied(reqwest::Client),
}

impl Route {
    pub(crate) fn direct(guard: Guard, tls: ClientConfig) -> Self {
        Self::Direct(Box::new(Pool::new(Dialler::new(guard, tls))))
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
        target: &Target,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Body>, Error> {
        let url = &target.url;
        match self {
            Self::Direct(pool) => {
                let mut request = Request::new(Full::new(body));
                (*request.method_mut(), *request.headers_mut()) = (method, headers);
                pool.send(url, target.parts.as_ref().map_err(Error::clone)?, request).await
            }
            Self::Proxied(client) => {
                let mut request = reqwest::Request::new(method, url.clone());
                *request.headers_mut() = headers;
                *request.body_mut() = (!body.is_empty()).then(|| body.into());
                let sent = Box::pin(client.execute(request)).await;
                sent.map(|response| Response::from(response).map(Body::Proxied)).map_err(|error| {
                    let is_unsent = error.is_connect() || error.is_builder();
                    Error::from_send(&error.without_url(), is_unsent, url)
                })
            }
        }
    }
}
