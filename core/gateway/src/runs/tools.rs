//! Stands between a model and the tools: what it is offered, and what its calls become.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolway_llm::{Repair, ToolCall};
use toolway_mcp::{Arguments, RawJson};

use super::{Mode, RunRequest, ToolError, listing::Listing};
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Use},
    calls::Intent,
    catalog::{self, Tool},
};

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
    /// With tool search: each server that answered, and those of its tools that only an app may call.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    app_only: BTreeMap<String, BTreeSet<String>>,
    /// What their servers tell a model about them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) instructions: Vec<String>,
}

fn app_only(listing: &Listing) -> BTreeMap<String, BTreeSet<String>> {
    let mut by_server: BTreeMap<_, _> = listing.listed.iter().map(|server| (server.clone(), BTreeSet::new())).collect();
    for tool in listing.app_only() {
        by_server.entry(tool.server.clone()).or_default().insert(tool.name.clone());
    }
    by_server
}

fn describe(tool: &Tool) -> (String, Value) {
    let text = |key| tool.definition.get(key)?.read_lossy::<String>().filter(|text| !text.trim().is_empty());
    let schema = tool.definition.get("inputSchema").and_then(|schema| schema.read_lossy());
    (text("description").or_else(|| text("title")).unwrap_or_default(), schema.unwrap_or_default())
}

