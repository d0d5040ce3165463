//! Stores servers and providers. Each is one document, sealed whole.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};

use crate::{
    Code, Error, Gateway, Name, Result, Saved,
    access::{Caller, Scope},
    audit,
    cluster::Change,
    credentials,
    db::{self, Columns, Tx},
    names,
    servers::Server,
    vault::SealingKey,
};

const MAX_PER_KIND: i64 = 1000;
const MAX_BYTES: usize = 128 * 1024;
const DELETE: &str = "DELETE FROM definitions WHERE kind = $1 AND name = $2";

pub(crate) trait Definition: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    const KIND: &'static str;

    /// Whether the credentials that were stored for `old` may go to this too.
    fn keeps_credentials_of(&self, _old: &Self) -> bool {
        true
    }

    /// Whether it has a token or headers that `old` has not, which then replace the tenant's stored credential.
    fn supersedes_credential_of(&self, _old: &Self) -> bool {
        false
    }
}

pub(crate) struct Stored<T> {
    pub(crate) name: Name,
    pub(crate) revision: i64,
    /// What credentials are stored under.
    pub(crate) binding: String,
    /// Whether the operator has defined it for all tenants.
    pub(crate) is_shared: bool,
    pub(crate) settings: T,
    pub(crate) created_at: DateTime<Utc>,
    pub(crate) updated_at: DateTime<Utc>,
}

impl<T: Definition> Stored<T> {
    pub(super) fn read(row: &PgRow, key: &SealingKey) -> Result<Self> {
        let name: Name = row.word("name")?;
        Ok(Self {
            settings: key.open_json(&[T::KIND, &name], row.try_get("settings")?)?,
            name,
            revision: row.try_get("revision")?,
            binding: row.try_get("binding")?,
            is_shared: row.try_get::<&str, _>("tenant_id")? == super::SHARED,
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
        tx.lock_named(&tenant.id).await?;
        let row = sqlx::query("SELECT * FROM definitions WHERE kind = $1 AND name = $2").bind(T::KIND).bind(&**name);
        let row = row.fetch_optional(&mut *tx).await?;
        let created = row.is_none();
        let old = row.and_then(|row| Stored::<T>::read(&row, &tenant.key).ok());
        let settings = change(old.as_ref().map(|old| &old.settings))?;
        if created && T::KIND == Server::KIND {
            self.admit_server(&mut tx, caller).await?;
        }
        let old = match old {
            Some(unchanged) if unchanged.settings == settings => return Ok(Saved { value: unchanged, created }),
            old => old,
        };
        let plain = db::json(&settings);
        if plain.len() > MAX_BYTES {
            return Err(Error::new(Code::TooLarge, format!("a {}'s settings may have {MAX_BYTES} bytes", T::KIND)));
        }
        match &old {
            Some(old) if settings.keeps_credentials_of(&old.settings) => {
                if settings.supersedes_credential_of(&old.settings) {
                    credentials::supersede(&mut tx, caller, name, &old.binding).await?;
                }
            }
            // The credentials go with the row, in every tenant that has some.
            _ => {
                if let Some(old) = &old {
                    credentials::audit_loss(&mut tx, caller, name, &old.binding).await?;
                }
                sqlx::query(DELETE).bind(T::KIND).bind(&**name).execute(&mut *tx).await?;
            }
        }
        let upsert = sqlx::query(
            "INSERT INTO definitions (tenant_id, kind, name, settings, binding, created_at)
             SELECT $1, $2, $3, $4, $6, coalesce($7, now())
             WHERE (SELECT count(*) FROM definitions WHERE kind = $2 AND name <> $3) < $5
             ON CONFLICT (tenant_id, kind, name) DO UPDATE
             SET settings = $4, revision = excluded.revision, updated_at = now() RETURNING *",
        );
        let upsert = upsert.bind(&*tenant.id).bind(T::KIND).bind(&**name);
        let upsert = upsert.bind(tenant.key.seal(&[T::KIND, name], plain.as_bytes())).bind(MAX_PER_KIND);
        let upsert = upsert.bind(names::new_id("bind")).bind(old.as_ref().map(|old| old.created_at));
        let row = upsert.fetch_optional(&mut *tx).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_PER_KIND} {}s; delete some", T::KIND))
        })?;
        let action = format!("{}.{}", T::KIND, if created { "created" } else { "updated" });
        let entry = audit::Change::by(caller, &action, name).between(old.as_ref().map(|old| &old.settings), &settings);
        entry.write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(tenant)]).await?;
        Ok(Saved { value: Stored::read(&row, &tenant.key)?, created })
    }

    /// Deletes a definition in `tx`, and commits. `is_shared` says whether the caller sees a shared one of that name.
    pub(crate) async fn delete_definition<T: Definition>(
        self: &Arc<Self>,
        mut tx: Tx,
        caller: &Caller,
        name: &str,
        is_shared: bool,
    ) -> Result<()> {
        if sqlx::query(DELETE).bind(T::KIND).bind(name).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(not_own::<T>(name, is_shared));
        }
        audit::Change::by(caller, &format!("{}.deleted", T::KIND), name).write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(&caller.tenant)]).await
    }
}

/// The error for changing a definition that the tenant does not have.
pub(crate) fn not_own<T: Definition>(name: &str, is_shared: bool) -> Error {
    if is_shared {
        return Error::forbidden(format!("the {} `{name}` is shared, and only the operator changes it", T::KIND));
    }
    Error::not_found(T::KIND, name)
}
