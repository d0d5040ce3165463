//! Lists of networks and host names, which name the exceptions to the guard and to the proxy.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;
use url::Host;

/// Networks and host names, written as a comma-separated list: `10.0.0.0/8, ::1, mcp.internal, *.svc.cluster.local`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Allowlist {
    networks: Vec<IpNet>,
    hosts: Vec<String>,
}

/// An entry of an [`Allowlist`] that cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not an IP address, a CIDR range or a host name (write no scheme and no port)")]
pub struct InvalidAllowlist(String);

impl Allowlist {
    /// The loopback addresses of IPv4 and IPv6.
    pub fn loopback() -> Self {
        "127.0.0.0/8, ::1".parse().expect("the list is well formed")
    }

    /// A list with the entries of both lists.
    #[must_use]
    pub fn union(mut self, other: &Self) -> Self {
        self.networks.extend(&other.networks);
        self.hosts.extend_from_slice(&other.hosts);
        self
    }

    /// Whether an address is in one of the networks.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(&address.to_canonical()))
    }

    /// Whether a name is listed, or is a subdomain of a `*.` entry. The name must be in lower case.
    pub fn has_name(&self, name: &str) -> bool {
        let name = name.trim_end_matches('.');
        self.hosts.iter().any(|host| match host.strip_prefix('*') {
            Some(suffix) => name.ends_with(suffix),
            None => host == name,
        })
    }
}

impl FromStr for Allowlist {
    type Err = InvalidAllowlist;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut list = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            if let Ok(network) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
                list.networks.push(network);
                continue;
            }

            let (wildcard, name) = entry.strip_prefix("*.").map_or(("", entry), |name| ("*.", name));
            match Host::parse(name.trim_end_matches('.')) {
                Ok(Host::Domain(name)) if !name.contains('*') => list.hosts.push(format!("{wildcard}{name}")),
                _ => return Err(InvalidAllowlist(entry.to_owned())),
            }
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::Allowlist;

    #[test]
    fn matches_networks_names_and_subdomains() {
        let list: Allowlist = " 10.0.0.0/8,::1, MCP.internal ,*.svc.local,".parse().unwrap();
        assert!(list.has_address("10.9.9.9".parse().unwrap()));
        assert!(list.has_address("::ffff:10.0.0.1".parse().unwrap()));
        assert!(!list.has_address("11.0.0.1".parse().unwrap()));
        assert!(list.has_name("mcp.internal.") && list.has_name("a.b.svc.local"));
        assert!(!list.has_name("evil-mcp.internal") && !list.has_name("evilsvc.local"));
    }

    #[test]
    fn names_the_entry_that_it_cannot_read() {
        for entry in ["10.0.0.0/33", "http://host", "host:80", "*", "10.0.0"] {
            let error = format!("::1,{entry}").parse::<Allowlist>().unwrap_err();
            assert!(error.to_string().starts_with(&format!("`{entry}`")), "{error}");
        }
    }
}
