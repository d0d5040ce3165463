//! The settings that `serve` and `dev` share. Each can be given as a flag or as an environment variable.

use std::{
    fs,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::{
    Args, CommandFactory,
    builder::BoolishValueParser,
    error::{ContextKind, ContextValue},
    value_parser,
};
use toolway_api::Origins;
use toolway_egress::Allowlist;
use toolway_gateway::{Config, MasterKey};
use tracing::level_filters::LevelFilter;
use url::Url;

// Secrets are parsed as plain strings and validated later, because clap's errors would print them.
#[derive(Args)]
pub(crate) struct Database {
    /// The URL of Postgres: postgres://user:password@host/database
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub(crate) database_url: Option<String>,
}

impl Database {
    pub(crate) fn url(&self) -> Result<String> {
        required(self.database_url.as_ref(), "DATABASE_URL")
    }
}

#[derive(Args)]
pub(crate) struct MasterKeys {
    /// The key that encrypts stored secrets: 32 bytes in base64
    #[arg(long, env = "TOOLWAY_MASTER_KEY", hide_env_values = true, value_name = "KEY")]
    pub(crate) master_key: Option<String>,
    /// The previous master key, which is needed until `rotate-key` has finished
    #[arg(long, env = "TOOLWAY_PREVIOUS_MASTER_KEY", hide_env_values = true, value_name = "KEY")]
    previous_master_key: Option<String>,
}

impl MasterKeys {
    pub(crate) fn read(&self) -> Result<(MasterKey, Option<MasterKey>)> {
        let parse = |text: String, variable| text.parse().map_err(|error| anyhow!("{variable} {error}"));
        let current = parse(required(self.master_key.as_ref(), "TOOLWAY_MASTER_KEY")?, "TOOLWAY_MASTER_KEY")?;
        let previous = given(self.previous_master_key.as_ref()).map(|text| parse(text, "TOOLWAY_PREVIOUS_MASTER_KEY"));
        Ok((current, previous.transpose()?))
    }
}

#[derive(Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    pub(crate) database: Database,
    /// The operator's bearer token, of 16 characters or more
    #[arg(long, env = "TOOLWAY_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    pub(crate) admin_token: Option<String>,
    #[command(flatten)]
    pub(crate) keys: MasterKeys,
    /// The address to serve on [default: 0.0.0.0:8080; for dev, 127.0.0.1:8080]
    #[arg(long, env = "TOOLWAY_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(crate) listen: Option<SocketAddr>,
    /// The address for other nodes and for /metrics [default: 0.0.0.0:8081; for dev, none]
    #[arg(long, env = "TOOLWAY_INTERNAL_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    pub(crate) internal_listen: Option<SocketAddr>,
    /// The URL at which other nodes reach the internal address [default: that address, unless it is a wildcard]
    #[arg(long, env = "TOOLWAY_ADVERTISE_URL", value_name = "URL")]
    advertise_url: Option<String>,
    /// The URL of Redis: redis://:password@host:6379, or rediss://. A single node does not need Redis
    #[arg(long, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    redis_url: Option<String>,
    /// The URL at which browsers reach the gateway, for OAuth logins [default: the listen address, if it is loopback]
    #[arg(long, env = "TOOLWAY_PUBLIC_URL", value_name = "URL")]
    public_url: Option<String>,
    /// The URL of your public copy of /oauth/client-metadata.json, if authorization servers cannot reach the gateway
    #[arg(long, env = "TOOLWAY_OAUTH_CLIENT_METADATA_URL", value_name = "URL")]
    oauth_client_metadata_url: Option<String>,
    /// The origins whose pages may call the API, such as https://app.example.com and https://*.example.com
    #[arg(long, env = "TOOLWAY_CORS_ORIGINS", value_name = "LIST")]
    cors_origins: Option<Origins>,
    /// CIDR ranges and host names that every tenant may reach although they are not public
    #[arg(long, env = "TOOLWAY_EGRESS_ALLOW", value_name = "LIST")]
    egress_allow: Option<Allowlist>,
    /// A PEM file of CAs to trust beside the system's
    #[arg(long, env = "TOOLWAY_EGRESS_CA", value_name = "FILE")]
    egress_ca: Option<PathBuf>,
    /// An HTTP proxy for requests to MCP servers and model providers
    #[arg(long, env = "TOOLWAY_EGRESS_PROXY", hide_env_values = true, value_name = "URL")]
    egress_proxy: Option<String>,
    /// CIDR ranges and host names that are reached without the proxy
    #[arg(long, env = "TOOLWAY_EGRESS_NO_PROXY", value_name = "LIST")]
    egress_no_proxy: Option<Allowlist>,
    /// A TOML file of the commands that tenants may run
    #[arg(long, env = "TOOLWAY_TEMPLATES", value_name = "FILE")]
    templates: Option<PathBuf>,
    /// Whether the operator may register any command as a server [default: false; for dev, true]
    #[arg(long, env = "TOOLWAY_ALLOW_COMMANDS", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub(crate) allow_commands: Option<bool>,
    /// The maximum number of connections to Postgres
    #[arg(long, env = "TOOLWAY_DATABASE_CONNECTIONS", value_name = "N", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u32).range(2..=1000))]
    database_connections: u32,
    /// The maximum number of live sessions on this node
    #[arg(long, env = "TOOLWAY_MAX_SESSIONS", value_name = "N", default_value_t = 2000)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    max_sessions: u32,
    /// The most memory that this node's stdio servers may use together, if that is less than what is free
    #[arg(long, env = "TOOLWAY_MAX_CHILDREN_MEMORY_BYTES", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(16 << 20..=1 << 50))]
    max_children_memory_bytes: Option<u64>,
    /// The most disk space that this node's scratch folders and installs may use together
    #[arg(long, env = "TOOLWAY_MAX_CHILDREN_DISK_BYTES", value_name = "N")]
    #[arg(value_parser = value_parser!(u64).range(1 << 20..=1 << 50))]
    max_children_disk_bytes: Option<u64>,
    /// The maximum number of concurrent requests and streams on this node
    #[arg(long, env = "TOOLWAY_MAX_REQUESTS", value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(crate) max_requests: u32,
    /// The maximum bytes of bodies, results, journals and lists that callers make this node hold
    #[arg(long, env = "TOOLWAY_MAX_BUFFERED_BYTES", value_name = "N", default_value_t = 512 << 20)]
    #[arg(value_parser = value_parser!(u64).range(32 << 20..=1 << 40))]
    max_buffered_bytes: u64,
    /// The longest result of a server
    #[arg(long, env = "TOOLWAY_MAX_RESULT_BYTES", value_name = "N", default_value_t = 32 << 20)]
    #[arg(value_parser = value_parser!(u32).range(1024..=256 << 20))]
    max_result_bytes: u32,
    /// How long an unresponsive node keeps its sessions, calls and runs before another node takes them over
    #[arg(long, env = "TOOLWAY_LEASE_SECONDS", value_name = "N", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u64).range(1..=600))]
    lease_seconds: u64,
    /// How long the node keeps accepting requests after a stop signal, while /readyz already fails
    #[arg(long, env = "TOOLWAY_DRAIN_DELAY_SECONDS", value_name = "N", default_value_t = 0)]
    drain_delay_seconds: u32,
    /// How long work in progress gets to finish after the drain delay
    #[arg(long, env = "TOOLWAY_SHUTDOWN_SECONDS", value_name = "N", default_value_t = 20)]
    shutdown_seconds: u32,
    /// The minimum level to log: off, error, warn, info or debug [default: info; for dev, warn]
    #[arg(long, env = "TOOLWAY_LOG", value_name = "LEVEL")]
    pub(crate) log: Option<LevelFilter>,
}