impl Toolbox {
    pub(super) fn new(request: &RunRequest, listing: &Listing) -> Self {
        let tools = listing.offered(request);
        let mut toolbox = Self { instructions: listing.instructions(request), ..Self::default() };
        if request.tool_search == Some(true) {
            toolbox.add_own(request, &tools);
            toolbox.app_only = app_only(listing);
            return toolbox;
        }
        // Providers refuse a request that has a name twice.
        let mut aliases = HashSet::new();
        for tool in tools.iter().filter(|tool| aliases.insert(&tool.alias)) {
            toolbox.add(request, &tool.server, &tool.name, &tool.alias, describe(tool));
        }
        toolbox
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
        // An alias keeps only the letters and digits of ASCII, and only so many.
        let description = if name.contains(tool) {
            description
        } else {
            format!("{description}\n\nIts server calls this tool `{tool:.200}`.").trim_start().to_owned()
        };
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

    /// The tools of an earlier run with their definitions as they were, without those that this run must not offer.
    /// The instructions are today's, so that a pin or a lost right takes them away.
    pub(super) fn still_offered(&self, caller: &Caller, request: &RunRequest, listing: &Listing) -> Self {
        let app_only = app_only(listing);
        let is_offered = |server: &str, tool: &str| {
            app_only.get(server).is_some_and(|withheld| !withheld.contains(tool))
                && request.offers(server, tool)
                && caller.permit(server, Use::Tool(tool)).is_ok()
        };
        let pairs = self.specs.iter().cloned().zip(self.targets.iter().cloned());
        let (specs, targets) =
            pairs.filter(|(_, (server, tool))| server.is_empty() || is_offered(server, tool)).unzip();
        let app_only = if request.tool_search == Some(true) { app_only } else { BTreeMap::new() };
        Self { specs, targets, app_only, instructions: listing.instructions(request) }
    }

    /// The tool that a repair leaves out, if it is of that kind.
    pub(super) fn error_of(&self, repair: &Repair) -> Option<ToolError> {
        let name = repair.left_out_tool()?;
        let (server, tool) = self.targets[self.specs.iter().position(|spec| spec.name == name)?].clone();
        Some(ToolError { server, tool, detail: repair.reason.clone() })
    }

    /// What a model is told when it calls a name that it was not offered. Models drop or respell the server's part.
    fn unknown_tool(&self, name: &str) -> Error {
        if name.is_empty() {
            return invalid(r#"the call is not JSON of the form {"server": …, "tool": …, "args": {…}}"#);
        }
        let is_meant = |tool: &str| name.strip_suffix(tool).is_some_and(|rest| !rest.ends_with(char::is_alphanumeric));
        let mut offered = self.specs.iter().zip(&self.targets);
        let meant = offered.find(|(spec, (_, tool))| spec.name != name && is_meant(tool));
        let hint = meant.map(|(spec, _)| format!("; there is one named `{}`", spec.name));
        Error::not_found("tool", name).with(|failure| failure.detail.extend(hint))
    }

    /// Refuses a tool that only an app may call. A call that has to wait for a login or for its turn cannot be looked up
    /// yet, so it goes by what its server listed when the run started.
    async fn ensure_for_models(&self, gateway: &Arc<Gateway>, caller: &Caller, server: &str, tool: &str) -> Result<()> {
        let was_offered = || {
            self.targets.iter().any(|target| target.0 == server && target.1 == tool)
                || self.app_only.get(server).is_some_and(|withheld| !withheld.contains(tool))
        };
        let has_to_wait =
            |error: &Error| error.need.is_some() || matches!(error.code, Code::RateLimited | Code::Unavailable);
        match gateway.is_for_models(&caller.permit(server, Use::Tool(tool))?, tool).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::not_found("tool", tool)),
            Err(error) if has_to_wait(&error) && was_offered() => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A model can call only what it was offered, and only while its caller still may.
    pub(super) async fn resolve(
        &self,
        gateway: &Arc<Gateway>,
        caller: &Caller,
        request: &RunRequest,
        repairs: &[Repair],
        call: &ToolCall,
    ) -> Resolved {
        let is_left_out = repairs.iter().any(|repair| repair.left_out_tool() == Some(&call.name));
        let offered = self.specs.iter().zip(&self.targets).find(|(spec, _)| spec.name == call.name && !is_left_out);
        // In text mode a model reads the original schema.
        let arguments = Arguments::parse(match offered {
            Some((spec, _)) if request.mode != Some(Mode::Text) => spec.original_arguments(&call.arguments),
            _ => call.arguments.clone(),
        });
        let shown = arguments.as_ref().ok().map(|arguments| arguments.as_json().clone());
        let settled = |server: &str, tool: &str, outcome| Resolved {
            server: server.to_owned(),
            tool: tool.to_owned(),
            next: Next::Settle { arguments: shown.clone(), outcome },
        };
        let Some((_, (server, tool))) = offered else {
            return settled("", &call.name, Err(self.unknown_tool(&call.name)));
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
        match self.ensure_for_models(gateway, caller, &server, &tool).await {
            Ok(()) => Resolved { server, tool, next: Next::Send(arguments) },
            Err(error) => settled(&server, &tool, Err(error)),
        }
    }
}

/// A model's call, once it is known which tool it means.
pub(super) struct Resolved {
    server: String,
    tool: String,
    next: Next,
}

enum Next {
    Send(Arguments),
    /// The run has refused the call, or has answered it itself.
    Settle {
        arguments: Option<RawJson>,
        outcome: Result<RawJson>,
    },
}

impl Resolved {
    /// The call gets its id before this first waits, so the ids of a turn's calls keep the model's order.
    pub(super) async fn into_intent(self, gateway: &Arc<Gateway>, caller: &Caller, request: &RunRequest) -> Intent {
        let Self { server, tool, next } = self;
        let mut intent = match next {
            Next::Send(arguments) => Intent::checked(gateway, caller, &server, &tool, arguments).await,
            Next::Settle { arguments, outcome } => return Intent::settled(caller, &server, &tool, arguments, outcome),
        };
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
    let listing = Listing::fetch(gateway, caller, request).await;
    let found = catalog::rank(listing.offered(request), &query).await?;
    let show = |tool: &Tool| {
        let (description, schema) = describe(tool);
        json!({"name": format!("{}.{}", tool.server, tool.name), "description": description, "input_schema": schema})
    };
    let mut result = json!({"tools": found.iter().take(MAX_FOUND).map(show).collect::<Value>()});
    // The model would otherwise conclude that no such tool exists.
    if !listing.errors.is_empty() {
        result["unavailable_servers"] = listing.errors.iter().map(|error| error.server.as_str()).collect();
    }
    let text = result.to_string();
    Ok(RawJson::of(&json!({"content": [{"type": "text", "text": text}]})))
}

/// The server, tool and arguments inside a call of `call_tool`.
fn unwrap_call(caller: &Caller, request: &RunRequest, call: &RawJson) -> Result<(String, String, Arguments)> {
    let name: String = call.field("name").ok_or_else(|| invalid("give the tool's `name`"))?;
    let is_offered = |(server, tool): &(&str, &str)| {
        request.offers(server, tool) && request.permits(caller).iter().any(|permit| *permit.server().name == **server)
    };
    let named = name.split_once('.').or_else(|| catalog::alias::split(&name));
    let (server, tool) = named.filter(is_offered).ok_or_else(|| Error::not_found("tool", &name))?;
    // They may be the arguments, and a tool must not run without those.
    if let Some((key, _)) = call.members().iter().find(|(key, _)| key != "name" && key != "arguments") {
        return Err(invalid(&format!("`{key:.100}` is not known here; put the tool's arguments into `arguments`")));
    }
    // Some models write an object that has no declared properties as a string.
    let text = call.field("arguments").or_else(|| call.get("arguments").map(|it| it.to_string())).unwrap_or_default();
    Ok((server.to_owned(), tool.to_owned(), Arguments::parse(text).map_err(not_an_object)?))
}
