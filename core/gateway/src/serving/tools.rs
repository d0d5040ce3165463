//! `tools/call`.
//!
//! The client's node finds the tool's server and begins the call. The node that holds the session admits it, and then
//! either sends it or stores it for approval. In the second case, the client's node follows the stored call.

use tokio::time::Instant;
use toolway_mcp::{Arguments, CallOptions, List, Peer, RawJson};

use super::{
    Serving, approval,
    errors::{RequestError, with_meta},
    handler::RequestContext,
    relay::Relayable,
};
use crate::{
    access::{Permit, Use},
    base::{CallId, Code, Error, Frame, Result},
    calls::{Answer, CallRequest, Checks, Decision, Outcome, ProposedCall, outcome_from_frame, outcome_to_frame},
    catalog::meta_tools::{self, CALL_TOOL, SEARCH_TOOLS},
    failure::{CallError, Dispatch},
    sessions::{RemoteAttempt, SessionGuard},
};

/// The name of the frame that carries [`RelayedCall::Stored`] between nodes.
const STORED: &str = "stored";

impl RequestContext {
    pub(super) async fn call_tool(&self, params: &RawJson, peer: &Peer) -> Result<RawJson, RequestError> {
        let [name, arguments] = params.get_all(["name", "arguments"]);
        let name = name.as_ref().and_then(RawJson::text);
        let name = name.ok_or_else(|| Error::invalid("in `params`, `name` is missing"))?;
        let arguments = Arguments::of(arguments).map_err(Error::invalid)?;

        let outcome = match &*name {
            SEARCH_TOOLS if self.is_search => {
                let found = Box::pin(self.search_tools(arguments.as_json())).await;
                return found.or_else(|error| Ok(RequestError::from(error).into_error_result()));
            }
            CALL_TOOL if self.is_search => match Box::pin(self.call_found_tool(&arguments, peer)).await {
                // The name is an argument here, so it is the model that has to hear of a wrong one.
                Err(error) if error.code() == Code::NotFound => return Ok(error.into_error_result()),
                outcome => outcome,
            },
            _ => {
                // A client without MCP Apps has no app that could make a call, so each of its calls is a model's.
                let checks =
                    Checks { from_model: !peer.has_apps(), mirrored: peer.mirrored().cloned(), ..Checks::default() };
                self.find_and_call(&name, &arguments, checks, peer).await
            }
        };
        match outcome {
            Ok(answer) if answer.session_reset => {
                Ok(with_meta(&answer.result, "toolway/sessionReset", RawJson::of(&true)))
            }
            Ok(answer) => Ok(answer.result),
            Err(error) => error.into_tool_result(),
        }
    }

    /// Makes the call that the arguments of `call_tool` describe. The client's `Mcp-Param-*` headers are not about it.
    async fn call_found_tool(&self, call: &Arguments, peer: &Peer) -> Result<Answer, RequestError> {
        let (name, arguments) = meta_tools::unwrap_call(call.as_json())?;
        self.find_and_call(&name, &arguments, Checks { from_model: true, ..Checks::default() }, peer).await
    }

    /// If the call lacks a credential and the user then signs in, it is made a second time.
    async fn find_and_call(
        &self,
        name: &str,
        arguments: &Arguments,
        checks: Checks,
        peer: &Peer,
    ) -> Result<Answer, RequestError> {
        let (server, tool) = match self.resolve_name(List::Tools, name).await {
            // An MCP App calls its server's tools by their own names.
            Err(error) if error.code == Code::NotFound && !checks.from_model => {
                (Box::pin(self.find_server_of_app_tool(name)).await?.into(), name.into())
            }
            found => found?,
        };

        let failure = match self.call(&server, &tool, arguments, checks.clone(), peer).await {
            Ok(answer) => return Ok(answer),
            Err(failure) => failure,
        };
        Box::pin(async {
            if failure.dispatch == Dispatch::MaybeSent || failure.error.login.is_none() {
                return Err(failure.into());
            }
            // The user of a toolset signs in at the tool's source.
            let Ok(permit) = self.serving.catalogs.permit_for_call(&self.caller, &server, &tool).await else {
                return Err(failure.into());
            };
            if !self.sign_in(&permit.server().name, &failure.error, peer).await {
                return Err(failure.into());
            }
            Ok(self.refreshed().await?.call(&server, &tool, arguments, checks, peer).await?)
        })
        .await
    }

