//! A transaction under row-level security.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use sqlx::{PgConnection, Postgres, Transaction};
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    base::{Code, Error, ExpiringMap, Expiry, Result, TenantId},
    vault::{MasterKeys, PayloadKey},
};

const MAX_CACHED_KEYS: u64 = 100_000;
const KEY_IDLE_TIME: Duration = Duration::from_secs(600);

/// A cache of the tenants' payload keys. A tenant's key never changes, so no entry can go out of date.
pub(super) struct PayloadKeys {
    master_keys: Arc<MasterKeys>,
    by_tenant: ExpiringMap<TenantId, PayloadKey>,
}

impl PayloadKeys {
    pub(super) fn new(master_keys: Arc<MasterKeys>) -> Self {
        Self { master_keys, by_tenant: ExpiringMap::new(MAX_CACHED_KEYS, Expiry::AfterUse(KEY_IDLE_TIME)) }
    }

    pub(super) fn forget_idle(&self) {
        self.by_tenant.remove_expired();
    }
}

/// A transaction. It dereferences to its connection, and rolls back if it is dropped before [`Tx::commit`].
pub(crate) struct Tx {
    inner: Transaction<'static, Postgres>,
    /// `None` in a transaction across tenants.
    tenant: Option<TenantId>,
    keys: Arc<PayloadKeys>,
    /// Counts the connection towards a tenant's share of the pool.
    _share: Option<OwnedSemaphorePermit>,
}

impl Tx {
    pub(super) fn new(inner: Transaction<'static, Postgres>, tenant: Option<TenantId>, keys: Arc<PayloadKeys>) -> Self {
        Self { inner, tenant, keys, _share: None }
    }

    /// Keeps the permit until the transaction ends.
    pub(super) fn holding(self, share: OwnedSemaphorePermit) -> Self {
        Self { _share: Some(share), ..self }
    }

    pub(crate) async fn commit(self) -> Result<()> {
        Ok(self.inner.commit().await?)
    }

    /// The key that seals the payloads of this transaction's tenant.
    pub(crate) async fn payload_key(&mut self) -> Result<PayloadKey> {
        let tenant = self.tenant.as_ref().ok_or_else(|| Error::internal("a system transaction has no payload key"))?;
        if let Some(key) = self.keys.by_tenant.get(tenant) {
            return Ok(key);
        }

        let sealed: Vec<u8> = sqlx::query_scalar("SELECT data_key FROM tenants")
            .fetch_optional(&mut *self.inner)
            .await?
            .ok_or_else(|| Error::new(Code::Conflict, "the tenant has just been deleted"))?;
        let key = PayloadKey::new(&self.keys.master_keys.open_tenant_key(tenant, &sealed)?);
        self.keys.by_tenant.insert(tenant.clone(), key);
        Ok(key)
    }

    /// Changes the end user whose rows the transaction sees, and returns the previous one. The empty string stands for
    /// all users.
    pub(crate) async fn act_as(&mut self, user: &str) -> Result<String> {
        let swap = sqlx::query_scalar(
            "WITH before AS MATERIALIZED (SELECT current_setting('toolway.end_user') AS end_user)
             SELECT end_user, set_config('toolway.end_user', $1, true) FROM before",
        );
        Ok(swap.bind(user).fetch_one(&mut *self.inner).await?)
    }

    /// Takes an advisory lock on a name until the transaction ends. Unlike a row lock, it also orders two requests that
    /// both create the row.
    pub(crate) async fn lock_named(&mut self, name: &str) -> Result<()> {
        sqlx::query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))")
            .bind(name)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}

impl Deref for Tx {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.inner
    }
}

impl DerefMut for Tx {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.inner
    }
}
