//! Extractors for the query string.

use std::time::Duration;

use axum::{extract::FromRequestParts, http::request::Parts};
use serde::{Deserialize, de::DeserializeOwned};
use toolway_gateway::{EditOptions, Error, Paging};
use utoipa::IntoParams;

use super::headers::single_headers;
use crate::problem::{Problem, Result};

/// Deserializes the query parameters whose names `include` accepts, and skips the others.
pub(crate) fn parse_query<T: DeserializeOwned>(query: Option<&str>, include: impl Fn(&str) -> bool) -> Result<T> {
    let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes()).filter(|(name, _)| include(name));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();

    let deserializer = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(deserializer).map_err(|error| {
        let hint = match error.path().to_string().as_str() {
            "since" | "until" => ". Write a time as 2027-01-31T12:00:00Z, and a day of usage as 2027-01-31",
            _ => "",
        };
        Error::invalid(format!("in the query, {error}{hint}")).into()
    })
}

/// Like axum's `Query`, but it rejects with a problem that names the faulty parameter.
pub(crate) struct Query<T>(pub(crate) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parse_query(parts.uri.query(), |_| true).map(Self)
    }
}

/// The query of a list route: `limit` and `cursor` as the paging, and all other parameters as the filter `F`.
pub(crate) struct ListQuery<F = NoFilter>(pub(crate) Paging, pub(crate) F);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoFilter {}

impl<S: Sync, F: DeserializeOwned> FromRequestParts<S> for ListQuery<F> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let is_paging = |name: &str| matches!(name, "limit" | "cursor");
        let paging = parse_query(parts.uri.query(), is_paging)?;
        let filter = parse_query(parts.uri.query(), |name| !is_paging(name))?;
        Ok(Self(paging, filter))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct WaitQuery {
    /// How many seconds to wait, at most, for it to end or to need an action.
    #[serde(default)]
    #[param(maximum = 300)]
    wait: u32,
}

impl WaitQuery {
    pub(crate) fn duration(&self) -> Duration {
        Duration::from_secs(self.wait.into())
    }
}

/// The options of a request that changes settings: `?dry_run`, `If-Match` and `If-None-Match`.
pub(crate) struct EditParams(pub(crate) EditOptions);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct DryRunQuery {
    /// If true, Toolway validates the request and returns its result, but stores nothing.
    #[serde(default)]
    dry_run: bool,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes the headers that `EditParams` reads")]
pub(crate) struct ConditionHeaders {
    /// Send the `ETag` of the version that you read. If the object has changed since then, the request fails with 412
    /// and nothing is stored.
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// Send `*` to make the request fail with 412 if the object already exists.
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for EditParams {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let mut options = EditOptions::default();
        options.dry_run = parse_query::<DryRunQuery>(parts.uri.query(), |_| true)?.dry_run;
        let [if_match, if_none_match] = single_headers(&parts.headers, ["if-match", "if-none-match"])?;
        options.if_match = if_match.map(str::to_owned);
        options.if_none_match = if_none_match.map(str::to_owned);
        Ok(Self(options))
    }
}
