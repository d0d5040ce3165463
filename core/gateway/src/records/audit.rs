//! The audit log: who changed what. An entry names the fields that changed, and never their values.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::store;
pub(crate) use super::store::audit::{anonymize_user, delete_tenant, list, prune};
use crate::{
    base::{Result, TenantId, document::members},
    store::Tx,
};

/// An entry in the audit log, which records one change.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct AuditEntry {
    /// The entry's id.
    pub id: String,
    /// The tenant in which the change was made. It is null for a change to what the operator shares with all tenants,
    /// and for the deletion of a tenant.
    pub tenant: Option<String>,
    /// Who made the change: `operator`, a key's id, `token:` followed by whichever of those two minted the token,
    /// `identity_provider`, or `toolway` for the gateway itself.
    pub actor: String,
    /// The end user that the actor acted as, or that the change was made for.
    pub user: Option<String>,
    /// What was done, such as `server.updated`.
    pub action: String,
    /// The name or id of the thing that was changed.
    pub target: String,
    /// The names of the settings that were changed.
    pub fields: Vec<String>,
    /// When the change was made.
    pub created_at: DateTime<Utc>,
}

/// Selects entries of the audit log.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct AuditFilter {
    /// Lists only the entries of this tenant.
    pub tenant: Option<String>,
    /// Lists only the entries of this actor.
    pub actor: Option<String>,
    /// Lists only the entries of this end user.
    pub user: Option<String>,
    /// Lists only the entries with this action, such as `server.updated`.
    pub action: Option<String>,
    /// Lists only the entries with this target.
    pub target: Option<String>,
    /// Lists only the changes made at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Lists only the changes made before this time.
    pub until: Option<DateTime<Utc>>,
}

/// An entry that has yet to be written.
pub(crate) struct NewEntry<'a> {
    pub(super) tenant: TenantId,
    pub(super) actor: String,
    /// The empty string if there is no end user.
    pub(super) user: &'a str,
    pub(super) action: &'a str,
    pub(super) target: &'a str,
    pub(super) fields: Vec<String>,
}

impl<'a> NewEntry<'a> {
    pub(crate) fn new(tenant: &TenantId, actor: String, user: &'a str, action: &'a str, target: &'a str) -> Self {
        Self { tenant: tenant.clone(), actor, user, action, target, fields: Vec::new() }
    }

    pub(crate) fn by_operator(tenant: &TenantId, action: &'a str, target: &'a str) -> Self {
        Self::new(tenant, "operator".into(), "", action, target)
    }

    /// An entry for a change that the gateway has made on its own.
    pub(crate) fn by_gateway(tenant: &TenantId, action: &'a str, target: &'a str) -> Self {
        Self::new(tenant, "toolway".into(), "", action, target)
    }

    /// Sets the end user that the entry is about. The empty string stands for none.
    pub(crate) fn about(self, user: &'a str) -> Self {
        Self { user, ..self }
    }

    /// Records the names of the top-level members in which two documents differ. Without an old one, it records none.
    pub(crate) fn between<T: Serialize>(self, old: Option<&T>, new: &T) -> Self {
        let Some(old) = old else { return self };
        let old = members(old);
        let new = members(new);

        let removed = old.keys().filter(|key| !new.contains_key(*key));
        let fields = new.keys().chain(removed).filter(|key| old.get(*key) != new.get(*key)).cloned().collect();
        Self { fields, ..self }
    }

    pub(crate) async fn write(self, tx: &mut Tx) -> Result<()> {
        store::audit::insert(tx, self).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn changed_fields(old: Option<&Value>, new: &Value) -> Vec<String> {
        NewEntry::by_operator(&TenantId::shared(), "server.updated", "a").between(old, new).fields
    }

    #[test]
    fn an_entry_names_added_changed_and_removed_fields() {
        let old = json!({"changed": 1, "removed": 1, "same": 1});
        let new = json!({"added": 1, "changed": 2, "same": 1});
        assert_eq!(changed_fields(Some(&old), &new), ["added", "changed", "removed"]);
    }

    #[test]
    fn a_creation_names_no_fields() {
        assert_eq!(changed_fields(None, &json!({"added": 1})), [""; 0]);
    }
}
