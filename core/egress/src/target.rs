//! A URL, converted once into the forms that requests need.

use std::sync::Arc;

use http::{HeaderValue, Uri};
use url::{Position, Url};

use crate::Error;

/// A URL that has been prepared for sending requests to it. Keep one for a URL that gets many requests.
#[derive(Clone)]
pub struct Target {
    pub(crate) url: Url,
    /// If the URL cannot be converted, the error is kept here and returned when a request is sent.
    pub(crate) parts: Result<UrlParts, Error>,
}

#[derive(Clone)]
pub(crate) struct UrlParts {
    /// Scheme, host and port: the key of the connection pool.
    pub(crate) origin: Arc<str>,
    /// The URL without credentials and fragment: for connecting, for HTTP/2 and for a forwarding proxy.
    pub(crate) absolute: Uri,
    /// The path and query, for an HTTP/1 request line.
    pub(crate) path: String,
    /// The value of the `Host` header.
    pub(crate) host: HeaderValue,
}

impl Target {
    /// The URL that this target was made from.
    pub fn url(&self) -> &Url {
        &self.url
    }
}

impl From<Url> for Target {
    fn from(url: Url) -> Self {
        let parts = UrlParts::new(&url).map_err(|error| Error::before_send(&error, &url));
        Self { url, parts }
    }
}

impl UrlParts {
    fn new(url: &Url) -> Result<Self, http::Error> {
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let path_and_query = &url[Position::BeforePath..Position::AfterQuery];
        let origin = format!("{}://{host}", url.scheme());

        let absolute: Uri = format!("{origin}{path_and_query}").try_into()?;
        let path = absolute.path_and_query().map_or("/", |path| path.as_str()).to_owned();
        Ok(Self { origin: origin.into(), absolute, path, host: host.try_into()? })
    }
}
