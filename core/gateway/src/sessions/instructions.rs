//! The instructions that a server has given on one connection. The catalog decides who is shown them.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use crate::base::sha256_hex;

/// A server's advice to a model on how to use its tools, with credentials masked.
pub(crate) struct Instructions {
    /// `None` if the server has none, or only white space.
    pub(crate) text: Option<String>,
    /// The digest of `text`. Pins store it, so the way it is computed must never change.
    pub(crate) digest: Option<String>,
    pub(crate) read_at: DateTime<Utc>,
}

impl Instructions {
    pub(crate) fn new(text: Option<String>) -> Arc<Self> {
        let text = text.filter(|text| !text.trim().is_empty());
        Arc::new(Self { digest: text.as_deref().map(sha256_hex), text, read_at: Utc::now() })
    }
}
