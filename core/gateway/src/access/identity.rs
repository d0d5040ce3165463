//! JWTs from a tenant's own identity provider.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, Utc};
use jsonwebtoken::{AlgorithmFamily, Header, Validation, errors::ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Patterns, Rights, Scope, StoredCaller, Token, ToolPatterns, authenticate::refused};
use crate::{Error, Gateway, Name, Result, document::http_url, names, tenants::Tenant};

/// How far the provider's clock may be from ours.
const LEEWAY_SECONDS: u64 = 30;
const MAX_GROUPS: usize = 1000;
const MAX_SCOPES: usize = 100;

/// An identity provider whose JWTs act as the tenant's end users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Jwt {
    /// A token's `iss`, exactly.
    pub issuer: String,
    /// Where its public keys are.
    pub jwks_url: String,
    /// One of a token's `aud`, or the value of `audience_claim`. No two tenants have the same issuer and audience.
    /// Where it is the URL of the tenant's MCP endpoint, the URL of one server there is taken too, for that server
    /// alone.
    pub audience: String,
    /// The top-level claim that holds `audience`, for a provider whose tokens have no `aud`: `client_id` for Cognito,
    /// or `azp` for Clerk. `aud` is then not checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(example = "client_id")]
    pub audience_claim: Option<String>,
    /// The OAuth scopes that an MCP client is to ask the provider for when its user signs in. They grant nothing here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
    /// The claim that names the end user: `sub` by default. Dots lead into objects.
    pub user_claim: Option<String>,
    /// An email address or phone number names a user only if the token says that it is verified. `true` takes one
    /// about which the token says nothing, for a provider whose users cannot choose their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust_user_claim: Option<bool>,
    /// The claim that lists the user's groups: `groups` by default. Dots lead into objects.
    pub groups_claim: Option<String>,
    /// What each group may do, with `*` for everyone. A user has the sum. By default everyone has `call` and `run`.
    pub group_rights: Option<BTreeMap<String, GroupRights>>,
}

/// What the members of a group may do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GroupRights {
    /// `call` and `run` by default, and never `manage`.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that they may use.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that they may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
}

impl GroupRights {
    fn rights(&self) -> Rights {
        Rights {
            scopes: self.scopes.clone().unwrap_or(vec![Scope::Call, Scope::Run]),
            tools: self.allowed_tools.iter().cloned().collect(),
            models: self.allowed_models.iter().cloned().collect(),
        }
    }
}

/// A claim's own name may have dots, as Auth0's URLs do.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |object, key| &object[key]))
}

/// What a token says about whether the email address or phone number in the claim `name` is verified. `None` if the
/// claim holds neither.
fn verification_flags<'a>(claims: &'a Value, name: &str) -> Option<Vec<&'a Value>> {
    let (namespace, last_part) = name.split_at(name.rfind(['/', '.', ':', '#']).map_or(0, |at| at + 1));
    let letters = last_part.to_ascii_lowercase().replace(['_', '-'], "");
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| letters.ends_with(ending));
    let (standard_claim, standard_flags) = if ends_in(&["mail", "mailaddress"]) {
        // Entra has no `email_verified`. Its `xms_edov` says whether the owner of the address's domain is verified.
        ("email", ["email_verified", "xms_edov"])
    } else if ends_in(&["phone", "phonenumber"]) {
        ("phone_number", ["phone_number_verified", "phone_verified"])
    } else {
        return None;
    };
    let mut flags = vec![format!("{name}_verified"), format!("{name}Verified")];
    if letters == standard_claim.replace('_', "") {
        flags.extend(standard_flags.map(|flag| format!("{namespace}{flag}")));
    }
    // The standard flags say nothing about an address other than the one in the standard claim.
    if claims[standard_claim].is_null() || claims[standard_claim] == *claim(claims, name) {
        flags.extend(standard_flags.map(str::to_owned));
    }
    Some(flags.iter().map(|flag| claim(claims, flag)).filter(|flag| !flag.is_null()).collect())
}

/// Some providers write a boolean as text or as a number.
fn is_true(flag: &Value) -> bool {
    *flag == true || *flag == 1 || flag.as_str().is_some_and(|text| text == "1" || text.eq_ignore_ascii_case("true"))
}

