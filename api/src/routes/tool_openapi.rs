//! Serves the caller's tools as an OpenAPI description. `crate::tool_openapi` builds the document.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::extract::{RawQuery, State};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};
use toolway_gateway::{
    Code, Error, Failure, Gateway, Paging,
    access::Caller,
    catalog::{Catalog, ServerError, Tool},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use crate::{
    extract::{TenantAuth, parse_query},
    problem::Result,
    reply::RawJsonResponse,
    state::{AppState, Routes},
    tool_openapi::{self, too_large},
};

const MAX_TOOLS: usize = 10_000;
const MAX_SERVERS_AT_ONCE: usize = 16;
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Limits how many descriptions are compiled at once. Each takes a thread and a lot of memory, and must not slow down
/// tool calls.
static COMPILE_SLOTS: Semaphore = Semaphore::const_new(2);

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(describe_tools))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ServerSelection {
    /// Only the tools of these servers are described. By default, those of all servers are. Repeat the parameter, or
    /// separate the names with commas.
    #[serde(default)]
    servers: Vec<String>,
}

/// Describe the tools as OpenAPI
///
/// Use this description to generate a typed client. Each tool that you may call becomes one operation, which is named
/// after the tool's alias and typed from its schemas. The request fails if a server is down, so that a generated client
/// never lacks a tool.
#[utoipa::path(get, path = "/v1/tools/openapi.json", tag = "Tools", params(ServerSelection),
    responses((status = OK, description = "Returns an OpenAPI 3.1 description of the tools.", body = Object)))]
async fn describe_tools(
    state: State<AppState>,
    TenantAuth(caller): TenantAuth,
    RawQuery(query): RawQuery,
) -> Result<RawJsonResponse> {
    // `serde_urlencoded` cannot read a repeated parameter into a struct field, so `servers` is read separately.
    let mut selection: ServerSelection = parse_query(query.as_deref(), |name| name != "servers")?;
    let lists: Vec<(String, String)> = parse_query(query.as_deref(), |name| name == "servers")?;
    selection.servers.extend(lists.iter().flat_map(|(_, list)| list.split(',')).map(|name| name.trim().to_owned()));
    let tools = list_all_tools(&state.gateway, &caller, selection.servers).await?;

    let busy = |_| Error::new(Code::Overloaded, "this node is busy with other descriptions; try again");
    let slot = timeout(MAX_WAIT, COMPILE_SLOTS.acquire()).await.map_err(busy)?;
    let description = state.description;
    let task = spawn_blocking(move || {
        let _slot = slot;
        tool_openapi::compile(&description.document, &tools)
    });
    Ok(RawJsonResponse(task.await.unwrap_or_else(|failed| std::panic::resume_unwind(Box::new(failed)))?))
}

/// Lists every tool of `servers`, or of all servers if none is named. Fails rather than return an incomplete list.
async fn list_all_tools(gateway: &Arc<Gateway>, caller: &Caller, servers: Vec<String>) -> Result<Vec<Tool>> {
    let named: BTreeSet<_> = servers.into_iter().filter(|name| !name.is_empty()).map(Some).collect();
    let sources = if named.is_empty() { BTreeSet::from([None]) } else { named };

    let mut paging = Paging::default();
    paging.limit = Some(MAX_TOOLS);
    let paging = &paging;
    let list = |server: Option<String>| async move {
        gateway.catalogs.list_tools(caller, server.as_deref(), None, paging).await
    };
    let mut catalogs = stream::iter(sources).map(list).buffered(MAX_SERVERS_AT_ONCE);

    let mut tools = Vec::new();
    while let Some(Catalog { data, next_cursor, errors, .. }) = catalogs.try_next().await? {
        if let [first, others @ ..] = &errors[..] {
            return Err(incomplete_error(first, others).into());
        }
        tools.extend(data);
        if next_cursor.is_some() || tools.len() > MAX_TOOLS {
            return Err(too_large("there are more than 10,000 tools").into());
        }
    }
    Ok(tools)
}

fn incomplete_error(first: &ServerError, others: &[ServerError]) -> Failure {
    let others: String = others.iter().map(|other| format!("; server `{}` fails too", other.server)).collect();
    let detail = format!(
        "the description would lack the tools of `{}`: {}{others}. To do without, name the other servers in `servers`",
        first.server, first.detail
    );
    let mut failure = Failure::from(Error::new(first.code, detail));
    failure.authorization_url.clone_from(&first.authorization_url);
    failure
}
