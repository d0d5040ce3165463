//! Checks and compares the URLs of an OAuth flow.

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::Error;
use crate::error::excerpt;

pub(super) fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        None => false,
    }
}

/// Parses a URL, if it is safe to send secrets to. Plain HTTP is accepted only for loopback, or if the MCP server
/// itself uses it.
pub(super) fn parse_secure(text: &str, server: &Url) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    let is_private = match url.scheme() {
        "https" => true,
        "http" => server.scheme() == "http" || is_loopback(&url),
        _ => false,
    };
    (is_private && url.username().is_empty() && url.password().is_none()).then_some(url)
}

/// Like [`parse_secure`], but fails with an error that blames the server's metadata.
pub(super) fn require_secure(text: &str, server: &Url) -> Result<Url, Error> {
    let refusal = || Error::Invalid(format!("its metadata names {}, which is not an HTTPS URL", for_display(text)));
    parse_secure(text, server).ok_or_else(refusal)
}

/// Prepares a URL for an error message by removing its query, which may hold a secret.
pub(super) fn for_display(url: &str) -> String {
    excerpt(url.split('?').next().unwrap_or_default())
}

/// The decoded segments of a path, without a final slash.
fn segments(url: &Url) -> Vec<Vec<u8>> {
    url.path().trim_end_matches('/').split('/').map(|segment| percent_decode_str(segment).collect()).collect()
}

/// Whether `resource` is the URL `server` or a parent path of it. This keeps a server from getting another's tokens.
pub(super) fn covers(resource: &Url, server: &Url) -> bool {
    resource.origin() == server.origin() && segments(server).starts_with(&segments(resource))
}

/// Whether two issuer identifiers differ at most by a final slash, the host's case or a default port.
///
/// Such variants have their metadata at the same URL, so one cannot impersonate the other.
pub(super) fn is_same_issuer(one: &str, other: &str) -> bool {
    let normalized = |text: &str| {
        let url = Url::parse(text).ok()?;
        let path = url.path().trim_end_matches('/').to_owned();
        Some((url[..url::Position::BeforePath].to_owned(), path, url[url::Position::AfterPath..].to_owned()))
    };
    normalized(one).is_some_and(|one| Some(one) == normalized(other))
}

/// The resource identifier for a server that publishes none: its URL without the query and the final slash.
pub(super) fn canonical(server: &Url) -> String {
    format!("{}{}", server.origin().ascii_serialization(), server.path().trim_end_matches('/'))
}

/// The URL of `path` on the origin of `base`.
pub(super) fn with_path(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(path);
    url.set_query(None);
    url.set_fragment(None);
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn a_resource_covers_the_paths_at_or_below_it() {
        let server = url("https://a.example/team/mcp?key=1");
        for resource in ["https://A.example", "https://a.example/team/", "https://a.example:443/t%65am/mcp/"] {
            assert!(covers(&url(resource), &server), "{resource}");
        }

        for resource in [
            "https://b.example/team/mcp",
            "https://a.example/te",
            "https://a.example/team%2Fmcp",
            "https://a.example/team/mcp/more",
            "http://a.example/team/mcp",
        ] {
            assert!(!covers(&url(resource), &server), "{resource}");
        }
    }

    #[test]
    fn an_endpoint_is_no_less_safe_than_its_server() {
        let server = url("https://a.example/mcp");
        for endpoint in ["https://b.example/token", "http://localhost/t", "http://id.localhost/t"] {
            assert!(parse_secure(endpoint, &server).is_some(), "{endpoint}");
        }
        for endpoint in ["http://b.example/token", "javascript:alert(1)", "https://user@b.example", "/token"] {
            assert!(parse_secure(endpoint, &server).is_none(), "{endpoint}");
        }
    }

    #[test]
    fn an_issuer_has_only_the_spellings_that_share_its_metadata() {
        for same in ["https://id.example/realm/", "https://ID.example:443/realm"] {
            assert!(is_same_issuer("https://id.example/realm", same), "{same}");
        }

        for other in [
            "https://id.example",
            "https://id.example/Realm",
            "https://id.example/realm/sub",
            "https://id.example/realm?other",
            "https://id.example:8443/realm",
            "https://user@id.example/realm",
            "http://id.example/realm",
            "id.example/realm",
        ] {
            assert!(!is_same_issuer("https://id.example/realm", other), "{other}");
        }
    }
}
