//! What handlers take from a request's head.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, request::Parts},
};
use serde::{Deserialize, de::DeserializeOwned};
use toolway_gateway::{
    Code, EditOptions, Error, Gateway, Paging,
    access::{Caller, Credentials, Operator, Overseer},
};
use utoipa::IntoParams;

use crate::{
    context, declared,
    problem::{Problem, Result},
};

pub(crate) type Node = Arc<Gateway>;

pub(crate) const IDEMPOTENCY_KEY: &str = "idempotency-key";

/// A header that may be given once. Two could be read one way by a proxy and another way here.
fn header<'a>(headers: &'a HeaderMap, name: &'static str) -> Result<Option<&'a str>> {
    let mut values = headers.get_all(name).iter();
    let text = values.next().map(|value| std::str::from_utf8(value.as_bytes())).transpose();
    match (text, values.next()) {
        (Ok(text), None) => Ok(text),
        _ => Err(Error::invalid(format!("the header {name} must be given once, in UTF-8")).into()),
    }
}

fn bearer(headers: &HeaderMap) -> Result<&str> {
    match header(headers, "authorization")?.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(token.trim()),
        _ => {
            Err(Error::new(Code::Unauthenticated, "send a key or token in the header `Authorization: Bearer …`").into())
        }
    }
}

pub(crate) fn credentials(headers: &HeaderMap) -> Result<Credentials<'_>> {
    let mut credentials = Credentials::default();
    credentials.token = bearer(headers)?;
    credentials.tenant = header(headers, "toolway-tenant")?;
    credentials.user = header(headers, "toolway-user")?;
    credentials.session = header(headers, "toolway-session")?;
    Ok(credentials)
}

/// Someone who acts for a tenant.
pub(crate) struct As(pub(crate) Caller);

impl FromRequestParts<Node> for As {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, gateway: &Node) -> Result<Self> {
        let caller = context::admit(gateway.authenticate(credentials(&parts.headers)?).await?)?;
        Ok(declared::check(parts).map(|()| Self(caller))?)
    }
}

pub(crate) struct AsOperator(pub(crate) Operator);

impl FromRequestParts<Node> for AsOperator {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, gateway: &Node) -> Result<Self> {
        let operator = gateway.authenticate_operator(bearer(&parts.headers)?).await?;
        Ok(declared::check(parts).map(|()| Self(operator))?)
    }
}

/// The operator, acting on what all tenants share.
pub(crate) struct AsShared(pub(crate) Caller);

impl FromRequestParts<Node> for AsShared {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, gateway: &Node) -> Result<Self> {
        let AsOperator(operator) = AsOperator::from_request_parts(parts, gateway).await?;
        Ok(Self(gateway.shared(&operator).await?))
    }
}

/// Someone who acts for a tenant, or the operator for all.
pub(crate) struct AsOverseer(pub(crate) Overseer);

impl FromRequestParts<Node> for AsOverseer {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, gateway: &Node) -> Result<Self> {
        let overseer = gateway.authenticate_overseer(credentials(&parts.headers)?).await?;
        Ok(declared::check(parts).map(|()| Self(overseer))?)
    }
}

/// How the caller wants work done and answered.
pub(crate) struct Wishes {
    pub(crate) stream: bool,
    pub(crate) respond_async: bool,
    pub(crate) idempotency_key: Option<String>,
    pub(crate) last_event_id: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Wishes {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let lists = |name: &'static str, wanted: &str| {
            let items =
                parts.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).flat_map(|it| it.split(','));
            items.filter_map(|item| item.split(';').next()).any(|item| item.trim().eq_ignore_ascii_case(wanted))
        };
        Ok(Self {
            stream: lists("accept", "text/event-stream"),
            respond_async: lists("prefer", "respond-async"),
            idempotency_key: header(&parts.headers, IDEMPOTENCY_KEY)?.map(str::to_owned),
            last_event_id: header(&parts.headers, "last-event-id")?.map(str::to_owned),
        })
    }
}

/// The conditions of an edit, and whether it is a dry run.
pub(crate) struct Edit(pub(crate) EditOptions);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct DryRun {
    /// Checks the request and shows its result, but stores nothing.
    #[serde(default)]
    dry_run: bool,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the headers that `Edit` reads")]
pub(crate) struct Conditions {
    /// The `ETag` that was read. If it has been changed since, the answer is a 412 and nothing is stored.
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// With `*`, the answer is a 412 if it exists already.
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Edit {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let mut options = EditOptions::default();
        options.dry_run = parse_query::<DryRun>(parts.uri.query(), |_| true)?.dry_run;
        options.if_match = header(&parts.headers, "if-match")?.map(str::to_owned);
        options.if_none_match = header(&parts.headers, "if-none-match")?.map(str::to_owned);
        Ok(Self(options))
    }
}

/// Reads the query's parameters that are `wanted`.
pub(crate) fn parse_query<T: DeserializeOwned>(query: Option<&str>, wanted: impl Fn(&str) -> bool) -> Result<T> {
    let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).filter(|(name, _)| wanted(name));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    let deserializer = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    Ok(serde_path_to_error::deserialize(deserializer)
        .map_err(|error| Error::invalid(format!("in the query, {error}")))?)
}

pub(crate) struct Query<T>(pub(crate) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parse_query(parts.uri.query(), |_| true).map(Self)
    }
}

/// The query of a list: its page, and its filter.
pub(crate) struct Listing<F = NoFilter>(pub(crate) Paging, pub(crate) F);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoFilter {}

impl<S: Sync, F: DeserializeOwned> FromRequestParts<S> for Listing<F> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let (query, is_paging) = (parts.uri.query(), |name: &str| matches!(name, "limit" | "cursor"));
        Ok(Self(parse_query(query, is_paging)?, parse_query(query, |name| !is_paging(name))?))
    }
}
