//! Keeps a key in a URL's path write-only. Hosted servers, proxies and chat webhooks often have such a secret URL.

use url::Url;

use super::scrubber::{REDACTED, looks_like_a_key};
use crate::{Error, Result};

fn segments(url: &Url) -> impl Iterator<Item = &str> {
    url.path().split('/')
}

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

/// Replaces each `[redacted]` with the key that `stored` has in the same place.
pub(crate) fn restore(url: &mut Url, stored: &Url) {
    let mut stored = segments(stored);
    let restored = segments(url).map(|segment| match stored.next() {
        Some(key) if segment == REDACTED && looks_like_a_key(key) => key,
        _ => segment,
    });
    let path = restored.collect::<Vec<_>>().join("/");
    url.set_path(&path);
}

/// Refuses a URL that was copied from an answer, and whose key is not stored for it.
pub(crate) fn check_whole(field: &str, url: &Url) -> Result<()> {
    if segments(url).any(|segment| segment == REDACTED) {
        return Err(Error::invalid(format!("`{field}` has `{REDACTED}` in place of a key; give the whole URL")));
    }
    Ok(())
}
