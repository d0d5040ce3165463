//! A tenant's rules, and the operator's. A tenant's rule never takes the place of a shared one.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    response::Response,
};
use serde_json::Value;
use toolway_gateway::{Gateway, Page, Paging, calls::CallFilter, rules::RuleTrial, settings::Rule};
use utoipa_axum::routes;

use crate::{
    body::{JsonBody, PutBody},
    extract::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, Query, SharedAuth, TenantAuth},
    problem::Result,
    reply,
    state::Routes,
};

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_rules))
        .routes(routes!(put_rule, get_rule, patch_rule, delete_rule))
        .routes(routes!(test_rule))
        .routes(routes!(list_shared_rules))
        .routes(routes!(put_shared_rule, get_shared_rule, patch_shared_rule, delete_shared_rule))
}

/// List rules
#[utoipa::path(get, path = "/v1/rules", tag = "Rules", params(Paging),
    responses((status = OK, description = "Returns the rules, sorted by name.", body = Page<Rule>)))]
async fn list_rules(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Rule>>> {
    Ok(Json(gateway.rules.list(&caller, &paging)?))
}

/// Create or replace a rule
#[utoipa::path(put, path = "/v1/rules/{name}", tag = "Rules", params(DryRunQuery, ConditionHeaders),
    request_body = Rule,
    responses(
        (status = OK, description = "The rule was replaced, or left unchanged if the request had no body.",
            body = Rule),
        (status = CREATED, description = "The rule was created.", body = Rule),
    ))]
async fn put_rule(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(rule): PutBody<Rule>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.rules.put(&caller, &name, rule, &options).await?, &options))
}

/// Get a rule
#[utoipa::path(get, path = "/v1/rules/{name}", tag = "Rules",
    responses((status = OK, description = "Returns the rule, without its secrets.", body = Rule)))]
async fn get_rule(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.rules.get(&caller, &name)?))
}

/// Change a rule
#[utoipa::path(patch, path = "/v1/rules/{name}", tag = "Rules", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the rule.",
        example = json!({"mode": "enforce"})),
    responses((status = OK, description = "Returns the rule.", body = Rule)))]
async fn patch_rule(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.rules.patch(&caller, &name, &patch, &options).await?, &options))
}

/// Delete a rule
#[utoipa::path(delete, path = "/v1/rules/{name}", tag = "Rules", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The rule was deleted.")))]
async fn delete_rule(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.rules.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Try a rule on stored calls
///
/// The body is a rule, which need not be saved. Without a body, the saved rule of this name is tried. Nothing is
/// changed, and no hook is asked.
#[utoipa::path(post, path = "/v1/rules/{name}/test", tag = "Rules", params(CallFilter), request_body = Rule,
    responses((status = OK, description = "Returns what the rule would have matched.", body = RuleTrial)))]
async fn test_rule(
    gateway: State<Arc<Gateway>>,
    TenantAuth(caller): TenantAuth,
    Path(name): Path<String>,
    Query(filter): Query<CallFilter>,
    PutBody(rule): PutBody<Rule>,
) -> Result<Json<RuleTrial>> {
    Ok(Json(gateway.rules.test(&caller, &name, rule, &filter).await?))
}

/// List shared rules
#[utoipa::path(get, path = "/v1/shared/rules", tag = "Shared", params(Paging),
    responses((status = OK, description = "Returns the rules, sorted by name.", body = Page<Rule>)))]
async fn list_shared_rules(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    ListQuery(paging, _): ListQuery,
) -> Result<Json<Page<Rule>>> {
    Ok(Json(gateway.rules.list(&caller, &paging)?))
}

/// Create or replace a shared rule
#[utoipa::path(put, path = "/v1/shared/rules/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body = Rule,
    responses(
        (status = OK, description = "The rule was replaced, or left unchanged if the request had no body.",
            body = Rule),
        (status = CREATED, description = "The rule was created.", body = Rule),
    ))]
async fn put_shared_rule(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    PutBody(rule): PutBody<Rule>,
) -> Result<Response> {
    Ok(reply::replaced(gateway.rules.put(&caller, &name, rule, &options).await?, &options))
}

/// Get a shared rule
#[utoipa::path(get, path = "/v1/shared/rules/{name}", tag = "Shared",
    responses((status = OK, description = "Returns the rule, without its secrets.", body = Rule)))]
async fn get_shared_rule(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
) -> Result<Response> {
    Ok(reply::with_etag(gateway.rules.get(&caller, &name)?))
}

/// Change a shared rule
#[utoipa::path(patch, path = "/v1/shared/rules/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    request_body(content = Object, description = "A JSON merge patch (RFC 7396) for the rule.",
        example = json!({"mode": "enforce"})),
    responses((status = OK, description = "Returns the rule.", body = Rule)))]
async fn patch_shared_rule(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
    JsonBody(patch): JsonBody<Value>,
) -> Result<Response> {
    Ok(reply::edited(gateway.rules.patch(&caller, &name, &patch, &options).await?, &options))
}

/// Delete a shared rule
#[utoipa::path(delete, path = "/v1/shared/rules/{name}", tag = "Shared", params(DryRunQuery, ConditionHeaders),
    responses((status = NO_CONTENT, description = "The rule was deleted.")))]
async fn delete_shared_rule(
    gateway: State<Arc<Gateway>>,
    SharedAuth(caller): SharedAuth,
    Path(name): Path<String>,
    EditParams(options): EditParams,
) -> Result<StatusCode> {
    gateway.rules.delete(&caller, &name, &options).await?;
    Ok(StatusCode::NO_CONTENT)
}
