//! Revokes an OAuth grant at its issuer when its credential is deleted (RFC 7009).
//!
//! The revocation is queued in the transaction that deletes the credential, and tried again while the issuer is down.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use tokio::time::timeout;
use toolway_mcp::oauth::{self, Grant};

use super::{
    login,
    store::{Material, place},
};
use crate::{
    Gateway, Result,
    db::{Statement, Tx},
    names,
    tenants::{Snapshot, TenantId},
};

/// How long a deletion waits for its revocations. They go on after that.
const PATIENCE: Duration = Duration::from_secs(3);
const AT_ONCE: i64 = 32;
/// The pauses between them add up to a day and a half.
const MAX_ATTEMPTS: i32 = 12;
/// Putting a revocation off is its lease: if this node dies, it falls due again.
const CLAIM: &str = "
    WITH due AS MATERIALIZED (
        SELECT id FROM revocations WHERE due_at <= now() ORDER BY attempts, id DESC LIMIT $1 FOR UPDATE SKIP LOCKED)
    UPDATE revocations SET attempts = attempts + 1,
        due_at = now() + least(interval '10 seconds' * 4 ^ least(attempts, 6), interval '6 hours')
    FROM due WHERE revocations.id = due.id RETURNING revocations.id, secret, attempts";

/// What is sealed of a revocation. It may outlast its tenant, so it has that tenant's allowlist.
#[derive(Serialize, Deserialize)]
struct Queued {
    grant: Grant,
    egress_allow: Vec<String>,
}

/// Deletes one tenant's credentials, and queues the revocation of their grants.
pub(crate) struct Revocations {
    gateway: Arc<Gateway>,
    tenant: Arc<Snapshot>,
    shared: Arc<Snapshot>,
    has_queued: bool,
}

impl Revocations {
    pub(crate) async fn new(gateway: &Arc<Gateway>, tenant: &Arc<Snapshot>) -> Result<Self> {
        let shared = gateway.shared_snapshot().await?;
        Ok(Self { gateway: gateway.clone(), tenant: tenant.clone(), shared, has_queued: false })
    }

    /// Runs a `DELETE FROM credentials … RETURNING *`, and gives the number of its rows.
    pub(crate) async fn delete(&mut self, tx: &mut Tx, delete: Statement<'_>) -> Result<usize> {
        let (rows, mut grants) = (delete.fetch_all(&mut **tx).await?, Vec::new());
        for row in &rows {
            let (binding, owner) = (row.try_get("binding")?, row.try_get("end_user")?);
            // A credential that cannot be read can still be deleted.
            if let Ok(Material::Grant(mut grant)) =
                self.tenant.key.open_json(&place(binding, owner), row.try_get("secret")?)
            {
                let server =
                    self.tenant.servers.get(row.try_get::<&str, _>("server")?).filter(|it| it.binding == binding);
                if let Some(secret) = server.and_then(|server| server.settings.auth.as_ref()?.client_secret.as_ref()) {
                    grant.client_mut().secret = Some(secret.expose().to_owned());
                }
                grants.push(*grant);
            }
        }
        self.queue(tx, grants).await.map(|()| rows.len())
    }

    /// Runs a `DELETE FROM logins … RETURNING *`, and queues the revocation of the grants that were parked there.
    pub(crate) async fn delete_logins(&mut self, tx: &mut Tx, delete: Statement<'_>) -> Result<()> {
        let rows = delete.fetch_all(&mut **tx).await?;
        self.queue(tx, rows.iter().filter_map(|row| login::parked_grant(&self.tenant, row)).collect()).await
    }

    pub(super) async fn queue(&mut self, tx: &mut Tx, grants: Vec<Grant>) -> Result<()> {
        if grants.is_empty() {
            return Ok(());
        }
        let seal = |grant| {
            let (id, egress_allow) = (names::new_id("rev"), self.tenant.settings.egress_allow.clone());
            let sealed = self.shared.key.seal_json(&["revocation", &id], &Queued { grant, egress_allow });
            (id, sealed)
        };
        let (ids, sealed): (Vec<_>, Vec<_>) = grants.into_iter().map(seal).unzip();
        let insert = sqlx::query("INSERT INTO revocations (id, secret) SELECT * FROM unnest($1::text[], $2::bytea[])");
        insert.bind(ids).bind(sealed).execute(&mut **tx).await?;
        self.has_queued = true;
        Ok(())
    }

