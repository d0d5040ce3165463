//! Decides where the browser may be sent at the end of a login.
//!
//! The return URL receives the code that completes the login. If it could be chosen freely, an attacker could forward a
//! login link to a victim and collect the victim's code.

use url::Url;

use crate::{
    base::{Error, Result},
    settings::Config,
};

const MAX_URL_BYTES: usize = 4096;
/// The query parameters in which Toolway reports the outcome.
const OUTCOME_PARAMETERS: [&str; 4] = ["server", "code", "error", "error_description"];

/// Checks the requested URL against the tenant's `return_urls`. The default is the first of those, or else Toolway's
/// own page that shows the code. The console and loopback URLs are always allowed.
pub(super) fn choose(requested: Option<&str>, tenants_urls: &[String], config: &Config) -> Result<Url> {
    let own_page = config.public_url("/oauth/return")?;
    let Some(requested) = requested.or(tenants_urls.first().map(String::as_str)) else { return Ok(own_page) };

    let mut allowed: Vec<Url> = tenants_urls.iter().filter_map(|url| url.parse().ok()).collect();
    allowed.push(config.public_url("/console")?);
    if tenants_urls.is_empty() {
        allowed.push(own_page);
    }

    if requested.len() <= MAX_URL_BYTES
        && let Ok(url) = Url::parse(requested)
        && (is_loopback(&url) || allowed.iter().any(|page| without_query(page) == without_query(&url)))
    {
        return Ok(url);
    }
    Err(Error::invalid(
        "`return_url` must be one of the tenant's `return_urls`, which the operator sets, or on loopback",
    ))
}

fn is_loopback(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https") && matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// Removes the fragment too.
fn without_query(url: &Url) -> Url {
    let mut url = url.clone();
    url.set_query(None);
    url.set_fragment(None);
    url
}

/// Adds the server's name and the login's outcome to the query. Any parameters with those names are removed first.
pub(super) fn with_outcome(mut url: Url, server: &str, outcome: Vec<(&str, String)>) -> Url {
    let pairs = url.query_pairs().into_owned();
    let kept: Vec<_> = pairs.filter(|(name, _)| !OUTCOME_PARAMETERS.contains(&name.as_str())).collect();
    url.query_pairs_mut().clear().extend_pairs(kept).append_pair("server", server).extend_pairs(outcome);
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    const APP: &str = "https://app.test/done";

    fn chosen(requested: Option<&str>) -> Option<String> {
        let mut config = Config::for_test();
        config.public_url = "https://toolway.test".parse().ok();
        choose(requested, &[APP.to_owned()], &config).ok().map(String::from)
    }

    #[test]
    fn the_default_is_the_tenants_first_url() {
        assert_eq!(chosen(None).as_deref(), Some(APP));
    }

    #[test]
    fn an_allowed_page_may_have_any_query() {
        for url in ["https://app.test/done?tab=2", "https://toolway.test/console?a=b", "http://localhost:9/any?a=b"] {
            assert_eq!(chosen(Some(url)).as_deref(), Some(url));
        }
    }

    #[test]
    fn any_other_page_is_refused() {
        for url in ["https://app.test/other", "https://toolway.test/oauth/return", "ftp://localhost/", "done"] {
            assert_eq!(chosen(Some(url)), None, "{url}");
        }
    }

    #[test]
    fn the_outcome_replaces_one_that_was_in_the_url() {
        let url = format!("{APP}?error=old&tab=2").parse().unwrap();
        assert_eq!(with_outcome(url, "crm", vec![("code", "c".into())]).query(), Some("tab=2&server=crm&code=c"));
    }
}
