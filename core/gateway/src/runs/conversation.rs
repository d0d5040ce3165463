//! Conversations: chains of runs in which each run continues the one before it.
//!
//! A run stores only its own part of the transcript, and stores its tools and instructions only if they differ from the
//! previous run's. The rest is read from the earlier runs, which are kept for as long as a later one is.

use super::{FunctionCall, RunRequest, options, store, tools::Toolbox};
use crate::{
    access::Caller,
    base::{Code, ConversationId, Error, Result, RunId, json, sha256_hex},
    limits::Room,
    store::Tx,
};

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
        request.functions(),
    )))
}

/// A digest of the model, and of the options that decide how a run's prompts begin.
fn prefix(request: &RunRequest, model: &str) -> String {
    let text_mode = (&request.task_tag, &request.result_tag, &request.tool_prompt);
    sha256_hex(&json::to_text(&(model, request.all_instructions(), request.output_schema(), text_mode)))
}

impl PreviousRun {
    /// The previous run, still without its tools. `model` is the one that it ended with.
    pub(super) fn new(request: &RunRequest, model: &str) -> Self {
        Self { selection: selection(request), prefix: prefix(request, model), tools: None }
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
    pub(super) fn has_same_prompt_prefix(&self, new: &RunRequest, model: &str) -> bool {
        self.prefix == prefix(new, model)
    }
}

/// What a new run takes over from the run that it continues, besides options.
pub(super) struct Inherited {
    pub(super) conversation: ConversationId,
    /// The earlier run that holds the new run's instructions, unless they have changed.
    pub(super) instructions_run: Option<RunId>,
    /// The calls that the run has returned to its OpenAI client, whose results the new run may bring.
    pub(super) returned_calls: Vec<FunctionCall>,
    /// Whether the run has yet to end. That is possible only for a request that names its `conversation`.
    pub(super) is_unfinished: bool,
}

/// Makes the requests that continue one conversation by its id take turns, so that they cannot fork it.
pub(super) async fn lock(tx: &mut Tx, caller: &Caller, request: &RunRequest) -> Result<()> {
    match &request.conversation {
        Some(id) => tx.lock_named(&sha256_hex(&format!("{}/{id}", caller.tenant.id))).await,
        None => Ok(()),
    }
}

/// Fails if the caller cannot see the latest run, since continuing an earlier one would drop turns in silence.
async fn latest_run(tx: &mut Tx, caller: &Caller, conversation: &ConversationId) -> Result<RunId> {
    let latest = store::latest_run(tx, conversation, store::required_tag(caller)).await?;
    if caller.is_restricted() && latest != store::latest_run(tx, conversation, None).await? {
        let detail = format!(
            "a caller with other rights has continued the conversation; to go on without its turns, give {latest} as \
             `previous_run`"
        );
        return Err(Error::new(Code::Conflict, detail));
    }
    Ok(latest)
}

/// Completes the request's options, and sets its `previous_run` if it names a `conversation`.
pub(super) async fn inherit(
    tx: &mut Tx,
    caller: &Caller,
    request: &mut RunRequest,
    room: &mut Room,
) -> Result<Option<Inherited>> {
    if let Some(conversation) = &request.conversation {
        if request.previous_run.is_some() {
            return Err(Error::invalid("give either `conversation` or `previous_run`"));
        }
        request.previous_run = Some(latest_run(tx, caller, conversation).await?);
    }
    let Some(id) = request.previous_run.clone() else { return options::resolve(caller, request, None).map(|()| None) };

    let previous = store::predecessor(tx, &id, store::required_tag(caller)).await?;
    if previous.end_user.0 != caller.user {
        return Err(Error::invalid("the conversation is an end user's; continue it with the same `Toolway-User`"));
    }
    if !previous.has_ended && request.conversation.is_none() {
        let detail = "`previous_run` has not ended; to decline what it waits for, give its `conversation` instead";
        return Err(Error::new(Code::Conflict, detail));
    }

    let stored = store::request(tx, &id, room).await?;
    let previous_request = stored.with_instructions(tx).await?;
    let previous_instructions = previous_request.instructions.clone();
    let returned_calls =
        if previous_request.origin.is_openai() { store::summary(tx, &id).await?.function_calls } else { Vec::new() };
    options::resolve(caller, request, Some(previous_request))?;
    Ok(Some(Inherited {
        conversation: previous.conversation,
        instructions_run: if request.instructions == previous_instructions { stored.instructions_run } else { None },
        returned_calls,
        is_unfinished: !previous.has_ended,
    }))
}
