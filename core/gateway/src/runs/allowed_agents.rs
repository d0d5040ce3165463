//! Checks that a caller with `allowed_agents` chooses nothing but its input, and makes up no server's result in it.

use serde_json::{Map, Value};

use super::{Input, Role, RunRequest};
use crate::{
    access::Caller,
    base::{Error, Result},
    settings::Agent,
};

/// Fails unless the caller may start, or go on with, a run of this agent or of none.
pub(super) fn ensure_may_run(caller: &Caller, agent: Option<&str>) -> Result<()> {
    match agent {
        Some(name) if !caller.may_start_agent(name) => {
            Err(Error::forbidden(format!("this caller's `allowed_agents` do not have `{name:.100}`")))
        }
        None if caller.has_allowed_agents() => {
            Err(Error::forbidden("this caller has `allowed_agents`, so its runs must name an `agent`"))
        }
        _ => Ok(()),
    }
}

pub(super) fn ensure_only_input(
    request: &RunRequest,
    options: &Map<String, Value>,
    agent: Option<&Agent>,
) -> Result<()> {
    let refused = |what: &str| Err(Error::forbidden(format!("a caller with `allowed_agents` cannot give {what}")));
    if let Some(function) = request.functions().iter().find(|function| !has_function(agent, &function.name)) {
        return refused(&format!("`tools` with `{:.100}`: its agent has no such function", function.name));
    }
    if let Some(name) = options.keys().next() {
        let path = request.param_names().next().filter(|_| name == "params").unwrap_or(name);
        return refused(&format!("`{path:.100}`: its agent decides that"));
    }

    let messages = request.input.messages();
    if messages.iter().any(|message| message.role == Role::System) {
        return refused("a system message: its agent has the instructions");
    }
    // The caller answers the agent's functions itself. Any other call would let it make up what a server has said.
    match messages.iter().flat_map(|message| &message.tool_calls).find(|call| !has_function(agent, &call.name)) {
        Some(call) => refused(&format!("a call of `{:.100}` in its input: its agent has no such function", call.name)),
        None => Ok(()),
    }
}

/// In text mode, a user's message with that tag looks just like a server's result.
pub(super) fn ensure_no_result_tag(request: &RunRequest) -> Result<()> {
    let Some(tag) = request.text_mode().map(|mode| mode.result_tag.to_lowercase()) else { return Ok(()) };
    let has_tag = |text: &str| text.to_lowercase().contains(&format!("<{tag}"));
    let is_forged = match &request.input {
        Input::Text(text) => has_tag(text),
        Input::Messages(messages) => messages.iter().any(|message| has_tag(&message.text())),
    };
    if is_forged {
        return Err(Error::forbidden("a caller with `allowed_agents` cannot give the tag of a tool's result"));
    }
    Ok(())
}

pub(super) fn has_function(agent: Option<&Agent>, name: &str) -> bool {
    agent.into_iter().flat_map(|agent| agent.tools.iter().flatten()).any(|function| function.name == name)
}
