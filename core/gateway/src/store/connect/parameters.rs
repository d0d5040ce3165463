//! Reads the connection parameters that concern security. Each is either honoured or refused, and never ignored.

use std::{collections::HashMap, env};

use sqlx::postgres::PgSslMode;
use url::Url;

/// Which values of a parameter Toolway can honour.
enum Support {
    Any,
    Only(&'static [&'static str]),
    /// No value is supported. The text tells the operator what to do instead.
    Unsupported(&'static str),
}

use Support::{Any, Only, Unsupported};

const NO_REVOCATION: Support = Unsupported("remove it, and replace the CA if one of its certificates is revoked");
const USE_VERIFY_FULL: Support = Unsupported("remove it, and authenticate the server with `sslmode=verify-full`");

/// Each parameter, with the environment variable that libpq reads when the URL does not have it.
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
    ("sslpassword", "", Unsupported("give `sslkey` a key that is not encrypted")),
    ("require_auth", "PGREQUIREAUTH", USE_VERIFY_FULL),
    ("requirepeer", "PGREQUIREPEER", Unsupported("remove it, and protect the socket's folder")),
    ("service", "PGSERVICE", Unsupported("put the service's settings in the URL")),
    ("hostaddr", "PGHOSTADDR", Any),
    ("requiressl", "PGREQUIRESSL", Any),
];

/// The remaining parameters of libpq, and sqlx's own. sqlx either uses them or logs that it ignores them.
const OTHER_PARAMETERS: &str = "application_name client_encoding connect_timeout dbname fallback_application_name \
    gssdelegation gsslib host keepalives keepalives_count keepalives_idle keepalives_interval krbsrvname \
    load_balance_hosts max_protocol_version min_protocol_version options passfile password port \
    statement-cache-capacity target_session_attrs tcp_user_timeout user";

/// The values of the [`SECURITY_PARAMETERS`] that are set.
pub(super) struct Parameters(HashMap<&'static str, String>);

impl Parameters {
    /// Reads the parameters from the URL and the environment, and leaves in the URL only those that sqlx should read.
    pub(super) fn take_from(url: &mut Url) -> Result<Self, String> {
        let mut values = HashMap::new();
        let mut for_sqlx = Vec::new();
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            // libpq does not decode `+` as a space.
            let escaped = pair.replace('+', "%2B");
            let (name, value) = form_urlencoded::parse(escaped.as_bytes()).next().unwrap_or_default();
            // libpq accepts two older spellings of `sslmode`.
            let (name, value) = match (&*name, &*value) {
                ("ssl", "true") | ("requiressl", "1") => ("sslmode", "require"),
                ("requiressl", _) => ("sslmode", "prefer"),
                other => other,
            };

            let is_other = OTHER_PARAMETERS.split(' ').any(|other| other == name) || name.starts_with("options[");
            match SECURITY_PARAMETERS.iter().find(|(known, ..)| *known == name) {
                Some((known, ..)) => {
                    values.insert(*known, value.to_owned());
                }
                None if is_other => {}
                // An unknown name is refused, because it may be a misspelt `sslmode`.
                None => return Err(format!("`{name}` is not a parameter of a Postgres URL")),
            }
            if is_other || name == "hostaddr" {
                for_sqlx.push(pair);
            }
        }
        let query = for_sqlx.join("&");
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
                Unsupported(hint) if !value.is_empty() => return Err(format!("`{source}` is not supported; {hint}")),
                _ => {
                    values.insert(name, value);
                }
            }
        }
        Ok(Self(values))
    }

    /// A parameter's value. An empty value means the default, and gives `None`.
    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).filter(|value| !value.is_empty()).cloned()
    }

    pub(super) fn is(&self, name: &str, value: &str) -> bool {
        self.0.get(name).is_some_and(|given| given == value)
    }

    pub(super) fn mode(&self) -> Result<PgSslMode, String> {
        let mut given = self.get("sslmode");
        if given.is_none() && self.is("requiressl", "1") {
            given = Some("require".to_owned());
        }

        match (given.as_deref(), self.is("sslrootcert", "system")) {
            (None | Some("verify-full"), true) => Ok(PgSslMode::VerifyFull),
            // Anyone can get a certificate from a public CA, so one proves nothing unless its host name is checked.
            (Some(mode), true) => Err(format!("`sslrootcert=system` needs `sslmode=verify-full`, and not `{mode}`")),
            (mode, false) => mode.unwrap_or("prefer").parse().map_err(|error: sqlx::Error| error.to_string()),
        }
    }
}
