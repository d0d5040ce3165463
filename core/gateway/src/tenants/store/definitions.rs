//! The SQL for the table `definitions`. Each row is the settings of a server, provider, rule or agent, sealed whole.
//!
//! A name has at most one row that is *in use*. When an edit points a definition somewhere else, its old row is *set
//! aside* for a week, together with the credentials under its binding, in case the edit was a mistake. A row whose
//! `set_aside_at` is `-infinity` has *expired*, and only waits to be deleted.

use std::time::Duration;

use chrono::{DateTime, Utc};

use crate::{
    base::{BindingId, Code, EditOptions, Error, Name, Result, TenantId, json},
    settings::{Definition, Stored},
    store::{Db, Tx, row},
    tenants::TenantSnapshot,
    vault::SealingKey,
};

/// Counts the tenant's own servers, for `limits.servers`. `$1` is the end user, for whom this count is zero.
pub(crate) const COUNT_SERVERS: &str =
    "SELECT count(*) FROM definitions WHERE kind = 'server' AND set_aside_at IS NULL AND $1::text IS NULL";

/// How long a row that has been set aside can be restored.
const SET_ASIDE_FOR: Duration = Duration::from_secs(7 * 86_400);
/// The sweep waits this much longer, so that it never deletes a row that an edit is restoring.
const SWEEP_MARGIN: Duration = Duration::from_secs(60);
/// How many rows of one name can be set aside at once. The oldest expires first.
const MAX_SET_ASIDE: i64 = 20;

row! {
    pub(crate) struct DefinitionRow {
        pub(crate) tenant_id: TenantId,
        pub(crate) kind: String,
        pub(crate) name: Name,
        /// Sealed with the tenant's key.
        pub(crate) settings: Vec<u8>,
        pub(crate) binding: BindingId,
        pub(crate) revision: i64,
        /// `None` if it equals `revision`.
        pub(crate) session_revision: Option<i64>,
        pub(crate) created_at: DateTime<Utc>,
        pub(crate) updated_at: DateTime<Utc>,
    }
}

impl DefinitionRow {
    /// Unseals the settings with the tenant's key.
    pub(crate) fn open<T: Definition>(&self, key: &SealingKey) -> Result<Stored<T>> {
        Ok(Stored {
            name: self.name.clone(),
            revision: self.revision,
            session_revision: self.session_revision.unwrap_or(self.revision),
            binding: self.binding.clone(),
            is_shared: self.tenant_id.is_shared(),
            settings: key.open_json(&[T::KIND, &self.name], &self.settings)?,
            created_at: self.created_at,
            updated_at: self.updated_at,
        })
    }
}

/// Settings to save, and the row to save them in.
pub(crate) struct NewDefinition<'a, T> {
    pub(crate) name: &'a Name,
    pub(crate) settings: &'a T,
    /// That of the row in use, that of a row to restore, or a new one.
    pub(crate) binding: &'a BindingId,
    /// The row's current session revision if its open sessions may continue, and otherwise `None`.
    pub(crate) session_revision: Option<i64>,
    /// When the name was first defined, if a new row replaces another.
    pub(crate) created_at: Option<DateTime<Utc>>,
}

pub(in crate::tenants) async fn list_in_use(tx: &mut Tx) -> Result<Vec<DefinitionRow>> {
    Ok(sqlx::query_as("SELECT * FROM definitions WHERE set_aside_at IS NULL").fetch_all(&mut **tx).await?)
}

/// Locks all of the tenant's definitions until `tx` ends, and checks the edit's conditions. Returns the row that is in
/// use under this name.
pub(crate) async fn lock(
    tx: &mut Tx,
    tenant: &TenantId,
    kind: &str,
    name: &str,
    options: &EditOptions,
) -> Result<Option<DefinitionRow>> {
    tx.lock_named(tenant).await?;
    let sql = "SELECT * FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at IS NULL";
    let row: Option<DefinitionRow> = sqlx::query_as(sql).bind(kind).bind(name).fetch_optional(&mut **tx).await?;
    options.check(row.as_ref().map(|row| row.updated_at))?;
    Ok(row)
}

