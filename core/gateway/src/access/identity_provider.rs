//! Verifies the JWTs of a tenant's own identity provider, and works out their rights from the user's groups.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use jsonwebtoken::{AlgorithmFamily, Header, Validation, errors::ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Access, StoredCaller, claims, key_set::KeySet, refused, rights::Rights, tokens::Token};
use crate::{
    base::{Attributes, Name, Patterns, Result, ToolPatterns},
    settings::{GroupRights, Jwt, Scope, Tenant},
};

/// What a token's rights were derived from. It is kept so that stored work and open streams follow a change to the
/// tenant's `jwt` settings.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ProviderClaims {
    issuer: String,
    /// The tenant's [`Jwt::lookup_key`].
    audience: String,
    groups: Vec<String>,
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    attributes: Attributes,
    /// Set if the token's audience names a single server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    server: Option<Name>,
    /// The `updated_at` of the tenant's settings under which the token was verified.
    #[serde(rename = "settings_at")]
    pub(super) settings_version: Option<DateTime<Utc>>,
}

impl ProviderClaims {
    fn rights(&self, jwt: &Jwt) -> Vec<Rights> {
        let mut all = rights_of_groups(jwt, &self.groups);
        for rights in &mut all {
            rights.attributes = self.attributes.only(jwt.attribute_claims());
        }
        if let Some(server) = &self.server {
            for rights in &mut all {
                rights.tools.push(ToolPatterns::all_of(server));
                rights.scopes.retain(|scope| *scope != Scope::Run);
            }
        }
        all
    }
}

/// One set of rights for each configured group that a member of `users_groups` belongs to.
fn rights_of_groups(jwt: &Jwt, users_groups: &[String]) -> Vec<Rights> {
    let Some(configured) = &jwt.group_rights else { return vec![Rights::from(&GroupRights::default())] };
    let applicable = configured.iter().filter(|(name, _)| *name == "*" || users_groups.contains(name));
    let mut all: Vec<_> = applicable.map(|(_, group)| Rights::from(group)).collect();

    // A group that only approves usually restricts no tools or models. That must not lift another group's restriction,
    // so such a group gets an empty list, which allows nothing.
    let uses_tools = |rights: &Rights| rights.scopes.contains(&Scope::Call) || rights.scopes.contains(&Scope::Run);
    let any_uses_tools = all.iter().any(uses_tools);
    let any_is_free_of_agents = all.iter().any(|rights| uses_tools(rights) && rights.agents.is_empty());
    let any_runs_freely = all.iter().any(|rights| rights.scopes.contains(&Scope::Run) && rights.agents.is_empty());
    for rights in &mut all {
        // Nor must a group that is limited to agents. Those agents then have the tools and models of the other groups.
        if any_is_free_of_agents && !rights.agents.is_empty() && rights.tools.is_empty() {
            rights.tools = vec![ToolPatterns::default()];
        }
        if any_runs_freely && !rights.agents.is_empty() && rights.models.is_empty() {
            rights.models = vec![Patterns::default()];
        }
        if any_uses_tools && !uses_tools(rights) {
            rights.tools = vec![ToolPatterns::default()];
        }
        if !rights.scopes.contains(&Scope::Run) {
            rights.models = vec![Patterns::default()];
        }
    }
    all
}

impl Token {
    /// This token with the rights that the tenant's current settings give it.
    pub(super) fn under_current_settings(self: &Arc<Self>, settings: &Tenant) -> Result<Arc<Self>> {
        let claims = match &self.provider_claims {
            Some(claims) if claims.settings_version != settings.updated_at => claims,
            _ => return Ok(self.clone()),
        };
        let jwt =
            settings.jwt.as_ref().filter(|jwt| jwt.issuer == claims.issuer && jwt.lookup_key() == claims.audience);
        let jwt = jwt.ok_or_else(|| refused("its tenant no longer trusts its issuer and audience"))?;
        let token = Self {
            has_user: true,
            rights: claims.rights(jwt),
            expires_at: self.expires_at,
            provider_claims: Some(claims.clone()),
        };
        Ok(Arc::new(token))
    }
}

impl Access {
    pub(super) async fn verify_from_provider(&self, token: &str, header: &Header) -> Result<StoredCaller> {
        // The unverified claims are used only to choose the tenant whose provider's keys are tried.
        let unverified: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).unwrap_or_default();
        let issuer = unverified["iss"].as_str().unwrap_or_default();
        let names = self.lookups.tenants_of(issuer, claims::lookup_keys(&unverified)).await?;
        let [name] = &names[..] else { return Err(refused("its issuer and audience are not those of one tenant")) };
        let just_changed = || refused("its tenant has just been changed");
        let tenant = self.tenants.snapshot(name).await?.ok_or_else(just_changed)?;
        let jwt = tenant.settings.jwt.as_ref().ok_or_else(just_changed)?;

