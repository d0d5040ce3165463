//! Stores servers and providers. Each is one document, sealed whole.
//!
//! An edit that points one elsewhere [sets its row aside](super::set_aside), and the new settings get a row of their own.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Row, postgres::PgRow};

use super::set_aside;
use crate::{
    Code, EditOptions, Error, Gateway, Name, Result, Saved,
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

pub(crate) trait Definition: Serialize + DeserializeOwned + PartialEq + Send + Sync {
    const KIND: &'static str;

    /// Whether the credentials that were stored for `old` may go to this too.
    fn keeps_credentials_of(&self, old: &Self) -> bool;

    /// Takes the secrets that it leaves out from `old`, if both point to the same place.
    fn inheriting(self, old: &Self) -> Self;

    /// Whether the sessions that were opened under `old` can go on.
    fn keeps_sessions_of(&self, _old: &Self) -> bool {
        false
    }

    fn has_auth(&self) -> bool {
        false
    }

    fn client_secret(&self) -> Option<&str> {
        None
    }

    /// Whether it has a token or headers that `old` has not, which then replace the tenant's stored credential.
    fn supersedes_credential_of(&self, _old: &Self) -> bool {
        false
    }
}

pub(crate) struct Stored<T> {
    pub(crate) name: Name,
    pub(crate) revision: i64,
    /// The latest revision that needed new sessions.
    pub(crate) session_revision: i64,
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
        let (name, revision): (Name, i64) = (row.word("name")?, row.try_get("revision")?);
        Ok(Self {
            settings: key.open_json(&[T::KIND, &name], row.try_get("settings")?)?,
            name,
            revision,
            session_revision: row.try_get::<Option<i64>, _>("session_revision")?.unwrap_or(revision),
            binding: row.try_get("binding")?,
            is_shared: row.try_get::<&str, _>("tenant_id")? == super::SHARED,
            created_at: row.try_get("created_at")?,
            updated_at: row.try_get("updated_at")?,
        })
    }
}

/// Locks the tenant's definitions, checks the edit's conditions, and gives the row that is in use.
async fn lock(tx: &mut Tx, caller: &Caller, kind: &str, name: &str, options: &EditOptions) -> Result<Option<PgRow>> {
    tx.lock_named(&caller.tenant.id).await?;
    let query = sqlx::query("SELECT * FROM definitions WHERE kind = $1 AND name = $2 AND set_aside_at IS NULL");
    let row = query.bind(kind).bind(name).fetch_optional(&mut **tx).await?;
    options.check(row.as_ref().map(|row| row.try_get("updated_at")).transpose()?)?;
    Ok(row)
}

/// Where a document is to be written.
struct Placement {
    binding: String,
    /// There if the open sessions go on.
    session_revision: Option<i64>,
}

/// Finds the row for new settings: the one in use, one that was set aside for the same destination, or a new one. Gives
/// the settings with the secrets that come back with it.
async fn place<T: Definition>(
    tx: &mut Tx,
    caller: &Caller,
    name: &Name,
    old: Option<&Stored<T>>,
    settings: T,
) -> Result<(Placement, T)> {
    if let Some(old) = old.filter(|old| settings.keeps_credentials_of(&old.settings)) {
        if settings.supersedes_credential_of(&old.settings) {
            credentials::supersede(tx, caller, name, &old.binding).await?;
        }
        let session_revision = settings.keeps_sessions_of(&old.settings).then_some(old.session_revision);
        return Ok((Placement { binding: old.binding.clone(), session_revision }, settings));
    }
    if let Some(old) = old.filter(|_| T::KIND == Server::KIND) {
        credentials::audit_loss(tx, caller, name, &old.binding).await?;
    }
    let brings_other_secret =
        |earlier: &T| settings.client_secret().is_some_and(|secret| earlier.client_secret() != Some(secret));
    // An OAuth client moves to another issuer by having its `auth` removed, and set again with a new secret. Its old
    // logins must then stay aside, since a refresh would send the new secret to the old issuer.
    let had_no_auth = old.is_none_or(|old| !old.settings.has_auth());
    let earlier = set_aside::find(tx, caller, name, &settings).await?;
    let earlier = earlier.filter(|earlier| !(had_no_auth && brings_other_secret(&earlier.settings)));
    set_aside::put(tx, T::KIND, name).await?;
    let Some(earlier) = earlier else {
        return Ok((Placement { binding: names::new_id("bind"), session_revision: None }, settings));
    };
    if settings.supersedes_credential_of(&earlier.settings) {
        credentials::supersede(tx, caller, name, &earlier.binding).await?;
    }
    // A client stays with its issuer to protect a secret from whoever does not know it.
    if settings.client_secret() == earlier.settings.client_secret() {
        credentials::unbind_issuer(tx, &earlier.binding).await?;
    }
    let settings = settings.inheriting(&earlier.settings);
    audit::Change::by(caller, &format!("{}.credentials_restored", T::KIND), name).write(tx).await?;
    Ok((Placement { binding: earlier.binding, session_revision: None }, settings))
}

