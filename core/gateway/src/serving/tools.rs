//! `tools/call`.

use toolway_mcp::{Arguments, List, Peer, RawJson};

use super::{
    failure::{as_tool_result, with_meta},
    front::Guest,
};
use crate::{
    Code, Error, Result,
    access::{Permit, Use},
    calls::{Answer, CallRequest},
};

impl Guest {
    pub(super) async fn call_tool(&self, params: &RawJson, peer: &Peer) -> Result<RawJson> {
        let [name, arguments] = params.get_all(["name", "arguments"]);
        let name = name.as_ref().and_then(RawJson::text);
        let name = name.ok_or_else(|| Error::invalid("in `params`, `name` is missing"))?;
        let arguments = Arguments::of(arguments).map_err(Error::invalid)?;
        match self.find_and_call(&name, arguments, peer).await {
            Ok(answer) if answer.session_reset => {
                Ok(with_meta(&answer.result, "toolway/sessionReset", RawJson::of(&true)))
            }
            Ok(answer) => Ok(answer.result),
            Err(error) => as_tool_result(error),
        }
    }

    async fn find_and_call(&self, name: &str, arguments: Arguments, peer: &Peer) -> Result<Answer> {
        let (server, tool) = match self.find(List::Tools, name).await {
            Err(error) if error.code == Code::NotFound && peer.has_apps() => {
                (Box::pin(self.find_for_app(name)).await?.into(), name.into())
            }
            found => found?,
        };
        let request = || CallRequest::new(server.to_string(), tool.to_string(), arguments.clone());
        match self.call(request(), peer).await {
            Err(error) => {
                Box::pin(async { self.log_in(&server, error, peer).await?.call(request(), peer).await }).await
            }
            answered => answered,
        }
    }

    async fn call(&self, request: CallRequest, peer: &Peer) -> Result<Answer> {
        let Self { gateway, caller, .. } = self;
        let server = caller.tenant.servers.get(&*request.server);
        if server.is_some_and(|server| server.needs_approval(&request.tool)) {
            let permit = caller.permit(&request.server, Use::Tool(&request.tool));
            if let Ok(permit) = permit {
                Box::pin(self.ensure_offered(&permit, &request.tool, peer)).await?;
            }
            return Box::pin(self.call_with_approval(request, peer)).await;
        }
        let tool = request.tool.clone();
        let (in_flight, permit, call) = gateway.begin_plain_call(caller, request)?;
        let sent = match self.ensure_offered(&permit, &tool, peer).await {
            Ok(()) => gateway.relay(permit, call, peer).await,
            Err(error) => Err(error),
        };
        in_flight.end(sent)
    }

    /// From a client without MCP Apps, a call of an app's own tool can only be its model's.
    async fn ensure_offered(&self, permit: &Permit, tool: &str, peer: &Peer) -> Result<()> {
        if peer.has_apps() {
            return Ok(());
        }
        match self.gateway.is_for_models(permit, tool).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::not_found("tool", tool).dispatched(false)),
            Err(error) => Err(error.dispatched(false)),
        }
    }
}
