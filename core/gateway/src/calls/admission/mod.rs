//! Admission: the one step that decides whether a call is denied, waits for approval, or is sent.
//!
//! It runs on the node that holds the call's session, because it needs that session's list of tools. By then the caller
//! has been authenticated, and its [`Permit`] shows that it may use the tool.
//!
//! A new check on a call's arguments belongs in [`decide`].

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toolway_mcp::{Arguments, McpParamHeaders, RpcError};

use super::{Calls, hang_up::SendState};
use crate::{
    access::Permit,
    base::{CallId, Code, Error, Result},
    catalog::{Age, Catalogs, KnownTool, Schemas},
    limits::CallSlot,
    sessions::SessionGuard,
    settings::StoredServer,
};

/// A call that has yet to be admitted.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProposedCall {
    pub(crate) id: CallId,
    pub(crate) tool: String,
    pub(crate) arguments: Arguments,
    pub(crate) checks: Checks,
    /// Set for a stored call that has been approved, or has been sent before. Nobody is asked about it again.
    pub(super) is_approval_settled: bool,
    #[serde(skip)]
    pub(crate) send_state: SendState,
}

/// The checks that depend on where a call comes from. A call through REST has none of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Checks {
    /// A model chose the tool, so it must not be a tool that only an MCP App may call.
    pub(crate) from_model: bool,
    /// The call's run wants it approved, even if its server does not.
    pub(crate) require_approval: bool,
    /// The `Mcp-Param-*` headers of an MCP client's request, which have to agree with the arguments.
    pub(crate) mirrored: Option<McpParamHeaders>,
}

impl ProposedCall {
    pub(crate) fn new(tool: String, arguments: Arguments, checks: Checks) -> Self {
        Self::with_id(CallId::generate(), tool, arguments, checks)
    }

    pub(super) fn with_id(id: CallId, tool: String, arguments: Arguments, checks: Checks) -> Self {
        Self { id, tool, arguments, checks, is_approval_settled: false, send_state: SendState::default() }
    }
}

/// The result of admission. The call's delivery, plain or durable, follows from it.
pub(crate) enum Decision {
    /// The call is not sent, and ends as `failed`. The error says whether trying again may help.
    Deny(Error),
    NeedsApproval(Admitted),
    Send(Admitted),
}

/// A call that has passed every check. Only admission makes one, and only an `Admitted` can be sent.
pub(crate) struct Admitted {
    pub(super) permit: Permit,
    pub(super) call: ProposedCall,
    pub(super) session: SessionGuard,
    pub(super) tool: Arc<KnownTool>,
    pub(super) catalogs: Arc<Catalogs>,
    /// The call's place among `concurrent_calls`, which is freed on drop.
    _slot: Option<CallSlot>,
}

impl Admitted {
    pub(crate) fn permit(&self) -> &Permit {
        &self.permit
    }

    pub(crate) fn tool_name(&self) -> &str {
        &self.call.tool
    }

    pub(crate) fn arguments(&self) -> &Arguments {
        &self.call.arguments
    }
}

/// What [`decide`] says about a call that it does not deny. Unlike a [`Decision`], it holds no session or slot, so it
/// can be sent to another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Send,
    NeedsApproval,
}

impl Calls {
    /// Admits a call. REST, runs and the MCP endpoints all come through here.
    pub(crate) async fn admit(&self, permit: Permit, session: SessionGuard, call: ProposedCall) -> Decision {
        let checked = async {
            let slot = self.limiter.acquire_call_slot(permit.caller()).await?;
            let (tool, verdict) = self.look_up_and_decide(&permit, &session, &call).await?;
            Ok((slot, tool, verdict))
        };
        let (slot, tool, verdict) = match checked.await {
            Ok(checked) => checked,
            Err(error) => return Decision::Deny(error),
        };

        let admitted = Admitted { permit, call, session, tool, catalogs: self.catalogs.clone(), _slot: slot };
        match verdict {
            Verdict::Send => Decision::Send(admitted),
            Verdict::NeedsApproval => Decision::NeedsApproval(admitted),
        }
    }

    /// Decides with the cached definition of the tool, however old it is. If the arguments do not fit, the schema may
    /// be what is out of date, so it decides once more with a definition that has not expired.
    async fn look_up_and_decide(
        &self,
        permit: &Permit,
        session: &SessionGuard,
        call: &ProposedCall,
    ) -> Result<(Arc<KnownTool>, Verdict)> {
        let with_definition = |age| async move {
            let tool = self.catalogs.find_tool(permit, session, &call.tool, age).await?;
            let verdict = decide(&self.catalogs.schemas, permit.server(), &tool, call).await?;
            Ok::<_, Error>((tool, verdict))
        };
        match with_definition(Age::Any).await {
            Err(error) if error.code == Code::InvalidArguments => Box::pin(with_definition(Age::Unexpired)).await,
            decided => decided,
        }
    }
}

/// The rules for a call, in the order in which they apply. An error denies the call.
async fn decide(schemas: &Schemas, server: &StoredServer, tool: &KnownTool, call: &ProposedCall) -> Result<Verdict> {
    if call.checks.from_model && !tool.is_for_models() {
        return Err(Error::not_found("tool", &call.tool));
    }

    if server.settings.validate_arguments != Some(false) {
        let violations = schemas.violations(tool, &call.arguments).await;
        if !violations.is_empty() {
            return Err(Error::from_violations("the arguments do not fit the tool's schema", violations)
                .append(". If the schema is wrong, set the server's `validate_arguments` to false"));
        }
    }

    if let Some(mirrored) = &call.checks.mirrored {
        mirrored.verify(tool.tool.definition(), &call.arguments).map_err(header_mismatch)?;
    }

    Ok(approval_verdict(server, call))
}

/// The last rule of [`decide`]. It needs no session, so a deferred call can be put up for approval before its server
/// can be reached. Such a call still passes all of [`decide`] later.
pub(super) fn approval_verdict(server: &StoredServer, call: &ProposedCall) -> Verdict {
    if !call.is_approval_settled && (call.checks.require_approval || server.needs_approval(&call.tool)) {
        Verdict::NeedsApproval
    } else {
        Verdict::Send
    }
}

/// The MCP endpoint passes the JSON-RPC error in `upstream` on to its client unchanged.
fn header_mismatch(mismatch: RpcError) -> Error {
    Error::invalid(mismatch.message()).with_upstream(Some(mismatch.as_json().clone()))
}

#[cfg(test)]
mod tests;
