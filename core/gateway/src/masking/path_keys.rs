//! Keeps a key that is part of a URL's path write-only. Hosted servers, proxies and chat webhooks often have such URLs.

use url::Url;

use super::{REDACTED, looks_like_a_key};
use crate::base::{Error, Result};

fn segments(url: &Url) -> impl Iterator<Item = &str> {
    url.path().split('/')
}

/// The segments of the URL's path that look like generated keys.
pub(crate) fn keys(url: &Url) -> impl Iterator<Item = &str> {
    segments(url).filter(|segment| looks_like_a_key(segment))
}

pub(crate) fn has_any(url: &Url) -> bool {
    keys(url).next().is_some()
}

/// The URL as the API shows it: without its query, and with `[redacted]` for each key in its path.
pub(crate) fn shown_url(mut url: Url) -> String {
    let shown: Vec<_> = segments(&url).map(|it| if looks_like_a_key(it) { REDACTED } else { it }).collect();
    url.set_path(&shown.join("/"));
    url.set_query(None);
    url.into()
}

/// Replaces each `[redacted]` in the path of `url` with the key that `stored` has in the same position.
fn restore(url: &mut Url, stored: &Url) {
    let mut stored = segments(stored);
    let restored = segments(url).map(|segment| match stored.next() {
        Some(key) if segment == REDACTED && looks_like_a_key(key) => key,
        _ => segment,
    });
    let path = restored.collect::<Vec<_>>().join("/");
    url.set_path(&path);
}

/// Gives `url` the secrets of `stored` that it leaves out: the query, and the keys in the path. Both must have the same
/// origin.
pub(crate) fn inherit(url: &mut Url, stored: &Url) {
    if url.query().is_none() {
        url.set_query(stored.query());
    }
    restore(url, stored);
}

/// The URL as it is stored. An empty query, with which a request removes the stored one, is dropped.
pub(crate) fn checked(field: &str, mut url: Url) -> Result<Url> {
    check_whole(field, &url)?;
    if url.query() == Some("") {
        url.set_query(None);
    }
    Ok(url)
}

/// Refuses a URL that still has `[redacted]` in its path. That happens when a URL is copied from one of the API's
/// responses to a place where no stored key can be restored.
pub(crate) fn check_whole(field: &str, url: &Url) -> Result<()> {
    if segments(url).any(|segment| segment == REDACTED) {
        return Err(Error::invalid(format!("`{field}` has `{REDACTED}` in place of a key; give the whole URL")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret_url() -> Url {
        "https://example.com/a1b2c3d4e5f6g7h8i9j0k1l2/mcp".parse().unwrap()
    }

    fn redacted_url() -> Url {
        shown_url(secret_url()).parse().unwrap()
    }

    #[test]
    fn a_key_in_the_path_is_not_shown() {
        assert_eq!(shown_url(secret_url()), "https://example.com/[redacted]/mcp");
    }

    #[test]
    fn a_shown_url_gets_its_stored_key_back() {
        let mut url = redacted_url();
        restore(&mut url, &secret_url());
        assert_eq!(url, secret_url());
    }

    #[test]
    fn a_url_that_is_still_redacted_is_refused() {
        assert!(check_whole("url", &redacted_url()).is_err());
    }
}
