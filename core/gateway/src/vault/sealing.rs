//! The cipher for secrets. A sealed secret is a version byte, a 24-byte nonce, and XChaCha20-Poly1305 ciphertext.

use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use hmac::{Hmac, Mac};
use serde::{Serialize, de::DeserializeOwned};
use sha2::Sha256;

use crate::base::{Error, Result, json};

const VERSION: u8 = 1;
pub(super) const KEY_BYTES: usize = 32;
const NONCE_BYTES: usize = 24;

/// A key that seals secrets, and from which keys for other purposes are derived.
#[derive(Clone)]
pub(crate) struct SealingKey {
    cipher: XChaCha20Poly1305,
    /// The input to [`SealingKey::derive`].
    seed: [u8; 32],
}

/// HMAC-SHA256 of the concatenated `parts`.
pub(crate) fn hmac(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let mut mac = <Hmac<Sha256> as hmac::KeyInit>::new_from_slice(key).expect("HMAC takes a key of any length");
    for part in parts {
        mac.update(part);
    }
    mac.finalize().into_bytes().into()
}

impl SealingKey {
    /// Returns `None` unless there are exactly 32 bytes.
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self { cipher: XChaCha20Poly1305::new_from_slice(bytes).ok()?, seed: hmac(bytes, &[b"derive"]) })
    }

    /// Derives a key for another purpose. The result reveals nothing about this key.
    pub(crate) fn derive(&self, purpose: &[&str]) -> [u8; KEY_BYTES] {
        hmac(&self.seed, &[purpose.join("/").as_bytes()])
    }

    /// Encrypts a value. `context` identifies the row that it is for, and opening it takes the same context.
    ///
    /// The parts of the context are joined with `/`, so only the last part may contain one.
    pub(crate) fn seal(&self, context: &[&str], plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; NONCE_BYTES] = rand::random();
        let sealed = self.cipher.encrypt(&nonce.into(), Payload { msg: plain, aad: context.join("/").as_bytes() });
        [&[VERSION], &nonce[..], &sealed.expect("the cipher takes any length that fits in memory")].concat()
    }

    /// Returns `None` if the value was sealed with another key or context, or has been changed.
    pub(crate) fn open(&self, context: &[&str], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = sealed.strip_prefix(&[VERSION])?.split_first_chunk::<NONCE_BYTES>()?;
        self.cipher.decrypt(&(*nonce).into(), Payload { msg, aad: context.join("/").as_bytes() }).ok()
    }

    pub(crate) fn seal_json(&self, context: &[&str], value: &impl Serialize) -> Vec<u8> {
        self.seal(context, json::to_text(value).as_bytes())
    }

    /// Opens and parses a stored value. If that fails, the log names the value by the first part of `context`.
    pub(crate) fn open_json<T: DeserializeOwned>(&self, context: &[&str], sealed: &[u8]) -> Result<T> {
        let what = context[0];
        let plain =
            self.open(context, sealed).ok_or_else(|| Error::internal(format!("a {what} cannot be unsealed")))?;
        json::from_stored(&plain, what)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_with_its_key_in_its_place_and_unchanged() {
        let key = SealingKey::new(&[1; 32]).unwrap();
        let other = SealingKey::new(&[2; 32]).unwrap();
        let mut sealed = key.seal(&["server", "a"], b"token");
        assert_eq!(key.open(&["server", "a"], &sealed).unwrap(), b"token");
        assert_eq!(key.open(&["server", "b"], &sealed), None);
        assert_eq!(other.open(&["server", "a"], &sealed), None);
        *sealed.last_mut().unwrap() ^= 1;
        assert_eq!(key.open(&["server", "a"], &sealed), None);
    }
}
