//! The tenants' keys, which are stored sealed by the master key.

use super::store::keys::{self, KeyCounts};
use crate::{
    base::{Error, Result, StartError, TenantId},
    store::{Db, Tx},
    vault::{MasterKey, MasterKeys, SealingKey},
};

/// A new key for a tenant, as it is stored.
pub(super) struct SealedKey<'a> {
    pub(super) sealed: Vec<u8>,
    pub(super) master_key_id: &'a str,
}

impl<'a> SealedKey<'a> {
    fn generate(master_key: &'a MasterKey, tenant: &TenantId) -> Self {
        Self { sealed: master_key.new_tenant_key(tenant), master_key_id: master_key.id() }
    }
}

/// Checks that `master_keys` can open every tenant's key. A node with a wrong key could read no secret, so it must not
/// start. In a new database, this also creates the shared row.
pub(crate) async fn check(db: &Db, master_keys: &MasterKeys) -> Result<(), StartError> {
    let counts = create_shared_row_and_count(db, master_keys).await.map_err(StartError::new)?;
    if counts.unreadable == 0 {
        return Ok(());
    }
    Err(StartError::new(if counts.unreadable == counts.total {
        "TOOLWAY_MASTER_KEY is not the key that this database's secrets are sealed with. To change the key, give the \
         old one as TOOLWAY_PREVIOUS_MASTER_KEY"
    } else {
        "a rotation of TOOLWAY_MASTER_KEY is unfinished; set it to the new key and TOOLWAY_PREVIOUS_MASTER_KEY to the \
         old one, and run `toolway rotate-key`"
    }))
}

async fn create_shared_row_and_count(db: &Db, master_keys: &MasterKeys) -> Result<KeyCounts> {
    let master_key_ids: Vec<_> = master_keys.all().map(MasterKey::id).collect();
    let mut tx = db.begin_system().await?;
    keys::insert_shared_row(&mut tx, SealedKey::generate(master_keys.current(), &TenantId::shared())).await?;
    let counts = keys::count(&mut tx, &master_key_ids).await?;
    tx.commit().await?;
    Ok(counts)
}

/// The key with which nodes authenticate each other. It is derived from the shared row's key, so that nodes agree on it
/// even in the middle of a rotation of the master key.
pub(crate) async fn cluster_key(db: &Db, master_keys: &MasterKeys) -> Result<SealingKey> {
    master_keys.cluster_key(&keys::sealed_shared_key(db).await?)
}

/// Generates a key for a new tenant.
///
/// It is sealed by the same master key as the shared row's key, because every running node has that one. The shared row
/// stays locked until `tx` ends, so that a rotation cannot run past the new tenant before its row exists.
pub(super) async fn new_tenant_key<'a>(
    tx: &mut Tx,
    master_keys: &'a MasterKeys,
    tenant: &TenantId,
) -> Result<SealedKey<'a>> {
    let id_in_use = keys::lock_shared_master_key_id(tx).await?;
    let master_key = master_keys.all().find(|key| key.id() == id_in_use);
    let master_key = master_key.ok_or_else(|| Error::internal("TOOLWAY_MASTER_KEY has been rotated out"))?;
    Ok(SealedKey::generate(master_key, tenant))
}
