//! Completes a request with the options of its agent, and of the run that it continues.
//!
//! The request's own options come first. A run with an agent takes that agent's current options, so an edit of the
//! agent reaches conversations that have begun.

use std::{collections::HashSet, mem};

use serde_json::{Map, Value};

use super::{
    Input, InputMessage, OpenAiApi, Role, RunRequest,
    allowed_agents::{ensure_may_run, ensure_no_result_tag, ensure_only_input, has_function},
    fallback,
};
use crate::{
    access::Caller,
    base::{Error, Result, document},
    providers::AGENT_PREFIX,
    settings::{Agent, Definition, ProviderKind},
};

type Members = Map<String, Value>;

/// The members of a request that are not options. They are all that a caller with `allowed_agents` can give.
const PER_RUN: [&str; 6] = ["agent", "input", "conversation", "previous_run", "background", "metadata"];
/// The members of an agent that are not copied to its runs as they are.
const AGENTS_OWN: [&str; 8] =
    ["name", "description", "tenants", "shared", "created_at", "updated_at", "background", "metadata"];
/// The options that hold for one run only. An agent's apply to each of its runs.
const LIMITS: [&str; 4] = ["max_rounds", "max_total_tokens", "max_cost_usd", "timeout_seconds"];
/// OpenAI's APIs do not carry these over, so their clients send them with each request.
const RESENT: [&str; 3] = ["tools", "output_schema", "params"];

pub(super) fn resolve(caller: &Caller, request: &mut RunRequest, previous: Option<RunRequest>) -> Result<()> {
    choose_agent(request, previous.as_ref())?;
    let agent = find_agent(caller, request)?;
    drop_what_openai_clients_always_send(caller, request, agent);
    if agent.is_none() && previous.is_none() {
        return Ok(());
    }

    let mut options = options_of(request);
    if caller.has_allowed_agents() {
        ensure_only_input(request, &options, agent)?;
    }
    if let Some(previous) = &previous {
        carry_system_messages(request, previous);
    }
    let previous_mode = previous.as_ref().map(|previous| previous.mode.unwrap_or_default());
    if let Some(previous) = previous.filter(|_| !caller.has_allowed_agents()) {
        add_missing(&mut options, inherited(caller, request, agent, previous));
    }
    if let Some(agent) = agent {
        let own_params = options.get("params").and_then(Value::as_object).into_iter().flat_map(Map::keys);
        request.origin.overrides = options.keys().cloned().chain(own_params.map(|name| param_path(name))).collect();
        request.background |= agent.background == Some(true) && !request.origin.is_openai();
        if request.metadata.is_empty() {
            request.metadata = agent.metadata.clone();
        }
        if let Some((Value::Object(own), of_agent)) = options.get_mut("params").zip(agent.params.clone()) {
            add_missing(own, of_agent);
        }
        add_missing(&mut options, options_of_agent(agent));
    }
    set_options(request, options)?;
    if caller.has_allowed_agents() {
        ensure_no_result_tag(request)?;
    }

    if previous_mode.is_some_and(|mode| mode != request.mode.unwrap_or_default()) {
        return Err(Error::invalid("a conversation cannot change its `mode`"));
    }
    Ok(())
}

/// A request with only the agent's options, and a greeting as its input.
pub(super) fn request_of(agent: &Agent) -> Result<RunRequest> {
    let mut members = options_of_agent(agent);
    members.insert("input".into(), "Hello".into());
    document::from_value(members.into())
}

fn choose_agent(request: &mut RunRequest, previous: Option<&RunRequest>) -> Result<()> {
    if let Some(name) = request.model.strip_prefix(AGENT_PREFIX) {
        if request.agent.as_ref().is_some_and(|agent| agent != name) {
            return Err(Error::invalid("`model` and `agent` name different agents"));
        }
        request.agent = Some(name.to_owned());
        request.model.clear();
    }
    if request.agent.is_none() && !request.origin.is_openai() {
        request.agent = previous.and_then(|previous| previous.agent.clone());
    }
    Ok(())
}

fn find_agent<'a>(caller: &'a Caller, request: &RunRequest) -> Result<Option<&'a Agent>> {
    ensure_may_run(caller, request.agent.as_deref())?;
    let Some(name) = request.agent.as_deref() else { return Ok(None) };
    let agent = caller.tenant.agents.get(name).ok_or_else(|| Error::not_found(Agent::KIND, name))?;
    Ok(Some(&agent.settings))
}

