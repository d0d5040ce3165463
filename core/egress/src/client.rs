//! The HTTP client: chooses the direct or the proxied pool, adds cookies, and follows redirects.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, header::LOCATION};
use url::{Host, Url};

use crate::{
    Allowlist, Budget, EgressPolicy, Error, Reservation, Response, SendTracker, Share, Target,
    connect::Connector,
    cookies::CookieJar,
    pool::Pool,
    request::{Header, Request},
    tls,
};

const MAX_REDIRECTS: usize = 5;
/// How often a request is sent again after an HTTP/2 server has declined it without processing it.
const MAX_RESENDS: usize = 2;

/// How a [`Client`] reaches the network. By default it connects only to public addresses, and trusts the system's CAs.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Destinations that are permitted although they are not public.
    pub allow: Allowlist,
    /// PEM certificates to trust in addition to the system's.
    pub extra_ca: Option<Vec<u8>>,
    /// Trusts no CA at all. Loading the system's CAs takes time, which a short-lived client of plain HTTP can save.
    pub trust_no_ca: bool,
    /// Complete TLS settings, for peers that need their own CAs or a client certificate. `extra_ca` and `trust_no_ca`
    /// are then ignored.
    pub tls: Option<rustls::ClientConfig>,
    /// The URL of an HTTP proxy, with any credentials. `HTTPS_PROXY` and similar environment variables are never read.
    pub proxy: Option<Url>,
    /// Destinations that are connected to directly although there is a proxy.
    pub no_proxy: Allowlist,
}

/// An HTTP client that refuses destinations which its [`Options`] do not permit. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    pools: Arc<Pools>,
    memory: Share,
    cookies: Option<Arc<CookieJar>>,
    max_redirects: usize,
}

/// The connection pools, and the policy that chooses between them.
struct Pools {
    policy: Arc<EgressPolicy>,
    direct: Pool,
    proxied: Option<Pool>,
}

impl Client {
    /// Builds a client with a connection pool of its own.
    ///
    /// # Errors
    /// The certificates or the proxy's URL cannot be used.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let tls = tls::config(options)?;
        let policy = Arc::new(EgressPolicy::new(options, &tls)?);
        let offers_http2 = tls.alpn_protocols.iter().any(|protocol| protocol == b"h2");
        let direct = Pool::new(Connector::direct(policy.guard.clone(), tls), offers_http2);
        let proxied = policy.proxy.clone().map(|proxy| Pool::new(Connector::Proxied(proxy), offers_http2));

        let pools = Arc::new(Pools { policy, direct, proxied });
        Ok(Self { pools, memory: Budget::new(usize::MAX).share(""), cookies: None, max_redirects: MAX_REDIRECTS })
    }

    /// A client that shares these connections, and counts large responses against `memory` while it reads them.
    #[must_use]
    pub fn within(&self, memory: Share) -> Self {
        Self { memory, ..self.clone() }
    }

    /// A client that shares these connections, stores the cookies that the origin of `url` sets, and sends them back to
    /// that origin. It starts with no cookies, and shares them only with its own clones.
    #[must_use]
    pub fn with_cookies(&self, url: &Url) -> Self {
        Self { cookies: Some(Arc::new(CookieJar::new(url.origin()))), ..self.clone() }
    }

    /// A client that shares these connections, and returns every redirect as it is.
    #[must_use]
    pub fn without_redirects(self) -> Self {
        Self { max_redirects: 0, ..self }
    }

    /// This client's guard and proxy, for connections other than its own requests.
    pub fn policy(&self) -> &Arc<EgressPolicy> {
        &self.pools.policy
    }

    /// Starts a reservation on this client's budget, for memory that the caller keeps after reading from a response.
    pub fn reserve(&self) -> Reservation {
        self.memory.reserve()
    }

    /// Sends one request and waits for the response's headers. The caller sets the deadline.
    ///
    /// # Errors
    /// The guard refuses the host, or the network fails. An HTTP error status is not an error.
    pub async fn send(&self, method: Method, url: Url, headers: HeaderMap, body: Bytes) -> Result<Response, Error> {
        self.send_tracked(method, &url.into(), &Vec::from_iter(&headers), &body, &()).await
    }

    /// Like [`Client::send`], but it does not convert the URL or own the headers, and it tells `tracker` when the request
    /// leaves.
    ///
    /// # Errors
    /// The same as for [`Client::send`], or the tracker stops the request.
    pub async fn send_tracked(
        &self,
        method: Method,
        target: &Target,
        headers: &[Header<'_>],
        body: &Bytes,
        tracker: &impl SendTracker,
    ) -> Result<Response, Error> {
        // Redirects stay within the origin, so this choice and its checks hold for them too.
        let pool = self.pools.choose(&target.url).await?;
        let mut redirected: Option<Box<Target>> = None;
        let mut redirects = 0;
        let mut resends = 0;

        loop {
            let target = redirected.as_deref().unwrap_or(target);
            let mut request = Request { method: &method, headers, cookies: None, body };
            request.cookies = self.cookies.as_ref().and_then(|jar| jar.header_for(&target.url, &request));
            let response = match pool.send(target, &request, tracker).await {
                Ok(response) => Response::new(response, self.reserve()),
                Err(Error::Declined(_)) if resends < MAX_RESENDS => {
                    resends += 1;
                    continue;
                }
                Err(error) => return Err(error),
            };

            if let Some(jar) = &self.cookies {
                jar.store_from(&target.url, response.headers());
            }
            match redirect_within_origin(&response, &target.url) {
                Some(url) if redirects < self.max_redirects => {
                    redirects += 1;
                    redirected = Some(Box::new(url.into()));
                }
                _ => return Ok(response),
            }
        }
    }
}

impl Pools {
    /// Chooses the pool for a URL. Fails if the guard refuses a host that the pool's own resolver would never see: an
    /// IP address, or a name behind the proxy.
    async fn choose(&self, url: &Url) -> Result<&Pool, Error> {
        let is_proxied = self.policy.proxies(&url.host().unwrap_or(Host::Domain(""))).await?;
        Ok(match &self.proxied {
            Some(proxied) if is_proxied => proxied,
            _ => &self.direct,
        })
    }
}

/// The URL to go to next, if the response is a redirect that keeps the method, the body and the origin.
fn redirect_within_origin(response: &Response, url: &Url) -> Option<Url> {
    if !matches!(response.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT) {
        return None;
    }
    let target = url.join(response.header(LOCATION)?).ok()?;
    // A `blob:` URL has the origin of the URL inside it but no host, so the origin alone is not enough.
    (target.origin() == url.origin() && target.has_host()).then_some(target)
}
