use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use reqwest::{Certificate, dns, redirect};
use url::{Host, Url};

use crate::{Allowlist, Error, Response, error::root_cause, public::is_public};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Node and uvicorn close a connection that idles for 5 s. A request that crosses their close has an unknown
/// outcome, so we let go first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REDIRECTS: usize = 5;

/// How a [`Client`] reaches the network. By default it dials public addresses only, with the system's CAs.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Destinations that may be dialled although they are not public.
    pub allow: Allowlist,
    /// PEM certificates to trust beside the system's.
    pub extra_ca: Option<Vec<u8>>,
    /// An HTTP proxy. The proxy variables of the environment are never read.
    pub proxy: Option<Url>,
    /// Destinations that are dialled directly although there is a proxy.
    pub no_proxy: Allowlist,
}

/// A guarded HTTP client. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    guard: Arc<Guard>,
    direct: reqwest::Client,
    proxied: Option<(reqwest::Client, Arc<Allowlist>)>,
}

impl Client {
    /// Builds a client with a connection pool of its own.
    ///
    /// # Errors
    /// The certificates or the proxy's URL cannot be used.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let invalid = |error| Error::Options(root_cause(error));
        let roots = match &options.extra_ca {
            Some(pem) => Certificate::from_pem_bundle(pem).map_err(invalid)?,
            None => Vec::new(),
        };
        if options.extra_ca.is_some() && roots.is_empty() {
            return Err(Error::Options("the CA file holds no PEM certificate".into()));
        }
        let guard = Arc::new(Guard(options.allow.clone()));
        let direct = builder(&roots).dns_resolver(Resolver(guard.clone())).build().map_err(invalid)?;
        let proxied = options.proxy.as_ref().map(|url| {
            let client = builder(&roots).proxy(reqwest::Proxy::all(url.clone())?).build()?;
            Ok((client, Arc::new(options.no_proxy.clone())))
        });
        Ok(Self { guard, direct, proxied: proxied.transpose().map_err(invalid)? })
    }

    /// Sends one request and waits for the response's headers. The caller sets the deadline.
    ///
    /// # Errors
    /// The guard refuses the host, or the network fails. An HTTP error status is not an error.
    pub async fn send(&self, method: Method, url: Url, headers: HeaderMap, body: Bytes) -> Result<Response, Error> {
        let client = self.route(&url).await?;
        let mut request = reqwest::Request::new(method, url);
        *request.headers_mut() = headers;
        *request.body_mut() = (!body.is_empty()).then(|| body.into());
        client.execute(request).await.map(Response::new).map_err(Error::from_send)
    }

    /// Picks the direct or the proxied client, and makes the checks that its resolver would not.
    async fn route(&self, url: &Url) -> Result<&reqwest::Client, Error> {
        let literal = match url.host() {
            Some(Host::Ipv4(address)) => IpAddr::from(address),
            Some(Host::Ipv6(address)) => IpAddr::from(address),
            _ => return self.route_name(url.host_str().unwrap_or_default()).await,
        };
        if !self.guard.permits(literal) {
            return Err(Error::Denied(literal.to_string()));
        }
        Ok(match &self.proxied {
            Some((proxied, bypass)) if !bypass.has_address(literal) => proxied,
            _ => &self.direct,
        })
    }

    async fn route_name(&self, name: &str) -> Result<&reqwest::Client, Error> {
        let Some((proxied, bypass)) = self.proxied.as_ref().filter(|(_, bypass)| !bypass.has_name(name)) else {
            return Ok(&self.direct);
        };
        if self.guard.0.has_name(name) {
            return Ok(proxied);
        }
        // The proxy chooses among the name's addresses, so every one of them has to pass.
        let addresses = resolve(name).await?;
        if !addresses.iter().all(|address| self.guard.permits(address.ip())) {
            return Err(Error::Denied(name.to_owned()));
        }
        Ok(if addresses.iter().all(|address| bypass.has_address(address.ip())) { &self.direct } else { proxied })
    }
}

#[expect(clippy::disallowed_methods, reason = "this is the one place that builds a client")]
fn builder(roots: &[Certificate]) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .referer(false)
        .redirect(redirect::Policy::custom(follow_within_origin))
        .tls_certs_merge(roots.iter().cloned())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .user_agent(concat!("toolway/", env!("CARGO_PKG_VERSION")))
}

fn follow_within_origin(attempt: redirect::Attempt) -> redirect::Action {
    let keeps_method = matches!(attempt.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    let same_origin = attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    if keeps_method && same_origin && attempt.previous().len() <= MAX_REDIRECTS {
        attempt.follow()
    } else {
        attempt.stop()
    }
}

struct Guard(Allowlist);

impl Guard {
    fn permits(&self, address: IpAddr) -> bool {
        is_public(address) || self.0.has_address(address)
    }
}

async fn resolve(name: &str) -> Result<Vec<SocketAddr>, Error> {
    Ok(tokio::net::lookup_host((name, 0)).await.map_err(|_| Error::Dns(name.to_owned()))?.collect())
}

/// Hands the connector permitted addresses only, so no second look-up can change what is dialled.
struct Resolver(Arc<Guard>);

impl dns::Resolve for Resolver {
    fn resolve(&self, name: dns::Name) -> dns::Resolving {
        let guard = self.0.clone();
        Box::pin(async move {
            let name = name.as_str();
            let mut addresses = resolve(name).await?;
            addresses.retain(|address| guard.0.has_name(name) || guard.permits(address.ip()));
            if addresses.is_empty() {
                return Err(Error::Denied(name.to_owned()).into());
            }
            Ok(Box::new(addresses.into_iter()) as dns::Addrs)
        })
    }
}
