//! The config file of a command that talks to one server. The format is mcp2cli's, with a few more settings.
//!
//! An error in the file is reported with its line and column, and an unset variable with its name.

mod document;
pub(super) mod foreign;
mod section;
pub(super) mod variables;

use std::{path::Path, str::FromStr, time::Duration};

use http::HeaderName;

use self::section::Section;
pub(super) use self::{document::Document, section::Setting};
use super::{error::Result, terminal::Layout, tools::Style};

const DEFAULT_TIMEOUT_SECONDS: i64 = 30;
pub(super) const MAX_TIMEOUT_SECONDS: i64 = 3600;

pub(super) struct Config {
    pub(super) name: String,
    pub(super) target: Target,
    pub(super) style: Style,
}

/// The server that the command talks to.
pub(super) enum Target {
    /// The server of this name, reached through the gateway.
    Gateway(String),
    /// A server that is reached at its own URL, without a gateway.
    Direct(Box<Remote>),
}

pub(super) struct Remote {
    pub(super) url: Setting,
    pub(super) transport: Transport,
    pub(super) timeout: Duration,
    pub(super) auth: Auth,
}

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Auto,
    StreamableHttp,
    Sse,
}

pub(super) enum Auth {
    None,
    Bearer(Setting),
    Headers(Vec<(HeaderName, Setting)>),
    Oauth(Box<OauthClient>),
}

#[derive(Clone)]
pub(super) struct OauthClient {
    pub(super) id: Option<Setting>,
    pub(super) secret: Option<Setting>,
    pub(super) scopes: Vec<String>,
    pub(super) callback_port: u16,
    pub(super) authorization_endpoint: Option<Setting>,
    pub(super) token_endpoint: Option<Setting>,
    pub(super) revocation_endpoint: Option<Setting>,
    pub(super) authorization_params: Vec<(String, Option<Setting>)>,
}

impl FromStr for Transport {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.to_ascii_lowercase().replace(['-', '_'], "").as_str() {
            "auto" => Ok(Self::Auto),
            "streamablehttp" | "http" => Ok(Self::StreamableHttp),
            "sse" => Ok(Self::Sse),
            _ => Err(()),
        }
    }
}

impl Config {
    pub(super) fn load(path: &Path) -> Result<Self> {
        Self::read(&foreign::document(path, None)?)
    }

    pub(super) fn read(document: &Document) -> Result<Self> {
        let mut root = Section::new(document, String::new(), document.root()?);
        let name = root.setting("name")?.map(|name| name.written).unwrap_or_default();

        let mut gateway = root.section("gateway")?;
        let target = match gateway.setting("server")? {
            Some(server) => Target::Gateway(server.text()?),
            None => Target::Direct(Box::new(read_remote(root.section("server")?, root.section("auth")?)?)),
        };
        let style = read_style(root.section("cli")?)?;

        gateway.finish();
        root.finish();
        Ok(Self { name, target, style })
    }
}

fn read_remote(mut server: Section, auth: Section) -> Result<Remote> {
    let url = server.required("url")?;
    let transport = server.parsed("transport", "`streamable_http`, `sse` or `auto`")?.unwrap_or(Transport::Auto);

    let within_limit = |text: &str| {
        let seconds = text.parse::<i64>().ok().filter(|seconds| *seconds <= MAX_TIMEOUT_SECONDS);
        seconds.ok_or_else(|| format!("has to be a whole number up to {MAX_TIMEOUT_SECONDS}, and not `{text}`"))
    };
    let seconds = server.setting("timeout_seconds")?.map(|it| it.read(within_limit)).transpose()?;
    let seconds = seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);

    server.finish();
    Ok(Remote { url, transport, timeout: Duration::from_secs(seconds.unsigned_abs()), auth: read_auth(auth)? })
}

