//! Decides whether a host is refused, dialled directly or reached through the proxy, and opens tunnels through that.

use std::net::IpAddr;

use bytes::Bytes;
use http::{
    Request, Uri,
    header::{HOST, PROXY_AUTHORIZATION},
};
use http_body_util::Empty;
use hyper::{client::conn::http1, upgrade::Upgraded};
use hyper_util::{
    client::proxy::matcher::{Intercept, Matcher},
    rt::TokioIo,
};
use rustls::ClientConfig;
use tokio::time::timeout;
use url::{Host, Url};

use crate::{
    Allowlist, Error, Options,
    dial::{AnyError, CONNECT_TIMEOUT, Dialler},
    error::root_cause,
    guard::{Guard, resolve},
};

/// A connection to a host through the proxy.
pub type Tunnel = TokioIo<Upgraded>;

/// How a host that the guard permits is reached.
#[derive(Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "a caller has to handle every way out")]
pub enum Reach {
    /// By connecting to one of these addresses, and to no other that the name has.
    Direct(Vec<IpAddr>),
    /// With [`Gate::tunnel`].
    Proxied,
}

/// Says whether and how a host may be reached.
pub struct Gate {
    pub(crate) guard: Guard,
    proxy: Option<Proxy>,
}

struct Proxy {
    /// Its address and credentials.
    server: Intercept,
    /// Destinations that are dialled directly.
    bypass: Allowlist,
    dialler: Dialler,
}

impl Gate {
    pub(crate) fn new(options: &Options, tls: &ClientConfig) -> Result<Self, Error> {
        let proxy = options.proxy.as_ref().map(|url| Proxy::new(url, options.no_proxy.clone(), tls.clone()));
        Ok(Self { guard: Guard(options.allow.clone().into()), proxy: proxy.transpose()? })
    }

    /// How an IP address is reached.
    ///
    /// # Errors
    /// The guard refuses it.
    pub fn reach_address(&self, address: IpAddr) -> Result<Reach, Error> {
        Ok(if self.proxies_address(address)? { Reach::Proxied } else { Reach::Direct(vec![address]) })
    }

    /// How a host name, given in lower case, is reached.
    ///
    /// # Errors
    /// The name does not resolve, or the guard refuses it.
    pub async fn reach_name(&self, name: &str) -> Result<Reach, Error> {
        if self.proxies_name(name).await? {
            return Ok(Reach::Proxied);
        }
        Ok(Reach::Direct(self.guard.resolve(name).await?.iter().map(|address| address.ip()).collect()))
    }

    /// Asks the proxy for a connection to a host.
    ///
    /// # Errors
    /// The guard refuses the host, the host is not reached through a proxy, or the proxy fails or refuses.
    pub async fn tunnel(&self, host: &Host, port: u16) -> Result<Tunnel, Error> {
        let is_proxied = match host {
            Host::Domain(name) => self.proxies_name(name).await?,
            Host::Ipv4(address) => self.proxies_address((*address).into())?,
            Host::Ipv6(address) => self.proxies_address((*address).into())?,
        };
        let authority = format!("{host}:{port}");
        let failed = |cause: &str| Error::Connect(format!("{authority} through the proxy: {cause}"));
        let (true, Some(proxy)) = (is_proxied, &self.proxy) else {
            return Err(failed("the host is reached directly"));
        };
        let tunnel = timeout(CONNECT_TIMEOUT, proxy.tunnel(&authority)).await.map_err(|_| failed("timed out"))?;
        tunnel.map_err(|error| failed(&root_cause(&*error)))
    }

    /// Refuses an address that the guard does not permit, and otherwise says whether it is behind the proxy.
    pub(crate) fn proxies_address(&self, address: IpAddr) -> Result<bool, Error> {
        if !self.guard.permits(address) {
            return Err(Error::Denied(address.to_string()));
        }
        Ok(self.proxy.as_ref().is_some_and(|proxy| !proxy.bypass.has_address(address)))
    }

    /// Says whether a name is behind the proxy, and checks it if so. Any other name is checked by [`Guard::resolve`].
    pub(crate) async fn proxies_name(&self, name: &str) -> Result<bool, Error> {
        let Some(proxy) = self.proxy.as_ref().filter(|proxy| !proxy.bypass.has_name(name)) else {
            return Ok(false);
        };
        if self.guard.0.has_name(name) {
            return Ok(true);
        }
        // The proxy chooses among the name's addresses, so every one of them has to pass.
        let addresses = resolve(name).await?;
        if !addresses.iter().all(|address| self.guard.permits(address.ip())) {
            return Err(Error::Denied(name.to_owned()));
        }
        Ok(!addresses.iter().all(|address| proxy.bypass.has_address(address.ip())))
    }
}

impl Proxy {
    fn new(url: &Url, bypass: Allowlist, mut tls: ClientConfig) -> Result<Self, Error> {
        // A matcher is how hyper-util reads the credentials in a proxy's URL. This one matches every destination.
        let server = Matcher::builder().all(url.as_str()).build().intercept(&Uri::from_static("https://any"));
        let server = server.ok_or_else(|| Error::Options("the proxy's URL cannot be used".into()))?;
        tls.alpn_protocols = vec![b"http/1.1".into()];
        // The operator has chosen the proxy, so it can be at any address.
        let anywhere: Allowlist = "0.0.0.0/0, ::/0".parse().expect("the list is well formed");
        Ok(Self { server, bypass, dialler: Dialler::new(Guard(anywhere.into()), tls) })
    }

    /// hyper keeps the bytes that arrive together with the proxy's answer, such as a database's greeting.
    async fn tunnel(&self, authority: &str) -> Result<Tunnel, AnyError> {
        let mut request = Request::connect(authority).header(HOST, authority);
        if let Some(credentials) = self.server.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let request = request.body(Empty::<Bytes>::new())?;
        let (mut sender, connection) = http1::handshake(self.dialler.dial(self.server.uri().clone()).await?).await?;
        let exchange = async {
            let response = sender.send_request(request).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            Ok::<_, AnyError>(hyper::upgrade::on(response).await?)
        };
        let (upgraded, ()) = tokio::try_join!(exchange, async { Ok(connection.with_upgrades().await?) })?;
        Ok(TokioIo::new(upgraded))
    }
}
