//! Seals secrets and [payloads].
//!
//! The master key seals one key for each tenant, and that key seals the tenant's secrets. A sealed value opens only
//! in the place that it was sealed for, so copying it to another row yields nothing. Its form is a version byte, a
//! 24-byte nonce, and XChaCha20-Poly1305 ciphertext.

pub(crate) mod backlog;
mod master;
mod payloads;
mod rotation;

use std::fmt;

use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::Sha256;

pub use self::{master::MasterKey, rotation::rotate_master_key};
pub(crate) use self::{
    master::MasterKeys,
    payloads::{PayloadColumn, PayloadKey},
};
use crate::{Error, Result, db};

const VERSION: u8 = 1;
const KEY_BYTES: usize = 32;
const NONCE_BYTES: usize = 24;

#[derive(Clone)]
pub(crate) struct SealingKey {
    cipher: XChaCha20Poly1305,
    /// What other keys are derived from.
    seed: [u8; 32],
}

pub(crate) fn hmac(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mut mac = <Hmac<Sha256> as hmac::KeyInit>::new_from_slice(key).expect("HMAC takes a key of any length");
    parts.iter().for_each(|part| mac.update(part));
    mac.finalize().into_bytes().into()
}

impl SealingKey {
    fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self { cipher: XChaCha20Poly1305::new_from_slice(bytes).ok()?, seed: hmac(bytes, &[b"derive"]) })
    }

    /// A key for another purpose, which says nothing about this one.
    pub(crate) fn derive(&self, purpose: &[&str]) -> [u8; 32] {
        hmac(&self.seed, &[purpose.join("/").as_bytes()])
    }

    pub(crate) fn seal_json(&self, place: &[&str], value: &impl Serialize) -> Vec<u8> {
        self.seal(place, db::json(value).as_bytes())
    }

    /// Opens a stored value. The first part of `place` says what it is.
    pub(crate) fn open_json<T: DeserializeOwned>(&self, place: &[&str], sealed: &[u8]) -> Result<T> {
        let plain = self.open(place, sealed);
        db::from_stored(&plain.ok_or_else(|| Error::internal(format!("a {} cannot be unsealed", place[0])))?, place[0])
    }

    /// `place` names the row. Only its last part may hold a `/`.
    pub(crate) fn seal(&self, place: &[&str], plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed = self.cipher.encrypt(&nonce.into(), Payload { msg: plain, aad: place.join("/").as_bytes() });
        [&[VERSION], &nonce[..], &sealed.expect("the cipher takes any length that fits in memory")].concat()
    }

    pub(crate) fn open(&self, place: &[&str], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = sealed.strip_prefix(&[VERSION])?.split_first_chunk::<NONCE_BYTES>()?;
        self.cipher.decrypt(&(*nonce).into(), Payload { msg, aad: place.join("/").as_bytes() }).ok()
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
