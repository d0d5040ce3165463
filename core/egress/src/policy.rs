//! Decides whether a host is refused, connected to directly, or reached through the proxy.

use std::{net::IpAddr, sync::Arc};

use rustls::ClientConfig;
use tokio::time::timeout;
use url::Host;

use crate::{
    Allowlist, Error, Options, Tunnel,
    connect::CONNECT_TIMEOUT,
    error::root_cause,
    guard::{Guard, resolve_unchecked},
    proxy::Proxy,
};

/// How to connect to a host that the guard permits.
#[derive(Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "a caller has to handle every route")]
pub enum HostRoute {
    /// Connect to one of these addresses. The name's other addresses are not permitted.
    Direct(Vec<IpAddr>),
    /// Connect with [`EgressPolicy::tunnel`].
    Proxied,
}

/// The policy for outbound connections: which hosts are permitted, and which of them are behind the proxy.
pub struct EgressPolicy {
    pub(crate) guard: Guard,
    pub(crate) proxy: Option<Arc<Proxy>>,
    /// Destinations that are connected to directly although there is a proxy.
    no_proxy: Allowlist,
}

impl EgressPolicy {
    pub(crate) fn new(options: &Options, tls: &ClientConfig) -> Result<Self, Error> {
        let proxy = match &options.proxy {
            Some(url) => Some(Arc::new(Proxy::new(url, tls)?)),
            None => None,
        };
        Ok(Self { guard: Guard::new(options.allow.clone()), proxy, no_proxy: options.no_proxy.clone() })
    }

    /// Decides how to connect to an IP address.
    ///
    /// # Errors
    /// The guard refuses the address.
    pub fn reach_address(&self, address: IpAddr) -> Result<HostRoute, Error> {
        Ok(if self.proxies_address(address)? { HostRoute::Proxied } else { HostRoute::Direct(vec![address]) })
    }

    /// Decides how to connect to a host name, which must be in lower case.
    ///
    /// # Errors
    /// The name does not resolve, or the guard refuses it.
    pub async fn reach_name(&self, name: &str) -> Result<HostRoute, Error> {
        if self.proxies_name(name).await? {
            return Ok(HostRoute::Proxied);
        }
        let addresses = self.guard.resolve(name).await?;
        Ok(HostRoute::Direct(addresses.iter().map(|address| address.ip()).collect()))
    }

    /// Opens a connection to a host through the proxy, with `CONNECT`.
    ///
    /// # Errors
    /// The guard refuses the host, the host is not behind a proxy, or the proxy fails or refuses.
    pub async fn tunnel(&self, host: &Host, port: u16) -> Result<Tunnel, Error> {
        let authority = format!("{host}:{port}");
        let failed = |cause: &str| Error::Connect(format!("{authority} through the proxy: {cause}"));

        let is_proxied = self.proxies(host).await?;
        let proxy = match &self.proxy {
            Some(proxy) if is_proxied => proxy,
            _ => return Err(failed("the host is reached directly")),
        };

        let tunnel = timeout(CONNECT_TIMEOUT, proxy.open_tunnel(&authority)).await.map_err(|_| failed("timed out"))?;
        tunnel.map_err(|error| failed(&root_cause(&*error)))
    }

    /// Whether a host is behind the proxy. Fails if the guard refuses an IP address, or a name that is behind the
    /// proxy.
    ///
    /// A name that is connected to directly is not checked here. [`Guard::resolve`] checks it when the connection is
    /// made.
    pub(crate) async fn proxies(&self, host: &Host<impl AsRef<str>>) -> Result<bool, Error> {
        match host {
            Host::Domain(name) => self.proxies_name(name.as_ref()).await,
            Host::Ipv4(address) => self.proxies_address((*address).into()),
            Host::Ipv6(address) => self.proxies_address((*address).into()),
        }
    }

    fn proxies_address(&self, address: IpAddr) -> Result<bool, Error> {
        if !self.guard.permits_address(address) {
            return Err(Error::Denied(address.to_string()));
        }
        Ok(self.proxy.is_some() && !self.no_proxy.has_address(address))
    }

    async fn proxies_name(&self, name: &str) -> Result<bool, Error> {
        if self.proxy.is_none() || self.no_proxy.has_name(name) {
            return Ok(false);
        }
        if self.guard.permits_name(name) {
            return Ok(true);
        }

        // The proxy chooses among the name's addresses, so the guard has to permit every one of them.
        let addresses = resolve_unchecked(name).await?;
        if !addresses.iter().all(|address| self.guard.permits_address(address.ip())) {
            return Err(Error::Denied(name.to_owned()));
        }
        Ok(!addresses.iter().all(|address| self.no_proxy.has_address(address.ip())))
    }
}
