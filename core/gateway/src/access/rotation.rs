//! Gives a key a new secret. It stays the same key, so the work that it has started continues.

use std::time::Duration;

use chrono::Utc;
use serde::Deserialize;
use utoipa::ToSchema;

use super::{Access, Caller, Key, keys::SECRET_PREFIX, store};
use crate::{
    base::{Code, Error, KeyId, Result, document::check_range, new_secret, sha256_hex},
    cluster::Change,
    settings::Scope,
};

const DEFAULT_OVERLAP_SECONDS: u32 = 3600;
const MAX_OVERLAP_SECONDS: u32 = 30 * 86_400;
/// How many of a key's old secrets may work at once.
const MAX_OLD_SECRETS: usize = 10;
/// Without an overlap, old secrets expire this far in the past, so that the time has passed on every node's clock.
const CLOCK_MARGIN: Duration = Duration::from_secs(3600);

/// How to rotate a key.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rotation {
    /// How long the old secret, and the tokens that were minted with it, keep working: up to 30 days, and an hour by
    /// default. Use 0 for a secret that has leaked.
    #[schema(maximum = 2_592_000, example = 3600)]
    pub overlap_seconds: Option<u32>,
}

impl Access {
    /// Gives a key a new secret. None of its earlier secrets works for longer than the overlap.
    ///
    /// # Errors
    /// The caller lacks `manage`, there is no such key, or the key has rights that the caller lacks.
    pub async fn rotate_key(&self, caller: &Caller, id: &KeyId, rotation: Rotation) -> Result<Key> {
        caller.require(Scope::Manage)?;
        check_range("overlap_seconds", rotation.overlap_seconds, 0..=MAX_OVERLAP_SECONDS)?;
        let overlap = Duration::from_secs(rotation.overlap_seconds.unwrap_or(DEFAULT_OVERLAP_SECONDS).into());

        let mut tx = self.db.begin(caller).await?;
        let row = store::lock_key(&mut tx, id).await?.ok_or_else(|| Error::not_found("key", id))?;
        // The caller will learn the new secret, and must not gain rights by that.
        if !caller.could_have_granted(&row.rights.0, row.expires_at) {
            return Err(Error::forbidden(
                "this key has a scope, tools, models, attributes or a life that the caller could not give it, so the \
                 caller cannot rotate it",
            ));
        }

        let overlap_end = if overlap.is_zero() { Utc::now() - CLOCK_MARGIN } else { Utc::now() + overlap };
        let mut changed_hashes = store::shorten_old_secrets(&mut tx, id, overlap_end).await?;
        if changed_hashes.len() >= MAX_OLD_SECRETS && !overlap.is_zero() {
            let detail =
                format!("{MAX_OLD_SECRETS} old secrets of this key still work; end them with `overlap_seconds` of 0");
            return Err(Error::new(Code::Conflict, detail));
        }
        let secret = new_secret(SECRET_PREFIX);
        store::replace_secret(&mut tx, id, &sha256_hex(&secret), overlap_end).await?;
        changed_hashes.push(row.hash.clone());

        let key = Key::from(row);
        caller.audit("key.rotated", id).about(key.user.as_deref().unwrap_or_default()).write(&mut tx).await?;
        self.cluster.changes.commit(tx, changed_hashes.into_iter().map(Change::Key)).await?;
        Ok(Key { secret: Some(secret.into()), ..key })
    }
}
