//! The variants of metadata that discovery accepts, and those that it must not.

use std::collections::HashMap;

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Redirect},
};
use reqwest::Url;
use toolway_mcp::oauth::{Challenge, Discovery};

use super::*;

const RESOURCE: &str = "/.well-known/oauth-protected-resource/mcp";
const OAUTH: &str = "/.well-known/oauth-authorization-server";

/// Discovers `/mcp?team=1` on a site that has these answers by path: a document, a status, or a redirect's target.
/// `$` stands for the site's origin, in them and in the outcome, which is the login's URL.
async fn discover(answers: Value, named_location: Option<&str>) -> Result<String, String> {
    let answer = move |uri: Uri, headers: HeaderMap| {
        let origin = format!("http://{}", headers["host"].to_str().unwrap());
        let answers: Value = serde_json::from_str(&answers.to_string().replace('$', &origin)).unwrap();
        std::future::ready(match answers.get(uri.to_string()).or(answers.get(uri.path())).unwrap_or(&json!(404)) {
            Value::String(target) => Redirect::to(target).into_response(),
            Value::Number(status) => StatusCode::from_u16(status.as_u64().unwrap() as u16).unwrap().into_response(),
            document => Json(document).into_response(),
        })
    };
    let site = Served::start(Router::new().fallback(answer)).await;
    let mut options = toolway_egress::Options::default();
    (options.allow, options.trust_no_ca) = (toolway_egress::Allowlist::loopback(), true);
    let http = toolway_egress::Client::new(&options).unwrap();
    let mut challenge = Challenge::default();
    challenge.resource_metadata = named_location.map(str::to_owned);
    let found = Discovery::fetch(&http, &site.url("/mcp?team=1").parse().unwrap(), Some(&challenge)).await;
    let begun = found.and_then(|found| {
        found.begin(found.known_client("ours", None), &APPLICATION.parse().unwrap(), found.scopes.clone(), "state")
    });
    let general = |text: String| text.replace(&site.url(""), "$");
    begun.map(|(url, _)| general(url.into())).map_err(|error| general(error.to_string()))
}

async fn assert_found(answers: Value, named_location: Option<&str>) {
    let outcome = discover(answers.clone(), named_location).await;
    assert!(outcome.as_ref().is_ok_and(|url| url.starts_with("$/sign-in?")), "{outcome:?} from {answers}");
}

fn metadata(issuer: &str) -> Value {
    json!({"issuer": issuer, "authorization_endpoint": "$/sign-in", "token_endpoint": "$/tokens",
        "code_challenge_methods_supported": ["S256"]})
}

fn resource(issuer: &str) -> Value {
    json!({"resource": "$/mcp", "authorization_servers": [issuer]})
}

#[tokio::test]
async fn an_issuer_may_differ_by_a_final_slash() {
    for (listed, own, path) in [("$/", "$", ""), ("$", "$/", ""), ("$/r/", "$/r", "/r"), ("$/r", "$/r/", "/r")] {
        assert_found(json!({RESOURCE: resource(listed), format!("{OAUTH}{path}"): metadata(own)}), None).await;
    }
}

#[tokio::test]
async fn metadata_of_another_issuer_is_refused() {
    for own in ["$", "$/other", "$/r/sub", "$/{tenantid}", "https://other.example/r"] {
        let refusal = discover(json!({RESOURCE: resource("$/r"), format!("{OAUTH}/r"): metadata(own)}), None).await;
        assert!(refusal.unwrap_err().contains("names another issuer"), "{own}");
    }
}

#[tokio::test]
async fn an_issuers_metadata_is_found_wherever_servers_keep_it() {
    for path in [
        "/.well-known/openid-configuration/r",
        "/r/.well-known/openid-configuration",
        "/r/.well-known/oauth-authorization-server",
        OAUTH,
    ] {
        for at_first_place in [json!(404), json!(502), json!({"message": "hello"}), metadata("$")] {
            let answers =
                json!({RESOURCE: resource("$/r"), format!("{OAUTH}/r"): at_first_place, path: metadata("$/r")});
            assert_found(answers, None).await;
        }
    }
}

#[tokio::test]
async fn a_servers_metadata_is_found_wherever_servers_keep_it() {
    for (answers, named_location) in [
        (json!({format!("{RESOURCE}?team=1"): resource("$/r")}), None),
        (json!({"/.well-known/oauth-protected-resource": resource("$/r"), RESOURCE: {"status": "ok"}}), None),
        (json!({RESOURCE: "/moved", "/moved": resource("$/r")}), None),
        (json!({"/about": resource("$/r")}), Some("/about")),
        (json!({RESOURCE: resource("$/r")}), Some("/missing")),
        (json!({RESOURCE: resource("$/r")}), Some("urn:no-url")),
    ] {
        assert_found(merged(answers, json!({format!("{OAUTH}/r"): metadata("$/r")})), named_location).await;
    }
}

