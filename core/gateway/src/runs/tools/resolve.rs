//! Turns a model's calls into durable calls.
//!
//! A model can call only what it was offered, and only while its caller still may. A call that is refused is stored
//! too, and the model gets the refusal as its result.

use futures_util::future::join_all;
use toolway_llm::{Repair, ToolCall};
use toolway_mcp::{Arguments, RawJson};

use super::{NO_SERVER, Toolbox, not_an_object, search};
use crate::{
    access::Caller,
    base::{CallId, Code, Result},
    calls::{Checks, NewDurableCall, ProposedCall},
    runs::{Mode, RunRequest, Runs},
};

pub(in crate::runs) struct CallResolver<'a> {
    pub(in crate::runs) runs: &'a Runs,
    pub(in crate::runs) caller: &'a Caller,
    pub(in crate::runs) request: &'a RunRequest,
    pub(in crate::runs) toolbox: &'a Toolbox,
    pub(in crate::runs) repairs: &'a [Repair],
}

/// A call to one of a server's tools.
pub(super) struct ServerCall {
    pub(super) server: String,
    pub(super) tool: String,
    pub(super) arguments: Arguments,
}

/// A model's call, once it is known which tool it means.
enum Resolved {
    ForServer(ServerCall),
    /// The run has refused the call, or has answered it itself.
    Finished {
        server: String,
        tool: String,
        arguments: Option<RawJson>,
        outcome: Result<RawJson>,
    },
}

impl CallResolver<'_> {
    /// Prepares the calls of one turn, all at the same time, and returns them in the model's order.
    pub(in crate::runs) async fn prepare_all(&self, calls: &[ToolCall]) -> Vec<NewDurableCall> {
        let resolving: Vec<_> = calls.iter().map(|call| self.resolve(call)).collect();
        let resolved = join_all(resolving).await;

        // A run's calls are listed by id. Ids from the same microsecond are in a random order, so they are sorted.
        let mut ids: Vec<_> = calls.iter().map(|_| CallId::generate()).collect();
        ids.sort();

        let preparing: Vec<_> = ids.into_iter().zip(resolved).map(|(id, call)| self.prepare(id, call)).collect();
        join_all(preparing).await
    }

    async fn resolve(&self, call: &ToolCall) -> Resolved {
        let is_left_out = self.repairs.iter().any(|repair| repair.left_out_tool() == Some(&call.name));
        let mut tools = self.toolbox.specs.iter().zip(&self.toolbox.targets);
        let offered = if is_left_out { None } else { tools.find(|(spec, _)| spec.name == call.name) };

        // With function calling the provider may have been sent an adapted schema, so the arguments are converted back.
        // In text mode the model reads the original schema.
        let arguments = Arguments::parse(match offered {
            Some((spec, _)) if self.request.mode != Some(Mode::Text) => spec.original_arguments(&call.arguments),
            _ => call.arguments.clone(),
        });
        let arguments_json = arguments.as_ref().ok().map(|arguments| arguments.as_json().clone());
        let finished = |server: &str, tool: &str, outcome| Resolved::Finished {
            server: server.to_owned(),
            tool: tool.to_owned(),
            arguments: arguments_json,
            outcome,
        };

        let Some((_, (server, tool))) = offered else {
            return finished(NO_SERVER, &call.name, Err(self.toolbox.unknown_tool(&call.name)));
        };
        let arguments = match arguments {
            Ok(arguments) => arguments,
            Err(error) => return finished(server, tool, Err(not_an_object(error))),
        };

        if server != NO_SERVER {
            return Resolved::ForServer(ServerCall { server: server.clone(), tool: tool.clone(), arguments });
        }
        if tool == search::SEARCH_TOOLS {
            let found = search::search(self.runs, self.caller, self.request, arguments.as_json()).await;
            return finished(server, tool, found);
        }
        match search::unwrap_call(self.caller, self.request, arguments.as_json()) {
            Ok(call) => Resolved::ForServer(call),
            Err(error) => finished(server, tool, Err(error)),
        }
    }

    async fn prepare(&self, id: CallId, resolved: Resolved) -> NewDurableCall {
        let ServerCall { server, tool, arguments } = match resolved {
            Resolved::ForServer(call) => call,
            Resolved::Finished { server, tool, arguments, outcome } => {
                return NewDurableCall::finished(id, self.caller, &server, &tool, arguments, outcome);
            }
        };

        let was_offered = self.toolbox.was_offered(&server, &tool);
        let require_approval = self.request.needs_approval(&server, &tool);
        let mut proposed =
            ProposedCall::new(tool, arguments, Checks { from_model: true, require_approval, mirrored: None });
        proposed.id = id;
        let mut call = self.runs.calls.prepare(self.caller, &server, proposed).await;

        // Admission has not checked whether a deferred call's tool is one for models. What the server listed when the
        // run started decides instead, so that no user is asked to sign in for a tool that the model has made up. A call
        // that only waits for its turn is checked when that comes.
        if !was_offered
            && let Some(error) = call.deferred_by().cloned()
            && error.code != Code::RateLimited
        {
            call.refuse(error);
        }
        call
    }
}
