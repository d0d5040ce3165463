//! A cache of the tenants' payload keys. A tenant's key never changes, so no entry can go out of date.

use std::{sync::Arc, time::Duration};

use crate::{
    base::{ExpiringMap, Expiry, Result, TenantId},
    vault::{MasterKeys, PayloadKey},
};

const MAX_CACHED_KEYS: u64 = 100_000;
const KEY_IDLE_TIME: Duration = Duration::from_secs(600);

pub(super) struct PayloadKeys {
    master_keys: Arc<MasterKeys>,
    by_tenant: ExpiringMap<TenantId, PayloadKey>,
}

impl PayloadKeys {
    pub(super) fn new(master_keys: Arc<MasterKeys>) -> Self {
        Self { master_keys, by_tenant: ExpiringMap::new(MAX_CACHED_KEYS, Expiry::AfterUse(KEY_IDLE_TIME)) }
    }

    pub(super) fn get(&self, tenant: &TenantId) -> Option<PayloadKey> {
        self.by_tenant.get(tenant)
    }

    /// Opens a tenant's key as its row holds it, and remembers the result.
    pub(super) fn open(&self, tenant: TenantId, sealed: &[u8]) -> Result<PayloadKey> {
        let key = PayloadKey::new(&self.master_keys.open_tenant_key(&tenant, sealed)?);
        self.by_tenant.insert(tenant, key);
        Ok(key)
    }

    pub(super) fn forget_idle(&self) {
        self.by_tenant.remove_expired();
    }
}
