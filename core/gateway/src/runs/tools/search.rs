//! Tool search in a run. In place of all definitions, the model gets the two [`meta_tools`].

use serde_json::json;
use toolway_mcp::RawJson;

use super::{ToolDescription, resolve::ServerCall};
use crate::{
    access::Caller,
    base::{Error, Result, alias},
    catalog::{Tool, meta_tools},
    runs::{RunRequest, Runs, listing::Listing},
};

pub(super) const SEARCH_TOOLS: &str = meta_tools::SEARCH_TOOLS;
pub(super) const NAMES: [&str; 2] = [SEARCH_TOOLS, meta_tools::CALL_TOOL];

/// The names and descriptions of the two tools, for a run that can search among `tools`.
pub(super) fn descriptions(tools: &[Tool]) -> [(&'static str, ToolDescription); 2] {
    let mut servers: Vec<_> = tools.iter().map(|tool| tool.server.as_str()).collect();
    servers.dedup();
    meta_tools::definitions(&servers, Some(tools.len()))
        .map(|tool| (tool.name, ToolDescription { text: tool.description, input_schema: tool.input_schema }))
}

/// Answers a call of `search_tools` with an MCP result. It searches what the servers offer now.
pub(super) async fn search(runs: &Runs, caller: &Caller, request: &RunRequest, arguments: &RawJson) -> Result<RawJson> {
    let query = meta_tools::query_of(arguments)?;
    let listing = Listing::fetch(runs, caller, request).await;
    let found = runs.catalogs.rank(listing.offered(request), &query).await?;

    let show = |tool: &Tool| {
        let ToolDescription { text, input_schema } = ToolDescription::of(tool);
        let name = format!("{}.{}", tool.server, tool.name);
        RawJson::of(&json!({"name": name, "description": text, "input_schema": input_schema}))
    };
    let answer = meta_tools::answer(found.iter().map(show), &listing.errors);
    Ok(RawJson::of(&json!({"content": [{"type": "text", "text": answer.as_str()}]})))
}

/// The call that the arguments of `call_tool` describe.
pub(super) fn unwrap_call(caller: &Caller, request: &RunRequest, call: &RawJson) -> Result<ServerCall> {
    let (name, arguments) = meta_tools::unwrap_call(call)?;
    let is_offered = |(server, tool): &(&str, &str)| {
        request.offers([(*server, *tool)])
            && request.permits(caller).iter().any(|permit| *permit.server().name == **server)
    };
    let named = name.split_once('.').or_else(|| alias::split(&name));
    let (server, tool) = named.filter(is_offered).ok_or_else(|| Error::not_found("tool", &name))?;
    Ok(ServerCall { server: server.to_owned(), tool: tool.to_owned(), arguments })
}
