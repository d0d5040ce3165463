//! Who changed what.
//!
//! An entry commits with its change, so neither is ever there without the other. It names fields, and never values.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::{Row, postgres::PgRow};
use utoipa::{IntoParams, ToSchema};

use crate::{
    Gateway, Page, Paging, Result,
    access::{Caller, Overseer, Scope},
    db::{Columns, Tx},
    names,
    tenants::SHARED,
};

/// One change.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Its id.
    pub id: String,
    /// Its tenant. There is none for what the operator shares, or for the deletion of a tenant.
    pub tenant: Option<String>,
    /// Who made it: `operator`, a key's id, `token:` and one of those, or `identity_provider`. `toolway` is the gateway.
    pub actor: String,
    /// The end user that it was made as or for.
    pub user: Option<String>,
    /// What was done, such as `server.updated`.
    pub action: String,
    /// The name or id of what it was done to.
    pub target: String,
    /// The settings that it changed.
    pub fields: Vec<String>,
    /// When it was made.
    pub created_at: DateTime<Utc>,
}

/// Which entries are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct AuditFilter {
    /// Only those of this tenant.
    pub tenant: Option<String>,
    /// Only those of this actor.
    pub actor: Option<String>,
    /// Only those of this end user.
    pub user: Option<String>,
    /// Only those with this action.
    pub action: Option<String>,
    /// Only those with this target.
    pub target: Option<String>,
    /// Only those made at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only those made before this time.
    pub until: Option<DateTime<Utc>>,
}

/// An entry to write.
pub(crate) struct Change<'a> {
    tenant: &'a str,
    actor: String,
    user: &'a str,
    action: &'a str,
    target: &'a str,
    fields: Vec<String>,
}

impl<'a> Change<'a> {
    pub(crate) fn by(caller: &'a Caller, action: &'a str, target: &'a str) -> Self {
        Self {
            actor: caller.actor().into_owned(),
            user: caller.user_column(),
            ..Self::by_operator(&caller.tenant.id, action, target)
        }
    }

    pub(crate) fn by_operator(tenant: &'a str, action: &'a str, target: &'a str) -> Self {
        Self { tenant, actor: "operator".into(), user: "", action, target, fields: Vec::new() }
    }

    pub(crate) fn by_gateway(tenant: &'a str, action: &'a str, target: &'a str) -> Self {
        Self { actor: "toolway".into(), ..Self::by_operator(tenant, action, target) }
    }

    pub(crate) fn about(self, user: &'a str) -> Self {
        Self { user, ..self }
    }

    /// Names the members in which two documents differ.
    pub(crate) fn between<T: Serialize>(self, old: Option<&T>, new: &T) -> Self {
        let members = |document: &T| match serde_json::to_value(document) {
            Ok(Value::Object(members)) => members,
            _ => serde_json::Map::new(),
        };
        let Some((old, new)) = old.map(|old| (members(old), members(new))) else { return self };
        let keys = new.keys().chain(old.keys().filter(|key| !new.contains_key(*key)));
        Self { fields: keys.filter(|key| old.get(*key) != new.get(*key)).cloned().collect(), ..self }
    }

    pub(crate) async fn write(self, tx: &mut Tx) -> Result<()> {
        let insert = sqlx::query(
            "INSERT INTO audit (tenant_id, id, end_user, actor, action, target, fields)
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
        );
        let insert = insert.bind(self.tenant).bind(names::new_id("aud")).bind(self.user).bind(self.actor);
        insert.bind(self.action).bind(self.target).bind(self.fields).execute(&mut **tx).await?;
        Ok(())
    }
}

fn read(row: &PgRow) -> Result<AuditEntry> {
    Ok(AuditEntry {
        id: row.try_get("id")?,
        tenant: row.try_get("name")?,
        actor: row.try_get("actor")?,
        user: row.user()?,
        action: row.try_get("action")?,
        target: row.try_get("target")?,
        fields: row.try_get("fields")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Gateway {
    /// A transaction that sees the audit and usage that `overseer` may.
    pub(crate) async fn begin_overseeing(&self, overseer: &Overseer) -> Result<Tx> {
        let Some(caller) = &overseer.0 else { return self.db.begin_system().await };
        caller.require(Scope::Manage)?;
        self.db.begin(caller).await
    }

    /// Lists changes, the newest first.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub async fn list_audit(
        &self,
        overseer: &Overseer,
        filter: &AuditFilter,
        paging: &Paging,
    ) -> Result<Page<AuditEntry>> {
        let mut tx = self.begin_overseeing(overseer).await?;
        let query = sqlx::query(
            "SELECT audit.*, (SELECT name FROM tenants WHERE tenant_id = audit.tenant_id AND tenant_id <> $1) AS name
             FROM audit WHERE ($2::text IS NULL OR id < $2) AND ($3::text IS NULL OR actor = $3)
               AND ($4::text IS NULL OR end_user = $4) AND ($5::text IS NULL OR action = $5)
               AND ($6::text IS NULL OR target = $6) AND ($7::timestamptz IS NULL OR created_at >= $7)
               AND ($8::timestamptz IS NULL OR created_at < $8)
               AND ($9::text IS NULL OR tenant_id = (SELECT tenant_id FROM tenants WHERE name = $9 AND tenant_id <> $1))
             ORDER BY id DESC LIMIT $10",
        );
        let query = query.persistent(false).bind(SHARED).bind(&paging.cursor).bind(&filter.actor).bind(&filter.user);
        let query = query.bind(&filter.action).bind(&filter.target).bind(filter.since).bind(filter.until);
        let rows = query.bind(&filter.tenant).bind(paging.fetch()?).fetch_all(&mut *tx).await?;
        paging.page(rows.iter().map(read).collect::<Result<Vec<_>>>()?, |entry| entry.id.clone())
    }
}
