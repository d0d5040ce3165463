use std::sync::Arc;

use http::{HeaderValue, Uri};
use url::{Position, Url};

use crate::Error;

/// A URL, with the parts of a request that follow from it. Keep one for a URL that gets many requests.
#[derive(Clone)]
pub struct Target {
    pub(crate) url: Url,
    /// An error is told when a request is sent.
    pub(crate) parts: Result<Parts, Error>,
}

#[derive(Clone)]
pub(crate) struct Parts {
    /// What connections are pooled by.
    pub(crate) origin: Arc<str>,
    /// For dialling, and for HTTP/2.
    pub(crate) whole: Uri,
    /// For HTTP/1.
    pub(crate) path: Uri,
    pub(crate) host: HeaderValue,
}

impl Target {
    /// Its URL.
    pub fn url(&self) -> &Url {
        &self.url
    }
}

impl From<Url> for Target {
    fn from(url: Url) -> Self {
        Self { parts: Parts::of(&url).map_err(|error| Error::from_send(&error, true, &url)), url }
    }
}

impl Parts {
    fn of(url: &Url) -> Result<Self, http::Error> {
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let (origin, path) = (format!("{}://{host}", url.scheme()), &url[Position::BeforePath..Position::AfterQuery]);
        let whole: Uri = format!("{origin}{path}").try_into()?;
        let path = whole.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        Ok(Self { origin: origin.into(), whole, path, host: host.try_into()? })
    }
}