/// OpenAI clients send some fields with every request. This drops those that have no effect here, so that they do not
/// get the request refused.
fn drop_what_openai_clients_always_send(caller: &Caller, request: &mut RunRequest, agent: Option<&Agent>) {
    if !request.origin.is_openai() {
        return;
    }

    if let Some(params) = &mut request.params {
        params.retain(|name, value| !toolway_llm::params::is_default(name, value));
    }

    // The run is stored in any case. Only Chat Completions can also be asked to store it, by whoever owns the account.
    let is_own_chat = !caller.has_model_restrictions(&request.model)
        && caller.model(&request.model).is_ok_and(|(provider, _)| provider.kind == ProviderKind::OpenAiChat);
    if let Some(params) = request.params.as_mut().filter(|_| !is_own_chat) {
        params.retain(|name, _| name != "store" && name != "metadata");
    }
    if let Some(params) = request.params.as_mut().filter(|_| caller.has_allowed_agents()) {
        params.retain(|name, _| !["user", "safety_identifier", "prompt_cache_key"].contains(&name.as_str()));
    }
    request.params.take_if(|params| params.is_empty());

    // A client runs only the functions that it has declared, so it has to declare those of the agent.
    if caller.has_allowed_agents() {
        request.tools.take_if(|tools| tools.iter().all(|tool| has_function(agent, &tool.name)));
    }
}

/// In the Responses API, the system messages of an input stay in its conversation, while `instructions` do not.
fn carry_system_messages(request: &mut RunRequest, previous: &RunRequest) {
    let start_of_input = |request: &RunRequest| match request.origin.openai_api {
        Some(OpenAiApi::Responses { has_instructions }) => Some(usize::from(has_instructions)),
        _ => None,
    };
    let Some(start) = start_of_input(request).filter(|_| !request.origin.is_resent) else { return };
    let Input::Messages(messages) = &mut request.input else { return };

    let is_system = |message: &&InputMessage| message.role == Role::System;
    let own: HashSet<_> = messages[start..].iter().filter(is_system).map(InputMessage::text).collect();
    let earlier = previous.input.messages().iter().skip(start_of_input(previous).unwrap_or(0)).filter(is_system);
    messages.splice(start..start, earlier.filter(|message| !own.contains(&message.text())).cloned());
}

/// The options that `request` can take from the run that it continues.
fn inherited(caller: &Caller, request: &RunRequest, agent: Option<&Agent>, mut previous: RunRequest) -> Members {
    let has_own_instructions = request.origin.is_resent
        || matches!(request.origin.openai_api, Some(OpenAiApi::Responses { .. }))
        || (agent.is_none() && request.all_instructions().is_some());
    if agent.is_none() {
        previous.instructions = previous.all_instructions();
    } else if let Some(params) = &mut previous.params {
        params.retain(|name, _| previous.origin.overrides.contains(&param_path(name)));
    }
    // Parameters are written for one provider's API, and only some of them mean anything to another.
    if !request.model.is_empty() {
        previous.params = fallback::params_for(caller, &previous, &request.model);
    }

    let mut options = options_of(&mut previous);
    options.retain(|name, _| {
        let name = name.as_str();
        let is_resent = request.origin.is_openai() && RESENT.contains(&name);
        let is_replaced = name == "instructions" && has_own_instructions;
        let is_override = || previous.agent == request.agent && previous.origin.overrides.iter().any(|it| it == name);
        !is_resent && !is_replaced && !LIMITS.contains(&name) && (agent.is_none() || is_override())
    });
    options
}

fn param_path(name: &str) -> String {
    format!("params.{name}")
}

/// The options that a request sets.
fn options_of(request: &mut RunRequest) -> Members {
    let input = mem::replace(&mut request.input, Input::Text(String::new()));
    let mut members = document::members(request);
    request.input = input;
    members.retain(|name, value| !PER_RUN.contains(&name.as_str()) && (name != "model" || *value != ""));
    members
}

fn options_of_agent(agent: &Agent) -> Members {
    let mut members = document::members(agent);
    members.retain(|name, _| !AGENTS_OWN.contains(&name.as_str()));
    members
}

fn add_missing(members: &mut Members, others: Members) {
    for (name, value) in others {
        members.entry(name).or_insert(value);
    }
}

fn set_options(request: &mut RunRequest, mut options: Members) -> Result<()> {
    options.insert("input".into(), "".into());
    *request = RunRequest {
        input: mem::replace(&mut request.input, Input::Text(String::new())),
        agent: request.agent.take(),
        conversation: request.conversation.take(),
        previous_run: request.previous_run.take(),
        background: request.background,
        metadata: mem::take(&mut request.metadata),
        origin: mem::take(&mut request.origin),
        ..document::from_value(options.into())?
    };
    Ok(())
}
