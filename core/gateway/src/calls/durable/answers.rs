//! Applies toolsets and rules to what an approver gives a waiting call: other arguments, or its result.

use std::sync::Arc;

use toolway_mcp::{Arguments, RawJson};

use super::{AdmitCall, waiting::WaitingCall};
use crate::{
    base::{Result, ToolPatterns, Trail},
    calls::{Calls, ProposedCall, admission::Stage},
    catalog,
    policy::Facts,
    rpc::Json,
    store::idempotency,
};

impl WaitingCall {
    pub(crate) fn has_arguments(&self, arguments: &Arguments) -> bool {
        idempotency::is_same(self.arguments.as_json(), arguments.as_json())
    }
}

impl Calls {
    /// Admits the call with other arguments. Returns them as a model may see them, and the trail to store.
    pub(crate) async fn admit_correction(
        self: &Arc<Self>,
        call: &WaitingCall,
        arguments: Arguments,
    ) -> Result<(RawJson, Trail)> {
        let permit = self.current_permit(call).await?;
        let requested = arguments.as_json().clone();
        let call = ProposedCall { arguments, stage: Stage::Corrected, ..call.proposal() };

        let Json((_, ruling)) =
            self.sessions.run(self, permit.clone(), AdmitCall { call, refresh_tools: true }).await?;
        let mut trail = ruling.trail;
        let shown = catalog::without_hidden_arguments(&permit, trail.arguments.get_or_insert(requested));
        Ok((shown, trail))
    }

    /// Redacts a result that an approver has supplied, as the server's own would have been.
    pub(crate) async fn redact_supplied(&self, call: &WaitingCall, result: RawJson) -> Result<(RawJson, Trail)> {
        let caller = self.current_caller(call).await?;
        let record = &call.record;
        let (server, tool) = record.target();

        // The toolsets in between are known only as long as they lead to the source.
        let permit = call.permit(&caller).ok();
        let in_between = permit.iter().flat_map(|permit| permit.names(&record.tool));
        let names: Vec<_> = in_between.chain([(&*record.server, &*record.tool), (server, tool)]).collect();
        let is_selected = |tools: &ToolPatterns| names.iter().any(|(server, tool)| tools.restricts(server, tool));
        let facts = || Facts {
            tool: Some(tool.to_owned()),
            toolset: record.source.is_some().then(|| record.server.clone()),
            arguments: Some(call.arguments.as_json().clone()),
            ..caller.facts(server)
        };

        let mut trail = Trail::default();
        let result = match caller.tenant.policy.redaction_screen(is_selected, facts).await? {
            Some(screen) => screen.redact(result, &mut trail).await?,
            None => result,
        };
        Ok((result, trail))
    }
}
