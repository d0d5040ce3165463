//! The tools that a model is offered (this file), and what its calls become (`resolve`). The run itself provides tool
//! search (`search`), and the tool that reads a result again (`reread`).

mod reread;
mod resolve;
mod search;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolway_llm::Repair;

pub(super) use self::resolve::{CallResolver, PreparedCall};
use super::{RunRequest, ToolError, content::REREAD_TOOL, listing::Listing};
use crate::{
    access::{Caller, Use},
    base::{Error, Result},
    catalog::Tool,
    settings::{Function, Mode},
};

/// In place of a server's name, for the caller's own functions and for the tools that the run provides itself.
const NO_SERVER: &str = "";

/// The tools of a run, as they were when it started. It is stored in the journal, so its serde form is a released
/// format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Toolbox {
    /// The tools as the model sees them.
    pub(super) specs: Vec<toolway_llm::Tool>,
    /// For each of `specs`: the server, and the tool's name at that server.
    targets: Vec<(String, String)>,
    /// Only with tool search: each server that answered, with those of its tools that only an MCP App may call.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    app_only: BTreeMap<String, BTreeSet<String>>,
    /// The servers' instructions for the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) instructions: Vec<String>,
}

/// What a model is told about a tool, besides its name.
struct ToolDescription {
    text: String,
    input_schema: Value,
}

impl ToolDescription {
    fn of(tool: &Tool) -> Self {
        let text = |key| tool.definition.get(key)?.read_lossy::<String>().filter(|text| !text.trim().is_empty());
        Self {
            text: text("description").or_else(|| text("title")).unwrap_or_default(),
            input_schema: tool.definition.get("inputSchema").and_then(|schema| schema.read_lossy()).unwrap_or_default(),
        }
    }
}

/// Whether the run may provide a tool of this name itself.
pub(super) fn is_reserved(request: &RunRequest, name: &str) -> bool {
    name == REREAD_TOOL || (request.tool_search == Some(true) && search::NAMES.contains(&name))
}

impl Toolbox {
    /// Fails if one of the caller's functions has the name of a server's tool.
    pub(super) fn new(request: &RunRequest, listing: &Listing) -> Result<Self> {
        let mut toolbox = Self::of_servers(request, listing);
        for Function { name, description, input_schema } in request.functions() {
            if toolbox.specs.iter().any(|spec| spec.name == *name) {
                let detail = format!("`{name}` in `tools` is also the name of a server's tool; rename the function");
                return Err(Error::invalid(detail));
            }
            let description = ToolDescription {
                text: description.clone().unwrap_or_default(),
                input_schema: input_schema.clone().map_or_else(|| json!({"type": "object"}), Value::from),
            };
            toolbox.add(request, NO_SERVER, name, name, description);
        }
        Ok(toolbox)
    }

    /// How many tools there are, without the one that reads results again.
    pub(super) fn count(&self) -> usize {
        self.specs.len() - usize::from(self.can_reread())
    }

    fn can_reread(&self) -> bool {
        self.targets.last().is_some_and(|(server, tool)| server == NO_SERVER && tool == REREAD_TOOL)
    }

    /// Adds the tool that reads results again, as the last. A run without tools does not get it, since its model may
    /// be unable to call any.
    pub(super) fn offer_rereading(&mut self, request: &RunRequest) {
        if !self.specs.is_empty() && !self.can_reread() {
            self.add(request, NO_SERVER, REREAD_TOOL, REREAD_TOOL, reread::description());
        }
    }

    fn of_servers(request: &RunRequest, listing: &Listing) -> Self {
        let tools = listing.offered(request);
        let mut toolbox = Self { instructions: listing.instructions(&tools), ..Self::default() };

        if request.tool_search == Some(true) {
            for (name, description) in search::descriptions(&tools) {
                toolbox.add(request, NO_SERVER, name, name, description);
            }
            toolbox.app_only = listing.app_only_by_server();
            return toolbox;
        }

        // Providers refuse a request that has the same name twice.
        let mut aliases = HashSet::new();
        for tool in &tools {
            if aliases.insert(&tool.alias) {
                toolbox.add(request, &tool.server, &tool.name, &tool.alias, ToolDescription::of(tool));
            }
        }
        toolbox
    }

