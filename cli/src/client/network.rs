//! How client commands reach the network.

use std::fs;

use http::HeaderValue;
use toolway_egress::{Allowlist, Client, Options};
use url::Url;

use super::error::{Exit, Result};
use crate::{home, settings::variable};

/// A client for requests that may go anywhere.
pub(super) fn client() -> Result<Client> {
    build(true)
}

/// A client for this URL's origin alone. For plain HTTP it loads no CAs, which would take longer than a call.
pub(super) fn client_for(url: &Url) -> Result<Client> {
    build(url.scheme() == "https")
}

fn build(needs_tls: bool) -> Result<Client> {
    let list = |name: &str, text: &str| {
        text.parse::<Allowlist>().map_err(|error| Exit::Configuration.because(format!("{name}: {error}")))
    };
    let mut options = Options::default();
    // The guard keeps tenants out of an operator's network. Here the network is the user's own.
    options.allow = list("", "0.0.0.0/0, ::/0")?;
    if let Some(proxy) = variable("TOOLWAY_EGRESS_PROXY") {
        let wrong = |_| Exit::Configuration.because("TOOLWAY_EGRESS_PROXY is not a URL such as http://proxy:3128");
        options.proxy = Some(proxy.parse().map_err(wrong)?);
        let bypass = variable("TOOLWAY_EGRESS_NO_PROXY").unwrap_or_default();
        options.no_proxy = list("TOOLWAY_EGRESS_NO_PROXY", &bypass)?.union(&Allowlist::loopback());
    }
    options.without_cas = !needs_tls && options.proxy.is_none();
    if let Some(file) = home::from_variable("TOOLWAY_EGRESS_CA") {
        options.extra_ca = Some(fs::read(&file).map_err(Exit::Configuration.at(&file))?);
    }
    Client::new(&options).map_err(|error| Exit::Configuration.because(error))
}

/// The error does not quote the text, which may hold a secret.
pub(super) fn web_url(text: &str) -> Result<Url, &'static str> {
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
