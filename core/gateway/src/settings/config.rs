//! The settings of one node.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use toolway_mcp::{Endpoint, Handler};
use url::Url;

use super::{Templates, demo::Demo};
use crate::{
    base::{Code, Error, Name, Result, Secret},
    cluster::Role,
    vault::MasterKey,
};

/// The settings that a node starts with. No secret has a default.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The connection URL of Postgres.
    pub database_url: Secret,
    /// The operator's bearer token.
    pub admin_token: Secret,
    /// The key that protects all stored secrets.
    pub master_key: MasterKey,
    /// The master key that is being replaced. It is needed until a rotation has finished.
    pub previous_master_key: Option<MasterKey>,
    /// Which kinds of work this node does.
    pub role: Role,
    /// The host and port at which other nodes reach this node's internal port. A worker needs it. A node of the role
    /// `All` that has none shares no session with other nodes.
    pub advertise_url: Option<Url>,
    /// The connection URL of Redis. A single node does not need Redis.
    pub redis_url: Option<Secret>,
    /// Whether requests start traces, using OpenTelemetry's global tracer provider.
    pub traces: bool,
    /// The URL at which browsers reach the gateway. OAuth logins need it.
    pub public_url: Option<Url>,
    /// The URL of the OAuth client's metadata document, if the gateway does not publish that itself.
    pub client_metadata_url: Option<Url>,
    /// The tenant that the operator acts for when a request names none.
    pub default_tenant: Option<Name>,
    /// The options for outgoing connections to servers and providers.
    pub egress: toolway_egress::Options,
    /// The commands that tenants may pick from.
    pub templates: Templates,
    /// Whether the operator may register any command as a server.
    pub allow_commands: bool,
    /// The maximum number of connections to Postgres.
    pub database_connections: u32,
    /// The maximum number of live sessions on this node.
    pub max_sessions: usize,
    /// The most memory that this node's child processes may use together. They are always limited to what is free.
    pub max_children_memory_bytes: Option<u64>,
    /// The most disk space that this node's scratch folders and installs may use together.
    pub max_children_disk_bytes: Option<u64>,
    /// The maximum number of requests and streams in progress on this node.
    pub max_requests: usize,
    /// The maximum number of bytes of request and response bodies that this node buffers. A value below four times
    /// `max_result_bytes` is raised to that.
    pub max_buffered_bytes: usize,
    /// The maximum size of one result from a server.
    pub max_result_bytes: usize,
    /// How long a node that has stopped sending heartbeats keeps its sessions, calls and runs.
    pub lease: Duration,
    /// For each in-process server, the function that starts a session with it.
    pub(crate) builtins: BTreeMap<String, Arc<dyn Fn() -> Endpoint + Send + Sync>>,
}

impl Config {
    /// The default settings, with which a node connects only to public addresses and runs no commands.
    pub fn new(database_url: Secret, admin_token: Secret, master_key: MasterKey) -> Self {
        let config = Self {
            database_url,
            admin_token,
            master_key,
            previous_master_key: None,
            role: Role::All,
            advertise_url: None,
            redis_url: None,
            traces: false,
            public_url: None,
            client_metadata_url: None,
            default_tenant: None,
            egress: toolway_egress::Options::default(),
            templates: Templates::default(),
            allow_commands: false,
            database_connections: 16,
            max_sessions: 2000,
            max_children_memory_bytes: None,
            max_children_disk_bytes: None,
            max_requests: 10_000,
            max_buffered_bytes: 512 << 20,
            max_result_bytes: toolway_mcp::Options::default().max_result_bytes,
            lease: Duration::from_secs(10),
            builtins: BTreeMap::new(),
        };
        config.with_builtin("demo", || Demo)
    }

    /// Adds an in-process server, which tenants register as `{"builtin": name}`. Each session gets a handler
    /// of its own.
    #[must_use]
    pub fn with_builtin<H: Handler>(mut self, name: &str, make: impl Fn() -> H + Send + Sync + 'static) -> Self {
        self.builtins.insert(name.to_owned(), Arc::new(move || Endpoint::in_process(make())));
        self
    }

    /// The URL at which browsers reach one of the gateway's own paths.
    pub(crate) fn public_url(&self, path: &str) -> Result<Url> {
        let Some(base) = &self.public_url else {
            return Err(Error::new(Code::Conflict, "OAuth logins need the operator to set TOOLWAY_PUBLIC_URL"));
        };
        format!("{}{path}", base.as_str().trim_end_matches('/')).parse().map_err(Error::internal)
    }

    /// The issuer of the identity tokens for a tenant's own servers, or with `None` for shared servers.
    pub(crate) fn issuer(&self, tenant: Option<&Name>) -> Result<String> {
        let Some(base) = &self.public_url else {
            return Err(Error::new(
                Code::Conflict,
                "the `auth` type `identity` needs the operator to set TOOLWAY_PUBLIC_URL",
            ));
        };
        let base = base.as_str().trim_end_matches('/');
        Ok(tenant.map_or_else(|| base.to_owned(), |tenant| format!("{base}/t/{tenant}")))
    }

    /// The default settings, with made-up secrets.
    #[cfg(test)]
    pub(crate) fn for_test() -> Self {
        let master_key = format!("{}=", "A".repeat(43)).parse().expect("32 bytes in base64");
        Self::new(String::new().into(), "the operator's token".to_owned().into(), master_key)
    }
}
