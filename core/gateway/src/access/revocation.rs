//! Revokes the tokens and keys of an end user.
//!
//! Tokens are not stored, so they cannot be deleted. Instead a time is stored for the user, the *cutoff*, and each of
//! their tokens that was issued up to that time is refused.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::{Access, Caller, refused, store};
use crate::{
    base::{KeyId, Result, TenantId, sha256_hex},
    cluster::Change,
    store::Tx,
};

/// Published after access has been revoked, so that approvals whose calls can no longer be sent are cancelled.
pub(crate) enum Revocation {
    /// This key has been deleted or changed.
    Key(TenantId, KeyId),
    /// All tokens that this end user has been given so far have been revoked.
    UsersTokens(TenantId, Arc<str>),
}

impl Access {
    /// Revokes every token that has been issued for a user so far. The streams and waiting work of those tokens end.
    ///
    /// # Errors
    /// The caller lacks `manage`, or acts as another user.
    pub async fn delete_user_tokens(&self, caller: &Caller, user: &str) -> Result<()> {
        let user = caller.manageable_user(user)?;
        let tenant = &caller.tenant.id;

        let mut tx = self.db.begin(caller).await?;
        let change = revoke_tokens(&mut tx, tenant, &user).await?;
        caller.audit("user.tokens_deleted", &sha256_hex(user.as_bytes())).about(&user).write(&mut tx).await?;
        self.cluster.changes.commit(tx, [change]).await?;

        self.events.publish(Revocation::UsersTokens(tenant.clone(), user)).await;
        Ok(())
    }

    /// Deletes the keys and revokes the tokens of a user who is being erased. Commit `tx` with the returned changes, so
    /// that every node drops them from its caches.
    pub(crate) async fn revoke_user(&self, tx: &mut Tx, tenant: &TenantId, user: &str) -> Result<Vec<Change>> {
        let keys = store::lock_keys_of_user(tx, user).await?;
        let mut changes: Vec<_> = store::delete_keys(tx, &keys).await?.into_iter().map(Change::Key).collect();
        changes.push(revoke_tokens(tx, tenant, user).await?);
        Ok(changes)
    }

    /// Deletes the replaced secrets and the cutoffs that are more than 400 days old.
    pub(crate) async fn prune(&self) -> Result<()> {
        store::prune(&self.db).await
    }

    /// Refuses a user's token if it was issued no later than their cutoff.
    pub(super) async fn ensure_after_cutoff(
        &self,
        tenant: &TenantId,
        user: &str,
        issued_at: DateTime<Utc>,
    ) -> Result<()> {
        let user_hash = sha256_hex(user);
        let load = || store::find_cutoff(&self.db, tenant, &user_hash);
        match self.token_cutoffs.get(&cache_key(tenant, &user_hash), load).await? {
            Some(cutoff) if issued_at <= *cutoff => Err(refused("its user's tokens have been ended")),
            _ => Ok(()),
        }
    }
}

/// Sets a user's cutoff to now. Returns the change that drops the old cutoff from every node's cache.
async fn revoke_tokens(tx: &mut Tx, tenant: &TenantId, user: &str) -> Result<Change> {
    let user_hash = sha256_hex(user);
    store::set_cutoff_to_now(tx, tenant, &user_hash).await?;
    Ok(Change::TokenCutoff(cache_key(tenant, &user_hash)))
}

fn cache_key(tenant: &TenantId, user_hash: &str) -> String {
    [tenant.as_str(), "/", user_hash].concat()
}
