//! Text that must not be logged.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Text that `Debug` hides. It serializes as plain text, so that it can be sealed and stored.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// Written by hand, because serde's own error for a wrong type would quote the value.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Ok(Self(text)),
            _ => Err(serde::de::Error::custom("expected a string")),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

/// `prefix`, followed by 192 random bits in hexadecimal.
pub(crate) fn new_secret(prefix: &str) -> String {
    prefix.to_owned() + &hex::encode(rand::random::<[u8; 24]>())
}