fn read_auth(mut section: Section) -> Result<Auth> {
    let known = |kind: &str| {
        let found = ["none", "bearer", "headers", "oauth"].into_iter().find(|known| kind.eq_ignore_ascii_case(known));
        found.ok_or_else(|| format!("has to be `bearer` or `oauth`, or `headers`, and not `{kind}`"))
    };
    let auth = match section.setting("type")?.map(|kind| kind.read(known)).transpose()? {
        Some("bearer") => Auth::Bearer(section.required("token")?),
        Some("headers") => Auth::Headers(read_headers(section.section("headers")?)?),
        Some("oauth") => Auth::Oauth(Box::new(OauthClient {
            id: section.setting("client_id")?,
            secret: section.setting("client_secret")?,
            scopes: section.list("scopes")?,
            callback_port: section.parsed("callback_port", "a port")?.unwrap_or_default(),
            authorization_endpoint: section.setting("authorization_endpoint")?,
            token_endpoint: section.setting("token_endpoint")?,
            revocation_endpoint: section.setting("revocation_endpoint")?,
            authorization_params: section.section("authorization_params")?.entries()?,
        })),
        _ => Auth::None,
    };
    section.finish();
    Ok(auth)
}

fn read_headers(section: Section) -> Result<Vec<(HeaderName, Setting)>> {
    let mut headers = Vec::new();
    for (name, value) in section.entries()? {
        let Some(mut value) = value else { continue };
        let name: HeaderName = name.parse().map_err(|_| value.error("is not a header's name"))?;
        value.is_authorization = name.as_str().ends_with("authorization");
        headers.push((name, value));
    }
    Ok(headers)
}

fn read_style(mut cli: Section) -> Result<Style> {
    // A description may contain a dollar sign. If it cannot be expanded, it is used as it is written.
    let description = cli.setting("description")?.map(|it| it.text().unwrap_or(it.written));
    let shows_output_schema = cli.parsed("include_return_schema_in_help", "true or false")?.unwrap_or(true);
    let is_pretty = cli.parsed("pretty_json", "true or false")?.unwrap_or(false);
    cli.finish();
    Ok(Style { description, shows_output_schema, layout: if is_pretty { Layout::Indented } else { Layout::Line } })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::error::Exit, *};

    /// Expands to nothing.
    const EMPTY: &str = "${TOOLWAY_TEST_NEVER_SET:-}";

    /// The value that would be sent for a header of another client's config file.
    fn sent(name: &str, written: &str) -> Result<String> {
        // The second header keeps `Bearer …` from being translated to `auth.token`.
        let server = json!({"url": "https://example.com/mcp", "headers": {name: written, "X-Team": "a"}});
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json!({"mcpServers": {"web": server}}).to_string()).unwrap();

        let Target::Direct(remote) = Config::load(file.path()).unwrap().target else { panic!("it has no URL") };
        let Auth::Headers(headers) = remote.auth else { panic!("it has no headers") };
        let (_, setting) = headers.iter().find(|(header, _)| header == name).unwrap();
        setting.read(|text| Ok::<_, &str>(text.to_owned()))
    }

    #[test]
    fn an_empty_credential_is_refused_after_any_scheme() {
        for name in ["Authorization", "Proxy-Authorization"] {
            for scheme in ["Basic", "Bearer", "Sentry-Bearer"] {
                let error = sent(name, &format!("{scheme} {EMPTY}")).unwrap_err();
                assert_eq!(error.exit, Exit::Configuration);
                assert!(error.message.ends_with(&format!("{name}` is empty after its scheme")), "{error}");
            }
        }
    }

    #[test]
    fn a_header_that_lacks_no_credential_is_sent() {
        assert_eq!(sent("Authorization", "Basic ${TOOLWAY_TEST_NEVER_SET:-abc}").unwrap(), "Basic abc");
        assert_eq!(sent("Authorization", "${TOOLWAY_TEST_NEVER_SET:-Basic abc}").unwrap(), "Basic abc");
        assert_eq!(sent("Authorization", "key-without-scheme").unwrap(), "key-without-scheme");
        assert_eq!(sent("User-Agent", &format!("app {EMPTY}")).unwrap(), "app");
    }
}
