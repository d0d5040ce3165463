//! A template's `network` setting.

use serde::Deserialize;
use toml::Value;
use toolway_egress::Allowlist;

const MAX_HOSTS: usize = 256;

/// What a child may connect to.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) enum Network {
    /// No connections at all.
    #[default]
    Off,
    /// The hosts that the tenant's egress guard allows. If the template has a list, a host has to be on that list too.
    Guarded(Option<Allowlist>),
    /// Any host that the node can reach.
    Unguarded,
}

impl TryFrom<Value> for Network {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Boolean(false) => Ok(Self::Off),
            Value::Boolean(true) => Ok(Self::Guarded(None)),
            Value::String(word) if word == "unguarded" => Ok(Self::Unguarded),
            Value::Array(entries) => Ok(Self::Guarded(Some(parse_hosts(&entries)?))),
            _ => Err(r#"`network` must be true, false, "unguarded" or a list such as ["api.example.com"]"#.into()),
        }
    }
}

fn parse_hosts(entries: &[Value]) -> Result<Allowlist, String> {
    if entries.len() > MAX_HOSTS {
        return Err(format!("`network` lists more than {MAX_HOSTS} hosts"));
    }
    let mut hosts = Allowlist::default();
    for entry in entries {
        let host = match entry.as_str().map(str::trim) {
            Some("*") => return Err("`network` cannot list `*`; write `network = true` for every host".into()),
            Some("unguarded") => return Err(r#"write `network = "unguarded"` without the brackets"#.into()),
            Some(host) if host.starts_with('.') => return Err(format!("`network`: write `*{host}` for subdomains")),
            Some(host) if !host.is_empty() && !host.contains(',') => host,
            _ => return Err("each entry of `network` must be a string with one host".into()),
        };
        hosts = hosts.union(&host.parse().map_err(|error| format!("`network`: {error}"))?);
    }
    Ok(hosts)
}
