//! Stands between a model and the tools: what it is offered, and what its calls become.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolway_llm::ToolCall;
use toolway_mcp::{Arguments, RawJson};

use super::{Mode, RunRequest};
use crate::{
    Code, Error, Gateway, Result,
    access::Caller,
    calls::Intent,
    catalog::{self, Gathered, ServerError, Tool},
};

/// How long a run waits for a server that it did not name. One that it named gets its whole timeout.
const LISTING_DEADLINE: Duration = Duration::from_secs(10);
/// The run's own tools, which have no server.
const SEARCH: &str = "search_tools";
const CALL: &str = "call_tool";
const MAX_FOUND: usize = 10;

/// The tools of a run, frozen at its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Toolbox {
    pub(super) specs: Vec<toolway_llm::Tool>,
    /// The server and name of each.
    targets: Vec<(String, String)>,
}

/// The tools that this caller may use in this run, as they are now.
async fn available(gateway: &Arc<Gateway>, caller: &Caller, request: &RunRequest) -> Gathered<Tool> {
    let deadline = if request.servers.is_some() { request.timeout() } else { LISTING_DEADLINE };
    let mut gathered =
        catalog::gather(request.permits(caller), deadline, |permit| gateway.clone().permitted_tools(permit)).await;
    gathered.items.retain(|tool| request.offers(&tool.server, &tool.name));
    gathered
}

fn describe(tool: &Tool) -> (String, Value) {
    let description = tool.definition.field("description").or_else(|| tool.definition.field("title"));
    (description.unwrap_or_default(), tool.definition.field("inputSchema").unwrap_or_default())
}

impl Toolbox {
    pub(super) async fn gather(
        gateway: &Arc<Gateway>,
        caller: &Caller,
        request: &RunRequest,
    ) -> (Self, Vec<ServerError>) {
        let (Gathered { items, errors }, mut toolbox) = (available(gateway, caller, request).await, Self::default());
        if request.tool_search == Some(true) {
            toolbox.add_own(request, &items);
            return (toolbox, errors);
        }
        for tool in items {
            toolbox.add(request, &tool.server, &tool.name, &tool.alias, describe(&tool));
        }
        (toolbox, errors)
    }

    fn add(
        &mut self,
        request: &RunRequest,
        server: &str,
        tool: &str,
        alias: &str,
        (description, schema): (String, Value),
    ) {
        // No server can be named `_`.
        let owner = if server.is_empty() { "_" } else { server };
        let name = if request.mode == Some(Mode::Text) { format!("{owner}.{tool}") } else { alias.to_owned() };
        self.specs.push(toolway_llm::Tool::new(name, description, schema));
        self.targets.push((server.to_owned(), tool.to_owned()));
    }

    fn add_own(&mut self, request: &RunRequest, tools: &[Tool]) {
        let mut servers: Vec<_> = tools.iter().map(|tool| tool.server.as_str()).collect();
        servers.dedup();
        servers.truncate(50);
        let about = format!("Finds tools by keywords, among {} on these servers: {}.", tools.len(), servers.join(", "));
        let schema = json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
        self.add(request, "", SEARCH, SEARCH, (about, schema));
        let about = format!("Calls a tool that {SEARCH} has found, with arguments that fit its input_schema.");
        let properties =
            json!({"name": {"type": "string"}, "arguments": {"type": "object", "additionalProperties": true}});
        self.add(
            request,
            "",
            CALL,
            CALL,
            (about, json!({"type": "object", "properties": properties, "required": ["name"]})),
        );
    }

    /// The same tools, without those that the caller may not use.
    pub(super) fn restricted_to(&self, caller: &Caller) -> Self {
        let pairs = self.specs.iter().cloned().zip(self.targets.iter().cloned());
        let (specs, targets) =
            pairs.filter(|(_, (server, tool))| server.is_empty() || caller.may_call(server, tool)).unzip();
        Self { specs, targets }
    }

    /// A model can call only what it was offered, and only while its caller still may.
    pub(super) async fn intent(
        &self,
        gateway: &Arc<Gateway>,
        caller: &Caller,
        request: &RunRequest,
        call: &ToolCall,
    ) -> Intent {
        let arguments = Arguments::parse(call.arguments.clone());
        let shown = arguments.as_ref().ok().map(|arguments| arguments.as_json().clone());
        let settled = |server: &str, tool: &str, outcome| Intent::settled(caller, server, tool, shown.clone(), outcome);
        let Some((server, tool)) = self.specs.iter().position(|it| it.name == call.name).map(|at| &self.targets[at])
        else {
            let unreadable = || invalid(r#"the call is not JSON of the form {"server": …, "tool": …, "args": {…}}"#);
            return settled(
                "",
                &call.name,
                Err(if call.name.is_empty() { unreadable() } else { Error::not_found("tool", &call.name) }),
            );
        };
        let target = match (arguments.map_err(not_an_object), server.is_empty()) {
            (Ok(arguments), true) if tool == SEARCH => {
                return settled("", tool, search(gateway, caller, request, arguments.as_json()).await);
            }
            (Ok(arguments), true) => unwrap_call(caller, request, arguments.as_json()),
            (arguments, _) => arguments.map(|arguments| (server.clone(), tool.clone(), arguments)),
        };
        let (server, tool, arguments) = match target {
            Ok(target) => target,
            Err(error) => return settled(server, tool, Err(error)),
        };
        let mut intent = Intent::checked(gateway, caller, &server, &tool, arguments).await;
        if request.needs_approval(&server, &tool) {
            intent.require_approval();
        }
        intent
    }
}

fn invalid(detail: &str) -> Error {
    Error::new(Code::InvalidArguments, detail)
}

fn not_an_object(error: serde_json::Error) -> Error {
    invalid(&format!("the arguments are not a JSON object: {error}"))
}

async fn search(gateway: &Arc<Gateway>, caller: &Caller, request: &RunRequest, arguments: &RawJson) -> Result<RawJson> {
    let query: String = arguments.field("query").ok_or_else(|| invalid("give a `query` of keywords"))?;
    let found = catalog::rank(available(gateway, caller, request).await.items, &query).await?;
    let show = |tool: &Tool| {
        let (description, schema) = describe(tool);
        json!({"name": format!("{}.{}", tool.server, tool.name), "description": description, "input_schema": schema})
    };
    let text = json!({"tools": found.iter().take(MAX_FOUND).map(show).collect::<Value>()}).to_string();
    Ok(RawJson::of(&json!({"content": [{"type": "text", "text": text}]})))
}

/// The server, tool and arguments inside a call of `call_tool`.
fn unwrap_call(caller: &Caller, request: &RunRequest, call: &RawJson) -> Result<(String, String, Arguments)> {
    let name: String = call.field("name").ok_or_else(|| invalid("give the tool's `name`"))?;
    let is_offered = |(server, tool): &(&str, &str)| {
        request.offers(server, tool) && request.permits(caller).iter().any(|permit| *permit.server().name == **server)
    };
    let (server, tool) = name.split_once('.').filter(is_offered).ok_or_else(|| Error::not_found("tool", &name))?;
    // Some models write an object that has no declared properties as a string.
    let text = call.field("arguments").or_else(|| call.get("arguments").map(|it| it.to_string())).unwrap_or_default();
    Ok((server.to_owned(), tool.to_owned(), Arguments::parse(text).map_err(not_an_object)?))
}
