//! Conversations: chains of runs in which each run continues the one before it.
//!
//! A run stores only its own part of the transcript, and stores its tools and instructions only if they differ from the
//! previous run's. The rest is read from the earlier runs, which are kept for as long as a later one is.

use super::{RunRequest, store, tools::Toolbox};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Result, RunId, json, sha256_hex},
    limits::Room,
    store::Tx,
};

/// The most runs in one conversation. It is far more than any model can read.
const MAX_RUNS: i64 = 2000;

/// The tools that a run has started with.
pub(super) struct StartedTools {
    pub(super) toolbox: Toolbox,
    /// The run whose `Started` entry holds them.
    pub(super) stored_in: RunId,
    pub(super) all_servers_answered: bool,
}

/// What a run needs to know about the run that it continues.
pub(super) struct PreviousRun {
    selection: String,
    prefix: String,
    /// `None` if that run ended before it had listed its tools.
    pub(super) tools: Option<StartedTools>,
}

/// A digest of the options that select a run's tools.
fn selection(request: &RunRequest) -> String {
    sha256_hex(&json::to_text(&(
        &request.servers,
        &request.allowed_tools,
        &request.disabled_tools,
        request.tool_search,
    )))
}

/// A digest of the options that decide how a run's prompts begin.
fn prefix(request: &RunRequest) -> String {
    let RunRequest { model, task_tag, result_tag, tool_prompt, .. } = request;
    sha256_hex(&json::to_text(&(model, request.all_instructions(), task_tag, result_tag, tool_prompt)))
}

impl PreviousRun {
    /// The previous run, still without its tools.
    pub(super) fn new(request: &RunRequest) -> Self {
        Self { selection: selection(request), prefix: prefix(request), tools: None }
    }

    /// The previous run's tools, if that list was complete and the new run selects its tools in the same way.
    pub(super) fn reusable_tools(&self, new: &RunRequest) -> Option<&Toolbox> {
        let tools = self.tools.as_ref()?;
        (tools.all_servers_answered && self.selection == selection(new)).then_some(&tools.toolbox)
    }

    /// The run that has stored the previous run's tools, if they are the same as these.
    pub(super) fn holder_of(&self, toolbox: &Toolbox) -> Option<RunId> {
        let tools = self.tools.as_ref()?;
        (json::to_text(&tools.toolbox) == json::to_text(toolbox)).then(|| tools.stored_in.clone())
    }

    /// Whether the new run's prompt begins as the previous run's did, apart from the tools. Providers sign a model's
    /// reasoning together with all that precedes it, so the earlier reasoning is valid only if it does.
    pub(super) fn has_same_prompt_prefix(&self, new: &RunRequest) -> bool {
        self.prefix == prefix(new)
    }
}

/// What a new run takes over from the run that it continues, besides options.
pub(super) struct Inherited {
    pub(super) conversation: ConversationId,
    /// The earlier run that holds the new run's instructions, unless they have changed.
    pub(super) instructions_run: Option<RunId>,
}

/// If the request has a `previous_run`, fills in the options that it inherits.
pub(super) async fn inherit(
    tx: &mut Tx,
    caller: &Caller,
    request: &mut RunRequest,
    room: &mut Room,
) -> Result<Option<Inherited>> {
    let Some(id) = &request.previous_run else { return Ok(None) };
    let previous = store::predecessor(tx, id, store::required_tag(caller)).await?;
    if previous.end_user.0 != caller.user {
        return Err(Error::invalid("`previous_run` is an end user's; continue it with the same `Toolway-User`"));
    }
    if !previous.has_ended {
        return Err(Error::new(Code::Conflict, "`previous_run` has not ended"));
    }
    if previous.runs_in_conversation >= MAX_RUNS {
        return Err(Error::invalid(format!("a conversation may have {MAX_RUNS} runs")));
    }

    let stored = store::request(tx, id, room).await?;
    let previous_request = stored.with_instructions(tx).await?;
    if request.all_instructions().is_none() {
        request.instructions = previous_request.all_instructions();
    }
    let has_same_instructions = request.instructions == previous_request.instructions;
    let instructions_run = if has_same_instructions { stored.instructions_run } else { None };

    inherit_options(request, previous_request)?;
    Ok(Some(Inherited { conversation: previous.conversation, instructions_run }))
}

fn inherit_options(request: &mut RunRequest, previous: RunRequest) -> Result<()> {
    if request.mode.is_some_and(|mode| mode != previous.mode.unwrap_or_default()) {
        return Err(Error::invalid("a conversation cannot change its `mode`"));
    }

    request.servers = request.servers.take().or(previous.servers);
    request.allowed_tools = request.allowed_tools.take().or(previous.allowed_tools);
    request.disabled_tools = request.disabled_tools.take().or(previous.disabled_tools);
    request.tool_search = request.tool_search.or(previous.tool_search);
    request.mode = request.mode.or(previous.mode);
    request.task_tag = request.task_tag.take().or(previous.task_tag);
    request.result_tag = request.result_tag.take().or(previous.result_tag);
    request.tool_prompt = request.tool_prompt.take().or(previous.tool_prompt);
    request.auto_execute = request.auto_execute.or(previous.auto_execute);
    request.require_approval = request.require_approval.take().or(previous.require_approval);
    Ok(())
}
