//! An authenticated caller, and the questions that other parts ask about its rights.

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_egress::Share;

use super::{keys::KnownKey, rights::Rights, tokens::Token};
use crate::{
    base::{Attributes, Error, KeyId, Name, Result, ToolPatterns, check_label, json, sha256_hex},
    limits::Subject,
    policy::{Facts, Screen},
    records::audit::NewEntry,
    settings::{Provider, Requester, Scope},
    store::RowScope,
    telemetry::{self, Trace},
    tenants::TenantSnapshot,
};

/// Who is asking: a tenant, perhaps one of its end users, and the rights of the key or token that acts for them.
#[derive(Clone)]
pub struct Caller {
    pub(crate) tenant: Arc<TenantSnapshot>,
    pub(crate) user: Option<Arc<str>>,
    /// The value of the header `Toolway-Session`.
    pub(crate) conversation: Option<Arc<str>>,
    /// The value of the header `Toolway-Attributes`.
    pub(super) sent_attributes: Attributes,
    /// For an MCP client that hosts MCP apps: its settings for that extension, as JSON.
    pub(crate) apps: Option<Arc<str>>,
    /// For an MCP endpoint with `?servers=`: the only servers that the caller can name or list there.
    pub(crate) only_servers: Option<Arc<[Name]>>,
    /// The span that the caller's work belongs to.
    pub(crate) trace: Option<Trace>,
    /// The caller's API key, or the key that minted its token. If there is both a key and a token, both must allow an
    /// operation. The operator has neither.
    pub(super) key: Option<Arc<KnownKey>>,
    pub(super) token: Option<Arc<Token>>,
    /// When the token was issued. It is set only for a token that is bound to a user.
    pub(super) token_issued_at: Option<DateTime<Utc>>,
    pub(crate) request: RequestIds,
    /// Whether the request came through a management route. It changes only which share of the node is used.
    pub(crate) is_management: bool,
}

/// The ids of the HTTP request that a caller's work began with.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RequestIds {
    pub(crate) id: Option<Arc<str>>,
    pub(crate) trace_id: Option<Arc<str>>,
}

impl Caller {
    /// The operator, acting for a tenant with all rights.
    pub(super) fn operator(tenant: Arc<TenantSnapshot>) -> Self {
        Self {
            tenant,
            user: None,
            conversation: None,
            sent_attributes: Attributes::default(),
            apps: None,
            only_servers: None,
            trace: None,
            key: None,
            token: None,
            token_issued_at: None,
            request: RequestIds::default(),
            is_management: false,
        }
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        &self.tenant.name
    }

    /// The end user as an `end_user` column holds it, where the empty string means none.
    pub(crate) fn user_column(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    /// This caller's share of the bytes that the node may hold.
    pub(crate) fn memory(&self) -> Share {
        Subject::from(self).memory()
    }

    /// The attributes of the caller's key, its token and its request.
    pub(crate) fn attributes(&self) -> Attributes {
        match &self.key {
            Some(key) => key.rights.attributes.or(&self.attributes_besides_keys()),
            None => self.attributes_besides_keys(),
        }
    }

    /// A digest of the attributes, for comparing two requests with one idempotency key. `None` if there are none.
    pub(crate) fn attributes_digest(&self) -> Option<String> {
        let attributes = self.attributes();
        let digest = || URL_SAFE_NO_PAD.encode(self.tenant.key.derive(&["attributes", attributes.as_json().as_str()]));
        (!attributes.is_empty()).then(digest)
    }

    /// Whether the key has been edited to contradict an attribute of the token or the request. Such a caller is
    /// refused, so that a token for one customer does not turn into a token for another.
    pub(super) fn has_conflicting_attributes(&self) -> bool {
        let own = self.attributes_besides_keys();
        !own.is_empty() && self.key.as_ref().is_some_and(|key| key.rights.attributes.extended_by(&own).is_err())
    }

    pub(super) fn attributes_besides_keys(&self) -> Attributes {
        // Each of a token's sets of rights has the same attributes.
        match self.token.as_ref().and_then(|token| token.rights.first()) {
            Some(rights) => rights.attributes.or(&self.sent_attributes),
            None => self.sent_attributes.clone(),
        }
    }

    /// What rules are told about this caller's use of `server`, before anything is known about a call.
    pub(crate) fn facts(&self, server: &str) -> Facts {
        Facts {
            tenant: self.tenant.name.clone(),
            user: self.user.clone(),
            attributes: self.attributes(),
            server: server.to_owned(),
            tool: None,
            toolset: None,
            arguments: None,
            definition: None,
            history: None,
            time: Utc::now(),
            call_id: None,
            run_id: None,
        }
    }

    /// The screen for a server's resources and prompts. It has the rules that are about all of that server's tools.
    pub(crate) async fn content_screen(&self, server: &str) -> Result<Option<Box<Screen>>> {
        self.tenant.policy.redaction_screen(|tools| tools.restricts_server(server), || self.facts(server)).await
    }

    pub(crate) fn is_operator(&self) -> bool {
        self.key.is_none() && self.token.is_none()
    }

    /// The id of the caller's key, or of the key that minted its token.
    pub(crate) fn key_id(&self) -> Option<&KeyId> {
        self.key.as_ref().map(|key| &key.id)
    }

    pub(crate) fn trace_id(&self) -> Option<&str> {
        let of_span = self.trace.as_ref().and_then(|trace| telemetry::trace_id(trace.get("traceparent")?));
        of_span.or(self.request.trace_id.as_deref())
    }

    /// How the audit log names this caller.
    pub(crate) fn actor(&self) -> Cow<'_, str> {
        let key = self.key_id().map_or("operator", KeyId::as_str);
        match &self.token {
            Some(token) if token.provider_claims.is_some() => "identity_provider".into(),
            Some(_) => format!("token:{key}").into(),
            None => key.into(),
        }
    }