        check_header(header)?;
        let key_set = self.key_sets.get(&tenant, jwt, header).await?;
        let verified = decode(token, header, jwt, &key_set)?;
        let server = claims::check_audience(jwt, &verified)?;
        let user = claims::user(jwt, &verified)?;

        let provider_claims = ProviderClaims {
            issuer: jwt.issuer.clone(),
            audience: jwt.lookup_key(),
            groups: claims::groups(jwt, &verified),
            attributes: claims::attributes(jwt, &verified)?,
            server,
            settings_version: tenant.settings.updated_at,
        };
        let token = Token {
            has_user: true,
            rights: provider_claims.rights(jwt),
            expires_at: claims::expires_at(&verified),
            provider_claims: Some(provider_claims),
        };
        Ok(StoredCaller::of_token(&tenant, None, Some(user), token, claims::issued_at(&verified)))
    }
}

fn check_header(header: &Header) -> Result<()> {
    if header.alg.family() == AlgorithmFamily::Hmac {
        return Err(refused("it is signed with a shared secret"));
    }
    // A provider signs other kinds of token for the same audience, such as `logout+jwt` (RFC 8725, section 3.12).
    let kind = header.typ.as_deref().unwrap_or_default().to_ascii_lowercase();
    if kind.ends_with("+jwt") && !matches!(kind.trim_start_matches("application/"), "at+jwt" | "id_token+jwt") {
        return Err(refused("its `typ` is not that of an access token"));
    }
    Ok(())
}

/// Checks a token's signature, issuer and times, and returns its claims. It does not check the audience.
fn decode(token: &str, header: &Header, jwt: &Jwt, key_set: &KeySet) -> Result<Value> {
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["exp", "iss"]);
    validation.set_issuer(&[&jwt.issuer]);
    validation.validate_aud = false;
    validation.validate_nbf = true;
    validation.leeway = claims::LEEWAY_SECONDS;

    let mut reason = "no key of its provider fits its `kid` and `alg`".to_owned();
    for key in key_set.keys_for(header) {
        reason = match jsonwebtoken::decode::<Value>(token, key, &validation) {
            Ok(decoded) => return Ok(decoded.claims),
            // serde's message can quote a claim, which must not reach the log.
            Err(error) if matches!(error.kind(), ErrorKind::Json(_)) => "its claims are malformed".to_owned(),
            Err(error) => error.to_string(),
        };
    }
    Err(refused(&reason))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{access::Caller, tenants::TenantSnapshot};

    /// The caller of a token whose user is in these groups.
    fn member_of(groups: &[&str], server: Option<&str>) -> Caller {
        let jwt = json!({"issuer": "i", "jwks_url": "", "audience": "a", "group_rights": {
            "sales": {"allowed_tools": ["crm.*"]},
            "support": {"allowed_tools": ["desk.*"]},
            "managers": {"scopes": ["approve"]},
        }});
        let claims = json!({"issuer": "i", "audience": "a", "groups": groups, "server": server});
        let claims: ProviderClaims = serde_json::from_value(claims).unwrap();
        let rights = claims.rights(&serde_json::from_value(jwt).unwrap());
        let token = Token { rights, expires_at: Utc::now(), has_user: true, provider_claims: Some(claims) };
        Caller { token: Some(Arc::new(token)), ..Caller::for_test(TenantSnapshot::for_test(Tenant::default())) }
    }

    fn usable_servers(caller: &Caller) -> Vec<&'static str> {
        ["crm", "desk", "payroll"].into_iter().filter(|server| caller.may_call(server, "read")).collect()
    }

    #[test]
    fn a_user_has_the_tools_of_all_their_groups() {
        assert_eq!(usable_servers(&member_of(&["sales", "support"], None)), ["crm", "desk"]);
    }

    #[test]
    fn a_group_that_only_approves_lifts_no_restriction() {
        assert_eq!(usable_servers(&member_of(&["sales", "managers"], None)), ["crm"]);
    }

    #[test]
    fn a_user_in_no_group_has_no_scope() {
        let caller = member_of(&["interns"], None);
        assert!(!Scope::ALL.iter().any(|scope| caller.has(*scope)));
    }

    #[test]
    fn a_token_for_one_server_reaches_no_other() {
        assert_eq!(usable_servers(&member_of(&["sales", "support"], Some("desk"))), ["desk"]);
    }
}
