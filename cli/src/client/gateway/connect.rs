//! Works out the gateway's URL and the headers that identify the caller, from flags, environment variables or a running
//! `toolway dev`.

use clap::Args;
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};

use super::Gateway;
use crate::{
    client::{
        error::{Exit, Result},
        network,
    },
    dev::Running,
    home,
    settings::variable,
};

#[derive(Args, Clone)]
pub(crate) struct Tenant {
    /// The tenant to act for, when the key is the operator's token
    #[arg(long, env = "TOOLWAY_TENANT", global = true, value_name = "NAME")]
    tenant: Option<String>,
}

#[derive(Args)]
pub(crate) struct ActingFlags {
    #[command(flatten)]
    tenant: Tenant,
    /// The end user to act as
    #[arg(long, env = "TOOLWAY_USER", global = true, value_name = "ID")]
    user: Option<String>,
    /// Use separate MCP sessions under this id, such as one per conversation
    #[arg(long, env = "TOOLWAY_SESSION", global = true, value_name = "ID")]
    session: Option<String>,
    /// Attributes of the caller, for toolsets and rules to read: a JSON object
    #[arg(long, env = "TOOLWAY_ATTRIBUTES", global = true, value_name = "JSON")]
    attributes: Option<String>,
}

impl ActingFlags {
    /// Reads these options from the environment only. An installed command cannot take them as flags, because all its
    /// flags belong to its tools.
    pub(crate) fn from_environment() -> Self {
        let read = |name| Some(std::env::var_os(name)?.into_string().unwrap_or_default());
        Self {
            tenant: Tenant { tenant: read("TOOLWAY_TENANT") },
            user: read("TOOLWAY_USER"),
            session: read("TOOLWAY_SESSION"),
            attributes: read("TOOLWAY_ATTRIBUTES"),
        }
    }
}

/// The key to use against `toolway dev` when `TOOLWAY_KEY` is not set.
enum DevKey {
    Tenant,
    Operator,
}

impl Gateway {
    /// Builds a client for commands that use tools. Against `toolway dev` it uses the dev tenant's key, unless another
    /// tenant is named.
    pub(crate) fn find(acting: &ActingFlags) -> Result<Self> {
        let dev_key = if acting.tenant.tenant.is_some() { DevKey::Operator } else { DevKey::Tenant };
        Self::new(acting, dev_key)
    }

    /// Builds a client for management commands. Against `toolway dev` it uses the operator's token, because only the
    /// operator may add tenants and command servers.
    pub(crate) fn to_manage(tenant: &Tenant) -> Result<Self> {
        Self::new(
            &ActingFlags { tenant: tenant.clone(), user: None, session: None, attributes: None },
            DevKey::Operator,
        )
    }

    fn new(acting: &ActingFlags, dev_key: DevKey) -> Result<Self> {
        let invalid = |name: &str, why: &str| Exit::Configuration.because(format_args!("{name} {why}"));
        let (base, key) = match (variable("TOOLWAY_URL"), variable("TOOLWAY_KEY")) {
            (Some(url), Some(key)) => (network::parse_http_url(&url).map_err(|why| invalid("TOOLWAY_URL", why))?, key),
            (Some(_), None) => return Err(invalid("TOOLWAY_KEY", "is not set, and TOOLWAY_URL needs it")),
            (None, key) => {
                let dev = running_dev()?;
                let default_key = match dev_key {
                    DevKey::Tenant => dev.key,
                    DevKey::Operator => variable("TOOLWAY_ADMIN_TOKEN").unwrap_or(dev.admin_token),
                };
                (dev.url, key.unwrap_or(default_key))
            }
        };

        let bearer = network::bearer(&key).map_err(|why| invalid("TOOLWAY_KEY", why))?;
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        let named = [
            ("toolway-tenant", &acting.tenant.tenant),
            ("toolway-user", &acting.user),
            ("toolway-session", &acting.session),
            // JSON has line breaks only between its values, and a header cannot have any.
            ("toolway-attributes", &acting.attributes.as_ref().map(|json| json.replace(['\r', '\n'], " "))),
        ];
        for (header, value) in named {
            // An empty value is an error. Ignoring it would make the request act as someone else.
            let Some(value) = value else { continue };
            let invalid_value = || {
                Exit::Arguments
                    .because(format_args!("{value:?} cannot be the value of --{}", &header["toolway-".len()..]))
            };
            headers.insert(
                header,
                HeaderValue::from_bytes(value.as_bytes()).ok().filter(|it| !it.is_empty()).ok_or_else(invalid_value)?,
            );
        }
        Ok(Self { http: network::client_for(&base)?, base, headers })
    }
}

fn running_dev() -> Result<Running> {
    let folder = home::from_variable("TOOLWAY_DATA_DIR").or_else(|| Some(home::path()?.join(home::DEV)));
    folder.and_then(|folder| Running::in_folder(&folder)).ok_or_else(|| {
        Exit::Configuration.because(
            "there is no gateway to ask: set TOOLWAY_URL and TOOLWAY_KEY, or start `toolway dev`. \
             For one with --data-dir, set TOOLWAY_DATA_DIR",
        )
    })
}
