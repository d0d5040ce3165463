//! The recipes of `docs/logins.md`, against stand-ins for their vendors.

use toolway_tests::fixture::{
    authority::CLIENT_SECRET,
    login_vendors::{CLIENT_ID, Vendor, VendorLogin},
};

use super::*;

const MANUAL: &str = include_str!("../../../docs/logins.md");
const ALL: [Vendor; 5] = [Vendor::Google, Vendor::Entra, Vendor::Cognito, Vendor::Okta, Vendor::Atlassian];

/// The first server in the vendor's section of the manual, with the stand-in's hosts and client.
fn recipe(vendor: Vendor, stand_in: &VendorLogin) -> Value {
    let section = MANUAL.split_once(&format!("## {vendor:?}\n")).unwrap().1;
    let block = section.split_once("```json\n").unwrap().1.split_once("```").unwrap().0;
    let mut server: Value = serde_json::from_str(block).unwrap();
    server["url"] = stand_in.server.url().into();
    for (name, value) in server["auth"].as_object_mut().unwrap() {
        match name.as_str() {
            "client_id" => *value = CLIENT_ID.into(),
            "client_secret" => *value = CLIENT_SECRET.into(),
            _ if name.ends_with("_endpoint") => *value = stand_in.local(text(value)).into(),
            _ => {}
        }
    }
    server
}

/// Adds the vendor's server by its recipe, and gives its name.
async fn add(app: &App, vendor: Vendor) -> (String, VendorLogin) {
    let name = format!("{vendor:?}").to_lowercase();
    let stand_in = VendorLogin::start(vendor).await;
    app.add_server(&name, recipe(vendor, &stand_in)).await;
    (name, stand_in)
}

async fn visit(user: &Api, name: &str, stand_in: &VendorLogin) -> Visit {
    Browser::default().open(&stand_in.local(&user.authorize(name).await)).await
}

async fn sign_in(user: &Api, name: &str, stand_in: &VendorLogin) -> Value {
    user.complete(name, &visit(user, name, stand_in).await.code()).await.ok()
}

#[tokio::test]
async fn each_recipe_gives_a_login_that_outlasts_its_access_token() {
    let app = App::start().await;
    for vendor in ALL {
        let (name, stand_in) = add(&app, vendor).await;
        let alice = app.user("alice");
        sign_in(&alice, &name, &stand_in).await;
        stand_in.expire_access_tokens();
        assert_eq!(alice.call(&format!("{name}.whoami"), "").await.said(), "signed in", "{vendor:?}");
    }
}

/// Google gives a refresh token again only with its consent page. Entra refuses the scopes that it has granted.
#[tokio::test]
async fn a_second_login_is_refreshable_too() {
    let app = App::start().await;
    for vendor in ALL {
        let (name, stand_in) = add(&app, vendor).await;
        let alice = app.user("alice");
        sign_in(&alice, &name, &stand_in).await;
        assert_eq!(sign_in(&alice, &name, &stand_in).await["refreshable"], true, "{vendor:?}");
    }
}

#[tokio::test]
async fn a_deleted_login_is_revoked_where_the_recipe_says_so() {
    let app = App::start().await;
    for vendor in [Vendor::Google, Vendor::Cognito, Vendor::Okta] {
        let (name, stand_in) = add(&app, vendor).await;
        let alice = app.user("alice");
        sign_in(&alice, &name, &stand_in).await;
        assert_eq!(stand_in.live_tokens(), 2);
        alice.delete(&format!("/v1/servers/{name}/credential")).await.expect(204);
        until("the tokens are revoked", async || stand_in.live_tokens() == 0).await;
    }
}

#[tokio::test]
async fn google_needs_only_a_client() {
    let app = App::start().await;
    let google = VendorLogin::start(Vendor::Google).await;
    let auth = json!({"type": "oauth", "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET});
    app.add_server("s", json!({"url": google.server.url(), "auth": auth})).await;
    assert_eq!(sign_in(&app, "s", &google).await["refreshable"], true);
}

#[tokio::test]
async fn without_its_recipe_a_vendor_fails_with_the_setting_to_add() {
    let app = App::start().await;
    for (vendor, cause, setting) in [
        (Vendor::Entra, "{tenantid}", "`auth.token_endpoint`"),
        (Vendor::Cognito, "PKCE", "`auth.token_endpoint`"),
        (Vendor::Atlassian, "another issuer", "`auth.token_endpoint`"),
        (Vendor::Okta, "Invalid session", "`client_id`"),
    ] {
        let stand_in = VendorLogin::start(vendor).await;
        let auth = json!({"type": "oauth", "client_id": (vendor != Vendor::Okta).then_some(CLIENT_ID)});
        let path = format!("/v1/servers/{vendor:?}").to_lowercase();
        app.put(&path, json!({"url": stand_in.server.url(), "auth": auth})).await.expect(201);
        let refused = app.post(&format!("{path}/authorize"), "").await.problem(502, "upstream_error", cause);
        assert!(text(&refused["detail"]).contains(setting), "{refused}");
    }
}

#[tokio::test]
async fn entra_needs_each_parameter_that_its_recipe_leaves_out() {
    let app = App::start().await;
    let entra = VendorLogin::start(Vendor::Entra).await;
    for (param, error) in [("resource", "invalid_target"), ("prompt", "consent_required")] {
        let mut server = recipe(Vendor::Entra, &entra);
        server["auth"]["authorization_params"].as_object_mut().unwrap().remove(param).unwrap();
        app.add_server(param, server).await;
        assert_eq!(visit(&app.user("alice"), param, &entra).await.query()["error"], error);
    }
}
