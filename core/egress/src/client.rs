use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{ACCEPT, ACCEPT_ENCODING, LOCATION, USER_AGENT},
};
use url::{Host, Url};

use crate::{Allowlist, Budget, Claim, Error, Gate, Response, Target, cookies::Jar, route::Route, tls};

const MAX_REDIRECTS: usize = 5;
const MAX_RESENDS: usize = 2;
const AGENT: HeaderValue = HeaderValue::from_static(concat!("toolway/", env!("CARGO_PKG_VERSION")));

/// How a [`Client`] reaches the network. By default it dials public addresses only, with the system's CAs.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Destinations that may be dialled although they are not public.
    pub allow: Allowlist,
    /// PEM certificates to trust beside the system's.
    pub extra_ca: Option<Vec<u8>>,
    /// Trusts no CA at all. That spares a short-lived client of plain HTTP the time that it takes to load them.
    pub without_cas: bool,
    /// Complete TLS settings, for peers that have a trust of their own. `extra_ca` and `without_cas` are then not read.
    pub tls: Option<rustls::ClientConfig>,
    /// An HTTP proxy. The proxy variables of the environment are never read.
    pub proxy: Option<Url>,
    /// Destinations that are dialled directly although there is a proxy.
    pub no_proxy: Allowlist,
}

/// A guarded HTTP client. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    routes: Arc<Routes>,
    budget: Arc<Budget>,
    cookies: Option<Arc<Jar>>,
}

struct Routes {
    gate: Arc<Gate>,
    direct: Route,
    proxied: Option<Route>,
}

impl Client {
    /// Builds a client with a connection pool of its own.
    ///
    /// # Errors
    /// The certificates or the proxy's URL cannot be used.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let tls = tls::config(options)?;
        let gate = Arc::new(Gate::new(options, &tls)?);
        let proxied = options.proxy.as_ref().map(|proxy| Route::proxied(proxy, tls.clone())).transpose()?;
        let routes = Arc::new(Routes { direct: Route::direct(gate.guard.clone(), tls), gate, proxied });
        Ok(Self { routes, budget: Budget::new(usize::MAX), cookies: None })
    }

    /// A client with the same connections, whose long responses take their bytes from `budget` while they are read.
    #[must_use]
    pub fn within(&self, budget: Arc<Budget>) -> Self {
        Self { budget, ..self.clone() }
    }

    /// A client with the same connections, which keeps the cookies that the origin of `url` sets and sends them back there.
    /// It starts with none, and shares them only with its clones.
    #[must_use]
    pub fn with_cookies(&self, url: &Url) -> Self {
        Self { cookies: Some(Arc::new(Jar::new(url.origin()))), ..self.clone() }
    }

    /// Its guard and proxy, for connections that are not its own requests.
    pub fn gate(&self) -> &Arc<Gate> {
        &self.routes.gate
    }

    /// A claim on its budget, for what a reader keeps of a response.
    pub fn claim(&self) -> Claim {
        self.budget.claim()
    }

    /// Sends one request and waits for the response's headers. The caller sets the deadline.
    ///
    /// # Errors
    /// The guard refuses the host, or the network fails. An HTTP error status is not an error.
    pub async fn send(&self, method: Method, url: Url, headers: HeaderMap, body: Bytes) -> Result<Response, Error> {
        self.send_to(method, &url.into(), || headers.clone(), &body).await
    }

    /// As [`Client::send`], with less work for each request. `headers` is called again for each redirect.
    ///
    /// # Errors
    /// As [`Client::send`].
    pub async fn send_to(
        &self,
        method: Method,
        target: &Target,
        headers: impl Fn() -> HeaderMap,
        body: &Bytes,
    ) -> Result<Response, Error> {
        let route = self.routes.choose(&target.url).await?;
        let (mut redirected, mut redirects, mut resends) = (None::<Box<Target>>, 0..MAX_REDIRECTS, 0..MAX_RESENDS);
        loop {
            let (target, mut headers) = (redirected.as_deref().unwrap_or(target), headers());
            headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
            headers.entry(USER_AGENT).or_insert(AGENT);
            // Without this header a server may compress as it likes (RFC 9110, section 12.5.3).
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            if let Some(jar) = &self.cookies {
                jar.add_to(&target.url, &mut headers);
            }
            let sent = route.send(method.clone(), target, headers, body.clone()).await;
            if let (Some(jar), Ok(response)) = (&self.cookies, &sent) {
                jar.keep(&target.url, response.headers());
            }
            match sent.map(|response| Response::new(response, self.claim())) {
                Ok(response) => match redirect_within_origin(&response, &target.url) {
                    Some(url) if redirects.next().is_some() => redirected = Some(Box::new(url.into())),
                    _ => return Ok(response),
                },
                Err(Error::Declined(_)) if resends.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Routes {
    /// Picks the route, and makes the checks that its resolver would not.
    async fn choose(&self, url: &Url) -> Result<&Route, Error> {
        let is_proxied = match url.host() {
            Some(Host::Ipv4(address)) => self.gate.proxies_address(address.into())?,
            Some(Host::Ipv6(address)) => self.gate.proxies_address(address.into())?,
            _ => self.gate.proxies_name(url.host_str().unwrap_or_default()).await?,
        };
        Ok(match &self.proxied {
            Some(proxied) if is_proxied => proxied,
            _ => &self.direct,
        })
    }
}

fn redirect_within_origin(response: &Response, url: &Url) -> Option<Url> {
    if !matches!(response.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
        return None;
    }
    let target = url.join(response.header(LOCATION.as_str())?).ok()?;
    // A `blob:` URL has the origin of the one inside it, and no host.
    (target.origin() == url.origin() && target.has_host()).then_some(target)
}