/// One text, or a list of them.
fn texts(claim: &Value) -> Vec<&str> {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

/// The two parts of the URL of one server's MCP endpoint, which is what an IDE asks a token for.
fn split_endpoint(audience: &str) -> Option<(&str, Name)> {
    let (endpoint, server) = audience.rsplit_once('/').filter(|(endpoint, _)| endpoint.ends_with("/mcp"))?;
    Some((endpoint, server.parse().ok()?))
}

/// The key under which a tenant is found by a claim other than `aud`. No audience has a line break.
fn claim_key(claim: &str, audience: &str) -> String {
    format!("{claim}\n{audience}")
}

/// Each [`Jwt::lookup_key`] that a token with these claims could belong to.
fn lookup_keys(claims: &Value) -> Vec<String> {
    let is_label = |text: &str| names::label("a claim", text).is_ok();
    let audiences = texts(&claims["aud"]);
    let endpoints = audiences.iter().filter_map(|audience| split_endpoint(audience)).map(|(endpoint, _)| endpoint);
    let by_aud = endpoints.chain(audiences.iter().copied()).filter(|it| is_label(it)).map(str::to_owned);
    let members = claims.as_object().into_iter().flatten().filter_map(|(name, value)| Some((name, value.as_str()?)));
    let by_claim = members.filter(|(name, value)| is_label(name) && is_label(value));
    by_aud.chain(by_claim.map(|(name, value)| claim_key(name, value))).collect()
}

impl Jwt {
    /// The claim that stands in for `aud`, if any.
    fn other_audience_claim(&self) -> Option<&str> {
        self.audience_claim.as_deref().filter(|name| *name != "aud")
    }

    /// What the column `tenants.audience` holds, so that one indexed query finds a token's tenant.
    pub(crate) fn lookup_key(&self) -> String {
        self.other_audience_claim().map_or_else(|| self.audience.clone(), |claim| claim_key(claim, &self.audience))
    }

    /// Checks a token's audience. Gives the one server that it is for, if it is not for the whole tenant.
    fn server_of_audience(&self, claims: &Value) -> Result<Option<Name>> {
        let foreign = || refused("its audience is not that of its tenant");
        if let Some(claim) = self.other_audience_claim() {
            return if claims[claim] == self.audience { Ok(None) } else { Err(foreign()) };
        }
        let audiences = texts(&claims["aud"]);
        if audiences.contains(&self.audience.as_str()) {
            return Ok(None);
        }
        let own = audiences.into_iter().filter_map(split_endpoint).find(|(endpoint, _)| *endpoint == self.audience);
        own.map(|(_, server)| Some(server)).ok_or_else(foreign)
    }

    pub(crate) fn check(&self) -> Result<()> {
        http_url("jwt.jwks_url", &self.jwks_url)?;
        names::label("`jwt.issuer`", &self.issuer)?;
        names::label("`jwt.audience`", &self.audience)?;
        if let Some(claim) = &self.audience_claim {
            names::label("`jwt.audience_claim`", claim)?;
        }
        let scopes = self.scopes.as_deref().unwrap_or_default();
        let is_scope = |it: &String| (1..=256).contains(&it.len()) && it.chars().all(|it| it.is_ascii_graphic());
        if scopes.len() > MAX_SCOPES || !scopes.iter().all(is_scope) {
            return Err(Error::invalid(format!(
                "`jwt.scopes` may have {MAX_SCOPES} scopes, each one word of up to 256 bytes"
            )));
        }
        let groups = || self.group_rights.iter().flat_map(BTreeMap::values);
        if groups().count() > MAX_GROUPS {
            return Err(Error::invalid(format!("`jwt.group_rights` may have {MAX_GROUPS} groups")));
        }
        if groups().any(|group| group.rights().scopes.contains(&Scope::Manage)) {
            return Err(Error::invalid("`jwt.group_rights` cannot give the scope `manage` to end users"));
        }
        Ok(())
    }

    /// Many providers let a user type any email address or phone number, and so pose as its owner.
    fn ensure_user_is_verified(&self, claims: &Value) -> Result<()> {
        let Some(flags) = self.user_claim.as_ref().and_then(|name| verification_flags(claims, name)) else {
            return Ok(());
        };
        if flags.is_empty() && self.trust_user_claim != Some(true) {
            return Err(refused("it does not say that its user claim is verified; see `jwt.trust_user_claim`"));
        }
        if flags.into_iter().all(is_true) { Ok(()) } else { Err(refused("its user claim is not verified")) }
    }

    fn rights(&self, issued: &Issued) -> Vec<Rights> {
        let mut all = self.rights_of_groups(&issued.groups);
        if let Some(server) = &issued.server {
            for rights in &mut all {
                rights.tools.push(ToolPatterns::all_of(server));
                rights.scopes.retain(|scope| *scope != Scope::Run);
            }
        }
        all
    }

    fn rights_of_groups(&self, own: &[String]) -> Vec<Rights> {
        let Some(groups) = &self.group_rights else { return vec![GroupRights::default().rights()] };
        let own = groups.iter().filter(|(group, _)| *group == "*" || own.contains(group));
        let mut all: Vec<_> = own.map(|(_, group)| group.rights()).collect();
        // A group that only approves, and so names no tools, must not lift another group's restriction.
        let uses_tools = |it: &Rights| it.scopes.contains(&Scope::Call) || it.scopes.contains(&Scope::Run);
        let has_tools = all.iter().any(uses_tools);
        for rights in &mut all {
            if has_tools && !uses_tools(rights) {
                rights.tools = vec![ToolPatterns::default()];
            }
            if !rights.scopes.contains(&Scope::Run) {
                rights.models = vec![Patterns::default()];
            }
        }
        all
    }
}

/// Where a token is from, so that stored work and open streams follow a change of the tenant's `jwt`.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Issued {
    issuer: String,
    /// The tenant's [`Jwt::lookup_key`].
    audience: String,
    groups: Vec<String>,
    /// The one server that its audience names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    server: Option<Name>,
    /// When the tenant's settings that its rights are from were made.
    pub(super) settings_at: Option<DateTime<Utc>>,
}

