//! A call that needs approval. It is durable, so it can be approved by the client, or later by someone else.
//!
//! Until its outcome has been given to a client, the same call from the same caller finds it again. That is how a
//! repeated call uses an approval.

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use serde::Deserialize;
use serde_json::json;
use toolway_mcp::{Feature, Notice, Peer, RawJson};

use super::{failure::of_headers, front::Guest};
use crate::{
    Code, Error, Frames, Result,
    access::{self, Scope},
    actions::{ActionAnswer, ActionKind},
    calls::{self, Answer, CallRequest},
    catalog::digest,
    db,
};

/// The most of the arguments that a question shows. Nobody can approve what they have not seen.
const MAX_SHOWN_BYTES: usize = 64 * 1024;

/// The parts of an [`Action`](crate::actions::Action) that are put to a client.
#[derive(Deserialize)]
struct Open {
    id: String,
    kind: ActionKind,
    request: Option<RawJson>,
}

/// Cancels the call if the client that made it does. One that has only joined it, or stays away, leaves it open.
struct Attendance<'a> {
    guest: &'a Guest,
    peer: &'a Peer,
    call_id: Option<String>,
}

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        let Guest { gateway, caller, .. } = self.guest.clone();
        // A node that stops leaves the call for the client to find on another.
        if let Some(id) = self.call_id.take().filter(|_| !gateway.is_stopping() && !self.peer.is_away()) {
            self.guest.gateway.tasks.spawn(async move {
                let _ = gateway.cancel_call(&caller, &id).await;
                gateway.free_key(&caller, &id).await
            });
        }
    }
}

impl Guest {
    pub(super) async fn call_with_approval(&self, mut request: CallRequest, peer: &Peer) -> Result<Answer> {
        let Self { gateway, caller, .. } = self;
        let CallRequest { server, tool, arguments, .. } = &request;
        if let Some(mirrored) = peer.mirrored() {
            mirrored
                .verify(&gateway.get_tool(caller, server, tool).await?.definition, arguments)
                .map_err(of_headers)?;
        }
        let shown = arguments.as_json().as_str();
        let question = (caller.has(Scope::Approve) && shown.len() <= MAX_SHOWN_BYTES)
            .then(|| format!("Allow the tool `{tool}` of `{server}` to run with these arguments?\n{shown}"));
        let sameness = (server, tool, digest::of(arguments.as_json()), caller.actor(), &caller.conversation);
        request.idempotency_key = Some(format!("mcp:{}", access::hash(&db::json(&sameness))));

        let new_id = request.id.clone();
        let (id, frames) = gateway.follow_call(caller, request).await?;
        let mut attendance = Attendance { guest: self, peer, call_id: Some(new_id).filter(|new_id| *new_id == id) };
        let outcome = self.follow(&id, frames, question.as_deref(), peer).await;
        attendance.call_id = None;
        if outcome.as_ref().err().is_none_or(|error| error.code != Code::ActionRequired) && peer.is_reading().await {
            // At worst the next such call gets this outcome once more.
            let _ = gateway.free_key(caller, &id).await;
        }
        outcome
    }

    /// Goes on reading while the client is asked, since someone else may answer first.
    async fn follow(&self, id: &str, mut frames: Frames, question: Option<&str>, peer: &Peer) -> Result<Answer> {
        let (mut asking, mut was_reset) = (FuturesUnordered::new(), false);
        loop {
            let frame = tokio::select! {
                biased;
                frame = frames.next() => frame.unwrap_or_else(|| Err(calls::interrupted()))?,
                Some(asked) = asking.next() => match asked {
                    Ok(()) => continue,
                    Err(error) => return Err(calls::own(id, error)),
                },
            };
            match frame.name.as_str() {
                "result" => return Ok(Answer::new(id.to_owned(), frame.data, was_reset)),
                "session.reset" => was_reset = true,
                "progress" => peer.notify(Notice::PROGRESS, frame.data),
                "log" => peer.notify(Notice::LOG, frame.data),
                _ => asking.extend(frame.data.read().map(|action| self.put(action, question, peer).boxed())),
            }
        }
    }

    async fn put(&self, action: Open, question: Option<&str>, peer: &Peer) -> Result<()> {
        let decision = |approve| ActionAnswer { approve: Some(approve), ..ActionAnswer::default() };
        // With the rights that the caller has once it has answered.
        let answer =
            |answer| async { self.gateway.answer_action(&self.restored().await?.caller, &action.id, answer).await };
        let answered = if action.kind == ActionKind::Approval {
            answer(decision(ask_approval(question, peer).await.ok_or_else(|| unapproved(&action.id))?)).await
        } else {
            let response = pass_on(action.request.as_ref(), peer).await;
            match answer(ActionAnswer { response, ..ActionAnswer::default() }).await {
                // There is no response, or it does not fit.
                Err(error) if matches!(error.code, Code::InvalidRequest | Code::InvalidArguments) => {
                    answer(decision(false)).await
                }
                answered => answered,
            }
        };
        match answered {
            Err(error) if error.code != Code::Conflict => Err(error.dispatched(action.kind == ActionKind::Input)),
            _ => Ok(()),
        }
    }
}

/// `None` means that the client cannot say, or that its user has closed the question.
async fn ask_approval(question: Option<&str>, peer: &Peer) -> Option<bool> {
    let form = json!({"message": question?, "requestedSchema": {"type": "object", "properties": {}}});
    let response = peer.ask_as(Some("approval".into()), Feature::Elicitation, RawJson::of(&form)).await?;
    match response.field::<String>("action")?.as_str() {
        "accept" => Some(true),
        "decline" => Some(false),
        _ => None,
    }
}

async fn pass_on(request: Option<&RawJson>, peer: &Peer) -> Option<RawJson> {
    let feature = Feature::of_method(&request?.field::<String>("method")?)?;
    peer.ask_as(None, feature, request?.get("params")?).await
}

fn unapproved(action: &str) -> Error {
    let detail = format!(
        "the call has not run, because it needs approval. Someone with the scope `approve` gives that with \
         POST /v1/actions/{action} and {{\"approve\": true}}. Then repeat the call, with the same arguments, for its result"
    );
    Error::new(Code::ActionRequired, detail)
}