#[tokio::test]
async fn a_server_that_names_no_issuer_is_its_own() {
    for (described, named_location) in [
        (json!({"resource": "$/mcp"}), None),
        (json!({"resource": "$/mcp", "authorization_servers": []}), None),
        (json!(500), None),
        (json!(404), Some("/missing")),
    ] {
        assert_found(json!({RESOURCE: described, OAUTH: metadata("$")}), named_location).await;
    }
}

#[tokio::test]
async fn endpoints_are_not_guessed_for_a_server_that_may_have_metadata() {
    for (described, named_location, cause) in [
        (json!(404), Some("/missing"), "cannot be read"),
        (json!(RESOURCE), Some(RESOURCE), "cannot be read"),
        (json!(503), None, "503"),
        (json!({"resource": "$/mcp"}), None, "names no authorization server"),
    ] {
        let refusal = discover(json!({RESOURCE: described}), named_location).await.unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_redirect_to_another_origin_is_not_followed() {
    let other = Served::start(Router::new()).await;
    let refusal = discover(json!({RESOURCE: resource("$"), OAUTH: other.url(OAUTH)}), None).await.unwrap_err();
    assert!(refusal.contains("has no OAuth metadata") && other.connections() == 0, "{refusal}");
}

#[tokio::test]
async fn an_odd_member_that_is_not_needed_does_no_harm() {
    for odd in [Value::Null, json!(""), json!("/relative"), json!([null]), json!({}), json!(0)] {
        let unneeded = "registration_endpoint revocation_endpoint jwks_uri scopes_supported grant_types_supported \
            token_endpoint_auth_methods_supported client_id_metadata_document_supported \
            authorization_response_iss_parameter_supported";
        let members: Value = unneeded.split(' ').map(|name| (name, odd.clone())).collect();
        let answers = json!({RESOURCE: merged(resource("$"), members.clone()), OAUTH: merged(metadata("$"), members)});
        assert_found(answers, None).await;
    }
}

#[tokio::test]
async fn a_single_text_is_a_list_of_one() {
    let described = json!({"resource": "$/mcp", "authorization_servers": "$", "scopes_supported": "read write"});
    let own = merged(metadata("$"), json!({"code_challenge_methods_supported": "S256"}));
    assert!(discover(json!({RESOURCE: described, OAUTH: own}), None).await.unwrap().contains("scope=read+write"));
}

fn params(login: &str) -> Vec<(String, String)> {
    Url::parse(&login.replace('$', "http://site")).unwrap().query_pairs().into_owned().collect()
}

#[tokio::test]
async fn the_resource_is_sent_as_the_server_spells_it() {
    for (written, path) in [("$", ""), ("$/", "/"), ("$/mcp/", "/mcp/"), ("$/%6Dcp", "/%6Dcp"), ("", "/mcp")] {
        let answers = json!({RESOURCE: merged(resource("$"), json!({"resource": written})), OAUTH: metadata("$")});
        let sent: HashMap<_, _> = params(&discover(answers, None).await.unwrap()).into_iter().collect();
        let origin = Url::parse(&sent["resource"]).unwrap().origin().ascii_serialization();
        assert_eq!(sent["resource"], format!("{origin}{path}"));
    }
}

#[tokio::test]
async fn metadata_of_another_resource_is_refused() {
    for written in ["$/sse", "$/mcp/more", "https://other.example/mcp", "api://an-application"] {
        let answers = json!({RESOURCE: merged(resource("$"), json!({"resource": written})), OAUTH: metadata("$")});
        assert!(discover(answers, None).await.unwrap_err().contains("another resource"), "{written}");
    }
}

#[tokio::test]
async fn an_endpoints_own_query_is_kept_without_repeating_a_parameter() {
    let own = json!({"authorization_endpoint": "$/sign-in?policy=p&prompt=login&response_type=token",
        "scopes_supported": ["offline_access"]});
    let described = merged(resource("$"), json!({"scopes_supported": ["read"]}));
    let answers = json!({RESOURCE: described, OAUTH: merged(metadata("$"), own)});
    let mut sent = params(&discover(answers, None).await.unwrap());
    sent.retain(|(name, _)| ["policy", "prompt", "response_type"].contains(&name.as_str()));
    assert_eq!(json!(sent), json!([["policy", "p"], ["prompt", "login"], ["response_type", "code"]]));
}

/// The specification forbids any normalization of `iss`.
#[tokio::test]
async fn iss_has_to_be_spelt_as_the_issuers_own_metadata_spells_it() {
    let (app, authority, _server) = setup().await;
    let issuer = authority.describe("")["authorization_servers"][0].take();
    authority.ledger().metadata.insert("issuer".into(), format!("{}/", text(&issuer)).into());
    let returned = Browser::signed_in_as("alices").open(&app.user("alice").authorize("s").await).await;
    assert!(returned.query()["error_description"].contains("`iss`"));
}
