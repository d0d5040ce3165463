//! Puts a credential where the description's security schemes want it.

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use percent_encoding::utf8_percent_encode;
use url::Url;

use super::style::{COOKIE, Pair, encoded, written};
use crate::security::{KeyPlace, Location, Security, is_same_name};

/// The secrets that go with every request to a service.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Credential {
    /// A bearer token. It is sent as an API key to an operation that takes only that.
    pub token: Option<String>,
    /// Headers. One that has the name of an API key in the query or in a cookie is sent there.
    pub headers: HeaderMap,
    /// A query, which has been encoded.
    pub query: Option<String>,
}

/// A credential, as one operation gets it.
#[derive(Default)]
pub(crate) struct Placed {
    pub(crate) headers: HeaderMap,
    pub(super) query: Vec<Pair>,
    pub(super) cookies: Vec<Pair>,
}

impl Credential {
    pub(crate) fn is_empty(&self) -> bool {
        self.token.is_none() && self.headers.is_empty() && self.query.is_none()
    }

    pub(crate) fn placed(&self, security: &Security) -> Placed {
        let mut placed = Placed::default();
        for (name, value) in &self.headers {
            let keys = security.keys.iter().filter(|key| key.name.eq_ignore_ascii_case(name.as_str()));
            // If one name is a key in several places, the header is enough.
            match keys.min_by_key(|key| key.location != Location::Header) {
                Some(key) => placed.add(key, &String::from_utf8_lossy(value.as_bytes())),
                None => drop(placed.headers.insert(name, value.clone())),
            }
        }
        match (&self.token, &security.token_place) {
            (Some(token), Some(key)) => placed.add(key, token),
            (Some(token), None) => placed.add_header(AUTHORIZATION, &format!("Bearer {token}")),
            (None, _) => {}
        }
        let pairs = form_urlencoded::parse(self.query.as_deref().unwrap_or_default().as_bytes());
        placed.query.extend(pairs.map(|(name, value)| (name.into_owned(), encoded(&value))));
        placed
    }
}

impl Placed {
    fn add(&mut self, key: &KeyPlace, secret: &str) {
        match key.location {
            Location::Query => self.query.push((key.name.clone(), encoded(secret))),
            Location::Cookie => self.cookies.push((key.name.clone(), utf8_percent_encode(secret, COOKIE).to_string())),
            _ => {
                if let Ok(name) = HeaderName::try_from(&key.name) {
                    self.add_header(name, secret);
                }
            }
        }
    }

    fn add_header(&mut self, name: HeaderName, secret: &str) {
        if let Ok(mut value) = HeaderValue::try_from(secret) {
            value.set_sensitive(true);
            self.headers.insert(name, value);
        }
    }

    /// For a URL that was not built from an operation. It may have some of the parameters already.
    pub(crate) fn add_to_query(&self, url: &mut Url) {
        let is_missing = |(name, _): &&Pair| url.query_pairs().all(|(present, _)| present != *name);
        let missing: Vec<_> = self.query.iter().filter(is_missing).cloned().collect();
        if !missing.is_empty() {
            let own = url.query().map(|own| format!("{own}&")).unwrap_or_default();
            url.set_query(Some(&(own + &written(&missing, "&"))));
        }
    }

    /// Whether the credential sets this parameter.
    pub(super) fn sets(&self, location: Location, name: &str) -> bool {
        match location {
            Location::Path => false,
            Location::Query => self.query.iter().any(|(own, _)| is_same_name(own, name)),
            Location::Cookie => self.cookies.iter().any(|(own, _)| is_same_name(own, name)),
            Location::Header => self.headers.keys().any(|own| is_same_name(own.as_str(), name)),
        }
    }
}
