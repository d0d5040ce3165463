//! What a key or token may do, and the rule that it never has more rights than the caller that created it.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::Caller;
use crate::{
    base::{Attributes, Error, Patterns, Result, ToolPatterns, check_label},
    settings::{GroupRights, Scope},
};

pub(super) const MAX_LAYERS: usize = 8;

/// Scopes, and restrictions in layers. The last layer is a key's own `allowed_*`, and those before it are inherited
/// from its creators. A tool, model or agent must be allowed by every layer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Rights {
    pub(super) scopes: Vec<Scope>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) tools: Vec<ToolPatterns>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) models: Vec<Patterns>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) agents: Vec<Patterns>,
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    pub(super) attributes: Attributes,
}

impl Rights {
    pub(super) fn is_unrestricted(&self) -> bool {
        self.tools.is_empty() && self.models.is_empty() && self.agents.is_empty()
    }
}

impl From<&GroupRights> for Rights {
    fn from(group: &GroupRights) -> Self {
        Self {
            scopes: group.scopes().to_vec(),
            tools: group.allowed_tools.iter().cloned().collect(),
            models: group.allowed_models.iter().cloned().collect(),
            agents: group.allowed_agents.iter().cloned().collect(),
            attributes: Attributes::default(),
        }
    }
}

/// The user and the rights that a request asks for on a new key or token.
#[derive(Default)]
pub(super) struct RequestedRights {
    pub(super) user: Option<String>,
    pub(super) scopes: Option<Vec<Scope>>,
    pub(super) tools: Option<ToolPatterns>,
    pub(super) models: Option<Patterns>,
    pub(super) agents: Option<Patterns>,
    pub(super) attributes: Attributes,
}

/// The user and the rights that a new key or token gets.
pub(super) struct Grant {
    pub(super) user: Option<Arc<str>>,
    pub(super) rights: Rights,
}

impl Caller {
    /// Decides what a key or token that this caller creates may do. It is limited by the requested patterns, by those
    /// of the caller's token, and by those in `inherited`.
    pub(super) fn grant(&self, requested: RequestedRights, inherited: Option<&Rights>) -> Result<Grant> {
        self.require(Scope::Manage)?;
        let named = requested.user.as_deref().map(|user| check_label("`user`", user)).transpose()?;
        if named.is_some() && self.user.is_some() && named != self.user {
            return Err(Error::forbidden("whoever acts as a user cannot make a key or token for another"));
        }
        let user = named.or_else(|| self.user.clone());

        let mut scopes = requested.scopes.unwrap_or_else(|| {
            let defaults = match user {
                _ if requested.agents.is_some() || self.has_allowed_agents() => Scope::AGENT_DEFAULTS,
                Some(_) => Scope::USER_DEFAULTS,
                None => Scope::ALL,
            };
            defaults.iter().copied().filter(|scope| self.has(*scope)).collect()
        });
        scopes.sort();
        scopes.dedup();
        if user.is_some() && scopes.contains(&Scope::Manage) {
            return Err(Error::invalid("a key or token that is bound to a user cannot have the scope `manage`"));
        }
        for scope in &scopes {
            self.require(*scope)?;
        }

        let own_rights = || inherited.into_iter().chain(self.token.iter().flat_map(|token| &token.rights));
        let tools: Vec<_> = own_rights().flat_map(|rights| rights.tools.clone()).chain(requested.tools).collect();
        let models: Vec<_> = own_rights().flat_map(|rights| rights.models.clone()).chain(requested.models).collect();
        let agents: Vec<_> = own_rights().flat_map(|rights| rights.agents.clone()).chain(requested.agents).collect();
        if tools.len().max(models.len()).max(agents.len()) > MAX_LAYERS {
            return Err(Error::invalid(format!("restricted keys can make each other only {MAX_LAYERS} deep")));
        }
        // The new key or token repeats only those attributes that it would not get from the caller's key anyway.
        self.attributes().extended_by(&requested.attributes)?;
        let of_caller = if inherited.is_some() { self.attributes() } else { self.attributes_besides_keys() };
        let attributes = of_caller.or(&requested.attributes);
        Ok(Grant { user, rights: Rights { scopes, tools, models, agents, attributes } })
    }

    /// Whether this caller could have created a key with these rights and this expiry.
    pub(super) fn could_have_granted(&self, rights: &Rights, expires_at: Option<DateTime<Utc>>) -> bool {
        let keeps_restrictions = |own: &Rights| {
            own.tools.iter().all(|layer| rights.tools.contains(layer))
                && own.models.iter().all(|layer| rights.models.contains(layer))
                && own.agents.iter().all(|layer| rights.agents.contains(layer))
        };
        rights.scopes.iter().all(|scope| self.has(*scope))
            && self.allows(keeps_restrictions)
            && rights.attributes.includes(&self.attributes())
            && self.expires_at().is_none_or(|own| expires_at.is_some_and(|end| end <= own))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{base::Code, settings::Tenant, tenants::TenantSnapshot};

    fn operator() -> Caller {
        Caller::for_test(TenantSnapshot::for_test(Tenant::default()))
    }

    fn restricted() -> Caller {
        operator().with_token(json!({"scopes": ["call", "manage"], "tools": [["crm.*"]]}))
    }

    #[test]
    fn a_users_key_has_call_and_run_by_default() {
        let requested = RequestedRights { user: Some("ann".into()), ..Default::default() };
        assert_eq!(operator().grant(requested, None).unwrap().rights.scopes, [Scope::Call, Scope::Run]);
    }

    #[test]
    fn a_users_key_cannot_manage() {
        let scopes = Some(vec![Scope::Manage]);
        let requested = RequestedRights { user: Some("ann".into()), scopes, ..Default::default() };
        assert_eq!(operator().grant(requested, None).err().unwrap().code, Code::InvalidRequest);
    }

    #[test]
    fn a_scope_that_the_creator_lacks_is_refused() {
        let requested = RequestedRights { scopes: Some(vec![Scope::Approve]), ..Default::default() };
        assert_eq!(restricted().grant(requested, None).err().unwrap().code, Code::Forbidden);
    }

    #[test]
    fn a_new_key_keeps_its_creators_patterns() {
        let requested = RequestedRights { tools: serde_json::from_value(json!(["*"])).unwrap(), ..Default::default() };
        assert_eq!(json!(restricted().grant(requested, None).unwrap().rights.tools), json!([["crm.*"], ["*"]]));
    }

    #[test]
    fn a_restricted_caller_could_not_have_granted_an_unrestricted_key() {
        let own = restricted().grant(RequestedRights::default(), None).unwrap().rights;
        assert!(restricted().could_have_granted(&own, Some(Utc::now())));
        assert!(!restricted().could_have_granted(&Rights { tools: Vec::new(), ..own }, Some(Utc::now())));
    }
}