/// Resolves a listen address, preferring IPv4.
fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let found = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("expected an address with a port, such as 127.0.0.1:8080")
}

/// Returns the value of a setting, unless it is blank. Deployment tools often set a variable to an empty string when
/// they mean to leave it unset.
pub(crate) fn given(value: Option<&String>) -> Option<String> {
    value.filter(|value| !value.trim().is_empty()).cloned()
}

/// Reads an environment variable. A blank one counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    given(std::env::var(name).ok().as_ref())
}

fn required(value: Option<&String>, variable: &str) -> Result<String> {
    given(value).ok_or_else(|| anyhow!("{variable} is not set"))
}

fn optional_http_url(value: Option<&String>, variable: &str, example: &str) -> Result<Option<Url>> {
    let is_plain = |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none();
    let read = |text: String| Url::parse(&text).ok().filter(is_plain);
    let invalid = || anyhow!("{variable} is not a URL such as {example}");
    given(value).map(|text| read(text).ok_or_else(invalid)).transpose()
}

impl Settings {
    pub(crate) fn api_options(&self) -> toolway_api::Options {
        let mut options = toolway_api::Options::default();
        options.cors_origins = self.cors_origins.clone().unwrap_or_default();
        options
    }

    pub(crate) fn drain_delay(&self) -> Duration {
        Duration::from_secs(self.drain_delay_seconds.into())
    }

