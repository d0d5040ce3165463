//! CORS, which lets web pages of other origins call the API. Tokens are sent in a header, so cookies are never allowed.

use std::{str::FromStr, time::Duration};

use axum::http::{HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

/// The origins whose pages may call the API: `https://app.example.com, https://*.example.com`, or `*` for all.
#[derive(Clone, Debug, Default)]
pub struct Origins(Vec<String>);

impl FromStr for Origins {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let entries = list.split([',', ' ', '\n']).map(str::trim).filter(|entry| !entry.is_empty());
        entries.map(parse_origin).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_origin(entry: &str) -> Result<String, String> {
    if entry == "*" {
        return Ok(entry.to_owned());
    }
    match url::Url::parse(entry) {
        Ok(url) if matches!(url.path(), "" | "/") && url.host_str().is_some_and(is_host_pattern) => {
            Ok(format!("{}://{}", url.scheme(), url.authority()))
        }
        _ => Err(format!("`{entry}` is not an origin such as https://app.example.com or https://*.example.com")),
    }
}

fn is_host_pattern(host: &str) -> bool {
    !host.strip_prefix("*.").unwrap_or(host).contains('*')
}

impl Origins {
    pub(crate) fn allows(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        self.0.iter().any(|allowed| match allowed.split_once('*') {
            Some((scheme, domain)) => origin.strip_prefix(scheme).is_some_and(|host| host.ends_with(domain)),
            None => allowed == origin,
        })
    }

    /// Returns the CORS middleware, or `None` if no origin is allowed.
    pub(crate) fn layer(self) -> Option<CorsLayer> {
        if self.0.is_empty() {
            return None;
        }

        let layer = CorsLayer::new()
            .allow_methods([Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE])
            // The requested headers are mirrored, because browsers do not let a wildcard cover `Authorization`.
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any)
            .max_age(Duration::from_secs(7200))
            .allow_origin(AllowOrigin::predicate(move |origin, _| self.allows(origin)));
        Some(layer)
    }
}
