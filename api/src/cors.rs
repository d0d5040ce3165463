//! Lets pages of other origins call the API. Tokens travel in a header, so no cookie is ever allowed.

use std::{str::FromStr, time::Duration};

use axum::http::{HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

/// The origins whose pages may call the API: `https://app.example.com, https://*.example.com`, or `*` for all.
#[derive(Clone, Debug, Default)]
pub struct Origins(Vec<String>);

impl FromStr for Origins {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let read = |entry: &str| match url::Url::parse(entry) {
            _ if entry == "*" => Ok(entry.to_owned()),
            Ok(url) if matches!(url.path(), "" | "/") && url.host_str().is_some_and(is_host_pattern) => {
                Ok(format!("{}://{}", url.scheme(), url.authority()))
            }
            _ => Err(format!("`{entry}` is not an origin such as https://app.example.com or https://*.example.com")),
        };
        list.split([',', ' ', '\n'])
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(read)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

fn is_host_pattern(host: &str) -> bool {
    !host.strip_prefix("*.").unwrap_or(host).contains('*')
}

impl Origins {
    pub(crate) fn admit(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        self.0.iter().any(|allowed| match allowed.split_once('*') {
            Some((scheme, domain)) => origin.strip_prefix(scheme).is_some_and(|host| host.ends_with(domain)),
            None => allowed == origin,
        })
    }

    pub(crate) fn layer(self) -> Option<CorsLayer> {
        let layer = CorsLayer::new()
            .allow_methods([Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE])
            // A wildcard would not cover `Authorization`.
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any)
            .max_age(Duration::from_secs(7200));
        (!self.0.is_empty()).then(|| layer.allow_origin(AllowOrigin::predicate(move |origin, _| self.admit(origin))))
    }
}
