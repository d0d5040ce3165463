//! A call that has yet to be admitted.

use serde::{Deserialize, Serialize};
use toolway_mcp::{Arguments, McpParamHeaders, RawJson};

use crate::{
    base::{CallId, RunId},
    calls::hang_up::SendState,
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProposedCall {
    pub(crate) id: CallId,
    /// The name that the caller has used. A toolset's tool may have another at its source.
    pub(crate) tool: String,
    pub(crate) arguments: Arguments,
    pub(crate) checks: Checks,
    pub(in crate::calls) stage: Stage,
    /// Set for a stored call that has been approved, or has been sent before. Nobody is asked about it again.
    pub(in crate::calls) is_approval_settled: bool,
    /// For a stored call to an OpenAPI service: the digest of the request that its tool stood for when it was admitted.
    pub(in crate::calls) operation_digest: Option<String>,
    #[serde(skip)]
    pub(crate) send_state: SendState,
}

/// A call that waits is admitted again before it is sent. Its stage says what the earlier admission has settled.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::calls) enum Stage {
    #[default]
    New,
    /// Its arguments are final, and its hooks have answered.
    Admitted,
    /// An approver has given it other arguments. That overrules the tenant's hooks, but not the operator's.
    Corrected,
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
    pub(crate) run: Option<Box<PlaceInRun>>,
}

/// Where a rule finds a call's `history`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PlaceInRun {
    pub(crate) id: RunId,
    /// The earlier calls of the same turn that are not stored yet, as items of `history`.
    pub(crate) unstored_history: Vec<RawJson>,
}

impl ProposedCall {
    pub(crate) fn new(id: CallId, tool: String, arguments: Arguments, checks: Checks) -> Self {
        let send_state = SendState::default();
        Self {
            id,
            tool,
            arguments,
            checks,
            stage: Stage::New,
            is_approval_settled: false,
            operation_digest: None,
            send_state,
        }
    }
}
