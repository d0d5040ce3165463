//! The parameters of a connection that concern its security. Each is either honoured or refused, and never ignored.

use std::{collections::HashMap, env};

use sqlx::postgres::PgSslMode;
use url::Url;

/// Which values of a parameter Toolway can honour.
enum Support {
    Any,
    Only(&'static [&'static str]),
    /// None, and this is what to do instead.
    Missing(&'static str),
}

use Support::{Any, Missing, Only};

const NO_REVOCATION: Support = Missing("remove it, and replace the CA if one of its certificates is revoked");
const USE_VERIFY_FULL: Support = Missing("remove it, and authenticate the server with `sslmode=verify-full`");

/// Each parameter, with the variable that libpq reads when the URL does not have it.
const SECURITY_PARAMETERS: [(&str, &str, Support); 20] = [
    ("sslmode", "PGSSLMODE", Only(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"])),
    ("sslrootcert", "PGSSLROOTCERT", Any),
    ("sslcert", "PGSSLCERT", Any),
    ("sslkey", "PGSSLKEY", Any),
    ("sslcertmode", "PGSSLCERTMODE", Only(&["allow", "disable"])),
    ("sslsni", "PGSSLSNI", Only(&["0", "1"])),
    ("sslcompression", "PGSSLCOMPRESSION", Any),
    ("sslnegotiation", "PGSSLNEGOTIATION", Only(&["postgres"])),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", Only(&["", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"])),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Only(&["", "TLSv1.2", "TLSv1.3"])),
    ("channel_binding", "PGCHANNELBINDING", Only(&["disable", "prefer"])),
    ("gssencmode", "PGGSSENCMODE", Only(&["disable", "prefer"])),
    ("sslcrl", "PGSSLCRL", NO_REVOCATION),
    ("sslcrldir", "PGSSLCRLDIR", NO_REVOCATION),
    ("sslpassword", "", Missing("give `sslkey` a key that is not encrypted")),
    ("require_auth", "PGREQUIREAUTH", USE_VERIFY_FULL),
    ("requirepeer", "PGREQUIREPEER", Missing("remove it, and protect the socket's folder")),
    ("service", "PGSERVICE", Missing("put the service's settings in the URL")),
    ("hostaddr", "PGHOSTADDR", Any),
    ("requiressl", "PGREQUIRESSL", Any),
];

/// The other parameters of libpq, and sqlx's own. sqlx reads them, or logs that it ignores them.
const OTHER_PARAMETERS: &str = "application_name client_encoding connect_timeout dbname fallback_application_name \
    gssdelegation gsslib host keepalives keepalives_count keepalives_idle keepalives_interval krbsrvname \
    load_balance_hosts max_protocol_version min_protocol_version options passfile password port \
    statement-cache-capacity target_session_attrs tcp_user_timeout user";

pub(super) struct Parameters(HashMap<&'static str, String>);

impl Parameters {
    /// Reads them from the URL and the environment, and leaves in the URL only what sqlx is to read.
    pub(super) fn take_from(url: &mut Url) -> Result<Self, String> {
        let (mut values, mut left) = (HashMap::new(), Vec::new());
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            // To libpq a `+` is itself, and no space.
            let escaped = pair.replace('+', "%2B");
            let (name, value) = form_urlencoded::parse(escaped.as_bytes()).next().unwrap_or_default();
            // libpq takes two older spellings for `sslmode`.
            let (name, value) = match (&*name, &*value) {
                ("ssl", "true") | ("requiressl", "1") => ("sslmode", "require"),
                ("requiressl", _) => ("sslmode", "prefer"),
                other => other,
            };
            let is_other = OTHER_PARAMETERS.split(' ').any(|other| other == name) || name.starts_with("options[");
            match SECURITY_PARAMETERS.iter().find(|(known, ..)| *known == name) {
                Some((known, ..)) => drop(values.insert(*known, value.to_owned())),
                None if is_other => {}
                // It may be a misspelt `sslmode`.
                None => return Err(format!("`{name}` is not a parameter of a Postgres URL")),
            }
            if is_other || name == "hostaddr" {
                left.push(pair);
            }
        }
        let query = left.join("&");
        url.set_query(Some(&query));

        for (name, variable, support) in &SECURITY_PARAMETERS {
            let source = if values.contains_key(name) { name } else { variable };
            let Some(value) = values.remove(name).or_else(|| env::var(variable).ok()) else { continue };
            match support {
                Only(allowed) if !allowed.contains(&&*value) => {
                    let allowed = allowed.join(", ");
                    let allowed = allowed.trim_start_matches(", ");
                    return Err(format!("`{source}={value}` is not supported; it can be one of {allowed}"));
                }
                Missing(cure) if !value.is_empty() => return Err(format!("`{source}` is not supported; {cure}")),
                _ => drop(values.insert(name, value)),
            }
        }
        Ok(Self(values))
    }

    /// An empty value stands for the default.
    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).filter(|value| !value.is_empty()).cloned()
    }

    pub(super) fn is(&self, name: &str, value: &str) -> bool {
        self.0.get(name).is_some_and(|given| given == value)
    }

    pub(super) fn mode(&self) -> Result<PgSslMode, String> {
        let given = self.get("sslmode").or_else(|| self.is("requiressl", "1").then(|| "require".to_owned()));
        match (given.as_deref(), self.is("sslrootcert", "system")) {
            (None | Some("verify-full"), true) => Ok(PgSslMode::VerifyFull),
            // Anyone can get a certificate from a public CA, so it proves nothing without its host name.
            (Some(mode), true) => Err(format!("`sslrootcert=system` needs `sslmode=verify-full`, and not `{mode}`")),
            (mode, false) => mode.unwrap_or("prefer").parse().map_err(|error: sqlx::Error| error.to_string()),
        }
    }
}