    /// An entry for the audit log, about something that this caller has done.
    pub(crate) fn audit<'a>(&'a self, action: &'a str, target: &'a str) -> NewEntry<'a> {
        NewEntry::new(&self.tenant.id, self.actor().into_owned(), self.user_column(), action, target)
    }

    /// The tag that is stored with this caller's runs, and that decides which restricted callers may see them. The tag
    /// of a restricted token begins with the tag of the key that minted it.
    pub(crate) fn visibility_tag(&self) -> Cow<'_, str> {
        let key = self.key_id().map_or("none", KeyId::as_str);
        match &self.token {
            Some(token) if !token.rights.iter().any(Rights::is_unrestricted) => {
                let patterns: Vec<_> = token.rights.iter().map(|rights| (&rights.tools, &rights.models)).collect();
                let mut text = json::to_text(&patterns);
                let agents: Vec<_> = token.rights.iter().flat_map(|rights| &rights.agents).collect();
                if !token.has_user {
                    text.extend(agents.iter().map(json::to_text));
                } else if !agents.is_empty() {
                    // Which agents does not count, so a user keeps their conversations when they are given others.
                    text.push_str("agents");
                }
                format!("{key}/{}", &sha256_hex(&text)[..32]).into()
            }
            _ => key.into(),
        }
    }

    /// Whether the caller may see a run that has this visibility tag.
    pub(crate) fn may_see_run(&self, tag: &str) -> bool {
        !self.is_restricted() || tag.starts_with(&*self.visibility_tag())
    }

    /// When the caller's key or its token expires, whichever is first.
    pub(super) fn expires_at(&self) -> Option<DateTime<Utc>> {
        let of_key = self.key.as_ref().and_then(|key| key.expires_at);
        let of_token = self.token.as_ref().map(|token| token.expires_at);
        of_key.into_iter().chain(of_token).min()
    }

    /// Whether `test` holds for the key's rights, and for at least one of the token's sets of rights.
    pub(super) fn allows(&self, test: impl Fn(&Rights) -> bool) -> bool {
        self.key.as_ref().is_none_or(|key| test(&key.rights))
            && self.token.as_ref().is_none_or(|token| token.rights.iter().any(test))
    }

    /// Whether the caller is limited to certain tools, models or agents.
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
        let names: Vec<_> = scopes.iter().map(json::variant_name).collect();
        Err(Error::forbidden(format!("this needs a key or token with the scope `{}`", names.join("` or `"))))
    }

    /// For managing `what`, which concerns all of a tenant's users and tools.
    pub(crate) fn require_whole_tenant(&self, what: &str) -> Result<()> {
        self.require(Scope::Manage)?;
        if self.user.is_some() || self.is_restricted() {
            return Err(Error::forbidden(format!(
                "{what} are the whole tenant's; use a key with no user and no `allowed_*`"
            )));
        }
        Ok(())
    }

    /// Checks that the caller may manage the end user with this id, and returns the id.
    pub(crate) fn manageable_user(&self, user: &str) -> Result<Arc<str>> {
        self.require(Scope::Manage)?;
        let user = check_label("a user's id", user)?;
        match &self.user {
            Some(own) if *own != user => Err(Error::not_found("user", &user)),
            _ => Ok(user),
        }
    }

    /// Whether `test` holds for each list of `allowed_tools` that limits the caller.
    pub(super) fn all_tool_layers(&self, test: impl Fn(&ToolPatterns) -> bool) -> bool {
        self.allows(|rights| rights.tools.iter().all(&test))
    }

    /// The rights of the caller's key, and each of its token's sets of rights.
    pub(super) fn all_rights(&self) -> impl Iterator<Item = &Rights> {
        self.key.iter().map(|key| &key.rights).chain(self.token.iter().flat_map(|token| &token.rights))
    }

    pub(crate) fn has_allowed_tools(&self) -> bool {
        self.tool_layers().next().is_some()
    }

    pub(super) fn tool_layers(&self) -> impl Iterator<Item = &ToolPatterns> {
        self.all_rights().flat_map(|rights| &rights.tools)
    }

    pub(crate) fn may_call(&self, server: &str, tool: &str) -> bool {
        self.all_tool_layers(|layer| layer.matches(server, tool))
    }

    pub(crate) fn may_see(&self, server: &str) -> bool {
        self.all_tool_layers(|layer| layer.may_allow_tool_of(server))
    }

    /// The patterns in the `allowed_tools` of the caller's key and token that match no tool. `tools` holds all the
    /// tools of the `listed` servers. A pattern that might match a tool of another server is not reported.
    pub(crate) fn unmatched_patterns(&self, tools: &[(&str, &str)], listed: &[&str]) -> Vec<String> {
        let unlisted: Vec<_> =
            self.tenant.servers.keys().map(|name| name.as_str()).filter(|name| !listed.contains(name)).collect();
        self.tool_layers().flat_map(|layer| layer.unmatched_on_any_server(tools, &unlisted)).collect()
    }

    /// Whether the caller can start runs only from agents. A group without the scope `run` does not lift that.
    pub(crate) fn has_allowed_agents(&self) -> bool {
        let is_free = |rights: &Rights| rights.agents.is_empty() && rights.scopes.contains(&Scope::Run);
        self.all_rights().any(|rights| !rights.agents.is_empty()) && !self.allows(is_free)
    }

    pub(crate) fn may_start_agent(&self, name: &str) -> bool {
        self.allows(|rights| rights.scopes.contains(&Scope::Run) && rights.agents.iter().all(|it| it.matches(name)))
    }

    pub(crate) fn may_use_any_model(&self) -> bool {
        self.allows(|rights| rights.models.is_empty())
    }

    pub(crate) fn may_use_model(&self, model: &str) -> bool {
        self.allows(|rights| rights.models.iter().all(|layer| layer.matches(model)))
    }

    /// Whether someone else decides which models the caller may use at the provider of `provider/model`. That is so if
    /// the caller has `allowed_models`, or if the provider is shared.
    pub(crate) fn has_model_restrictions(&self, model: &str) -> bool {
        !self.may_use_any_model() || self.uses_shared_provider(model)
    }

    /// Whether the provider of `provider/model` is the operator's.
    pub(crate) fn uses_shared_provider(&self, model: &str) -> bool {
        let provider = model.split('/').next().and_then(|provider| self.tenant.providers.get(provider));
        provider.is_some_and(|provider| provider.is_shared)
    }

    /// Checks that the caller may use `provider/model`. Returns the provider, and the provider's name for the model.
    pub(crate) fn model<'a>(&self, model: &'a str) -> Result<(&Provider, &'a str)> {
        let Some((provider, name)) = model.split_once('/').filter(|(_, name)| !name.is_empty()) else {
            return Err(Error::invalid("`model` is a provider's name, `/` and the model"));
        };
        if !self.may_use_model(model) {
            return Err(Error::forbidden(format!("this caller's `allowed_models` do not have `{model}`")));
        }
        match self.tenant.providers.get(provider) {
            Some(provider) => Ok((&provider.settings, name)),
            None => Err(Error::not_found("provider", provider).append("; see PUT /v1/providers/{name}")),
        }
    }
}