    pub(crate) fn grace(&self) -> Duration {
        Duration::from_secs(self.shutdown_seconds.into())
    }

    pub(crate) fn config(&self) -> Result<Config> {
        let secrets = [
            self.database.url(),
            required(self.admin_token.as_ref(), "TOOLWAY_ADMIN_TOKEN"),
            required(self.keys.master_key.as_ref(), "TOOLWAY_MASTER_KEY"),
        ];
        let [Ok(database_url), Ok(admin_token), Ok(_)] = &secrets else {
            let missing: Vec<_> = secrets.iter().filter_map(|it| it.as_ref().err()).map(ToString::to_string).collect();
            return Err(anyhow!("{}. There are no default secrets; `toolway dev` makes its own", missing.join("; ")));
        };

        let (master_key, previous_master_key) = self.keys.read()?;
        let mut config = Config::new(database_url.clone().into(), admin_token.clone().into(), master_key);
        config.previous_master_key = previous_master_key;

        config.advertise_url =
            optional_http_url(self.advertise_url.as_ref(), "TOOLWAY_ADVERTISE_URL", "http://10.0.0.7:8081")?;
        if config.advertise_url.as_ref().is_some_and(|url| url.path() != "/") {
            return Err(anyhow!(
                "TOOLWAY_ADVERTISE_URL cannot have a path, since no HTTP proxy can stand between nodes"
            ));
        }
        config.redis_url = given(self.redis_url.as_ref()).map(Into::into);
        config.public_url =
            optional_http_url(self.public_url.as_ref(), "TOOLWAY_PUBLIC_URL", "https://toolway.example.com")?;
        config.client_metadata_url = optional_http_url(
            self.oauth_client_metadata_url.as_ref(),
            "TOOLWAY_OAUTH_CLIENT_METADATA_URL",
            "https://example.com/client.json",
        )?;

        config.egress.allow = self.egress_allow.clone().unwrap_or_default();
        config.egress.no_proxy = self.egress_no_proxy.clone().unwrap_or_default();
        if let Some(file) = &self.egress_ca {
            config.egress.extra_ca =
                Some(fs::read(file).with_context(|| format!("TOOLWAY_EGRESS_CA: {}", file.display()))?);
        }
        if let Some(proxy) = given(self.egress_proxy.as_ref()) {
            let proxy = Url::parse(&proxy).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            config.egress.proxy = Some(proxy.context("TOOLWAY_EGRESS_PROXY is not a URL such as http://proxy:3128")?);
        }

        if let Some(file) = &self.templates {
            let read = || Ok::<_, anyhow::Error>(fs::read_to_string(file)?.parse()?);
            config.templates = read().with_context(|| format!("TOOLWAY_TEMPLATES: {}", file.display()))?;
        }
        config.allow_commands = self.allow_commands.unwrap_or(false);

        config.database_connections = self.database_connections;
        config.max_sessions = self.max_sessions as usize;
        config.max_children_memory_bytes = self.max_children_memory_bytes;
        config.max_children_disk_bytes = self.max_children_disk_bytes;
        config.max_requests = self.max_requests as usize;
        config.max_buffered_bytes = usize::try_from(self.max_buffered_bytes).unwrap_or(usize::MAX);
        config.max_result_bytes = self.max_result_bytes as usize;
        config.lease = Duration::from_secs(self.lease_seconds);
        Ok(config)
    }
}

/// Prints a clap error and exits. clap names only the flag, even when the bad value came from an environment variable,
/// so this names the variable too.
pub(crate) fn exit_with_usage_error<C: CommandFactory>(error: &clap::Error) -> ! {
    if let Some(ContextValue::String(shown)) = error.get(ContextKind::InvalidArg) {
        let command = C::command();
        let flag = shown.split(' ').next().and_then(|flag| flag.strip_prefix("--"));
        let mut arguments = command.get_subcommands().flat_map(clap::Command::get_arguments);
        let variable = arguments.find(|it| it.get_long() == flag).and_then(clap::Arg::get_env);
        if let Some(variable) = variable.filter(|name| std::env::var_os(name).is_some()) {
            eprintln!("toolway: check {}", variable.display());
        }
    }
    error.exit()
}
