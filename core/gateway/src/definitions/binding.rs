//! Chooses the binding for a definition's new settings, and so the credentials that will be used with them.
//!
//! When an edit points a definition somewhere else, the old row is set aside, with its secrets and with every user's
//! credential under its binding. Nothing uses that row, so they never go to the new destination. They are restored if
//! the definition is pointed back at the old destination within a week.

use crate::{
    access::Caller,
    base::{BindingId, Name, Result},
    credentials,
    settings::{Definition, Server, Stored},
    store::Tx,
    tenants::store::definitions as store,
};

/// New settings, and the row to save them in.
pub(super) struct BoundSettings<T> {
    /// If a row has been restored, these include the secrets that it had.
    pub(super) settings: T,
    pub(super) binding: BindingId,
    /// The row's session revision if its open sessions may continue, and otherwise `None`.
    pub(super) session_revision: Option<i64>,
}

/// Chooses the first that fits: the row in use, a row that was set aside for the same destination, or a new row.
pub(super) async fn bind<T: Definition>(
    tx: &mut Tx,
    caller: &Caller,
    name: &Name,
    old: Option<&Stored<T>>,
    settings: T,
) -> Result<BoundSettings<T>> {
    if let Some(old) = old {
        if settings.keeps_credentials_of(&old.settings) {
            delete_superseded_credential(tx, caller, old, &settings).await?;
            let session_revision = settings.keeps_sessions_of(&old.settings).then_some(old.session_revision);
            return Ok(BoundSettings { settings, binding: old.binding.clone(), session_revision });
        }
        if T::KIND == Server::KIND {
            audit_dropped_credentials(tx, caller, old).await?;
        }
    }

    let rows = store::list_set_aside(tx, T::KIND, name).await?;
    let restorable = rows
        .iter()
        .filter_map(|row| row.open::<T>(&caller.tenant.key).ok())
        .find(|earlier| settings.keeps_credentials_of(&earlier.settings))
        .filter(|earlier| !may_be_moving_to_another_issuer(&earlier.settings, old.map(|old| &old.settings), &settings));
    store::set_aside(tx, T::KIND, name).await?;

    match restorable {
        Some(earlier) => restore(tx, caller, earlier, settings).await,
        None => Ok(BoundSettings { settings, binding: BindingId::generate(), session_revision: None }),
    }
}

/// An OAuth client is moved to another issuer by removing `auth`, and setting it again with a new secret. The `earlier`
/// grants must then stay set aside, because refreshing one would send the new secret to the old issuer.
fn may_be_moving_to_another_issuer<T: Definition>(earlier: &T, current: Option<&T>, new: &T) -> bool {
    let has_auth_now = current.is_some_and(T::has_auth);
    let has_new_secret = new.client_secret().is_some_and(|secret| earlier.client_secret() != Some(secret));
    !has_auth_now && has_new_secret
}

async fn restore<T: Definition>(
    tx: &mut Tx,
    caller: &Caller,
    earlier: Stored<T>,
    settings: T,
) -> Result<BoundSettings<T>> {
    delete_superseded_credential(tx, caller, &earlier, &settings).await?;

    // A client is tied to its issuer to protect its secret. A caller who has just supplied that secret knows it anyway.
    if settings.client_secret() == earlier.settings.client_secret() {
        credentials::unbind_issuer(tx, &earlier.binding).await?;
    }

    let settings = settings.with_secrets_of(&earlier.settings);
    caller.audit(&format!("{}.credentials_restored", T::KIND), &earlier.name).write(tx).await?;
    Ok(BoundSettings { settings, binding: earlier.binding, session_revision: None })
}

/// If the new settings bring a token or headers, deletes the tenant's stored credential, which would override them.
async fn delete_superseded_credential<T: Definition>(
    tx: &mut Tx,
    caller: &Caller,
    old: &Stored<T>,
    new: &T,
) -> Result<()> {
    if new.supersedes_credential_of(&old.settings) && credentials::delete_tenants_own(tx, &old.binding).await? {
        caller.audit("credential.deleted", &old.name).write(tx).await?;
    }
    Ok(())
}

/// Writes an audit entry if setting this server's row aside may disconnect anyone.
async fn audit_dropped_credentials<T: Definition>(tx: &mut Tx, caller: &Caller, server: &Stored<T>) -> Result<()> {
    // The transaction of an end user, or of the operator at a shared server, does not see all the credentials.
    let may_have_unseen = caller.tenant.id.is_shared() || caller.user.is_some();
    if may_have_unseen || credentials::any_under_binding(tx, &server.binding).await? {
        caller.audit("server.credentials_dropped", &server.name).write(tx).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const URL: &str = "https://example.com/mcp";

    fn with_client(secret: Option<&str>) -> Server {
        Server::from_json(json!({"url": URL, "auth": {"type": "oauth", "client_id": "app", "client_secret": secret}}))
    }

    #[test]
    fn only_a_new_client_secret_keeps_old_grants_set_aside() {
        let without_auth = Server::from_json(json!({"url": URL}));
        let is_moving = |secret| {
            may_be_moving_to_another_issuer(&with_client(Some("old")), Some(&without_auth), &with_client(secret))
        };
        assert_eq!([Some("new"), Some("old"), None].map(is_moving), [true, false, false]);
    }

    #[test]
    fn a_server_that_has_kept_its_auth_is_not_moving_to_another_issuer() {
        let old = with_client(Some("old"));
        assert!(!may_be_moving_to_another_issuer(&old, Some(&old), &with_client(Some("new"))));
    }
}