/// Seals and saves settings, and puts their row in use. Fails if they are too large, or if the tenant has too many
/// definitions of their kind.
pub(crate) async fn upsert<T: Definition>(
    tx: &mut Tx,
    tenant: &TenantSnapshot,
    new: NewDefinition<'_, T>,
) -> Result<DefinitionRow> {
    let plain = json::to_text(new.settings);
    if plain.len() > T::MAX_BYTES {
        let detail = format!("the {}'s settings may have {} bytes", T::KIND, T::MAX_BYTES);
        return Err(Error::new(Code::TooLarge, detail));
    }

    let row = sqlx::query_as(
        "INSERT INTO definitions (tenant_id, kind, name, settings, binding, created_at)
         SELECT $1, $2, $3, $4, $6, coalesce($7, now())
         WHERE (SELECT count(*) FROM definitions WHERE kind = $2 AND name <> $3 AND set_aside_at IS NULL) < $5
         ON CONFLICT (binding) DO UPDATE
         SET settings = $4, revision = excluded.revision, session_revision = $8, set_aside_at = NULL,
             updated_at = clock_timestamp()
         RETURNING *",
    )
    .bind(&tenant.id)
    .bind(T::KIND)
    .bind(new.name)
    .bind(tenant.key.seal(&[T::KIND, new.name], plain.as_bytes()))
    .bind(T::MAX_PER_TENANT)
    .bind(new.binding)
    .bind(new.created_at)
    .bind(new.session_revision)
    .fetch_optional(&mut **tx)
    .await?;
    row.ok_or_else(|| {
        Error::new(Code::QuotaExceeded, format!("a tenant may have {} {}s; delete some", T::MAX_PER_TENANT, T::KIND))
    })
}

/// Sets aside the row that is in use, if there is one. The oldest rows beyond [`MAX_SET_ASIDE`] expire.
pub(crate) async fn set_aside(tx: &mut Tx, kind: &str, name: &str) -> Result<()> {
    sqlx::query(
        "UPDATE definitions SET set_aside_at = CASE WHEN set_aside_at IS NULL THEN now() ELSE '-infinity' END
         WHERE kind = $1 AND name = $2 AND (set_aside_at IS NULL OR binding IN (
             SELECT binding FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at > '-infinity'
             ORDER BY set_aside_at DESC OFFSET $3))",
    )
    .bind(kind)
    .bind(name)
    .bind(MAX_SET_ASIDE - 1)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// The rows of this name that have been set aside and can still be restored.
pub(crate) async fn list_set_aside(tx: &mut Tx, kind: &str, name: &str) -> Result<Vec<DefinitionRow>> {
    let sql = "SELECT * FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at > now() - $3";
    Ok(sqlx::query_as(sql).bind(kind).bind(name).bind(SET_ASIDE_FOR).fetch_all(&mut **tx).await?)
}

/// Expires all rows of this name, including the one in use. Returns their bindings.
pub(crate) async fn expire(tx: &mut Tx, kind: &str, name: &str) -> Result<Vec<BindingId>> {
    let sql = "UPDATE definitions SET set_aside_at = '-infinity' WHERE kind = $1 AND name = $2 RETURNING binding";
    Ok(sqlx::query_scalar(sql).bind(kind).bind(name).fetch_all(&mut **tx).await?)
}

/// The bindings of up to 100 rows, of any tenant, that can no longer be restored.
pub(crate) async fn list_expired(db: &Db) -> Result<Vec<BindingId>> {
    let mut tx = db.begin_system().await?;
    let sql = "SELECT binding FROM definitions WHERE set_aside_at < now() - $1 LIMIT 100";
    Ok(sqlx::query_scalar(sql).bind(SET_ASIDE_FOR + SWEEP_MARGIN).fetch_all(&mut *tx).await?)
}

/// Deletes expired rows. Delete the credentials under their bindings first, so that their tokens are revoked.
pub(crate) async fn delete(db: &Db, bindings: &[BindingId]) -> Result<()> {
    let mut tx = db.begin_system().await?;
    sqlx::query("DELETE FROM definitions WHERE binding = ANY($1)").bind(bindings).execute(&mut *tx).await?;
    tx.commit().await
}
