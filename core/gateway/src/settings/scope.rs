//! The scopes of keys and tokens.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A permission that a key or token can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Listing and using tools, resources and prompts, connecting one's own accounts, and answering a server's
    /// questions.
    Call,
    /// Starting and reading runs, and whatever a run needs.
    Run,
    /// Answering approvals.
    Approve,
    /// Managing servers, providers, rules, agents, keys, tokens, webhooks, pins and the tenant's own credentials, and
    /// reading the audit log and usage.
    Manage,
}

impl Scope {
    pub(crate) const ALL: &[Self] = &[Self::Call, Self::Run, Self::Approve, Self::Manage];
    /// The scopes that an end user's key or token has by default.
    pub(crate) const USER_DEFAULTS: &[Self] = &[Self::Call, Self::Run];
    /// The scopes that a key or token with `allowed_agents` has by default.
    pub(crate) const AGENT_DEFAULTS: &[Self] = &[Self::Run];
}
