//! Seals secrets.
//!
//! The master key seals one key for each tenant, and that key seals the tenant's secrets. A sealed value opens only
//! in the place that it was sealed for, so copying it to another row yields nothing. Its form is a version byte, a
//! 24-byte nonce, and XChaCha20-Poly1305 ciphertext.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use serde::{Deserialize, Serialize};

use crate::StartError;

const VERSION: u8 = 1;
const KEY_BYTES: usize = 32;
const NONCE_BYTES: usize = 24;

/// The key that all stored secrets depend on: 32 bytes, written in base64.
#[derive(Clone)]
pub struct MasterKey(SealingKey);

impl FromStr for MasterKey {
    type Err = StartError;

    fn from_str(text: &str) -> Result<Self, StartError> {
        let key = STANDARD.decode(text.trim()).ok().and_then(|bytes| SealingKey::new(&bytes));
        key.map(Self).ok_or_else(|| {
            StartError::new("TOOLWAY_MASTER_KEY must be 32 bytes in base64; make one with `openssl rand -base64 32`")
        })
    }
}

impl MasterKey {
    /// Makes a tenant's key, and gives it sealed.
    pub(crate) fn new_tenant_key(&self, tenant: &str) -> Vec<u8> {
        self.0.seal(&["tenant", tenant], &rand::random::<[u8; KEY_BYTES]>())
    }

    pub(crate) fn open_tenant_key(&self, tenant: &str, sealed: &[u8]) -> Option<SealingKey> {
        SealingKey::new(&self.0.open(&["tenant", tenant], sealed)?)
    }
}

#[derive(Clone)]
pub(crate) struct SealingKey(XChaCha20Poly1305);

impl SealingKey {
    fn new(bytes: &[u8]) -> Option<Self> {
        XChaCha20Poly1305::new_from_slice(bytes).ok().map(Self)
    }

    /// `place` names the row. Its parts hold no `/`.
    pub(crate) fn seal(&self, place: &[&str], plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed = self.0.encrypt(&nonce.into(), Payload { msg: plain, aad: place.join("/").as_bytes() });
        [&[VERSION], &nonce[..], &sealed.expect("the cipher takes any length that fits in memory")].concat()
    }

    pub(crate) fn open(&self, place: &[&str], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = sealed.strip_prefix(&[VERSION])?.split_first_chunk::<NONCE_BYTES>()?;
        self.0.decrypt(&(*nonce).into(), Payload { msg, aad: place.join("/").as_bytes() }).ok()
    }
}

/// Text that must reach no log. It serializes as itself, so that it can be sealed.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Secret(String);

impl Secret {
    /// The text.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// serde's own message for a wrong type would quote the value.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_with_its_key_in_its_place_and_unchanged() {
        let (key, other) = (SealingKey::new(&[1; 32]).unwrap(), SealingKey::new(&[2; 32]).unwrap());
        let mut sealed = key.seal(&["server", "a"], b"token");
        assert_eq!(key.open(&["server", "a"], &sealed).unwrap(), b"token");
        assert_eq!(key.open(&["server", "b"], &sealed), None);
        assert_eq!(other.open(&["server", "a"], &sealed), None);
        *sealed.last_mut().unwrap() ^= 1;
        assert_eq!(key.open(&["server", "a"], &sealed), None);
    }
}
