//! Finds the gateway, and says who is asking.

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
    /// The tenant to act for, with the operator's token
    #[arg(long, env = "TOOLWAY_TENANT", global = true, value_name = "NAME")]
    tenant: Option<String>,
}

#[derive(Args)]
pub(crate) struct Acting {
    #[command(flatten)]
    tenant: Tenant,
    /// The end user to act as
    #[arg(long, env = "TOOLWAY_USER", global = true, value_name = "ID")]
    user: Option<String>,
    /// The conversation whose sessions to use
    #[arg(long, env = "TOOLWAY_SESSION", global = true, value_name = "ID")]
    session: Option<String>,
}

impl Acting {
    /// For an installed command, whose flags are all its tools' own.
    pub(crate) fn from_environment() -> Self {
        let [tenant, user, session] = ["TOOLWAY_TENANT", "TOOLWAY_USER", "TOOLWAY_SESSION"]
            .map(|name| Some(std::env::var_os(name)?.into_string().unwrap_or_default()));
        Self { tenant: Tenant { tenant }, user, session }
    }
}

impl Gateway {
    pub(crate) fn find(acting: &Acting) -> Result<Self> {
        Self::with(acting, acting.tenant.tenant.is_some())
    }

    /// At a `dev` instance this acts as the operator, who alone may add tenants and commands.
    pub(crate) fn to_manage(tenant: &Tenant) -> Result<Self> {
        Self::with(&Acting { tenant: tenant.clone(), user: None, session: None }, true)
    }

    fn with(acting: &Acting, needs_operator: bool) -> Result<Self> {
        let wrong = |name: &str, why: &str| Exit::Configuration.because(format_args!("{name} {why}"));
        let (base, key) = match (variable("TOOLWAY_URL"), variable("TOOLWAY_KEY")) {
            (Some(url), Some(key)) => (network::web_url(&url).map_err(|why| wrong("TOOLWAY_URL", why))?, key),
            (Some(_), None) => return Err(wrong("TOOLWAY_KEY", "is not set, and TOOLWAY_URL needs it")),
            (None, key) => {
                let dev = running_dev()?;
                let operator = || variable("TOOLWAY_ADMIN_TOKEN").unwrap_or(dev.admin_token);
                (dev.url, key.or(needs_operator.then(operator)).unwrap_or(dev.key))
            }
        };
        let bearer = network::bearer(&key).map_err(|why| wrong("TOOLWAY_KEY", why))?;
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        let named = [
            ("toolway-tenant", &acting.tenant.tenant),
            ("toolway-user", &acting.user),
            ("toolway-session", &acting.session),
        ];
        for (header, value) in named {
            // To pass over an empty one would be to act as someone else.
            let Some(value) = value else { continue };
            let unfit =
                || Exit::Arguments.because(format_args!("{value:?} cannot be a {}", &header["toolway-".len()..]));
            headers.insert(header, HeaderValue::try_from(value).ok().filter(|it| !it.is_empty()).ok_or_else(unfit)?);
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
