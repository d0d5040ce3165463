//! Rejects query parameters and conditional headers that a route does not declare.
//!
//! A route that ignored `?dry_run=true` or `If-Match` would store a change that the caller did not want stored. The
//! check reads what each route accepts from the OpenAPI description, and the authentication extractors run it, so no
//! handler can forget it.

use std::{collections::HashMap, sync::LazyLock};

use axum::{
    extract::MatchedPath,
    http::{
        Method,
        header::{IF_MATCH, IF_NONE_MATCH},
        request::Parts,
    },
};
use toolway_gateway::Error;
use utoipa::openapi::{
    OpenApi, RefOr,
    path::{Operation, ParameterIn},
};

/// The parameters that each operation accepts, by route pattern and method.
pub(crate) struct DeclaredParameters(HashMap<String, HashMap<Method, OperationParameters>>);

#[derive(Default)]
struct OperationParameters {
    query: Vec<String>,
    /// Whether the operation accepts `If-Match` and `If-None-Match`.
    accepts_conditions: bool,
}

impl DeclaredParameters {
    pub(crate) fn new(routes: OpenApi) -> Self {
        let mut by_route = HashMap::new();
        for (route, item) in routes.paths.paths {
            let operations = [
                (Method::GET, item.get),
                (Method::PUT, item.put),
                (Method::POST, item.post),
                (Method::PATCH, item.patch),
                (Method::DELETE, item.delete),
            ];
            let by_method = operations
                .into_iter()
                .filter_map(|(method, operation)| Some((method, OperationParameters::new(operation?))));
            by_route.insert(route, by_method.collect());
        }
        Self(by_route)
    }

    fn find(&self, request: &Parts) -> Option<&OperationParameters> {
        let route = request.extensions.get::<MatchedPath>()?;
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        self.0.get(route.as_str())?.get(method)
    }
}

impl OperationParameters {
    fn new(operation: Operation) -> Self {
        let mut declared = Self::default();
        for parameter in operation.parameters.into_iter().flatten() {
            let RefOr::T(parameter) = parameter else { continue };
            match parameter.parameter_in {
                ParameterIn::Query => declared.query.push(parameter.name),
                _ => declared.accepts_conditions |= parameter.name == "If-Match",
            }
        }
        declared
    }
}

/// Fails if the request has a query parameter or a conditional header that its operation does not declare.
pub(crate) fn check(declared: &LazyLock<DeclaredParameters>, request: &Parts) -> Result<(), Error> {
    let query = request.uri.query().unwrap_or_default();
    if query.is_empty() && !is_conditional(request) {
        return Ok(());
    }

    let operation = declared.find(request);
    let known = operation.map(|operation| &operation.query[..]).unwrap_or_default();
    let mut names = form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name);
    if let Some(unknown) = names.find(|name| !known.iter().any(|it| it == name)) {
        let accepted = if known.is_empty() { "none".to_owned() } else { format!("`{}`", known.join("`, `")) };
        return Err(Error::invalid(format!(
            "in the query, unknown parameter `{unknown:.100}`; this route takes {accepted}"
        )));
    }

    if operation.is_some_and(|operation| operation.accepts_conditions) { Ok(()) } else { refuse_conditions(request) }
}

/// For a route that has no ETag.
pub(crate) fn refuse_conditions(request: &Parts) -> Result<(), Error> {
    if is_conditional(request) {
        return Err(Error::invalid("this route has no ETag, so it takes neither `If-Match` nor `If-None-Match`"));
    }
    Ok(())
}

fn is_conditional(request: &Parts) -> bool {
    !request.method.is_safe() && [IF_MATCH, IF_NONE_MATCH].iter().any(|name| request.headers.contains_key(name))
}
