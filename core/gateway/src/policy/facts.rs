//! What rules and hooks are told about a call.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::Serialize;
use toolway_mcp::RawJson;

use crate::base::{Attributes, CallId, Name, RunId};

/// A fact that is `None` is not known, so a condition that needs it cannot be evaluated. `user` and `toolset` are the
/// exceptions: they are `null` in a condition.
#[derive(Clone)]
pub(crate) struct Facts {
    pub(crate) tenant: Name,
    pub(crate) user: Option<Arc<str>>,
    pub(crate) attributes: Attributes,
    /// The server that runs the tool, also if the call has come through a toolset.
    pub(crate) server: String,
    /// The tool's name at that server.
    pub(crate) tool: Option<String>,
    /// The toolset that the caller has named.
    pub(crate) toolset: Option<String>,
    pub(crate) arguments: Option<RawJson>,
    /// The tool's definition, which has its annotations.
    pub(crate) definition: Option<RawJson>,
    /// An array of [`PastCall`]s.
    pub(crate) history: Option<RawJson>,
    pub(crate) time: DateTime<Utc>,
    pub(crate) call_id: Option<CallId>,
    pub(crate) run_id: Option<RunId>,
}

impl Facts {
    pub(super) fn annotations(&self) -> Option<RawJson> {
        Some(self.definition.as_ref()?.get("annotations").unwrap_or(RawJson::empty_object()))
    }
}

/// An item of `history`.
#[derive(Serialize)]
pub(crate) struct PastCall<'a> {
    pub(crate) server: &'a str,
    pub(crate) tool: &'a str,
    pub(crate) toolset: Option<&'a str>,
    pub(crate) status: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) args: Option<&'a RawJson>,
}

impl PastCall<'_> {
    pub(super) const FIELDS: [&'static str; 5] = ["server", "tool", "toolset", "status", "args"];
    pub(crate) const STATUSES: [&'static str; 8] =
        ["pending", "running", "requires_action", "succeeded", "failed", "denied", "cancelled", "outcome_unknown"];
}
