//! Names and labels that people choose.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize};

use super::{Error, Result, postgres_text};

/// The name of a tenant, server or provider: `[A-Za-z0-9][A-Za-z0-9_-]{0,63}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Name(Arc<str>);

impl Name {
    pub(crate) const MAX_LENGTH: usize = 64;

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of the row that owns what the operator shares. It is not a valid name, so no request can use it.
    pub(crate) fn shared() -> Self {
        Self("(shared)".into())
    }

    pub(crate) fn allows(character: char) -> bool {
        character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if starts_well && text.len() <= Self::MAX_LENGTH && text.chars().all(Self::allows) {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid("a name has 1 to 64 letters, digits, `_` and `-`, and starts with a letter or digit"))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

postgres_text!(Name, |text| Ok(Self(text.into())));

/// Checks free text that identifies something, such as an end user's id or an idempotency key. `what` names it in the
/// error.
pub(crate) fn check_label(what: &str, text: &str) -> Result<Arc<str>> {
    if text.is_empty() || text.chars().count() > 256 || text.chars().any(char::is_control) || text.trim() != text {
        return Err(Error::invalid(format!("{what} must have 1 to 256 visible characters")));
    }
    Ok(text.into())
}
