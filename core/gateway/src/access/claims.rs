//! Reads the claims of a JWT from a tenant's identity provider: its audience, its user, their groups and its times.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde_json::Value;

use super::refused;
use crate::{
    base::{Attributes, Name, Result, check_label},
    settings::Jwt,
};

/// How far the provider's clock may be from ours.
pub(super) const LEEWAY_SECONDS: u64 = 30;
/// The lifetime that is assumed for a token that does not say when it was issued.
const ASSUMED_LIFETIME_SECONDS: f64 = 86_400.0;
const END_OF_YEAR_9999: f64 = 253_402_300_799.0;

/// Looks up a claim. Dots lead into nested objects, unless a top-level claim has the whole name, as Auth0's URLs do.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |object, key| &object[key]))
}

/// The strings of a claim that is either one string or a list.
fn strings(claim: &Value) -> Vec<&str> {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

/// Splits the URL of one server's MCP endpoint into the tenant's endpoint and the server. An IDE asks for tokens with
/// such an audience.
fn split_server_endpoint(audience: &str) -> Option<(&str, Name)> {
    let (endpoint, server) = audience.rsplit_once('/').filter(|(endpoint, _)| endpoint.ends_with("/mcp"))?;
    Some((endpoint, server.parse().ok()?))
}

/// Every [`Jwt::lookup_key`] that the tenant of a token with these claims could have.
pub(super) fn lookup_keys(claims: &Value) -> Vec<String> {
    let is_label = |text: &str| check_label("a claim", text).is_ok();
    let audiences = strings(&claims["aud"]);
    let endpoints = audiences.iter().filter_map(|it| split_server_endpoint(it)).map(|(endpoint, _)| endpoint);
    let by_aud = endpoints.chain(audiences.iter().copied()).filter(|it| is_label(it)).map(str::to_owned);

    let members = claims.as_object().into_iter().flatten().filter_map(|(name, value)| Some((name, value.as_str()?)));
    let by_claim = members.filter(|(name, value)| is_label(name) && is_label(value));
    by_aud.chain(by_claim.map(|(name, value)| Jwt::lookup_key_for_claim(name, value))).collect()
}

/// Checks a token's audience. If the token is for one server only, and not for the whole tenant, returns that server.
pub(super) fn check_audience(jwt: &Jwt, claims: &Value) -> Result<Option<Name>> {
    let wrong_audience = || refused("its audience is not that of its tenant");
    if let Some(claim) = jwt.custom_audience_claim() {
        return if claims[claim] == jwt.audience { Ok(None) } else { Err(wrong_audience()) };
    }

    let audiences = strings(&claims["aud"]);
    if audiences.contains(&jwt.audience.as_str()) {
        return Ok(None);
    }
    let mut server_endpoints = audiences.into_iter().filter_map(split_server_endpoint);
    let (_, server) = server_endpoints.find(|(endpoint, _)| *endpoint == jwt.audience).ok_or_else(wrong_audience)?;
    Ok(Some(server))
}

/// The end user that a token names.
pub(super) fn user(jwt: &Jwt, claims: &Value) -> Result<Arc<str>> {
    ensure_user_is_verified(jwt, claims)?;
    let user = match claim(claims, jwt.user_claim.as_deref().unwrap_or("sub")) {
        Value::Number(number) => number.to_string(),
        other => other.as_str().unwrap_or_default().to_owned(),
    };
    check_label("its user claim", &user)
}

/// Many providers let a user enter any email address or phone number. Without this check, they could pose as its owner.
fn ensure_user_is_verified(jwt: &Jwt, claims: &Value) -> Result<()> {
    let Some(flags) = jwt.user_claim.as_ref().and_then(|name| verification_flags(claims, name)) else {
        return Ok(());
    };
    if flags.is_empty() && jwt.trust_user_claim != Some(true) {
        return Err(refused("it does not say that its user claim is verified; see `jwt.trust_user_claim`"));
    }
    if flags.into_iter().all(is_true) { Ok(()) } else { Err(refused("its user claim is not verified")) }
}

/// The claims that say whether the email address or phone number in the claim `name` is verified. Returns `None` if,
/// going by its name, that claim holds neither.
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

pub(super) fn groups(jwt: &Jwt, claims: &Value) -> Vec<String> {
    strings(claim(claims, jwt.groups_claim.as_deref().unwrap_or("groups"))).into_iter().map(str::to_owned).collect()
}

/// The claims that the tenant has listed as attributes.
pub(super) fn attributes(jwt: &Jwt, claims: &Value) -> Result<Attributes> {
    let listed = jwt.attribute_claims().iter().map(|name| (name.clone(), claim(claims, name).clone()));
    Attributes::checked(listed.filter(|(_, value)| Attributes::is_valid_value(value)).collect())
}

/// When a token stops being accepted, including the leeway.
pub(super) fn expires_at(claims: &Value) -> DateTime<Utc> {
    let seconds = claims["exp"].as_f64().unwrap_or_default() + LEEWAY_SECONDS as f64;
    DateTime::from_timestamp_secs(seconds.min(END_OF_YEAR_9999) as i64).unwrap_or_default()
}

pub(super) fn issued_at(claims: &Value) -> DateTime<Utc> {
    let stated = claims["iat"].as_f64().or(claims["nbf"].as_f64());
    let seconds = stated.unwrap_or_else(|| claims["exp"].as_f64().unwrap_or_default() - ASSUMED_LIFETIME_SECONDS);
    DateTime::from_timestamp_secs(seconds as i64).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const ENDPOINT: &str = "https://tools.example.com/mcp";

    fn jwt() -> Jwt {
        let settings = json!({"issuer": "i", "jwks_url": "", "audience": ENDPOINT, "user_claim": "email"});
        serde_json::from_value(settings).unwrap()
    }

    #[test]
    fn a_token_for_one_servers_endpoint_is_for_that_server_alone() {
        let server = check_audience(&jwt(), &json!({"aud": format!("{ENDPOINT}/crm")})).unwrap();
        assert_eq!(server.as_deref(), Some("crm"));
    }

    #[test]
    fn a_token_needs_the_tenants_audience() {
        assert_eq!(check_audience(&jwt(), &json!({"aud": ["other", ENDPOINT]})).unwrap(), None);
        assert!(check_audience(&jwt(), &json!({"aud": "other"})).is_err());
    }

    #[test]
    fn an_email_address_names_a_user_only_if_it_is_verified() {
        let is_accepted = |flag| user(&jwt(), &json!({"email": "ann@example.com", "email_verified": flag})).is_ok();
        assert_eq!(
            [json!(true), json!("true"), json!(false), json!(null)].map(is_accepted),
            [true, true, false, false]
        );
    }

    #[test]
    fn trusting_the_user_claim_does_not_accept_an_address_that_is_marked_unverified() {
        let jwt = Jwt { trust_user_claim: Some(true), ..jwt() };
        let is_accepted = |flag| user(&jwt, &json!({"email": "ann@example.com", "email_verified": flag})).is_ok();
        assert_eq!([json!(null), json!(false)].map(is_accepted), [true, false]);
    }

    #[test]
    fn a_token_without_a_time_of_issue_counts_as_issued_a_day_before_its_expiry() {
        assert_eq!(issued_at(&json!({"exp": 100_000})).timestamp(), 100_000 - 86_400);
    }
}
