//! Decides which hosts one child may reach, from its template's list and its tenant's egress guard.
//!
//! Both can allow a host by name, but a child connects to an address. So the gateway answers the child's DNS queries,
//! and remembers which addresses it returned for allowed names.

use std::{
    collections::HashSet,
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use toolway_egress::{Allowlist, Error, HostRoute, Tunnel};
use url::Host;

use crate::sandbox::Owner;

/// A name that is reached through the proxy resolves to a placeholder address. These start here, in the range that is
/// reserved for benchmarks and is never routed.
const FIRST_PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The limit on remembered addresses, and on names with a placeholder.
const MAX_REMEMBERED: usize = 16_384;
/// The limit on one child's concurrent DNS lookups. Each occupies a blocking thread that the whole node shares.
const MAX_LOOKUPS: usize = 8;
/// How many different refused destinations are logged for one child.
const MAX_LOGGED: usize = 32;

/// How a child's connection reaches its destination.
pub(super) enum Route {
    Direct,
    /// Through the operator's proxy, which is asked to connect to this host.
    Proxied(Host),
}

pub(super) struct Destinations {
    owner: Owner,
    /// The template's list of hosts, if it has one.
    hosts: Option<Allowlist>,
    lookups: Semaphore,
    /// The addresses that allowed names have resolved to.
    resolved: Mutex<HashSet<IpAddr>>,
    /// The names that are reached through the proxy. A name's index is the offset of its placeholder address.
    proxied: Mutex<Vec<String>>,
    /// The destinations that have been logged, so that each is logged once.
    logged: Mutex<HashSet<String>>,
}

impl Destinations {
    pub(super) fn new(owner: Owner, hosts: Option<Allowlist>) -> Self {
        Self {
            owner,
            hosts,
            lookups: Semaphore::new(MAX_LOOKUPS),
            resolved: Mutex::default(),
            proxied: Mutex::default(),
            logged: Mutex::default(),
        }
    }

    /// The addresses that the child is given for a name. There are none if the name does not exist or is not allowed.
    pub(super) async fn resolve(&self, name: &str) -> Vec<IpAddr> {
        match self.reach_name(name).await {
            Ok(HostRoute::Direct(addresses)) => {
                let mut resolved = self.resolved.lock();
                if resolved.len() >= MAX_REMEMBERED {
                    resolved.clear();
                }
                resolved.extend(addresses.iter().map(IpAddr::to_canonical));
                addresses
            }
            Ok(HostRoute::Proxied) => self.placeholder_for(name).into_iter().collect(),
            Err(Error::Denied(_)) => {
                self.log_refusal(name);
                Vec::new()
            }
            Err(_) => Vec::new(),
        }
    }

    /// The route to an address, or `None` if the child may not connect to it.
    pub(super) async fn check(&self, destination: SocketAddr) -> Option<Route> {
        let address = destination.ip().to_canonical();
        if let Some(name) = self.name_of_placeholder(address) {
            return Some(Route::Proxied(Host::Domain(name)));
        }
        if self.resolved.lock().contains(&address) {
            return Some(Route::Direct);
        }

        let mut proxied_host = None;
        if self.hosts.as_ref().is_none_or(|hosts| hosts.has_address(address)) {
            match (self.owner.egress.reach_address(address), address) {
                (Ok(HostRoute::Direct(_)), _) => return Some(Route::Direct),
                (Ok(HostRoute::Proxied), IpAddr::V4(address)) => proxied_host = Some(Host::Ipv4(address)),
                (Ok(HostRoute::Proxied), IpAddr::V6(address)) => proxied_host = Some(Host::Ipv6(address)),
                (Err(_), _) => {}
            }
        }

        // The child resolves the names in `/etc/hosts` without asking the gateway, so they are not in `resolved`.
        for name in names_in_hosts_file(address) {
            match self.reach_name(&name).await {
                Ok(HostRoute::Direct(addresses)) if addresses.contains(&address) => return Some(Route::Direct),
                Ok(HostRoute::Proxied) => proxied_host = proxied_host.or(Some(Host::Domain(name))),
                _ => {}
            }
        }

        if proxied_host.is_none() {
            self.log_refusal(&destination.to_string());
        }
        proxied_host.map(Route::Proxied)
    }

    /// Connects to a host through the operator's proxy. A failure is logged.
    pub(super) async fn tunnel(&self, host: &Host, port: u16) -> Option<Tunnel> {
        let tunnel = {
            // The egress guard resolves the name again, which counts as a lookup.
            let _permit = self.lookups.acquire().await;
            self.owner.egress.tunnel(host, port).await
        };
        tunnel.inspect_err(|error| self.log(&format!("{host}:{port}"), &error.to_string())).ok()
    }

    pub(super) fn log_refusal(&self, destination: &str) {
        self.log(destination, "the template's `network` or the egress guard does not allow it");
    }

    fn log(&self, destination: &str, reason: &str) {
        let mut logged = self.logged.lock();
        if logged.len() < MAX_LOGGED && logged.insert(destination.to_owned()) {
            let tenant = self.owner.tenant.as_str();
            let template = self.owner.template.as_str();
            tracing::warn!(tenant, template, destination, reason, "a template's child was refused a destination");
        }
    }

    /// Asks the egress guard about a name. A name that is not on the template's list is never looked up, because the
    /// DNS query itself could carry data out.
    async fn reach_name(&self, name: &str) -> Result<HostRoute, Error> {
        if self.hosts.as_ref().is_some_and(|hosts| !hosts.has_name(name)) {
            return Err(Error::Denied(name.to_owned()));
        }
        let _permit = self.lookups.acquire().await;
        self.owner.egress.reach_name(name).await
    }

    fn placeholder_for(&self, name: &str) -> Option<IpAddr> {
        let mut names = self.proxied.lock();
        let index = names.iter().position(|known| known == name).unwrap_or(names.len());
        if index == MAX_REMEMBERED {
            self.log(name, &format!("the child has looked up more than {MAX_REMEMBERED} names"));
            return None;
        }
        if index == names.len() {
            names.push(name.to_owned());
        }
        Some(Ipv4Addr::from_bits(FIRST_PLACEHOLDER.to_bits() + index as u32).into())
    }

    fn name_of_placeholder(&self, placeholder: IpAddr) -> Option<String> {
        let IpAddr::V4(placeholder) = placeholder else { return None };
        let index = placeholder.to_bits().checked_sub(FIRST_PLACEHOLDER.to_bits())?;
        self.proxied.lock().get(index as usize).cloned()
    }
}

fn names_in_hosts_file(address: IpAddr) -> Vec<String> {
    let mut names = Vec::new();
    for line in fs::read_to_string("/etc/hosts").unwrap_or_default().lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if words.next().and_then(|word| word.parse().ok()) == Some(address) {
            names.extend(words.map(str::to_ascii_lowercase));
        }
    }
    names
}