    /// Repeats a bounded delete until it finds nothing, committing each time.
    async fn delete_in_batches<'a>(&mut self, delete: impl Fn() -> Statement<'a>) -> Result<()> {
        loop {
            let mut tx = self.gateway.db.begin_for(&self.tenant.id).await?;
            if self.delete(&mut tx, delete()).await? == 0 {
                return Ok(());
            }
            tx.commit().await?;
        }
    }

    /// Makes the first attempt at what has been committed, and waits a moment for it.
    pub(crate) async fn send(self) {
        if self.has_queued {
            let _ = timeout(PATIENCE, tokio::spawn(revoke_due(self.gateway))).await;
        }
    }
}

/// Deletes all logins and credentials of a tenant. Workers send their revocations.
pub(crate) async fn delete_all(gateway: &Arc<Gateway>, tenant: &Arc<Snapshot>) -> Result<()> {
    let mut revocations = Revocations::new(gateway, tenant).await?;
    let mut tx = gateway.db.begin_for(&tenant.id).await?;
    revocations.delete_logins(&mut tx, sqlx::query("DELETE FROM logins RETURNING *")).await?;
    tx.commit().await?;
    let delete = "DELETE FROM credentials WHERE id IN (SELECT id FROM credentials LIMIT 500) RETURNING *";
    revocations.delete_in_batches(|| sqlx::query(delete)).await
}

/// Deletes the credentials under these bindings, in every tenant. Workers send their revocations.
pub(crate) async fn delete_under(gateway: &Arc<Gateway>, bindings: &[String]) -> Result<()> {
    let tenants =
        sqlx::query_scalar("SELECT DISTINCT tenant_id FROM credentials WHERE binding = ANY($1)").bind(bindings);
    let tenants: Vec<String> = tenants.fetch_all(&mut *gateway.db.begin_system().await?).await?;
    let delete = "DELETE FROM credentials WHERE id IN (SELECT id FROM credentials WHERE binding = ANY($1) LIMIT 500)
                  RETURNING *";
    for id in tenants.into_iter().map(TenantId::from_stored) {
        if let Some(tenant) = gateway.snapshot_by_id(&id).await? {
            Revocations::new(gateway, &tenant).await?.delete_in_batches(|| sqlx::query(delete).bind(bindings)).await?;
        }
    }
    Ok(())
}

/// Sends the revocations that are due, until none is.
pub(crate) async fn revoke_due(gateway: Arc<Gateway>) -> Result<()> {
    while !gateway.is_stopping() {
        let mut tx = gateway.db.begin_system().await?;
        let due: Vec<(String, Vec<u8>, i32)> = sqlx::query_as(CLAIM).bind(AT_ONCE).fetch_all(&mut *tx).await?;
        if due.is_empty() {
            break;
        }
        tx.commit().await?;
        let attempts: Vec<_> =
            due.iter().map(|(id, sealed, attempts)| attempt(&gateway, id, sealed, *attempts)).collect();
        join_all(attempts).await.into_iter().collect::<Result<()>>()?;
    }
    Ok(())
}

async fn attempt(gateway: &Gateway, id: &str, sealed: &[u8], attempts: i32) -> Result<()> {
    if let Ok(Queued { grant, egress_allow }) =
        gateway.shared_snapshot().await?.key.open_json(&["revocation", id], sealed)
        && let Err(error) = grant.revoke(&gateway.http_for(&egress_allow).await?).await
    {
        let may_pass = matches!(error, oauth::Error::Network(_) | oauth::Error::Unavailable(_));
        let given_up = !may_pass || attempts >= MAX_ATTEMPTS;
        tracing::warn!(issuer = grant.issuer(), %error, given_up, "an OAuth token could not be revoked");
        if !given_up {
            return Ok(());
        }
    }
    let mut tx = gateway.db.begin_system().await?;
    sqlx::query("DELETE FROM revocations WHERE id = $1").bind(id).execute(&mut *tx).await?;
    tx.commit().await
}