    fn add(&mut self, request: &RunRequest, server: &str, tool: &str, alias: &str, description: ToolDescription) {
        // Text mode needs a server in every name. No real server can be named `_`.
        let prefix = if server == NO_SERVER { "_" } else { server };
        let name = if request.mode == Some(Mode::Text) { format!("{prefix}.{tool}") } else { alias.to_owned() };

        // An alias keeps only ASCII letters and digits, and may be shortened. The model is then told the real name.
        let ToolDescription { mut text, input_schema } = description;
        if !name.contains(tool) {
            text = format!("{text}\n\nIts server calls this tool `{tool:.200}`.").trim_start().to_owned();
        }

        self.specs.push(toolway_llm::Tool::new(name, text, input_schema));
        self.targets.push((server.to_owned(), tool.to_owned()));
    }

    /// The toolbox for a run that continues this toolbox's run. The definitions stay as they were, but tools that the
    /// new run must not offer are removed. The instructions are the current ones, so that a pin or a lost right removes
    /// those too.
    pub(super) fn still_offered(&self, caller: &Caller, request: &RunRequest, listing: &Listing) -> Self {
        let app_only = listing.app_only_by_server();
        let excluded = listing.excluded(request);
        let is_offered = |server: &str, tool: &str| {
            app_only.get(server).is_some_and(|withheld| !withheld.contains(tool))
                && request.offers([(server, tool)])
                && !excluded.contains(&(server, tool))
                && caller.permit(server, Use::Tool(tool)).is_ok()
        };
        let tools = self.specs.iter().cloned().zip(self.targets.iter().cloned());
        let (specs, targets) =
            tools.filter(|(_, (server, tool))| server == NO_SERVER || is_offered(server, tool)).unzip();

        let app_only = if request.tool_search == Some(true) { app_only } else { BTreeMap::new() };
        Self { specs, targets, app_only, instructions: listing.instructions(&listing.offered(request)) }
    }

    /// Whether a model could call this tool when the run started. With tool search, that holds for any name on a server
    /// that answered then, except for the tools that only an MCP App may call.
    fn was_offered(&self, server: &str, tool: &str) -> bool {
        self.targets.iter().any(|target| target.0 == server && target.1 == tool)
            || self.app_only.get(server).is_some_and(|withheld| !withheld.contains(tool))
    }

    /// The error to show for a repair that leaves out one of these tools. It is `None` for any other repair.
    pub(super) fn error_of(&self, repair: &Repair) -> Option<ToolError> {
        let name = repair.left_out_tool()?;
        let index = self.specs.iter().position(|spec| spec.name == name)?;
        let (server, tool) = self.targets[index].clone();
        Some(ToolError { server, tool, detail: repair.reason.clone() })
    }

    /// The error for a model that calls a name which it was not offered. Models often drop or misspell the server's
    /// part of a name, so the error suggests a tool whose own name fits.
    fn unknown_tool(&self, name: &str) -> Error {
        if name.is_empty() {
            return Error::invalid_arguments(
                r#"the call is not JSON of the form {"server": …, "tool": …, "args": {…}}"#,
            );
        }

        let is_meant = |tool: &str| name.strip_suffix(tool).is_some_and(|rest| !rest.ends_with(char::is_alphanumeric));
        let mut offered = self.specs.iter().zip(&self.targets);
        let error = Error::not_found("tool", name);
        match offered.find(|(spec, (_, tool))| spec.name != name && is_meant(tool)) {
            Some((spec, _)) => error.append(&format!("; there is one named `{}`", spec.name)),
            None => error,
        }
    }
}
