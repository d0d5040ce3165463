//! Gives a key a new secret. It stays the same key, so the work that it has started goes on.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use serde::Deserialize;
use sqlx::Row;
use utoipa::ToSchema;

use super::{Caller, Key, Rights, Scope, hash, keys::PREFIX};
use crate::{Code, Error, Gateway, Result, audit, cluster::Change, db::Columns, document::check_range, names};

const DEFAULT_OVERLAP: u32 = 3600;
const MAX_OVERLAP: u32 = 30 * 86_400;
/// How many of a key's old secrets may work at once.
const MAX_OLD_SECRETS: usize = 10;

/// How to rotate a key.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rotation {
    /// How long the old secret, and the tokens that were minted with it, go on working: up to 30 days, and an hour by
    /// default. Give 0 for a secret that has leaked.
    #[schema(maximum = 2_592_000, example = 3600)]
    pub overlap_seconds: Option<u32>,
}

impl Caller {
    /// Whether it could have made a key with these rights and this expiry. Rotating a key gives its secret.
    fn could_make(&self, rights: &Rights, expires_at: Option<DateTime<Utc>>) -> bool {
        let keeps_restrictions = |own: &Rights| {
            own.tools.iter().all(|layer| rights.tools.contains(layer))
                && own.models.iter().all(|layer| rights.models.contains(layer))
        };
        rights.scopes.iter().all(|scope| self.has(*scope))
            && self.allows(keeps_restrictions)
            && self.expires_at().is_none_or(|own| expires_at.is_some_and(|end| end <= own))
    }
}

impl Gateway {
    /// Gives a key a new secret. No earlier secret works for longer than the overlap.
    ///
    /// # Errors
    /// The caller lacks `manage`, there is no such key, or the key may do more than the caller.
    pub async fn rotate_key(self: &Arc<Self>, caller: &Caller, id: &str, rotation: Rotation) -> Result<Key> {
        caller.require(Scope::Manage)?;
        check_range("overlap_seconds", rotation.overlap_seconds, 0..=MAX_OVERLAP)?;
        let overlap = Duration::from_secs(rotation.overlap_seconds.unwrap_or(DEFAULT_OVERLAP).into());
        let mut tx = self.db.begin(caller).await?;
        let row = sqlx::query("SELECT * FROM keys WHERE id = $1 FOR UPDATE").bind(id).fetch_optional(&mut *tx).await?;
        let row = row.ok_or_else(|| Error::not_found("key", id))?;
        let key = Key::read(&row)?;
        if !caller.could_make(&row.json("rights")?, key.expires_at) {
            return Err(Error::forbidden(
                "this key has a scope, tools, models or a life that the caller lacks, so the caller cannot rotate it",
            ));
        }
        // With no overlap, the end is far enough back to have passed on every node's clock.
        let end = if overlap.is_zero() { Utc::now() - Duration::from_secs(3600) } else { Utc::now() + overlap };
        let retire = sqlx::query_scalar(
            "UPDATE old_secrets SET expires_at = least(expires_at, $2) WHERE key_id = $1 AND expires_at > now()
             RETURNING hash",
        );
        let mut changed: Vec<String> = retire.bind(id).bind(end).fetch_all(&mut *tx).await?;
        if changed.len() >= MAX_OLD_SECRETS && !overlap.is_zero() {
            let detail =
                format!("{MAX_OLD_SECRETS} old secrets of this key still work; end them with `overlap_seconds` of 0");
            return Err(Error::new(Code::Conflict, detail));
        }
        let secret = names::new_secret(PREFIX);
        let replace = sqlx::query(
            "WITH kept AS (INSERT INTO old_secrets SELECT tenant_id, id, end_user, hash, $3 FROM keys WHERE id = $1)
             UPDATE keys SET hash = $2 WHERE id = $1",
        );
        replace.bind(id).bind(hash(&secret)).bind(end).execute(&mut *tx).await?;
        changed.push(row.try_get("hash")?);
        audit::Change::by(caller, "key.rotated", id).about(row.try_get("end_user")?).write(&mut tx).await?;
        self.commit_changes(tx, changed.into_iter().map(Change::Key)).await?;
        Ok(Key { secret: Some(secret.into()), ..key })
    }
}
