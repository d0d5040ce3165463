//! Conversations: chains of runs in which each run continues the one before it.
//!
//! A run stores only its own part of the transcript, so a conversation's storage grows linearly. The rest is read from
//! the earlier runs, which are kept for as long as a later one is.

use super::{RunRequest, journal::Journal, store, tools::Toolbox};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Result, RunId, json},
    store::Tx,
};

/// The most runs in one conversation. It is far more than any model can read.
const MAX_RUNS: i64 = 2000;

/// What a run needs to know about the run that it continues.
pub(super) struct PreviousRun {
    request: RunRequest,
    /// `None` if that run ended before it had listed its tools.
    tools: Option<Toolbox>,
    all_servers_answered: bool,
}

impl PreviousRun {
    /// The previous run's tools, if that list was complete and the new run selects its tools in the same way.
    pub(super) fn reusable_tools(&self, new: &RunRequest) -> Option<&Toolbox> {
        let selection = |request: &RunRequest| {
            json::to_text(&(&request.servers, &request.allowed_tools, &request.disabled_tools, request.tool_search))
        };
        if self.all_servers_answered && selection(&self.request) == selection(new) { self.tools.as_ref() } else { None }
    }

    /// Whether the new run's prompt begins as the previous run's did. Providers sign a model's reasoning together with
    /// all that precedes it, so the earlier reasoning is valid only if it does.
    pub(super) fn has_same_prompt_prefix(&self, new: &RunRequest, tools: &Toolbox) -> bool {
        let prefix = |request: &RunRequest, tools| {
            let RunRequest { model, task_tag, result_tag, tool_prompt, .. } = request;
            json::to_text(&(model, request.all_instructions(), task_tag, result_tag, tool_prompt, tools))
        };
        prefix(&self.request, self.tools.as_ref()) == prefix(new, Some(tools))
    }
}

/// If the request has a `previous_run`, fills in the options that it inherits, and returns that run's conversation.
pub(super) async fn inherit(tx: &mut Tx, caller: &Caller, request: &mut RunRequest) -> Result<Option<ConversationId>> {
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

    inherit_options(request, previous.request(&caller.tenant.payload_key)?)?;
    Ok(Some(previous.conversation))
}

fn inherit_options(request: &mut RunRequest, previous: RunRequest) -> Result<()> {
    if request.mode.is_some_and(|mode| mode != previous.mode.unwrap_or_default()) {
        return Err(Error::invalid("a conversation cannot change its `mode`"));
    }
    if request.all_instructions().is_none() {
        request.instructions = previous.all_instructions();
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

/// A run whose journal has been replayed.
pub(super) struct LoadedRun {
    pub(super) request: RunRequest,
    pub(super) journal: Journal,
    pub(super) previous: Option<PreviousRun>,
}

/// Replays a run's journal on top of the transcript of the runs that it continues.
pub(super) async fn load(tx: &mut Tx, id: &RunId) -> Result<LoadedRun> {
    let key = tx.payload_key().await?;
    let mut latest: Option<LoadedRun> = None;
    for link in store::chain(tx, id).await? {
        let request = link.request(&key)?;
        let mut run = match latest {
            Some(previous) => previous.continue_with(request),
            None => LoadedRun { journal: Journal::new(request.messages(), Vec::new()), request, previous: None },
        };
        for entry in store::entries(tx, &link.id).await? {
            run.journal.apply(entry);
        }
        latest = Some(run);
    }
    latest.ok_or_else(|| Error::not_found("run", id))
}

impl LoadedRun {
    /// The run that continues this one, before any of its own entries.
    fn continue_with(mut self, request: RunRequest) -> Self {
        let previous = PreviousRun {
            request: self.request,
            tools: self.journal.tools.take(),
            all_servers_answered: self.journal.summary.server_errors.is_empty(),
        };
        let repairs = std::mem::take(&mut self.journal.repairs);
        let mut messages = self.journal.into_transcript();
        messages.extend(request.messages());
        Self { request, journal: Journal::new(messages, repairs), previous: Some(previous) }
    }
}
