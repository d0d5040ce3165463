//! Turns a model's calls into durable calls.
//!
//! A model can call only what it was offered, and only while its caller still may. A call that is refused is stored
//! too, and the model gets the refusal as its result.

use futures_util::future::join_all;
use toolway_llm::{Repair, ToolCall};
use toolway_mcp::{Arguments, RawJson, Schema};

use super::{NO_SERVER, Toolbox, reread, search};
use crate::{
    access::{Caller, Permit},
    base::{CallId, Code, Error, Result, RunId},
    calls::{Checks, NewDurableCall, PlaceInRun, ProposedCall},
    runs::{FunctionCall, RunRequest, Runs, content::REREAD_TOOL},
    settings::{Function, Mode},
};

pub(in crate::runs) struct CallResolver<'a> {
    pub(in crate::runs) runs: &'a Runs,
    pub(in crate::runs) run_id: &'a RunId,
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

/// A call that is ready to be recorded.
pub(in crate::runs) enum PreparedCall {
    Durable(Box<NewDurableCall>),
    /// An OpenAI client is to run it.
    Returned(FunctionCall),
}

/// A model's call, once it is known which tool it means.
enum Resolved {
    ForServer(Permit, ServerCall),
    /// A call of one of the caller's own functions, whose arguments fit its schema.
    ForCaller {
        name: String,
        arguments: RawJson,
    },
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
    pub(in crate::runs) async fn prepare_all(&self, calls: &[ToolCall]) -> Vec<PreparedCall> {
        let resolving: Vec<_> = calls.iter().map(|call| self.resolve(call)).collect();
        let resolved = join_all(resolving).await;

        // A run's calls are listed by id. Ids from the same microsecond are in a random order, so they are sorted.
        let mut ids: Vec<_> = calls.iter().map(|_| CallId::generate()).collect();
        ids.sort();

        // A rule sees a turn's earlier calls in `history`, so that a model cannot get round it with parallel calls.
        let mut history = Vec::new();
        let mut preparing = Vec::new();
        for (number, (id, call)) in ids.into_iter().zip(resolved).enumerate() {
            let place = PlaceInRun { id: self.run_id.clone(), unstored_history: history.clone() };
            if let Resolved::ForServer(permit, call) = &call {
                history.extend(PlaceInRun::history_item(permit, &call.tool, &call.arguments));
            }
            preparing.push(self.prepare(id, number, call, place));
        }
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
            Err(error) => return finished(server, tool, Err(Error::arguments_not_an_object(error))),
        };

        if self.request.forbids_calls() {
            return finished(
                server,
                tool,
                Err(Error::new(Code::Denied, "no tool may be called now; answer without one")),
            );
        }
        if server != NO_SERVER {
            return self.find_server(ServerCall { server: server.clone(), tool: tool.clone(), arguments }).await;
        }
        if let Some(function) = self.request.functions().iter().find(|function| function.name == *tool) {
            return match check_arguments(function, &arguments).await {
                Ok(()) => Resolved::ForCaller { name: tool.clone(), arguments: arguments.as_json().clone() },
                Err(error) => finished(server, tool, Err(error)),
            };
        }
        if tool == REREAD_TOOL {
            return finished(
                server,
                tool,
                reread::read(self.runs, self.caller, self.run_id, arguments.as_json()).await,
            );
        }
        if tool == search::SEARCH_TOOLS {
            let found = search::search(self.runs, self.caller, self.request, arguments.as_json()).await;
            return finished(server, tool, found);
        }
        match search::unwrap_call(self.caller, self.request, arguments.as_json()) {
            Ok(call) => self.find_server(call).await,
            Err(error) => finished(server, tool, Err(error)),
        }
    }

    /// Follows a toolset's tool to its source, which the run's options must not exclude either.
    async fn find_server(&self, call: ServerCall) -> Resolved {
        let error = match self.runs.catalogs.permit_for_call(self.caller, &call.server, &call.tool).await {
            Ok(permit) if self.request.offers(permit.names(&call.tool)) => return Resolved::ForServer(permit, call),
            Ok(_) => Error::not_found("tool", &call.tool),
            Err(error) => error,
        };
        let ServerCall { server, tool, arguments } = call;
        Resolved::Finished { server, tool, arguments: Some(arguments.as_json().clone()), outcome: Err(error) }
    }

    /// `number` is the call's place in its turn.
    async fn prepare(&self, id: CallId, number: usize, resolved: Resolved, place: PlaceInRun) -> PreparedCall {
        let call = match resolved {
            Resolved::ForServer(permit, call) => self.admit(id, permit, call, place).await,
            Resolved::ForCaller { name, arguments } if self.request.origin.is_openai() => {
                let id = self.run_id.function_call_id(number);
                return PreparedCall::Returned(FunctionCall { id, name, arguments: arguments.to_string() });
            }
            Resolved::ForCaller { name, arguments } => NewDurableCall::of_function(id, self.caller, &name, arguments),
            Resolved::Finished { server, tool, arguments, outcome } => {
                NewDurableCall::finished(id, self.caller, &server, &tool, arguments, outcome)
            }
        };
        PreparedCall::Durable(Box::new(call))
    }

    async fn admit(&self, id: CallId, permit: Permit, call: ServerCall, place: PlaceInRun) -> NewDurableCall {
        let ServerCall { server, tool, arguments } = call;
        let was_offered = self.toolbox.was_offered(&server, &tool);
        let require_approval = self.request.needs_approval(permit.names(&tool));
        let checks = Checks { from_model: true, require_approval, mirrored: None, run: Some(Box::new(place)) };
        let mut call = self.runs.calls.prepare(permit, ProposedCall::new(id, tool, arguments, checks)).await;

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

async fn check_arguments(function: &Function, arguments: &Arguments) -> Result<()> {
    let Some(schema) = &function.input_schema else { return Ok(()) };
    let schema = match Schema::compile_strictly(RawJson::of(schema)).await {
        Ok(schema) => schema,
        // What can be evaluated of it is still enforced, as for a server's tool.
        Err(_) => Schema::compile(RawJson::of(schema)).await.map_err(Error::invalid)?,
    };
    let violations = schema.violations(arguments).await;
    if violations.is_empty() {
        return Ok(());
    }
    Err(Error::from_violations("the arguments do not fit the function's schema", violations))
}
