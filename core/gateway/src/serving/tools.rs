//! `tools/call`.

use toolway_mcp::{Arguments, List, Peer, RawJson};

use super::{
    failure::{as_tool_result, with_meta},
    front::Guest,
};
use crate::{
    Error, Result,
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
        let (server, tool) = self.find(List::Tools, name).await?;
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
            return Box::pin(self.call_with_approval(request, peer)).await;
        }
        let (in_flight, permit, call) = gateway.begin_plain_call(caller, request)?;
        let sent = gateway.relay(permit, call, peer).await;
        in_flight.end(sent)
    }
}
