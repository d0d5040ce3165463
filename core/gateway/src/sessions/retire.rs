//! Ends the sessions that are idle, or whose settings, credential or user have changed.

use super::{Sessions, session::LiveSession};
use crate::{
    base::{Name, Result, TenantId, sha256_hex},
    cluster::CredentialChange,
    tenants::TenantSnapshot,
};

impl Sessions {
    /// Closes the sessions that have been unused for their server's idle time.
    pub(crate) fn close_idle(&self) {
        self.pool.remove_idle().iter().for_each(|session| session.close());
    }

    /// Closes every session, and resolves once their child processes have ended.
    pub(crate) async fn close_all(&self) {
        self.pool.close_all().await;
    }

    /// Closes the sessions of an erased end user at once.
    pub(crate) fn close_sessions_of_user(&self, tenant: &TenantId, user_hash: &str) {
        let belongs_to_user = |session: &LiveSession| {
            session.key.tenant == *tenant && session.user().is_some_and(|user| sha256_hex(user) == user_hash)
        };
        self.pool.remove_where(belongs_to_user).iter().for_each(|session| session.close());
    }

    /// Retires the sessions that use a replaced credential. Their calls finish, and the next request gets a new
    /// session.
    pub(crate) fn retire_for_credential(&self, change: &CredentialChange) {
        let outdated = self.pool.remove_where(|session| {
            session.key.tenant == change.tenant
                && session.server.binding == change.binding
                && session.note_credential_change(change)
        });
        outdated.iter().for_each(|session| session.retire());
    }

    /// Checks the sessions of one tenant, or with `None` of all tenants, against their current settings. Those of an
    /// edited server finish their calls. Those of a deleted or disabled server or tenant close at once.
    pub(crate) async fn retire_outdated(&self, tenant: Option<&Name>) -> Result<()> {
        for session in self.pool.find(|session| tenant.is_none_or(|name| session.tenant_name == *name)) {
            let snapshot = match self.tenants.snapshot(&session.tenant_name).await {
                Ok(snapshot) => snapshot,
                Err(error) if error.retryable => return Err(error),
                // One tenant that cannot be read must not keep the others' sessions from being checked.
                Err(_) => continue,
            };
            if snapshot.as_ref().is_some_and(|snapshot| session.is_current(snapshot)) {
                continue;
            }

            self.pool.remove(&session);
            if snapshot.is_some_and(|snapshot| is_server_enabled(&snapshot, &session)) {
                session.retire();
            } else {
                session.close();
            }
        }
        Ok(())
    }
}

/// Whether the session's tenant and server both still exist and are enabled.
fn is_server_enabled(tenant: &TenantSnapshot, session: &LiveSession) -> bool {
    tenant.id == session.key.tenant
        && !tenant.settings.disabled
        && tenant.servers.get(&session.key.server).is_some_and(|server| !server.settings.disabled)
}
