//! Who is asking, and what they may do.
//!
//! - A [`Caller`] comes only from authentication, or from restoring the one that stored work belongs to.
//! - A server's session can be had only with a `Permit`, so no path can skip the check.
//! - What a caller may not use does not exist for it.

mod authenticate;
mod keys;
mod patterns;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    authenticate::Credentials,
    keys::{Key, NewKey},
    patterns::{Patterns, ToolPatterns},
};
pub(crate) use self::{
    authenticate::{StoredCaller, hash},
    keys::KnownKey,
};
use crate::{Error, Result, db, servers::LiveServer, tenants::Snapshot};

/// A kind of thing that a key may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Listing and using tools, resources and prompts, and answering a server's questions.
    Call,
    /// Runs, and what they need.
    Run,
    /// Answering approvals.
    Approve,
    /// Servers, providers and keys.
    Manage,
}

/// What a key may do. A key keeps its maker's restrictions as layers under its own, and all of them must allow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rights {
    scopes: Vec<Scope>,
    tools: Vec<ToolPatterns>,
    models: Vec<Patterns>,
}

/// Proof that the operator is asking.
#[non_exhaustive]
pub struct Operator;

/// A tenant, perhaps one of its end users, and the rights of whoever acts for them.
#[derive(Clone)]
pub struct Caller {
    pub(crate) tenant: Arc<Snapshot>,
    pub(crate) user: Option<Arc<str>>,
    /// The `Toolway-Session` value.
    pub(crate) conversation: Option<Arc<str>>,
    /// `None` for the operator.
    key: Option<Arc<KnownKey>>,
}

/// What a caller wants of a server.
#[derive(Clone, Copy)]
pub(crate) enum Use<'a> {
    /// The tools that it may call, whichever they are.
    SomeTools,
    Tool(&'a str),
    /// Resources, prompts and completions.
    Content,
    /// Testing the connection, which a disabled server allows too.
    Check,
}

/// Proof that a caller may use a server.
#[derive(Clone)]
pub(crate) struct Permit {
    caller: Caller,
    server: Arc<LiveServer>,
}

impl Permit {
    pub(crate) fn caller(&self) -> &Caller {
        &self.caller
    }

    pub(crate) fn server(&self) -> &Arc<LiveServer> {
        &self.server
    }

    pub(crate) fn covers(&self, tool: &str) -> bool {
        self.caller.may_call(&self.server.name, tool) && !self.server.settings.disabled_tools.matches(tool)
    }
}

impl Caller {
    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        &self.tenant.name
    }

    pub(crate) fn user_column(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.key.is_none()
    }

    pub(crate) fn key_id(&self) -> Option<&str> {
        self.key.as_ref().map(|key| key.id.as_str())
    }

    /// Whether some tools or models are out of its reach.
    pub(crate) fn is_restricted(&self) -> bool {
        self.key.as_ref().is_some_and(|key| !key.rights.tools.is_empty() || !key.rights.models.is_empty())
    }

    pub(crate) fn has(&self, scope: Scope) -> bool {
        self.key.as_ref().is_none_or(|key| key.rights.scopes.contains(&scope))
    }

    pub(crate) fn require(&self, scope: Scope) -> Result<()> {
        self.require_any(&[scope])
    }

    pub(crate) fn require_any(&self, scopes: &[Scope]) -> Result<()> {
        if scopes.iter().any(|scope| self.has(*scope)) {
            return Ok(());
        }
        let names: Vec<_> = scopes.iter().map(db::word).collect();
        Err(Error::forbidden(format!("this needs a key with the scope `{}`", names.join("` or `"))))
    }

    fn all_tool_layers(&self, allows: impl Fn(&ToolPatterns) -> bool) -> bool {
        self.key.as_ref().is_none_or(|key| key.rights.tools.iter().all(allows))
    }

    pub(crate) fn may_call(&self, server: &str, tool: &str) -> bool {
        self.all_tool_layers(|layer| layer.matches(server, tool))
    }

    pub(crate) fn may_see(&self, server: &str) -> bool {
        self.all_tool_layers(|layer| layer.touches(server))
    }

    pub(crate) fn may_use_model(&self, model: &str) -> bool {
        self.key.as_ref().is_none_or(|key| key.rights.models.iter().all(|layer| layer.matches(model)))
    }

    pub(crate) fn permit(&self, server: &str, wanted: Use) -> Result<Permit> {
        let found = self.tenant.servers.get(server).filter(|_| self.may_see(server));
        let permit =
            Permit { caller: self.clone(), server: found.ok_or_else(|| Error::not_found("server", server))?.clone() };
        match wanted {
            Use::Check => Ok(permit),
            _ if permit.server.settings.disabled => {
                Err(Error::not_found("server", server).with(|it| it.detail.push_str(" in use; it is disabled")))
            }
            Use::Tool(tool) if !permit.covers(tool) => Err(Error::not_found("tool", tool)),
            Use::Content if !self.all_tool_layers(|layer| layer.spans(server)) => {
                Err(Error::not_found("server", server)
                    .with(|it| it.detail.push_str(&format!(" for this key; resources and prompts need `{server}.*`"))))
            }
            _ => Ok(permit),
        }
    }

    /// A permit for each server that allows this use, in the order of their names.
    pub(crate) fn permits(&self, wanted: Use) -> Vec<Permit> {
        self.tenant.servers.keys().filter_map(|server| self.permit(server, wanted).ok()).collect()
    }
}
