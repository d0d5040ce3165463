//! Builds the HTTP clients of the client commands, and validates URLs and header values.

use std::fs;

use http::HeaderValue;
use toolway_egress::{Allowlist, Client, Options};
use url::Url;

use super::error::{Exit, Result};
use crate::{home, settings::variable};

/// Builds a client that can reach any URL.
pub(super) fn client() -> Result<Client> {
    build(CaCertificates::Load)
}

/// Builds a client that is used only for this URL's origin. For plain HTTP it skips loading the CA certificates, which
/// would take longer than the call itself.
pub(super) fn client_for(url: &Url) -> Result<Client> {
    build(if url.scheme() == "https" { CaCertificates::Load } else { CaCertificates::Skip })
}

#[derive(PartialEq)]
enum CaCertificates {
    Load,
    /// They are loaded anyway if a proxy is configured.
    Skip,
}

fn build(certificates: CaCertificates) -> Result<Client> {
    let list = |name: &str, text: &str| {
        text.parse::<Allowlist>().map_err(|error| Exit::Configuration.because(format!("{name}: {error}")))
    };

    let mut options = Options::default();
    // The egress guard exists to keep tenants out of an operator's network. Here the network is the user's own, so
    // every address is allowed.
    options.allow = list("", "0.0.0.0/0, ::/0")?;
    if let Some(proxy) = variable("TOOLWAY_EGRESS_PROXY") {
        let invalid = |_| Exit::Configuration.because("TOOLWAY_EGRESS_PROXY is not a URL such as http://proxy:3128");
        options.proxy = Some(proxy.parse().map_err(invalid)?);
        let bypass = variable("TOOLWAY_EGRESS_NO_PROXY").unwrap_or_default();
        options.no_proxy = list("TOOLWAY_EGRESS_NO_PROXY", &bypass)?.union(&Allowlist::loopback());
    }

    options.trust_no_ca = certificates == CaCertificates::Skip && options.proxy.is_none();
    if let Some(file) = home::from_variable("TOOLWAY_EGRESS_CA") {
        options.extra_ca = Some(fs::read(&file).map_err(Exit::Configuration.at(&file))?);
    }
    Client::new(&options).map_err(|error| Exit::Configuration.because(error))
}

/// Parses an HTTP or HTTPS URL that has no credentials. The error does not quote the text, which may contain a secret.
pub(super) fn parse_http_url(text: &str) -> Result<Url, &'static str> {
    match Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        Some(url) if url.username().is_empty() && url.password().is_none() => Ok(url),
        Some(_) => Err("must not hold a user name or password"),
        None => Err("is not a URL that begins with http:// or https://"),
    }
}

pub(super) fn bearer(token: &str) -> Result<HeaderValue, &'static str> {
    header(&format!("Bearer {}", token.trim()))
}

pub(super) fn header(text: &str) -> Result<HeaderValue, &'static str> {
    if text.is_empty() {
        return Err("is empty");
    }
    let mut header = HeaderValue::try_from(text).map_err(|_| "holds a character that a header cannot carry")?;
    header.set_sensitive(true);
    Ok(header)
}
