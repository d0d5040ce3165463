//! A cookie jar for one origin. A load balancer with sticky sessions needs its cookies back to find the same replica.

use std::{convert::Infallible, sync::OnceLock};

use cookie_store::CookieStore;
use http::{
    HeaderMap, HeaderValue,
    header::{COOKIE, SET_COOKIE},
};
use parking_lot::Mutex;
use url::{Origin, Url};

use crate::request::Request;

const MAX_COOKIES: usize = 32;
const MAX_SET_COOKIE_BYTES: usize = 4096;
/// The limit for all names and values together. Many servers refuse a header of more than 8 KiB.
const MAX_TOTAL_BYTES: usize = 6 * 1024;

pub(crate) struct CookieJar {
    origin: Origin,
    /// Created when the first cookie arrives, so that requests to a peer that sets no cookies take no lock.
    store: OnceLock<Mutex<CookieStore>>,
}

impl CookieJar {
    pub(crate) fn new(origin: Origin) -> Self {
        Self { origin, store: OnceLock::new() }
    }

    /// Stores the cookies that a response sets. A cookie that would exceed a limit is ignored.
    pub(crate) fn store_from(&self, url: &Url, response: &HeaderMap) {
        if !response.contains_key(SET_COOKIE) || url.origin() != self.origin {
            return;
        }

        let mut store = self.store.get_or_init(Mutex::default).lock();
        let values = response.get_all(SET_COOKIE).iter().filter(|value| value.len() <= MAX_SET_COOKIE_BYTES);
        for value in values.filter_map(|value| value.to_str().ok()).take(MAX_COOKIES) {
            // Add the cookie to a copy, which replaces the store only if it is within the limits.
            let live = store.iter_unexpired().cloned().map(Ok::<_, Infallible>);
            let Ok(mut changed) = CookieStore::from_cookies(live, false);
            if changed.parse(value, url).is_ok() && is_within_limits(&changed) {
                *store = changed;
            }
        }
    }

    /// The `Cookie` header for a request to `url`, if any stored cookie applies. A cookie that the request already has,
    /// such as a credential, wins over a stored one of the same name.
    pub(crate) fn header_for(&self, url: &Url, request: &Request) -> Option<HeaderValue> {
        let store = self.store.get().filter(|_| url.origin() == self.origin)?;
        let own = request.given(&COOKIE).map(HeaderValue::to_str).transpose().ok()?;
        let own: Vec<_> = own.unwrap_or_default().split(';').map(str::trim).filter(|pair| !pair.is_empty()).collect();
        let is_own = |name: &str| own.iter().any(|pair| pair.split('=').next() == Some(name));

        let mut pairs: Vec<_> = own.iter().map(ToString::to_string).collect();
        for (name, value) in store.lock().get_request_values(url).filter(|(name, _)| !is_own(name)) {
            pairs.push(format!("{name}={value}"));
        }

        if pairs.len() == own.len() {
            return None;
        }
        let mut header = HeaderValue::try_from(pairs.join("; ")).ok()?;
        header.set_sensitive(true);
        Some(header)
    }
}

fn is_within_limits(store: &CookieStore) -> bool {
    let bytes: usize = store.iter_unexpired().map(|cookie| cookie.name().len() + cookie.value().len()).sum();
    store.iter_unexpired().count() <= MAX_COOKIES && bytes <= MAX_TOTAL_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOME: &str = "https://mcp.example.com/mcp";

    fn jar_with(cookies: &[&str]) -> CookieJar {
        let home: Url = HOME.parse().unwrap();
        let jar = CookieJar::new(home.origin());
        for cookie in cookies {
            jar.store_from(&home, &HeaderMap::from_iter([(SET_COOKIE, cookie.parse().unwrap())]));
        }
        jar
    }

    fn sent(jar: &CookieJar, url: &str, own: Option<&str>) -> String {
        let own: HeaderMap = own.map(|own| (COOKIE, own.parse().unwrap())).into_iter().collect();
        let (headers, body) = (Vec::from_iter(&own), bytes::Bytes::new());
        let mut request = Request { method: &http::Method::GET, headers: &headers, cookies: None, body: &body };
        request.cookies = jar.header_for(&url.parse().unwrap(), &request);
        let sent = request.for_http2(&http::Uri::default());
        sent.headers().get_all(COOKIE).iter().map(|value| value.to_str().unwrap()).collect()
    }

    #[test]
    fn a_cookie_goes_only_to_its_origin_whatever_its_domain_says() {
        let jar = jar_with(&["route=a%2F+b==; Domain=example.com; Path=/"]);
        assert_eq!(sent(&jar, "https://mcp.example.com/message", None), "route=a%2F+b==");
        for url in ["https://example.com/mcp", "https://mcp.example.com:444/mcp", "http://mcp.example.com/mcp"] {
            assert_eq!(sent(&jar, url, None), "", "{url}");
        }
    }

    #[test]
    fn a_cookie_can_be_replaced_or_deleted() {
        assert_eq!(sent(&jar_with(&["a=1", "b=1", "a=2", "b=; Max-Age=0"]), HOME, None), "a=2");
    }

    #[test]
    fn a_configured_cookie_wins_over_one_of_its_name() {
        assert_eq!(sent(&jar_with(&["login=x", "route=a"]), HOME, Some("login=mine")), "login=mine; route=a");
    }

    #[test]
    fn cookies_over_a_limit_do_not_push_out_earlier_ones() {
        for size in [1, 1000, 5000] {
            let flood: Vec<_> = (0..100).map(|n| format!("c{n}={}", "x".repeat(size))).collect();
            let cookies: Vec<_> = ["route=a"].into_iter().chain(flood.iter().map(String::as_str)).collect();
            let header = sent(&jar_with(&cookies), HOME, None);
            assert!(header.contains("route=a") && header.len() < 8192 && header.split(';').count() <= MAX_COOKIES);
        }
    }
}
