//! Refuses a query parameter or a condition that its route does not declare.
//!
//! Ignoring `?dry_run=true` or `If-Match` would store what the caller meant not to. The OpenAPI description says what each
//! route takes, so no handler can forget the check.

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
    RefOr,
    path::{Operation, ParameterIn},
};

use crate::routes;

#[derive(Default)]
struct Declared {
    query: Vec<String>,
    takes_conditions: bool,
}

/// By route and method.
static DECLARED: LazyLock<HashMap<String, Vec<(Method, Declared)>>> = LazyLock::new(|| {
    let mut declared = HashMap::new();
    for (route, item) in routes::all().into_openapi().paths.paths {
        let operations = [
            (Method::GET, item.get),
            (Method::PUT, item.put),
            (Method::POST, item.post),
            (Method::PATCH, item.patch),
            (Method::DELETE, item.delete),
        ];
        let read = |(method, operation): (_, Option<_>)| Some((method, Declared::by(operation?)));
        declared.insert(route, operations.into_iter().filter_map(read).collect());
    }
    declared
});

impl Declared {
    fn by(operation: Operation) -> Self {
        let mut declared = Self::default();
        for parameter in operation.parameters.into_iter().flatten() {
            let RefOr::T(parameter) = parameter else { continue };
            match parameter.parameter_in {
                ParameterIn::Query => declared.query.push(parameter.name),
                _ => declared.takes_conditions |= parameter.name == "If-Match",
            }
        }
        declared
    }
}

/// A route that the description does not have, such as an MCP endpoint, takes neither.
pub(crate) fn check(request: &Parts) -> Result<(), Error> {
    let query = request.uri.query().unwrap_or_default();
    let is_conditional =
        !request.method.is_safe() && [IF_MATCH, IF_NONE_MATCH].iter().any(|name| request.headers.contains_key(name));
    if query.is_empty() && !is_conditional {
        return Ok(());
    }
    let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
    let operations = request.extensions.get::<MatchedPath>().and_then(|route| DECLARED.get(route.as_str()));
    let declared = operations.into_iter().flatten().find(|(it, _)| it == method).map(|(_, declared)| declared);
    let known = declared.map(|declared| &declared.query[..]).unwrap_or_default();
    if let Some((unknown, _)) =
        form_urlencoded::parse(query.as_bytes()).find(|(name, _)| !known.iter().any(|it| it == name))
    {
        let takes = if known.is_empty() { "none".to_owned() } else { format!("`{}`", known.join("`, `")) };
        return Err(Error::invalid(format!(
            "in the query, unknown parameter `{unknown:.100}`; this route takes {takes}"
        )));
    }
    if is_conditional && !declared.is_some_and(|declared| declared.takes_conditions) {
        return Err(Error::invalid("this route has no ETag, so it takes neither `If-Match` nor `If-None-Match`"));
    }
    Ok(())
}
