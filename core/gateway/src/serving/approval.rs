//! Follows a call that needs approval. The call is durable, so the client can approve it, or someone else can later.
//!
//! Until a client has been given the call's outcome, the same call from the same caller finds the stored one again.
//! That is how a client that repeats a call gets the result of an approval.

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde_json::json;
use toolway_mcp::{Feature, Notice, Peer, RawJson};

use super::handler::RequestContext;
use crate::{
    access::Permit,
    actions::{Action, ActionKind},
    base::{ActionId, CallId, Code, Error, Result, digest, json::to_text, sha256_hex},
    calls::{Answer, CallEvent, Outcome, ProposedCall},
    failure::{CallError, Dispatch},
    inbox::{ActionAnswer, AnswerError},
    settings::Scope,
};

/// A client is not asked to approve longer arguments than this, because nobody can approve what they have not read.
const MAX_SHOWN_BYTES: usize = 64 * 1024;

/// The key under which a repetition of the call finds it. Stored calls have it, so its form must not change.
pub(super) fn idempotency_key(permit: &Permit, call: &ProposedCall) -> String {
    let caller = permit.caller();
    let arguments = digest::of(call.arguments.as_json());
    let identity = (&permit.named_server().name, &call.tool, arguments, caller.actor(), &caller.conversation);
    let attributes = caller.attributes();
    let text = if attributes.is_empty() { to_text(&identity) } else { to_text(&(identity, attributes)) };
    format!("mcp:{}", sha256_hex(&text))
}

/// Cancels the stored call if the client cancels the request that made it.
struct CancelOnDrop<'a> {
    context: &'a RequestContext,
    peer: &'a Peer,
    /// `None` if the call is not this request's to cancel, or the request has ended by itself.
    call: Option<&'a CallId>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let Some(id) = self.call.cloned() else { return };
        let RequestContext { serving, caller, .. } = self.context;
        // A node that stops leaves the call for the client to find on another node. A client that was asked for input
        // and has not come back may also still repeat the call.
        if serving.lifecycle.is_draining() || self.peer.is_gathering_input() {
            return;
        }

        let calls = serving.calls.clone();
        let caller = caller.clone();
        serving.lifecycle.tasks.spawn(async move {
            let _ = calls.cancel(&caller, &id).await;
            calls.free_key(&caller, &id).await
        });
    }
}

impl RequestContext {
    /// Returns the call's outcome, or `action_required` if the client cannot approve the call.
    /// `is_own` says whether this request has stored the call. Otherwise an earlier request has.
    pub(super) async fn follow_stored_call(&self, id: CallId, is_own: bool, peer: &Peer) -> Outcome {
        let mut cancel_on_drop = CancelOnDrop { context: self, peer, call: is_own.then_some(&id) };
        let outcome = self.relay_events(&id, peer).await;
        cancel_on_drop.call = None;

        let still_waits = outcome.as_ref().is_err_and(|failure| failure.error.code == Code::ActionRequired);
        if !still_waits && peer.will_read_response().await {
            // If this fails, the next such call gets the same outcome once more.
            let _ = self.serving.calls.free_key(&self.caller, &id).await;
        }
        outcome
    }

    /// Passes the call's events to the client, and puts its actions to the client as questions. It goes on reading
    /// events while the client is being asked, since someone else may answer first.
    async fn relay_events(&self, id: &CallId, peer: &Peer) -> Outcome {
        let mut events = self.serving.calls.follow(&self.caller, id);
        let mut asking = FuturesUnordered::new();
        let mut was_reset = false;
        loop {
            let event = tokio::select! {
                biased;
                event = events.next() => event.unwrap_or_else(|| Err(CallError::interrupted()))?,
                Some(asked) = asking.next() => match asked {
                    Ok(()) => continue,
                    Err(failure) => return Err(CallError::for_call(failure, id)),
                },
            };
            match event {
                CallEvent::Progress(params) => peer.notify(Notice::PROGRESS, params),
                CallEvent::Log(params) => peer.notify(Notice::LOG, params),
                CallEvent::ActionRequired(action) => asking.push(self.settle(action, peer).boxed()),
                CallEvent::SessionReset {} => was_reset = true,
                CallEvent::Result(result) => return Ok(Answer::new(id.clone(), result, was_reset)),
                CallEvent::Error(failure) => return Err(failure.into_call_error()),
            }
        }
    }

