//! The settings of a tenant's own identity provider.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Scope;
use crate::base::{Error, Patterns, Result, ToolPatterns, check_label, document::http_url};

const MAX_GROUPS: usize = 1000;
const MAX_SCOPES: usize = 100;
const MAX_ATTRIBUTE_CLAIMS: usize = 50;

/// An identity provider whose JWTs authenticate the tenant's end users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Jwt {
    /// The exact value that a token's `iss` must have.
    pub issuer: String,
    /// The URL of the provider's public keys.
    pub jwks_url: String,
    /// The value that a token must have in `aud`, or in `audience_claim` if that is set. No two tenants can have the
    /// same issuer and audience. If the audience is the URL of the tenant's MCP endpoint, a token for the URL of one
    /// server's endpoint is accepted too, for that server alone.
    pub audience: String,
    /// The top-level claim that holds `audience`, for a provider whose tokens have no `aud`: `client_id` for Cognito,
    /// or `azp` for Clerk. `aud` is then not checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = "client_id")]
    pub audience_claim: Option<String>,
    /// The OAuth scopes that an MCP client should ask the provider for when its user signs in. They grant no rights in
    /// Toolway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    /// The claim that names the end user: `sub` by default. Use dots for a nested claim.
    pub user_claim: Option<String>,
    /// By default, an email address or phone number is accepted as a user only if the token says that it is verified.
    /// `true` also accepts one about which the token says nothing. Set it only for a provider whose users cannot choose
    /// their own address or number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust_user_claim: Option<bool>,
    /// The claim that lists the user's groups: `groups` by default. Use dots for a nested claim.
    pub groups_claim: Option<String>,
    /// Up to 50 claims that become the caller's attributes, under the names that are written here. Use dots for a nested
    /// claim. List only claims that users cannot edit. One that is not a string, a number or a boolean is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = json!(["customer_id"]))]
    pub attribute_claims: Option<Vec<String>>,
    /// The rights of each group, with `*` for everyone. A user has the rights of all their groups together. By default
    /// everyone has `call` and `run`.
    pub group_rights: Option<BTreeMap<String, GroupRights>>,
}

/// What the members of a group may do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GroupRights {
    /// The members' scopes: `call` and `run` by default. `manage` is not allowed.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that the members may use.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that the members may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
    /// The only agents that the members may start. Their scopes are then only `run` by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_agents: Option<Patterns>,
}

impl GroupRights {
    pub(crate) fn scopes(&self) -> &[Scope] {
        let defaults = if self.allowed_agents.is_some() { Scope::AGENT_DEFAULTS } else { Scope::USER_DEFAULTS };
        self.scopes.as_deref().unwrap_or(defaults)
    }
}

impl Jwt {
    pub(crate) fn attribute_claims(&self) -> &[String] {
        self.attribute_claims.as_deref().unwrap_or_default()
    }

    /// The claim that is checked instead of `aud`, if there is one.
    pub(crate) fn custom_audience_claim(&self) -> Option<&str> {
        self.audience_claim.as_deref().filter(|name| *name != "aud")
    }

    /// The value of the column `tenants.audience`, by which one indexed query finds a token's tenant.
    pub(crate) fn lookup_key(&self) -> String {
        match self.custom_audience_claim() {
            Some(claim) => Self::lookup_key_for_claim(claim, &self.audience),
            None => self.audience.clone(),
        }
    }

    /// The lookup key for an audience in a claim other than `aud`. It cannot equal a plain audience, because those have
    /// no line break.
    pub(crate) fn lookup_key_for_claim(claim: &str, audience: &str) -> String {
        format!("{claim}\n{audience}")
    }

    pub(super) fn check(&self) -> Result<()> {
        http_url("jwt.jwks_url", &self.jwks_url)?;
        check_label("`jwt.issuer`", &self.issuer)?;
        check_label("`jwt.audience`", &self.audience)?;
        if let Some(claim) = &self.audience_claim {
            check_label("`jwt.audience_claim`", claim)?;
        }

        if self.attribute_claims().len() > MAX_ATTRIBUTE_CLAIMS {
            return Err(Error::invalid(format!("`jwt.attribute_claims` may have {MAX_ATTRIBUTE_CLAIMS} claims")));
        }
        for claim in self.attribute_claims() {
            check_label("each of `jwt.attribute_claims`", claim)?;
        }

        let scopes = self.scopes.as_deref().unwrap_or_default();
        let is_scope = |it: &String| (1..=256).contains(&it.len()) && it.chars().all(|it| it.is_ascii_graphic());
        if scopes.len() > MAX_SCOPES || !scopes.iter().all(is_scope) {
            return Err(Error::invalid(format!(
                "`jwt.scopes` may have {MAX_SCOPES} scopes, each one word of up to 256 bytes"
            )));
        }

        let Some(groups) = &self.group_rights else { return Ok(()) };
        if groups.len() > MAX_GROUPS {
            return Err(Error::invalid(format!("`jwt.group_rights` may have {MAX_GROUPS} groups")));
        }
        if groups.values().any(|group| group.scopes().contains(&Scope::Manage)) {
            return Err(Error::invalid("`jwt.group_rights` cannot give the scope `manage` to end users"));
        }
        Ok(())
    }
}
