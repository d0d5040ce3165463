//! The config file of one server's command. It is mcp2cli's format, with a few more settings.
//!
//! A mistake is reported with its line and column, and a variable that is not set by its name.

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

pub(super) enum Target {
    /// The gateway's server of this name.
    Gateway(String),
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
            None => Target::Direct(Box::new(remote(root.section("server")?, root.section("auth")?)?)),
        };
        let style = style(root.section("cli")?)?;
        gateway.finish();
        root.finish();
        Ok(Self { name, target, style })
    }
}

fn remote(mut server: Section, auth: Section) -> Result<Remote> {
    let url = server.required("url")?;
    let transport = server.parsed("transport", "`streamable_http`, `sse` or `auto`")?.unwrap_or(Transport::Auto);
    let within_limit = |text: &str| {
        let seconds = text.parse::<i64>().ok().filter(|seconds| *seconds <= MAX_TIMEOUT_SECONDS);
        seconds.ok_or_else(|| format!("has to be a whole number up to {MAX_TIMEOUT_SECONDS}, and not `{text}`"))
    };
    let seconds = server.setting("timeout_seconds")?.map(|it| it.read(within_limit)).transpose()?;
    let seconds = seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    server.finish();
    Ok(Remote { url, transport, timeout: Duration::from_secs(seconds.unsigned_abs()), auth: self::auth(auth)? })
}

fn auth(mut section: Section) -> Result<Auth> {
    let known = |kind: &str| {
        let found = ["none", "bearer", "headers", "oauth"].into_iter().find(|known| kind.eq_ignore_ascii_case(known));
        found.ok_or_else(|| format!("has to be `bearer` or `oauth`, or `headers`, and not `{kind}`"))
    };
    let auth = match section.setting("type")?.map(|kind| kind.read(known)).transpose()? {
        Some("bearer") => Auth::Bearer(section.required("token")?),
        Some("headers") => Auth::Headers(headers(section.section("headers")?)?),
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

fn headers(section: Section) -> Result<Vec<(HeaderName, Setting)>> {
    let header = |(name, value): (String, Setting)| {
        Ok((name.parse().map_err(|_| value.mistake("is not a header's name"))?, value))
    };
    section.entries()?.into_iter().filter_map(|(name, value)| Some((name, value?))).map(header).collect()
}

fn style(mut cli: Section) -> Result<Style> {
    // Prose may have a dollar sign in it, and is no reason to refuse a file.
    let description = cli.setting("description")?.map(|it| it.text().unwrap_or(it.written));
    let shows_output_schema = cli.parsed("include_return_schema_in_help", "true or false")?.unwrap_or(true);
    let is_pretty = cli.parsed("pretty_json", "true or false")?.unwrap_or(false);
    cli.finish();
    Ok(Style { description, shows_output_schema, layout: if is_pretty { Layout::Indented } else { Layout::Line } })
}
