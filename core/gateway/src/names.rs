//! Names that people choose, and ids that we make.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Error, Result};

/// The name of a tenant, server or provider: `[A-Za-z0-9][A-Za-z0-9_-]{0,63}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Name(Arc<str>);

impl Name {
    pub(crate) const MAX_LENGTH: usize = 64;

    /// The name of the row that owns what the operator shares. No request can spell it.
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

/// Checks an end user's id, a conversation's tag or an idempotency key.
pub(crate) fn label(what: &str, text: &str) -> Result<Arc<str>> {
    if text.is_empty() || text.chars().count() > 256 || text.chars().any(char::is_control) || text.trim() != text {
        return Err(Error::invalid(format!("{what} must have 1 to 256 visible characters")));
    }
    Ok(text.into())
}

/// An id such as `call_…`: the time in microseconds, then 72 random bits. Ids of one kind sort by age.
#[doc(hidden)]
pub fn new_id(prefix: &str) -> String {
    id_at(prefix, Utc::now())
}

/// An id that [`time_of`] gives this time for.
pub(crate) fn id_at(prefix: &str, time: DateTime<Utc>) -> String {
    let bits = (u128::from(time.timestamp_micros().unsigned_abs()) << 72) | (rand::random::<u128>() >> 56);
    [prefix, "_", &hex::encode(bits.to_be_bytes())].concat()
}

/// When an id was made.
pub(crate) fn time_of(id: &str) -> Option<DateTime<Utc>> {
    let digits = id.split_once('_')?.1.get(..14)?;
    DateTime::from_timestamp_micros(i64::from_str_radix(digits, 16).ok()?)
}

/// Text that nobody can guess.
pub(crate) fn new_secret(prefix: &str) -> String {
    prefix.to_owned() + &hex::encode(rand::random::<[u8; 24]>())
}