impl Token {
    /// The same token under the tenant's settings of today.
    pub(super) fn under(self: &Arc<Self>, settings: &Tenant) -> Result<Arc<Self>> {
        let Some(issued) = self.issued.as_ref().filter(|issued| issued.settings_at != settings.updated_at) else {
            return Ok(self.clone());
        };
        let jwt =
            settings.jwt.as_ref().filter(|jwt| jwt.issuer == issued.issuer && jwt.lookup_key() == issued.audience);
        let jwt = jwt.ok_or_else(|| refused("its tenant no longer trusts its issuer and audience"))?;
        Ok(Arc::new(Self { rights: jwt.rights(issued), expires_at: self.expires_at, issued: Some(issued.clone()) }))
    }
}

impl Gateway {
    pub(super) async fn verify_issued(&self, token: &str, header: &Header) -> Result<StoredCaller> {
        // These claims only choose whose keys to try. They count once the signature has.
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).unwrap_or_default();
        let query = sqlx::query_scalar("SELECT name FROM tenants WHERE issuer = $1 AND audience = ANY($2) LIMIT 2");
        let query = query.bind(claims["iss"].as_str()).bind(lookup_keys(&claims));
        let names: Vec<String> = query.fetch_all(&mut *self.db.begin_system().await?).await?;
        let [name] = &names[..] else { return Err(refused("its issuer and audience are not those of one tenant")) };
        let tenant = self.snapshot(name).await?;
        let trusting = tenant.as_ref().and_then(|tenant| Some((tenant, tenant.settings.jwt.as_ref()?)));
        let (tenant, jwt) = trusting.ok_or_else(|| refused("its tenant has just been changed"))?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(refused("it is signed with a shared secret"));
        }
        // A provider signs other things for the same audience, such as `logout+jwt` (RFC 8725, section 3.12).
        let kind = header.typ.as_deref().unwrap_or_default().to_ascii_lowercase();
        if kind.ends_with("+jwt") && !matches!(kind.trim_start_matches("application/"), "at+jwt" | "id_token+jwt") {
            return Err(refused("its `typ` is not that of an access token"));
        }

        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss"]);
        validation.set_issuer(&[&jwt.issuer]);
        // `server_of_audience` checks it below.
        validation.validate_aud = false;
        (validation.leeway, validation.validate_nbf) = (LEEWAY_SECONDS, true);
        let mut outcome = Err("no key of its provider fits its `kid` and `alg`".to_owned());
        for key in self.tokens.key_sets.get(tenant, jwt, header).await?.keys_for(header) {
            outcome = jsonwebtoken::decode::<Value>(token, key, &validation).map_err(|error| match error.kind() {
                // serde's message can quote a claim.
                ErrorKind::Json(_) => "its claims are malformed".into(),
                _ => error.to_string(),
            });
            if outcome.is_ok() {
                break;
            }
        }
        let claims = outcome.map_err(|reason| refused(&reason))?.claims;

        let server = jwt.server_of_audience(&claims)?;
        jwt.ensure_user_is_verified(&claims)?;
        let user = match claim(&claims, jwt.user_claim.as_deref().unwrap_or("sub")) {
            Value::Number(number) => number.to_string(),
            other => other.as_str().unwrap_or_default().to_owned(),
        };
        let user: Arc<str> = names::label("its user claim", &user)?;
        let end = claims["exp"].as_f64().unwrap_or_default() + LEEWAY_SECONDS as f64;
        // The end of the year 9999.
        let expires_at = DateTime::from_timestamp_secs(end.min(253_402_300_799.0) as i64).unwrap_or_default();
        let groups = texts(claim(&claims, jwt.groups_claim.as_deref().unwrap_or("groups")));
        let issued = Issued {
            issuer: jwt.issuer.clone(),
            audience: jwt.lookup_key(),
            groups: groups.into_iter().map(str::to_owned).collect(),
            server,
            settings_at: tenant.settings.updated_at,
        };
        let token = Token { rights: jwt.rights(&issued), expires_at, issued: Some(issued) };
        Ok(StoredCaller::of_token(tenant, None, Some(user), token))
    }
}
