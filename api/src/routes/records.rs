use std::sync::Arc;

use axum::{Json, extract::State};
use toolway_gateway::{
    Gateway, Page, Paging,
    records::audit::{AuditEntry, AuditFilter},
    records::usage::{UsageFilter, UsageTotal},
};
use utoipa_axum::routes;

use crate::{
    extract::{ListQuery, TenantOrOperatorAuth},
    problem::Result,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_audit)).routes(routes!(list_usage))
}

/// List the entries of the audit log
///
/// The operator sees the records of all tenants, unless the request names a tenant.
#[utoipa::path(get, path = "/v1/audit", tag = "Records", params(Paging, AuditFilter),
    responses((status = OK, description = "Returns the audit entries, newest first.", body = Page<AuditEntry>)))]
async fn list_audit(
    gateway: State<Arc<Gateway>>,
    TenantOrOperatorAuth(viewer): TenantOrOperatorAuth,
    ListQuery(paging, filter): ListQuery<AuditFilter>,
) -> Result<Json<Page<AuditEntry>>> {
    Ok(Json(gateway.reports.audit(&viewer, &filter, &paging).await?))
}

/// List usage totals for calls and tokens
///
/// The operator sees the records of all tenants, unless the request names a tenant.
#[utoipa::path(get, path = "/v1/usage", tag = "Records", params(Paging, UsageFilter),
    responses((status = OK, description = "Returns the totals, with the latest day first.", body = Page<UsageTotal>)))]
async fn list_usage(
    gateway: State<Arc<Gateway>>,
    TenantOrOperatorAuth(viewer): TenantOrOperatorAuth,
    ListQuery(paging, filter): ListQuery<UsageFilter>,
) -> Result<Json<Page<UsageTotal>>> {
    Ok(Json(gateway.reports.usage(&viewer, &filter, &paging).await?))
}