impl<'a> From<&'a Caller> for RowScope<'a> {
    fn from(caller: &'a Caller) -> Self {
        Self { tenant: &caller.tenant.id, user: caller.user_column(), is_management: caller.is_management }
    }
}

impl<'a> From<&'a Caller> for Subject<'a> {
    fn from(caller: &'a Caller) -> Self {
        Self { tenant: &caller.tenant, user: caller.user.as_ref(), is_management: caller.is_management }
    }
}

impl<'a> From<&'a Caller> for Requester<'a> {
    fn from(caller: &'a Caller) -> Self {
        Self {
            tenant: caller.tenant(),
            is_operator: caller.is_operator(),
            manages_shared: caller.tenant.id.is_shared(),
        }
    }
}

#[cfg(test)]
impl Caller {
    /// The operator, acting for this tenant.
    pub(crate) fn for_test(tenant: TenantSnapshot) -> Self {
        Self::operator(Arc::new(tenant))
    }

    /// The same caller with a minted token. `rights` has `scopes`, and may have `tools` and `models`, each of which is
    /// a list of lists of patterns.
    pub(crate) fn with_token(self, rights: serde_json::Value) -> Self {
        let rights = serde_json::from_value(rights).expect("valid rights");
        let token = Token {
            rights: vec![rights],
            expires_at: DateTime::<Utc>::MAX_UTC,
            has_user: false,
            provider_claims: None,
        };
        Self { token: Some(Arc::new(token)), ..self }
    }
}
