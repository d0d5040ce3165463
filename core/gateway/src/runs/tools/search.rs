//! Tool search. In place of all definitions, the model gets one tool that finds tools, and one that calls them.

use serde_json::{Value, json};
use toolway_mcp::{Arguments, RawJson};

use super::{ToolDescription, invalid_arguments, not_an_object, resolve::ServerCall};
use crate::{
    access::Caller,
    base::{Error, Result, alias},
    catalog::{self, Tool},
    runs::{RunRequest, Runs, listing::Listing},
};

pub(super) const SEARCH_TOOLS: &str = "search_tools";
const CALL_TOOL: &str = "call_tool";
pub(super) const NAMES: [&str; 2] = [SEARCH_TOOLS, CALL_TOOL];
/// The most tools that one search returns.
const MAX_FOUND: usize = 10;
/// The most servers that the description of `search_tools` names.
const MAX_NAMED_SERVERS: usize = 50;

/// The names and descriptions of the two tools, for a run that can search among `tools`.
pub(super) fn descriptions(tools: &[Tool]) -> [(&'static str, ToolDescription); 2] {
    let mut servers: Vec<_> = tools.iter().map(|tool| tool.server.as_str()).collect();
    servers.dedup();
    servers.truncate(MAX_NAMED_SERVERS);

    let search = ToolDescription {
        text: format!("Finds tools by keywords, among {} on these servers: {}.", tools.len(), servers.join(", ")),
        input_schema: json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}),
    };
    let call = ToolDescription {
        text: format!("Calls a tool that {SEARCH_TOOLS} has found, with arguments that fit its input_schema."),
        input_schema: json!({
            "type": "object",
            "properties": {"name": {"type": "string"}, "arguments": {"type": "object", "additionalProperties": true}},
            "required": ["name"],
        }),
    };
    [(SEARCH_TOOLS, search), (CALL_TOOL, call)]
}

/// Answers a call of `search_tools` with an MCP result. It searches what the servers offer now.
pub(super) async fn search(runs: &Runs, caller: &Caller, request: &RunRequest, arguments: &RawJson) -> Result<RawJson> {
    let query: String = arguments.field("query").ok_or_else(|| invalid_arguments("give a `query` of keywords"))?;
    let listing = Listing::fetch(runs, caller, request).await;
    let found = catalog::rank(listing.offered(request), &query).await?;

    let show = |tool: &Tool| {
        let ToolDescription { text, input_schema } = ToolDescription::of(tool);
        json!({"name": format!("{}.{}", tool.server, tool.name), "description": text, "input_schema": input_schema})
    };
    let mut result = json!({"tools": found.iter().take(MAX_FOUND).map(show).collect::<Value>()});
    // Unless it is told that a server is down, the model concludes that the server's tools do not exist.
    if !listing.errors.is_empty() {
        result["unavailable_servers"] = listing.errors.iter().map(|error| error.server.as_str()).collect();
    }
    Ok(RawJson::of(&json!({"content": [{"type": "text", "text": result.to_string()}]})))
}

/// The call that the arguments of `call_tool` describe.
pub(super) fn unwrap_call(caller: &Caller, request: &RunRequest, call: &RawJson) -> Result<ServerCall> {
    let name: String = call.field("name").ok_or_else(|| invalid_arguments("give the tool's `name`"))?;
    let is_offered = |(server, tool): &(&str, &str)| {
        request.offers([(*server, *tool)])
            && request.permits(caller).iter().any(|permit| *permit.server().name == **server)
    };
    let named = name.split_once('.').or_else(|| alias::split(&name));
    let (server, tool) = named.filter(is_offered).ok_or_else(|| Error::not_found("tool", &name))?;

    // Other members may be arguments in the wrong place, and the tool must not run without them.
    if let Some((key, _)) = call.members().iter().find(|(key, _)| key != "name" && key != "arguments") {
        let detail = format!("`{key:.100}` is not known here; put the tool's arguments into `arguments`");
        return Err(invalid_arguments(&detail));
    }

    // Some models write an object as a string if its schema declares no properties.
    let as_string = call.field::<String>("arguments");
    let text = as_string.or_else(|| call.get("arguments").map(|json| json.to_string())).unwrap_or_default();
    let arguments = Arguments::parse(text).map_err(not_an_object)?;
    Ok(ServerCall { server: server.to_owned(), tool: tool.to_owned(), arguments })
}
