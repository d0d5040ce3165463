use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use toolway_mcp::{Endpoint, Handler};
use url::Url;

use crate::{
    MasterKey, Name, Role, Secret,
    servers::{Demo, Templates},
};

/// How a [`Gateway`](crate::Gateway) is set up. It has no default secrets.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// Where Postgres is.
    pub database_url: Secret,
    /// The operator's bearer token.
    pub admin_token: Secret,
    /// The key that stored secrets depend on.
    pub master_key: MasterKey,
    /// The key before it, for as long as a rotation lasts.
    pub previous_master_key: Option<MasterKey>,
    /// What this node does.
    pub role: Role,
    /// The host and port at which other nodes reach its [internal port](crate::Gateway::accept_internal). A worker
    /// needs one, and a node of the role `All` that has none shares no session.
    pub advertise_url: Option<Url>,
    /// Where Redis is. One node needs none.
    pub redis_url: Option<Secret>,
    /// Whether requests begin traces, with OpenTelemetry's global tracer provider.
    pub traces: bool,
    /// Where browsers reach the gateway. OAuth logins need it.
    pub public_url: Option<Url>,
    /// Where the OAuth client's metadata document is published, if not by the gateway itself.
    pub client_metadata_url: Option<Url>,
    /// The tenant that the operator acts for when a request names none.
    pub default_tenant: Option<Name>,
    /// How servers and providers are reached.
    pub egress: toolway_egress::Options,
    /// The commands that tenants may pick from.
    pub templates: Templates,
    /// Whether the operator may register any command as a server.
    pub allow_commands: bool,
    /// The most connections to Postgres.
    pub database_connections: u32,
    /// The most live sessions on this node.
    pub max_sessions: usize,
    /// The most requests and streams under way on this node.
    pub max_requests: usize,
    /// The most bytes of bodies on their way in or out. It is at least four times `max_result_bytes`.
    pub max_buffered_bytes: usize,
    /// The longest result of a server.
    pub max_result_bytes: usize,
    /// How long a silent node keeps its sessions, calls and runs.
    pub lease: Duration,
    pub(crate) builtins: BTreeMap<String, Arc<dyn Fn() -> Endpoint + Send + Sync>>,
}

impl Config {
    /// The defaults, which reach public addresses only and run no commands.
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
}

/// Why a node cannot start. The text is for the operator, and names the setting to mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(String);

impl StartError {
    pub(crate) fn new(detail: impl fmt::Display) -> Self {
        Self(detail.to_string())
    }
}