impl Gateway {
    /// Saves what `change` makes of the old document, under a lock. An equal one changes nothing.
    pub(crate) async fn save_definition<T: Definition>(
        self: &Arc<Self>,
        caller: &Caller,
        name: &Name,
        options: &EditOptions,
        change: impl FnOnce(Option<&T>) -> Result<T>,
    ) -> Result<Saved<Stored<T>>> {
        caller.require(Scope::Manage)?;
        let tenant = &caller.tenant;
        let mut tx = self.db.begin(caller).await?;
        let row = lock(&mut tx, caller, T::KIND, name, options).await?;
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
        let (placement, settings) = place(&mut tx, caller, name, old.as_ref(), settings).await?;
        let plain = db::json(&settings);
        if plain.len() > MAX_BYTES {
            return Err(Error::new(Code::TooLarge, format!("a {}'s settings may have {MAX_BYTES} bytes", T::KIND)));
        }
        let upsert = sqlx::query(
            "INSERT INTO definitions (tenant_id, kind, name, settings, binding, created_at)
             SELECT $1, $2, $3, $4, $6, coalesce($7, now())
             WHERE (SELECT count(*) FROM definitions WHERE kind = $2 AND name <> $3 AND set_aside_at IS NULL) < $5
             ON CONFLICT (binding) DO UPDATE
             SET settings = $4, revision = excluded.revision, session_revision = $8, set_aside_at = NULL,
                 updated_at = clock_timestamp()
             RETURNING *",
        );
        let upsert = upsert.bind(&*tenant.id).bind(T::KIND).bind(&**name);
        let upsert = upsert.bind(tenant.key.seal(&[T::KIND, name], plain.as_bytes())).bind(MAX_PER_KIND);
        let upsert = upsert.bind(placement.binding).bind(old.as_ref().map(|old| old.created_at));
        let row = upsert.bind(placement.session_revision).fetch_optional(&mut *tx).await?.ok_or_else(|| {
            Error::new(Code::QuotaExceeded, format!("a tenant may have {MAX_PER_KIND} {}s; delete some", T::KIND))
        })?;
        let action = format!("{}.{}", T::KIND, if created { "created" } else { "updated" });
        let entry = audit::Change::by(caller, &action, name).between(old.as_ref().map(|old| &old.settings), &settings);
        entry.write(&mut tx).await?;
        if !options.dry_run {
            self.commit_changes(tx, [Change::of(tenant)]).await?;
        }
        Ok(Saved { value: Stored::read(&row, &tenant.key)?, created })
    }

    /// Deletes a definition in `tx`, with what was set aside for it, and commits. `is_shared` says whether the caller sees
    /// a shared one of that name.
    pub(crate) async fn delete_definition<T: Definition>(
        self: &Arc<Self>,
        mut tx: Tx,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        is_shared: bool,
    ) -> Result<()> {
        if lock(&mut tx, caller, T::KIND, name, options).await?.is_none() {
            return Err(not_own::<T>(name, is_shared));
        }
        if options.dry_run {
            return Ok(());
        }
        let bindings = set_aside::expire(&mut tx, T::KIND, name).await?;
        audit::Change::by(caller, &format!("{}.deleted", T::KIND), name).write(&mut tx).await?;
        self.commit_changes(tx, [Change::of(&caller.tenant)]).await?;
        // If this fails, the next sweep does it.
        let _ = set_aside::purge(self, &bindings).await;
        Ok(())
    }
}

/// The error for changing a definition that the tenant does not have.
pub(crate) fn not_own<T: Definition>(name: &str, is_shared: bool) -> Error {
    if is_shared {
        return Error::forbidden(format!("the {} `{name}` is shared, and only the operator changes it", T::KIND));
    }
    Error::not_found(T::KIND, name)
}
