//! The SQL for the table `audit`.

use chrono::{DateTime, Utc};

use crate::{
    base::{AuditId, Page, Paging, Result, TenantId},
    records::audit::{AuditEntry, AuditFilter, NewEntry},
    store::{Db, EmptyAsNone, Tx, row},
};

row! {
    struct AuditRow {
        id: AuditId,
        tenant_name: Option<String>,
        actor: String,
        end_user: EmptyAsNone,
        action: String,
        target: String,
        fields: Vec<String>,
        created_at: DateTime<Utc>,
    }
}

impl From<AuditRow> for AuditEntry {
    fn from(row: AuditRow) -> Self {
        Self {
            id: row.id.to_string(),
            tenant: row.tenant_name,
            actor: row.actor,
            user: row.end_user.into_string(),
            action: row.action,
            target: row.target,
            fields: row.fields,
            created_at: row.created_at,
        }
    }
}

pub(crate) async fn insert(tx: &mut Tx, entry: NewEntry<'_>) -> Result<()> {
    sqlx::query(
        "INSERT INTO audit (tenant_id, id, end_user, actor, action, target, fields)
         VALUES ($1, $2, $3, $4, $5, $6, $7)",
    )
    .bind(entry.tenant)
    .bind(AuditId::generate())
    .bind(entry.user)
    .bind(entry.actor)
    .bind(entry.action)
    .bind(entry.target)
    .bind(entry.fields)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// Lists the entries that the transaction can see, the newest first.
pub(crate) async fn list(tx: &mut Tx, filter: &AuditFilter, paging: &Paging) -> Result<Page<AuditEntry>> {
    let rows: Vec<AuditRow> = sqlx::query_as(
        "SELECT audit.*,
                (SELECT name FROM tenants WHERE tenant_id = audit.tenant_id AND tenant_id <> $1) AS tenant_name
         FROM audit WHERE ($2::text IS NULL OR id < $2) AND ($3::text IS NULL OR actor = $3)
           AND ($4::text IS NULL OR end_user = $4) AND ($5::text IS NULL OR action = $5)
           AND ($6::text IS NULL OR target = $6) AND ($7::timestamptz IS NULL OR created_at >= $7)
           AND ($8::timestamptz IS NULL OR created_at < $8)
           AND ($9::text IS NULL OR tenant_id = (SELECT tenant_id FROM tenants WHERE name = $9 AND tenant_id <> $1))
         ORDER BY id DESC LIMIT $10",
    )
    .persistent(false)
    .bind(TenantId::shared())
    .bind(paging.id_cursor(AuditId::PREFIX)?)
    .bind(&filter.actor)
    .bind(&filter.user)
    .bind(&filter.action)
    .bind(&filter.target)
    .bind(filter.since)
    .bind(filter.until)
    .bind(&filter.tenant)
    .bind(paging.fetch()?)
    .fetch_all(&mut **tx)
    .await?;
    paging.page(rows.into_iter().map(AuditEntry::from), |entry| entry.id.clone())
}

/// Replaces an end user's id with `(erased)`. The entries stay, so that the tenant's history is complete.
pub(crate) async fn anonymize_user(db: &Db, tenant: &TenantId, user: &str) -> Result<()> {
    const UPDATE: &str = "
        UPDATE audit SET end_user = '(erased)'
        WHERE id IN (SELECT id FROM audit WHERE end_user = $1 AND $1 <> '(erased)' LIMIT 10000)";
    db.in_batches(Some(tenant), || sqlx::query(UPDATE).persistent(false).bind(user)).await
}

/// A tenant's role may not delete from the audit log, so this runs across tenants.
pub(crate) async fn delete_tenant(db: &Db, tenant: &TenantId) -> Result<()> {
    const DELETE: &str =
        "DELETE FROM audit WHERE tenant_id = $1 AND id IN (SELECT id FROM audit WHERE tenant_id = $1 LIMIT 10000)";
    db.in_batches(None, || sqlx::query(DELETE).persistent(false).bind(tenant)).await
}

/// Deletes the entries that are older than both 400 days and their tenant's `retention_days`.
pub(crate) async fn prune(db: &Db) -> Result<()> {
    const DELETE: &str = "
        DELETE FROM audit WHERE id IN (
            SELECT id FROM audit JOIN tenants USING (tenant_id) WHERE audit.created_at < now() - interval '400 days'
            AND audit.created_at < now() - make_interval(days => retention_days) LIMIT 10000)";
    db.in_batches(None, || sqlx::query(DELETE)).await
}
