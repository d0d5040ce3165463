//! Decides which hosts one child may reach, from its template's list and its tenant's egress guard.
//!
//! Both can allow a host by name, but a child connects to an address. So the gateway answers the child's DNS queries,
//! and remembers which addresses it gave for allowed names.

use std::{
    collections::HashSet,
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use toolway_egress::{Allowlist, Error, Reach, Tunnel};
use url::Host;

use crate::servers::sandbox::Owner;

/// Names behind the proxy get addresses from the range that is reserved for benchmarks, and so is never routed.
const FIRST_PLACEHOLDER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const MAX_REMEMBERED: usize = 16_384;
/// Each look-up holds one of the threads that the whole node shares.
const MAX_LOOKUPS: usize = 8;
const MAX_LOGGED: usize = 32;

pub(super) enum Destination {
    Direct,
    /// Through the operator's proxy, which is asked for this host.
    Proxied(Host),
}

pub(super) struct Destinations {
    owner: Owner,
    hosts: Option<Allowlist>,
    lookups: Semaphore,
    /// The addresses that allowed names have resolved to.
    resolved: Mutex<HashSet<IpAddr>>,
    /// The names behind the proxy, in the order of their placeholder addresses.
    proxied: Mutex<Vec<String>>,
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

    /// The addresses to tell the child for a name. There are none if it does not exist, or is closed to the child.
    pub(super) async fn resolve(&self, name: &str) -> Vec<IpAddr> {
        match self.reach_name(name).await {
            Ok(Reach::Direct(addresses)) => {
                let mut resolved = self.resolved.lock();
                if resolved.len() >= MAX_REMEMBERED {
                    resolved.clear();
                }
                resolved.extend(addresses.iter().map(IpAddr::to_canonical));
                addresses
            }
            Ok(Reach::Proxied) => self.placeholder_for(name).into_iter().collect(),
            Err(Error::Denied(_)) => {
                self.log_refusal(name);
                Vec::new()
            }
            Err(_) => Vec::new(),
        }
    }

    /// How the child gets to an address, if it may.
    pub(super) async fn check(&self, destination: SocketAddr) -> Option<Destination> {
        let address = destination.ip().to_canonical();
        if let Some(name) = self.name_behind(address) {
            return Some(Destination::Proxied(Host::Domain(name)));
        }
        if self.resolved.lock().contains(&address) {
            return Some(Destination::Direct);
        }
        let mut found = None;
        if self.hosts.as_ref().is_none_or(|hosts| hosts.has_address(address)) {
            match (self.owner.egress.reach_address(address), address) {
                (Ok(Reach::Direct(_)), _) => return Some(Destination::Direct),
                (Ok(Reach::Proxied), IpAddr::V4(address)) => found = Some(Host::Ipv4(address)),
                (Ok(Reach::Proxied), IpAddr::V6(address)) => found = Some(Host::Ipv6(address)),
                (Err(_), _) => {}
            }
        }
        // The child resolves these names without asking the gateway.
        for name in names_in_hosts_file(address) {
            match self.reach_name(&name).await {
                Ok(Reach::Direct(addresses)) if addresses.contains(&address) => return Some(Destination::Direct),
                Ok(Reach::Proxied) => found = found.or(Some(Host::Domain(name))),
                _ => {}
            }
        }
        if found.is_none() {
            self.log_refusal(&destination.to_string());
        }
        found.map(Destination::Proxied)
    }

    pub(super) async fn tunnel(&self, host: &Host, port: u16) -> Option<Tunnel> {
        let tunnel = {
            // The guard resolves the name again.
            let _turn = self.lookups.acquire().await;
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
            let (tenant, template) = (self.owner.tenant.as_str(), self.owner.template.as_str());
            tracing::warn!(tenant, template, destination, reason, "a template's child was refused a destination");
        }
    }

    /// A name that is not on the list is never looked up, since the query itself could carry data out.
    async fn reach_name(&self, name: &str) -> Result<Reach, Error> {
        if self.hosts.as_ref().is_some_and(|hosts| !hosts.has_name(name)) {
            return Err(Error::Denied(name.to_owned()));
        }
        let _turn = self.lookups.acquire().await;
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

    fn name_behind(&self, placeholder: IpAddr) -> Option<String> {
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
