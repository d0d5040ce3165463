//! Ends all tokens that a user has been given so far.
//!
//! Tokens are not stored. So what is stored is a time, the *cutoff*, and a user's token from before it is refused.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::{Caller, Scope, authenticate::refused, hash};
use crate::{
    Error, Gateway, Result,
    actions::{self, Revoked},
    audit,
    cluster::Change,
    db::Tx,
    names,
    tenants::TenantId,
};

/// What a user's cutoff is cached under.
fn cache_key(tenant: &TenantId, user_hash: &str) -> String {
    [&**tenant, "/", user_hash].concat()
}

/// Sets a user's cutoff to now, and gives what nodes must drop from their caches.
pub(crate) async fn end_tokens(tx: &mut Tx, tenant: &TenantId, user: &str) -> Result<Change> {
    let upsert = sqlx::query(
        "INSERT INTO token_cutoffs VALUES ($1, $2, clock_timestamp())
         ON CONFLICT (user_hash, tenant_id) DO UPDATE SET cutoff = clock_timestamp()",
    );
    let user_hash = hash(user);
    upsert.bind(&**tenant).bind(&user_hash).execute(&mut **tx).await?;
    Ok(Change::TokenCutoff(cache_key(tenant, &user_hash)))
}

impl Caller {
    /// Checks that it may manage the end user with this id.
    pub(crate) fn manageable_user(&self, user: &str) -> Result<Arc<str>> {
        self.require(Scope::Manage)?;
        let user = names::label("a user's id", user)?;
        match &self.user {
            Some(own) if *own != user => Err(Error::not_found("user", &user)),
            _ => Ok(user),
        }
    }
}

impl Gateway {
    pub(super) async fn ensure_after_cutoff(
        &self,
        tenant: &TenantId,
        user: &str,
        issued_at: DateTime<Utc>,
    ) -> Result<()> {
        let user_hash = hash(user);
        let load = || async {
            let query = sqlx::query_scalar("SELECT cutoff FROM token_cutoffs WHERE user_hash = $1").bind(&user_hash);
            Ok(query.fetch_optional(&mut *self.db.begin_for(tenant).await?).await?)
        };
        match self.tokens.cutoffs.get(&cache_key(tenant, &user_hash), load).await? {
            Some(cutoff) if issued_at <= *cutoff => Err(refused("its user's tokens have been ended")),
            _ => Ok(()),
        }
    }

    /// Ends every token that has been issued for a user so far, with the streams and the waiting work of those tokens.
    ///
    /// # Errors
    /// The caller lacks `manage`, or acts as another user.
    pub async fn delete_user_tokens(self: &Arc<Self>, caller: &Caller, user: &str) -> Result<()> {
        let (user, tenant) = (caller.manageable_user(user)?, &caller.tenant.id);
        let mut tx = self.db.begin(caller).await?;
        let change = end_tokens(&mut tx, tenant, &user).await?;
        audit::Change::by(caller, "user.tokens_deleted", &hash(&user)).about(&user).write(&mut tx).await?;
        self.commit_changes(tx, [change]).await?;
        actions::cancel_impossible_approvals(self, tenant, Revoked::TokensOf(&user)).await;
        Ok(())
    }
}
