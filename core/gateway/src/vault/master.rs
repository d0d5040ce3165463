//! The master key, which seals the tenants' keys. During a rotation a node also has the previous master key.

use std::str::FromStr;

use base64::{Engine, engine::general_purpose::STANDARD};

use super::sealing::{KEY_BYTES, SealingKey};
use crate::base::{Error, Result, StartError, TenantId};

/// The key that all stored secrets depend on: 32 bytes, written in base64.
#[derive(Clone)]
pub struct MasterKey {
    key: SealingKey,
    id: String,
}

impl FromStr for MasterKey {
    type Err = StartError;

    fn from_str(text: &str) -> Result<Self, StartError> {
        let key =
            STANDARD.decode(text.trim()).ok().and_then(|bytes| SealingKey::new(&bytes)).ok_or_else(|| {
                StartError::new("must be 32 bytes in base64; make one with `openssl rand -base64 32`")
            })?;
        Ok(Self { id: hex::encode(&key.derive(&["id"])[..8]), key })
    }
}

impl MasterKey {
    /// A fingerprint that is stored beside each tenant key that this key has sealed. It reveals nothing about the key.
    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// Seals a tenant's key.
    pub(crate) fn wrap(&self, tenant: &TenantId, key: &[u8]) -> Vec<u8> {
        self.key.seal(&["tenant", tenant], key)
    }

    /// Generates a key for a new tenant, and returns it sealed.
    pub(crate) fn new_tenant_key(&self, tenant: &TenantId) -> Vec<u8> {
        self.wrap(tenant, &rand::random::<[u8; KEY_BYTES]>())
    }
}

/// The master keys that this process has been given.
pub(crate) struct MasterKeys {
    current: MasterKey,
    previous: Option<MasterKey>,
}

impl MasterKeys {
    pub(crate) fn new(current: MasterKey, previous: Option<MasterKey>) -> Self {
        Self { current, previous }
    }

    pub(crate) fn current(&self) -> &MasterKey {
        &self.current
    }

    /// The current key, and then the previous one if there is one.
    pub(crate) fn all(&self) -> impl Iterator<Item = &MasterKey> {
        [&self.current].into_iter().chain(&self.previous)
    }

    /// The `application_name` of this process's database connections. It lists the keys' ids, so that a rotation can
    /// see which keys the running nodes have.
    pub(crate) fn application_name(&self) -> String {
        self.all().fold("toolway".to_owned(), |name, key| format!("{name} {}", key.id))
    }

    /// The bytes of a tenant's key, or `None` if neither master key opens it.
    pub(crate) fn unwrap(&self, tenant: &TenantId, sealed: &[u8]) -> Option<Vec<u8>> {
        self.all().find_map(|master| master.key.open(&["tenant", tenant], sealed))
    }

    pub(crate) fn open_tenant_key(&self, tenant: &TenantId, sealed: &[u8]) -> Result<SealingKey> {
        self.unwrap(tenant, sealed)
            .and_then(|key| SealingKey::new(&key))
            .ok_or_else(|| Error::internal(format!("TOOLWAY_MASTER_KEY does not open the tenant {tenant}")))
    }

    /// The key with which nodes authenticate each other. It is derived from the key of the shared row of `tenants`,
    /// which a rotation does not change, so nodes agree on it even while they have different master keys.
    pub(crate) fn cluster_key(&self, sealed_shared_key: &[u8]) -> Result<SealingKey> {
        let shared_key = self.open_tenant_key(&TenantId::shared(), sealed_shared_key)?;
        Ok(SealingKey::new(&shared_key.derive(&["cluster"])).expect("a derived key has the length of a key"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn master_key(byte: u8) -> MasterKey {
        STANDARD.encode([byte; KEY_BYTES]).parse().unwrap()
    }

    #[test]
    fn the_previous_master_key_still_opens_a_tenants_key() {
        let tenant = TenantId::generate();
        let sealed = master_key(1).new_tenant_key(&tenant);

        assert!(MasterKeys::new(master_key(2), Some(master_key(1))).unwrap(&tenant, &sealed).is_some());
        assert!(MasterKeys::new(master_key(2), None).unwrap(&tenant, &sealed).is_none());
    }

    #[test]
    fn a_tenants_key_does_not_open_for_another_tenant() {
        let sealed = master_key(1).new_tenant_key(&TenantId::generate());
        assert!(MasterKeys::new(master_key(1), None).unwrap(&TenantId::generate(), &sealed).is_none());
    }
}
