use axum::{Json, extract::State};
use toolway_gateway::{
    Page, Paging,
    audit::{AuditEntry, AuditFilter},
    usage::{UsageFilter, UsageTotal},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{AsOverseer, Listing, Node},
    problem::Result,
};

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(list_audit)).routes(routes!(list_usage))
}

/// List who changed what
///
/// The operator sees all tenants, unless the request names one.
#[utoipa::path(get, path = "/v1/audit", tag = "Records", params(Paging, AuditFilter),
    responses((status = OK, description = "The changes, the newest first.", body = Page<AuditEntry>)))]
async fn list_audit(
    gateway: State<Node>,
    AsOverseer(overseer): AsOverseer,
    Listing(paging, filter): Listing<AuditFilter>,
) -> Result<Json<Page<AuditEntry>>> {
    Ok(Json(gateway.list_audit(&overseer, &filter, &paging).await?))
}

/// Sum up calls and tokens
///
/// The operator sees all tenants, unless the request names one.
#[utoipa::path(get, path = "/v1/usage", tag = "Records", params(Paging, UsageFilter),
    responses((status = OK, description = "The totals, the latest day first.", body = Page<UsageTotal>)))]
async fn list_usage(
    gateway: State<Node>,
    AsOverseer(overseer): AsOverseer,
    Listing(paging, filter): Listing<UsageFilter>,
) -> Result<Json<Page<UsageTotal>>> {
    Ok(Json(gateway.list_usage(&overseer, &filter, &paging).await?))
}
