//! The facts that are kept about every call, plain or durable.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Call, CallStatus};
use crate::{
    access::{Caller, Permit},
    base::{Attributes, CallId, KeyId, Source, TenantId},
};

/// A tool that no server lists can have any name that a caller or a model wrote, so its name is cut to this length.
const MAX_TOOL_NAME_BYTES: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CallRecord {
    pub(super) id: CallId,
    pub(super) tenant: TenantId,
    pub(super) user: Option<Arc<str>>,
    pub(super) server: String,
    pub(super) tool: String,
    pub(super) source: Option<Source>,
    pub(super) created_at: DateTime<Utc>,
    pub(super) request_id: Option<Arc<str>>,
    pub(super) key_id: Option<KeyId>,
    pub(super) trace_id: Option<String>,
}

impl CallRecord {
    pub(super) fn new(id: CallId, caller: &Caller, server: &str, tool: &str) -> Self {
        Self {
            // Queries for a range of time search by id, so `created_at` has to be the time in the id.
            created_at: id.time().unwrap_or_else(Utc::now),
            id,
            tenant: caller.tenant.id.clone(),
            user: caller.user.clone(),
            server: server.to_owned(),
            tool: storable(tool),
            source: None,
            request_id: caller.request.id.clone(),
            key_id: caller.key_id().cloned(),
            trace_id: caller.trace_id().map(str::to_owned),
        }
    }

    /// For a call of the tool that the permit's caller names `tool`.
    pub(super) fn of(id: CallId, permit: &Permit, tool: &str) -> Self {
        let source = permit.source(tool).map(|source| Source { tool: storable(&source.tool), ..source });
        Self { source, ..Self::new(id, permit.caller(), &permit.named_server().name, tool) }
    }

    /// The server that runs the tool, and the tool's name there.
    pub(super) fn target(&self) -> (&str, &str) {
        self.source.as_ref().map_or((&self.server, &self.tool), |source| (&source.server, &source.tool))
    }

    /// The value for an `end_user` column.
    pub(super) fn user_column(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    /// The call as the API shows it before it has ended, without its arguments.
    pub(super) fn to_call(&self, status: CallStatus) -> Call {
        Call {
            id: self.id.clone(),
            server: self.server.clone(),
            tool: self.tool.clone(),
            source: self.source.clone(),
            rules: Vec::new(),
            attributes: Attributes::default(),
            user: self.user.as_deref().map(str::to_owned),
            run_id: None,
            status,
            arguments: None,
            result: None,
            error: None,
            actions: Vec::new(),
            request_id: self.request_id.as_deref().map(str::to_owned),
            key_id: self.key_id.clone(),
            trace_id: self.trace_id.clone(),
            created_at: self.created_at,
            finished_at: None,
            session_reset: false,
        }
    }
}

/// Postgres cannot store a NUL in text.
fn storable(tool: &str) -> String {
    tool[..tool.floor_char_boundary(MAX_TOOL_NAME_BYTES)].replace('\0', "")
}
