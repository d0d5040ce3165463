//! Extractors that authenticate a request. Each also rejects parameters that the route does not declare.

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, request::Parts},
};
use toolway_gateway::{
    Code, Error,
    access::{AuthHeaders, Caller, Viewer},
    tenants::Operator,
};

use super::headers::single_headers;
use crate::{
    context, parameters,
    problem::{Problem, Result},
    state::AppState,
};

fn bearer_token(authorization: Option<&str>) -> Result<&str> {
    match authorization.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => {
            Err(Error::new(Code::Unauthenticated, "send a key or token in the header `Authorization: Bearer …`").into())
        }
    }
}

/// Reads the bearer token, and the headers that name the tenant, end user, session and attributes to act with.
pub(crate) fn credentials(headers: &HeaderMap) -> Result<AuthHeaders<'_>> {
    let names = ["authorization", "toolway-tenant", "toolway-user", "toolway-session", "toolway-attributes"];
    let [authorization, tenant, user, session, attributes] = single_headers(headers, names)?;
    let mut credentials = AuthHeaders::default();
    credentials.token = bearer_token(authorization)?;
    credentials.tenant = tenant;
    credentials.user = user;
    credentials.session = session;
    credentials.attributes = attributes;
    Ok(credentials)
}

/// Authenticates a caller who acts for one tenant: with a key or token, or as the operator with `Toolway-Tenant`.
pub(crate) struct TenantAuth(pub(crate) Caller);

impl FromRequestParts<AppState> for TenantAuth {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self> {
        let caller = state.gateway.access.authenticate(credentials(&parts.headers)?).await?;
        let caller = context::attach_caller(caller)?;
        parameters::check(state.parameters, parts)?;
        Ok(Self(caller))
    }
}

/// Authenticates the operator.
pub(crate) struct OperatorAuth(pub(crate) Operator);

impl FromRequestParts<AppState> for OperatorAuth {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self> {
        let [authorization] = single_headers(&parts.headers, ["authorization"])?;
        let operator = state.gateway.access.authenticate_operator(bearer_token(authorization)?).await?;
        parameters::check(state.parameters, parts)?;
        Ok(Self(operator))
    }
}

/// Authenticates the operator, as the caller that owns what all tenants share.
pub(crate) struct SharedAuth(pub(crate) Caller);

impl FromRequestParts<AppState> for SharedAuth {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self> {
        let OperatorAuth(operator) = OperatorAuth::from_request_parts(parts, state).await?;
        Ok(Self(state.gateway.access.shared_caller(&operator).await?))
    }
}

/// Authenticates either a caller who acts for one tenant, or the operator acting across all tenants.
pub(crate) struct TenantOrOperatorAuth(pub(crate) Viewer);

impl FromRequestParts<AppState> for TenantOrOperatorAuth {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &AppState) -> Result<Self> {
        let viewer = state.gateway.access.authenticate_viewer(credentials(&parts.headers)?).await?;
        parameters::check(state.parameters, parts)?;
        Ok(Self(viewer))
    }
}
