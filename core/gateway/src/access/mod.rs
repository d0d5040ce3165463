//! Who is asking, and what they may do.
//!
//! - A [`Caller`] comes only from authentication, or from restoring the one that stored work belongs to.
//! - A server's session can be had only with a `Permit`, so no path can skip the check.
//! - What a caller may not use does not exist for it.

mod authenticate;
mod cutoffs;
mod identity;
mod key_set;
mod keys;
mod me;
mod patterns;
mod rights;
mod rotation;
mod tokens;

use std::{borrow::Cow, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    authenticate::Credentials,
    identity::{GroupRights, Jwt},
    keys::{Key, NewKey},
    me::Me,
    patterns::{Patterns, ToolPatterns},
    rotation::Rotation,
    tokens::{MintedToken, NewToken},
};
pub(crate) use self::{
    authenticate::{StoredCaller, hash},
    cutoffs::end_tokens,
    keys::{KnownKey, delete_keys_of_user},
    tokens::Tokens,
};
use self::{rights::Rights, tokens::Token};
use crate::{
    Error, Result, db,
    servers::LiveServer,
    telemetry::{self, Trace},
    tenants::Snapshot,
};

/// A kind of thing that a key or token may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Listing and using tools, resources and prompts, connecting one's own accounts, and answering a server's
    /// questions.
    Call,
    /// Runs, and what they need.
    Run,
    /// Answering approvals.
    Approve,
    /// Servers, providers, keys, tokens, webhooks, pins, the tenant's own credentials, audit and usage.
    Manage,
}

/// Proof that the operator is asking.
#[non_exhaustive]
pub struct Operator;

/// Whoever reads audit and usage: a caller, or else the operator, who sees all tenants.
pub struct Overseer(pub(crate) Option<Caller>);

/// A tenant, perhaps one of its end users, and the rights of whoever acts for them.
#[derive(Clone)]
pub struct Caller {
    pub(crate) tenant: Arc<Snapshot>,
    pub(crate) user: Option<Arc<str>>,
    /// The `Toolway-Session` value.
    pub(crate) conversation: Option<Arc<str>>,
    /// For an MCP client that hosts apps: its settings of that extension, as JSON.
    pub(crate) apps: Option<Arc<str>>,
    /// The span that its work belongs to.
    pub(crate) trace: Option<Trace>,
    /// Its key, or the one that has made its token. Both must allow; the operator has neither.
    key: Option<Arc<KnownKey>>,
    token: Option<Arc<Token>>,
    /// When its token was issued, if that is bound to a user.
    token_issued_at: Option<DateTime<Utc>>,
    pub(crate) request: RequestIds,
}

/// The HTTP request that a caller's work began with.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RequestIds {
    pub(crate) id: Option<Arc<str>>,
    pub(crate) trace_id: Option<Arc<str>>,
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
        self.caller.may_call(&self.server.name, tool) && !self.server.disables(tool)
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
        self.key.is_none() && self.token.is_none()
    }

    /// The id of its key, or of the key that minted its token.
    pub(crate) fn key_id(&self) -> Option<&Arc<str>> {
        self.key.as_ref().map(|key| &key.id)
    }

    pub(crate) fn trace_id(&self) -> Option<&str> {
        let own = self.trace.as_ref().and_then(|trace| telemetry::trace_id(trace.get("traceparent")?));
        own.or(self.request.trace_id.as_deref())
    }

    /// Who it is, for the audit log.
    pub(crate) fn actor(&self) -> Cow<'_, str> {
        let maker = self.key.as_ref().map_or("operator", |key| &key.id);
        match &self.token {
            Some(token) if token.issued.is_some() => "identity_provider".into(),
            Some(_) => format!("token:{maker}").into(),
            None => maker.into(),
        }
    }

    /// What its runs are marked with. That of a restricted token begins with that of its maker.
    pub(crate) fn mark(&self) -> Cow<'_, str> {
        let maker = self.key.as_ref().map_or("none", |key| &key.id);
        match self.token.as_ref().filter(|token| !token.rights.iter().any(Rights::is_unrestricted)) {
            Some(token) => {
                let patterns: Vec<_> = token.rights.iter().map(|it| (&it.tools, &it.models)).collect();
                format!("{maker}/{}", &hash(&db::json(&patterns))[..32]).into()
            }
            None => maker.into(),
        }
    }

    fn allows(&self, test: impl Fn(&Rights) -> bool) -> bool {
        self.key.as_ref().is_none_or(|key| test(&key.rights))
            && self.token.as_ref().is_none_or(|token| token.rights.iter().any(test))
    }

    /// Whether some tools or models are out of its reach.
    pub(crate) fn is_restricted(&self) -> bool {
        !self.allows(Rights::is_unrestricted)
    }

    pub(crate) fn has(&self, scope: Scope) -> bool {
        self.allows(|rights| rights.scopes.contains(&scope))
    }

    pub(crate) fn require(&self, scope: Scope) -> Result<()> {
        self.require_any(&[scope])
    }

    pub(crate) fn require_any(&self, scopes: &[Scope]) -> Result<()> {
        if scopes.iter().any(|scope| self.has(*scope)) {
            return Ok(());
        }
        let names: Vec<_> = scopes.iter().map(db::word).collect();
        Err(Error::forbidden(format!("this needs a key or token with the scope `{}`", names.join("` or `"))))
    }

    fn all_tool_layers(&self, allows: impl Fn(&ToolPatterns) -> bool) -> bool {
        self.allows(|rights| rights.tools.iter().all(&allows))
    }

    pub(crate) fn may_call(&self, server: &str, tool: &str) -> bool {
        self.all_tool_layers(|layer| layer.matches(server, tool))
    }

    pub(crate) fn may_see(&self, server: &str) -> bool {
        self.all_tool_layers(|layer| layer.touches(server))
    }

    /// The patterns in the `allowed_tools` of its key and token that name no tool. `tools` has all the tools of the
    /// `listed` servers. A pattern that may name a tool of another server is not reported.
    pub(crate) fn unmatched_patterns(&self, tools: &[(&str, &str)], listed: &[&str]) -> Vec<String> {
        let unlisted: Vec<_> =
            self.tenant.servers.keys().map(|name| &**name).filter(|it| !listed.contains(it)).collect();
        let of_key = self.key.iter().map(|key| &key.rights);
        let lists = of_key.chain(self.token.iter().flat_map(|token| &token.rights)).flat_map(|rights| &rights.tools);
        lists.flat_map(|list| list.surely_unmatched(tools, &unlisted)).collect()
    }

    pub(crate) fn may_use_any_model(&self) -> bool {
        self.allows(|rights| rights.models.is_empty())
    }

    pub(crate) fn may_use_model(&self, model: &str) -> bool {
        self.allows(|rights| rights.models.iter().all(|layer| layer.matches(model)))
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
