//! The caller's tools as an OpenAPI description of their own, from which typed clients are generated.
//!
//! - Every tool that the caller may call has an operation, or the request fails.
//! - A tool's schemas affect no other tool's operation, and nothing that they refer to is fetched.

mod document;
mod names;
#[cfg(feature = "fuzzing")]
pub mod properties;
mod schema;

use std::{collections::BTreeSet, time::Duration};

use axum::extract::{RawQuery, State};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};
use toolway_gateway::{
    Code, Error, Paging,
    access::Caller,
    catalog::{Catalog, ServerError, Tool},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    extract::{As, Node, parse_query},
    problem::Result,
    reply::Verbatim,
};

const MAX_TOOLS: usize = 10_000;
const MAX_SERVERS_AT_ONCE: usize = 16;
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Writing a description takes a thread and much memory, and calls must not feel it.
static WRITERS: Semaphore = Semaphore::const_new(2);

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(describe_tools))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Choice {
    /// The servers whose tools to describe, by default all. Repeat it, or separate the names with commas.
    #[serde(default)]
    servers: Vec<String>,
}

/// Describe the tools as OpenAPI
///
/// Each tool that the caller may call is an operation, named by its alias and typed from its schemas. It fails if a
/// server is down, so that a generated client never lacks a tool.
#[utoipa::path(get, path = "/v1/tools/openapi.json", tag = "Tools", params(Choice),
    responses((status = OK, description = "An OpenAPI 3.1 description.", body = Object)))]
async fn describe_tools(State(gateway): State<Node>, As(caller): As, RawQuery(query): RawQuery) -> Result<Verbatim> {
    // A struct cannot be read from a query that repeats a name.
    let mut choice: Choice = parse_query(query.as_deref(), |name| name != "servers")?;
    let lists: Vec<(String, String)> = parse_query(query.as_deref(), |name| name == "servers")?;
    choice.servers.extend(lists.iter().flat_map(|(_, list)| list.split(',')).map(|name| name.trim().to_owned()));
    let tools = tools_of(&gateway, &caller, choice.servers).await?;

    let busy = |_| Error::new(Code::Overloaded, "this node is busy with other descriptions; try again");
    let turn = timeout(MAX_WAIT, WRITERS.acquire()).await.map_err(busy)?;
    let writing = spawn_blocking(move || {
        let _turn = turn;
        document::write(&tools)
    });
    Ok(Verbatim(writing.await.unwrap_or_else(|failed| std::panic::resume_unwind(Box::new(failed)))?))
}

async fn tools_of(gateway: &Node, caller: &Caller, servers: Vec<String>) -> Result<Vec<Tool>> {
    let named: BTreeSet<_> = servers.into_iter().filter(|name| !name.is_empty()).map(Some).collect();
    let sources = if named.is_empty() { BTreeSet::from([None]) } else { named };
    let mut paging = Paging::default();
    paging.limit = Some(MAX_TOOLS);
    let paging = &paging;
    let list =
        |server: Option<String>| async move { gateway.list_tools(caller, server.as_deref(), None, paging).await };
    let mut catalogs = stream::iter(sources).map(list).buffered(MAX_SERVERS_AT_ONCE);

    let mut tools = Vec::new();
    while let Some(Catalog { data, next_cursor, errors, .. }) = catalogs.try_next().await? {
        if let [first, others @ ..] = &errors[..] {
            return Err(incomplete(first, others).into());
        }
        tools.extend(data);
        if next_cursor.is_some() || tools.len() > MAX_TOOLS {
            return Err(too_large("there are more than 10,000 tools").into());
        }
    }
    Ok(tools)
}

fn incomplete(first: &ServerError, others: &[ServerError]) -> Error {
    let others: String = others.iter().map(|other| format!("; server `{}` fails too", other.server)).collect();
    let detail = format!(
        "the description would lack the tools of `{}`: {}{others}. To do without, name the other servers in `servers`",
        first.server, first.detail
    );
    let mut failure = Error::new(first.code, detail).into_failure();
    failure.authorization_url.clone_from(&first.authorization_url);
    failure.into()
}

fn too_large(cause: &str) -> Error {
    let cure = "name fewer servers in `servers`, or use a key with `allowed_tools`";
    Error::new(Code::ResultTooLarge, format!("one description cannot hold it all: {cause}; {cure}"))
}