    async fn call(&self, server: &str, tool: &str, arguments: &Arguments, checks: Checks, peer: &Peer) -> Outcome {
        let mut request = CallRequest::new(server.to_owned(), tool.to_owned(), arguments.clone());
        request.checks = checks;

        let (log, permit, call) = self.serving.calls.begin(&self.caller, request).await?;
        let own_id = call.id.clone();
        match self.serving.relay(permit, call, peer).await {
            RelayedCall::Finished(outcome) => log.finish(outcome),
            RelayedCall::Stored(id) => {
                log.dismiss();
                let is_own = id == own_id;
                Box::pin(self.follow_stored_call(id, is_own, peer)).await
            }
        }
    }
}

/// What has become of a call on the node that holds its session.
pub(crate) enum RelayedCall {
    /// The call was denied or sent.
    Finished(Outcome),
    /// The call needs approval. This is the id of the durable call that stands for it, which may be an earlier one.
    Stored(CallId),
}

impl Relayable for ProposedCall {
    const NAME: &str = "relay_call";
    const IS_REPEATABLE: bool = false;
    type Outcome = RelayedCall;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.tool)
    }

    fn remote_attempt(&self) -> Option<&RemoteAttempt> {
        Some(&self.send_state.remote_attempt)
    }

    async fn perform(
        self,
        serving: &Serving,
        permit: Permit,
        session: SessionGuard,
        options: CallOptions,
    ) -> RelayedCall {
        // A client repeats a call to get the result of its approval. Its hooks have heard of that call already.
        if self.may_ask_hook(&permit) {
            let key = approval::idempotency_key(&permit, &self);
            match Box::pin(serving.calls.call_with_key(&permit, &self, &key)).await {
                Ok(None) => {}
                Ok(Some(id)) => return RelayedCall::Stored(id),
                Err(failure) => return RelayedCall::Finished(Err(failure)),
            }
        }

        // A relayed call goes on after its RPC has been answered with a stream, so it needs a guard of its own.
        let hang_up = serving.calls.watch_for_hang_up(&self);
        let relayed = match serving.calls.admit(permit, session, self).await {
            Decision::Deny(error) => Self::not_performed(error),
            Decision::Send(admitted) => RelayedCall::Finished(admitted.send(options).await),
            Decision::NeedsApproval(admitted) => {
                let key = approval::idempotency_key(admitted.permit(), admitted.requested());
                match Box::pin(serving.calls.store_for_approval(admitted, key)).await {
                    Ok(id) => RelayedCall::Stored(id),
                    Err(failure) => RelayedCall::Finished(Err(failure)),
                }
            }
        };
        hang_up.dismiss();
        relayed
    }

    fn not_performed(error: Error) -> RelayedCall {
        RelayedCall::Finished(Err(CallError::not_sent(error)))
    }

    fn interrupted() -> RelayedCall {
        RelayedCall::Finished(Err(CallError::interrupted()))
    }

    fn write_outcome(outcome: RelayedCall) -> Frame {
        match outcome {
            RelayedCall::Finished(outcome) => outcome_to_frame(&outcome),
            RelayedCall::Stored(id) => Frame::new(STORED, RawJson::of(&id)),
        }
    }

    fn read_outcome(&self, frame: &Frame, sent_at: Instant) -> Option<RelayedCall> {
        match frame.name.as_str() {
            STORED => Some(frame.data.read().map_or_else(|_| Self::interrupted(), RelayedCall::Stored)),
            _ => outcome_from_frame(frame, &self.id, sent_at).map(RelayedCall::Finished),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_node_learns_the_id_of_the_stored_call() {
        let call =
            ProposedCall::new(CallId::generate(), "echo".into(), Arguments::of(None).unwrap(), Checks::default());
        let frame = ProposedCall::write_outcome(RelayedCall::Stored("call_earlier".into()));
        let outcome = call.read_outcome(&frame, Instant::now());
        assert!(matches!(outcome, Some(RelayedCall::Stored(id)) if id.as_str() == "call_earlier"));
    }
}
