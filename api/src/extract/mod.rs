//! Extractors for a request's headers and query. The extractors for its body are in `body`.

mod auth;
mod headers;
mod query;

pub(crate) use self::{
    auth::{OperatorAuth, SharedAuth, TenantAuth, TenantOrOperatorAuth, credentials},
    headers::{IDEMPOTENCY_KEY, RequestOptions},
    query::{ConditionHeaders, DryRunQuery, EditParams, ListQuery, Query, WaitQuery, parse_query},
};
