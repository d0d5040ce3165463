//! Reads what an operation's successful responses mean for its requests and results.

use http::{
    HeaderName, HeaderValue,
    header::{ETAG, LINK, LOCATION, RETRY_AFTER},
};

use crate::{
    document::{Defect, Document, Object},
    media::{self, MediaKind},
};

const MAX_SHOWN_HEADERS: usize = 32;
/// Headers that can carry a session or a token.
const NEVER_SHOWN: [&str; 4] = ["cookie", "auth", "session", "secret"];

pub(crate) struct Responses {
    /// The `Accept` header, which prefers the type that is easiest to read.
    pub(crate) accept: HeaderValue,
    /// The headers that a result shows: those that a caller needs in order to go on, and those that are described.
    pub(crate) shown_headers: Vec<HeaderName>,
}

impl Default for Responses {
    fn default() -> Self {
        let accept = HeaderValue::from_static("application/json, */*;q=0.8");
        Self { accept, shown_headers: vec![LOCATION, LINK, ETAG, RETRY_AFTER] }
    }
}

impl Responses {
    pub(super) fn read(document: &Document, operation: &Object) -> Result<Self, Defect> {
        let mut responses = Self::default();
        let mut offered = document.texts(operation.get("produces").or(document.root.get("produces")))?;
        for (_, response) in document.object(operation.get("responses"))?.0.iter().filter(|it| it.0.starts_with('2')) {
            let response = document.resolved(response)?;
            offered.extend(document.object(response.get("content"))?.0.into_keys());
            document.object(response.get("headers"))?.0.keys().for_each(|name| responses.show(name));
        }

        let offered =
            offered.iter().filter_map(|text| media::parse(text)).filter(|it| MediaKind::of(it) != MediaKind::Any);
        let best = offered.min_by_key(|it| (MediaKind::of(it), it.essence_str() != "application/json"));
        if let Some(accept) = best.and_then(|best| format!("{best}, */*;q=0.8").try_into().ok()) {
            responses.accept = accept;
        }
        Ok(responses)
    }

    fn show(&mut self, name: &str) {
        if let Ok(name) = HeaderName::try_from(name)
            && name.as_str().len() <= 100
            && self.shown_headers.len() < MAX_SHOWN_HEADERS
            && !self.shown_headers.contains(&name)
            && !name.as_str().split('-').any(|word| word != "author" && NEVER_SHOWN.iter().any(|it| word.contains(it)))
        {
            self.shown_headers.push(name);
        }
    }
}
