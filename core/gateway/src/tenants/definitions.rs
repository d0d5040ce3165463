//! Stores servers and providers. Each is one document, sealed whole.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};

use crate::{
    Code, Error, Gateway, Name, Result, Saved,
    access::{Caller, Scope},
    cluster::Change,
    db::{self, Columns},
    vault::SealingKey,
};

const MAX_PER_KIND: i64 = 1000;
const MAX_BYTES: usize = 128 * 1024;

pub(crate) trait Definition: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    const KIND: &'static str;
}

pub(crate) struct Stored<T> {
    pub(crate) name: Name,
    pub(crate) revision: i64,
    pub(crate) settings: T,
    pub(crate) created_at: DateTime<Utc>,
    pub(crate) updated_at: DateTime<Utc>,
}

impl<T: Definition> Stored<T> {
    pub(super) fn read(row: &PgRow, key: &SealingKey) -> Result<Self> {
        let name: Name = row.word("name")?;
        let plain = key.open(&[T::KIND, &name], row.try_get("settings")?);
        let plain = plain.ok_or_else(|| Error::internal(format!("the {} {name} cannot be unsealed", T::KIND)))?;
        Ok(Self {
            name,
            revision: row.try_get("revision")?,
            settings: db::from_stored(&plain, T::KIND)?,
            created_at: row.try_get("created_at")?,
            updated_at: row.try_get("updated_at")?,
        })
    }
}

impl Gateway {
    /// Saves what `change` makes of the old document, under a lock. An equal one changes nothing.
    pub(crate) async fn save_definition<T: Definition>(
        self: &Arc<Self>,
        caller: &Caller,
        name: &Name,
        change: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<Saved<Stored<T>>> {
        caller.require(Scope::Manage)?;
        let tenant = &caller.tenant;
        let mut tx = self.db.begin(caller).await?;
        // A row lock would not cover two requests that both create.
        sqlx::query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))")
            .bind(&*tenant.id)
            .execute(&mut *tx)
            .await?;
        let row = sqlx::query("SELECT * FROM definitions WHERE kind = $1 AND name = $2").bind(T::KIND).bind(&**name);
        let row = row.fetch_optional(&mut *tx).await?;
        let created = row.is_none();
        let old = row.and_then(|row| Stored::<T>::read(&row, &tenant.key).ok());
        let settings = change(old.as_ref().map(|old| &old.settings))?;
        if let Some(unchanged) = old.filter(|old| old.settings == settings) {
            return Ok(Saved { value: unchanged, created });
        }
        let plain = db::json(&settings);
        if plain.len() > MAX_BYTES {
            return Err(Error::new(Code::TooLarge, format!("a {}'s settings may have {MAX_BYTES} bytes", T::KIND)));
        }
        let upsert = sqlx::query(
            "INSERT INTO definitions (tenant_id, kind, name, settings)
             SELECT $1, $2, $3, $4 WHERE (SELECT count(*) FROM definitions WHERE kind = $2 AND name <> $3) < $5
             ON CONFLICT (tenant_id, kind, name) DO UPDATE
             SET settings = $4, revision = excluded.revision, updated_at = now() RETURNING *",
        );
        let upsert = upsert.bind(&*tenant.id).bind(T::KIND).bind(&**name);
        let upsert = upsert.bind(tenant.key.seal(&[T::KIND, name], plain.as_bytes())).bind(MAX_PER_KIND);
        let row = upsert.fetch_optional(&mut *tx).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_PER_KIND} {}s; delete some", T::KIND))
        })?;
        self.commit_change(tx, Change::Tenant(tenant.name.clone())).await?;
        Ok(Saved { value: Stored::read(&row, &tenant.key)?, created })
    }

    pub(crate) async fn delete_definition<T: Definition>(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        let delete = sqlx::query("DELETE FROM definitions WHERE kind = $1 AND name = $2").bind(T::KIND).bind(name);
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::not_found(T::KIND, name));
        }
        self.commit_change(tx, Change::Tenant(caller.tenant.name.clone())).await
    }
}
