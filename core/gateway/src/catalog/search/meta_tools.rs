//! The two tools that a model gets in place of all definitions: one finds tools, and one calls them. Runs and the MCP
//! endpoints both offer them.

use serde_json::{Value, json};
use toolway_mcp::{Arguments, RawJson};

use crate::{
    base::{Error, Result},
    catalog::ServerError,
};

pub(crate) const SEARCH_TOOLS: &str = "search_tools";
pub(crate) const CALL_TOOL: &str = "call_tool";
/// The most tools that one search returns.
const MAX_FOUND: usize = 10;
/// Once the schemas of the tools that were found have this many bytes, the others are returned without theirs.
const MAX_SCHEMA_BYTES: usize = 32 * 1024;
/// The most servers that the description of `search_tools` names.
const MAX_NAMED_SERVERS: usize = 50;

pub(crate) struct MetaTool {
    pub(crate) name: &'static str,
    pub(crate) description: String,
    pub(crate) input_schema: Value,
}

/// The two tools, for a search among `count` tools of these servers.
pub(crate) fn definitions(servers: &[&str], count: Option<usize>) -> [MetaTool; 2] {
    let among = count.map(|count| format!("among {count} ")).unwrap_or_default();
    let servers = servers[..servers.len().min(MAX_NAMED_SERVERS)].join(", ");
    let search = MetaTool {
        name: SEARCH_TOOLS,
        description: format!("Finds tools by keywords, {among}on these servers: {servers}."),
        input_schema: json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}),
    };
    let call = MetaTool {
        name: CALL_TOOL,
        description: format!("Calls a tool that {SEARCH_TOOLS} has found, with arguments that fit its input_schema."),
        input_schema: json!({
            "type": "object",
            "properties": {"name": {"type": "string"}, "arguments": {"type": "object", "additionalProperties": true}},
            "required": ["name"],
        }),
    };
    [search, call]
}

/// The query in the arguments of `search_tools`.
pub(crate) fn query_of(arguments: &RawJson) -> Result<String> {
    arguments.field("query").ok_or_else(|| Error::invalid_arguments("give a `query` of keywords"))
}

/// What `search_tools` answers. Each of the `found` tools is an object with `name`, `description` and `input_schema`.
pub(crate) fn answer(found: impl Iterator<Item = RawJson>, errors: &[ServerError]) -> RawJson {
    let mut schema_bytes = 0;
    let within_limit = |tool: RawJson| {
        let is_first = schema_bytes == 0;
        schema_bytes += tool.get("input_schema").map_or(0, |schema| schema.as_bytes().len());
        if is_first || schema_bytes <= MAX_SCHEMA_BYTES {
            return tool;
        }
        tool.with("input_schema", None).with("note", Some(RawJson::of("Search for this name to get its input_schema.")))
    };
    let answer: RawJson = [("tools", RawJson::array(found.take(MAX_FOUND).map(within_limit)))].into_iter().collect();

    // Unless it is told that a server is down, the model concludes that the server's tools do not exist.
    let servers: Vec<_> = errors.iter().map(|error| &error.server).collect();
    if servers.is_empty() { answer } else { answer.with("unavailable_servers", Some(RawJson::of(&servers))) }
}

/// The name and the arguments of the tool that the arguments of `call_tool` describe.
pub(crate) fn unwrap_call(call: &RawJson) -> Result<(String, Arguments)> {
    let name: String = call.field("name").ok_or_else(|| Error::invalid_arguments("give the tool's `name`"))?;

    // Other members may be arguments in the wrong place, and the tool must not run without them.
    if let Some((key, _)) = call.members().iter().find(|(key, _)| key != "name" && key != "arguments") {
        return Err(Error::invalid_arguments(format!(
            "`{key:.100}` is not known here; put the tool's arguments into `arguments`"
        )));
    }

    // Some models write an object as a string if its schema declares no properties.
    let as_string = call.field::<String>("arguments");
    let text = as_string.or_else(|| call.get("arguments").map(|json| json.to_string())).unwrap_or_default();
    let arguments = Arguments::parse(text).map_err(Error::arguments_not_an_object)?;
    Ok((name, arguments))
}