    /// Asks the client about an action, and answers the action with what the client says.
    async fn settle(&self, action: Box<Action>, peer: &Peer) -> Result<(), CallError> {
        let verdict = |approve| ActionAnswer { approve: Some(approve), ..ActionAnswer::default() };
        let answered = if action.kind == ActionKind::Approval {
            match self.ask_for_approval(&action, peer).await {
                Some(approve) => self.answer_action(&action.id, verdict(approve)).await,
                None => Err(needs_approval(&action)),
            }
        } else {
            let response = relay_question(action.request.as_ref(), peer).await;
            match self.answer_action(&action.id, ActionAnswer { response, ..ActionAnswer::default() }).await {
                // The client gave no response, or one that does not fit, so the question is declined.
                Err(error) if matches!(error.code, Code::InvalidRequest | Code::InvalidArguments) => {
                    self.answer_action(&action.id, verdict(false)).await
                }
                answered => answered,
            }
        };

        // Only a server that is running the call asks for input.
        let dispatch = if action.kind == ActionKind::Input { Dispatch::MaybeSent } else { Dispatch::NotSent };
        match answered {
            // A conflict means that someone else has answered first.
            Err(error) if error.code != Code::Conflict => Err(CallError::new(error, dispatch)),
            _ => Ok(()),
        }
    }

    /// Answers with the rights that the caller has now. They may have changed while the client was being asked.
    async fn answer_action(&self, id: &ActionId, answer: ActionAnswer) -> Result<()> {
        let caller = self.refreshed().await?.caller;
        self.serving.inbox.answer(&caller, id, answer).await.map(drop).map_err(AnswerError::into_error)
    }

    /// `None` means that the client may not or cannot be asked, or that its user has dismissed the question.
    async fn ask_for_approval(&self, action: &Action, peer: &Peer) -> Option<bool> {
        let (server, tool, shown) = (&action.server, action.tool.as_ref()?, action.arguments.as_ref()?.as_str());
        if !self.caller.has(Scope::Approve) || shown.len() > MAX_SHOWN_BYTES {
            return None;
        }
        let reason = action.message.as_ref().map(|message| format!("{message}\n")).unwrap_or_default();
        let question = format!("{reason}Allow the tool `{tool}` of `{server}` to run with these arguments?\n{shown}");

        let form = json!({"message": question, "requestedSchema": {"type": "object", "properties": {}}});
        let response = peer.ask_with_key(Some("approval".into()), Feature::Elicitation, RawJson::of(&form)).await?;
        match response.field::<String>("action")?.as_str() {
            "accept" => Some(true),
            "decline" => Some(false),
            _ => None,
        }
    }
}

/// Puts a server's request for input to the client, and returns the client's response.
async fn relay_question(request: Option<&RawJson>, peer: &Peer) -> Option<RawJson> {
    let request = request?;
    let feature = Feature::of_method(&request.field::<String>("method")?)?;
    peer.ask_with_key(None, feature, request.get("params")?).await
}

fn needs_approval(action: &Action) -> Error {
    let id = &action.id;
    let reason = action.message.as_ref().map(|message| format!(" ({message})")).unwrap_or_default();
    let detail = format!(
        "the call has not run, because it needs approval{reason}. Someone with the scope `approve` gives that with \
         POST /v1/actions/{id} and {{\"approve\": true}}. Then repeat the call, with the same arguments, for its result"
    );
    Error::new(Code::ActionRequired, detail)
}
