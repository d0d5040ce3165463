//! Seals every tenant's key with a new master key. The tenants' keys stay the same, so nothing else is rewritten.

use std::{sync::Arc, time::Duration};

use super::{
    keyring,
    store::keys::{self, Rows},
};
use crate::{
    base::{Error, Result, StartError, TenantId},
    records::audit::NewEntry,
    store::{Db, Tx},
    vault::{MasterKey, MasterKeys},
};

/// Reseals with `new` each tenant's key that is sealed with `old`, and returns how many there were. Nodes keep serving
/// meanwhile. It commits in batches, so it can be interrupted and run again.
///
/// # Errors
/// The database cannot be reached, a tenant's key is sealed with neither master key, or a running node lacks `new`.
pub async fn rotate_master_key(database_url: &str, new: MasterKey, old: Option<MasterKey>) -> Result<u64, StartError> {
    let master_keys = Arc::new(MasterKeys::new(new, old));
    let db = Db::open(database_url, master_keys.clone(), 1, Duration::from_secs(10)).await?;
    keyring::check(&db, &master_keys).await?;
    let rotated = rotate(&db, &master_keys).await.map_err(StartError::new);
    db.close().await;
    rotated
}

async fn rotate(db: &Db, master_keys: &MasterKeys) -> Result<u64> {
    let new_id = master_keys.current().id();

    // The shared row goes first. Once that has committed, nodes seal the keys of new tenants with the new master key.
    let mut tx = db.begin_system().await?;
    if keys::any_node_lacks(&mut tx, new_id).await? {
        return Err(Error::invalid(
            "a running node does not have the new key; first restart every node with the new TOOLWAY_MASTER_KEY, and \
             the old one as TOOLWAY_PREVIOUS_MASTER_KEY",
        ));
    }
    if reseal_batch(&mut tx, master_keys, Rows::Shared).await? > 0 {
        NewEntry::by_operator(&TenantId::shared(), "master_key.rotated", new_id).write(&mut tx).await?;
    }
    tx.commit().await?;

    let mut total = 0;
    loop {
        let mut tx = db.begin_system().await?;
        let count = reseal_batch(&mut tx, master_keys, Rows::Tenants).await?;
        if count == 0 {
            return Ok(total);
        }
        tx.commit().await?;
        total += count;
    }
}

async fn reseal_batch(tx: &mut Tx, master_keys: &MasterKeys, rows: Rows) -> Result<u64> {
    let new = master_keys.current();
    let mut batch = keys::lock_batch_not_sealed_by(tx, new.id(), rows).await?;
    for row in &mut batch {
        let Some(key) = master_keys.unwrap(&row.tenant_id, &row.data_key) else {
            return Err(Error::invalid(format!("the stored key of the tenant {} is damaged", row.tenant_id)));
        };
        row.data_key = new.wrap(&row.tenant_id, &key);
    }
    keys::replace(tx, new.id(), batch).await
}
