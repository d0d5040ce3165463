//! Moves every tenant's key under a new master key. The tenants' keys stay the same, so nothing else is rewritten.

use std::{sync::Arc, time::Duration};

use super::{MasterKey, MasterKeys};
use crate::{
    Error, Result, StartError, audit,
    db::{Db, Tx},
    tenants::SHARED,
};

const BATCH: i64 = 200;

/// Seals under `new` the tenants' keys that `old` has sealed, and gives their number. Nodes go on serving meanwhile.
/// It commits in batches, so it can be interrupted and run again.
///
/// # Errors
/// The database cannot be reached, a tenant's key is under neither of the two, or a running node lacks `new`.
pub async fn rotate_master_key(database_url: &str, new: MasterKey, old: Option<MasterKey>) -> Result<u64, StartError> {
    let keys = Arc::new(MasterKeys::new(new, old));
    let db = Db::open(database_url, keys.clone(), 1, Duration::from_secs(10)).await?;
    keys.check(&db).await?;
    let rotated = rotate(&db, &keys).await.map_err(StartError::new);
    db.close().await;
    rotated
}

async fn rotate(db: &Db, keys: &MasterKeys) -> Result<u64> {
    // From this commit on, nodes seal new tenants under the new key.
    let mut tx = db.begin_system().await?;
    ensure_nodes_have(&mut tx, &keys.current).await?;
    if rewrap(&mut tx, keys, true).await? > 0 {
        audit::Change::by_operator(SHARED, "master_key.rotated", &keys.current.id).write(&mut tx).await?;
    }
    tx.commit().await?;
    let mut total = 0;
    loop {
        let mut tx = db.begin_system().await?;
        match rewrap(&mut tx, keys, false).await? {
            0 => return Ok(total),
            count => total += tx.commit().await.map(|()| count)?,
        }
    }
}

async fn ensure_nodes_have(tx: &mut Tx, key: &MasterKey) -> Result<()> {
    let lacking = sqlx::query_scalar(
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database()
                        AND application_name LIKE 'toolway %' AND strpos(application_name, $1) = 0)",
    );
    if lacking.bind(&key.id).fetch_one(&mut **tx).await? {
        return Err(Error::invalid(
            "a running node does not have the new key; first restart every node with the new TOOLWAY_MASTER_KEY, and \
             the old one as TOOLWAY_PREVIOUS_MASTER_KEY",
        ));
    }
    Ok(())
}

async fn rewrap(tx: &mut Tx, keys: &MasterKeys, is_shared: bool) -> Result<u64> {
    let batch = sqlx::query_as::<_, (String, Vec<u8>)>(
        "SELECT tenant_id, data_key FROM tenants WHERE master_key_id <> $1 AND (tenant_id = $2) = $3
         ORDER BY tenant_id LIMIT $4 FOR NO KEY UPDATE",
    );
    let batch = batch.bind(&keys.current.id).bind(SHARED).bind(is_shared).bind(BATCH).fetch_all(&mut **tx).await?;
    let (mut tenants, mut wrapped) = (Vec::new(), Vec::new());
    for (tenant, sealed) in batch {
        let key = keys.unwrap(&tenant, &sealed);
        let key = key.ok_or_else(|| Error::invalid(format!("the stored key of the tenant {tenant} is damaged")))?;
        wrapped.push(keys.current.wrap(&tenant, &key));
        tenants.push(tenant);
    }
    let update = sqlx::query(
        "UPDATE tenants SET data_key = new.data_key, master_key_id = $1
         FROM unnest($2::text[], $3::bytea[]) AS new (tenant_id, data_key) WHERE tenants.tenant_id = new.tenant_id",
    );
    Ok(update.bind(&keys.current.id).bind(tenants).bind(wrapped).execute(&mut **tx).await?.rows_affected())
}
