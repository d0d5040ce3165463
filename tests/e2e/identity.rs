//! Tokens from a tenant's own identity provider.

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use toolway_tests::fixture::identity::{ISSUER, IdentityProvider, SigningKey, now};

use crate::support::*;

async fn setup(jwt: Value) -> (App, IdentityProvider) {
    let app = App::start().await;
    let provider = IdentityProvider::start().await;
    app.change_tenant(json!({"jwt": merged(provider.trusted_for("acme"), jwt)})).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    (app, provider)
}

#[tokio::test]
async fn a_token_acts_as_its_user_in_the_tenant_of_its_audience() {
    let (app, provider) = setup(json!({})).await;
    let trusting = |audience| json!({"jwt": provider.trusted_for(audience)});
    app.node.operator().put("/v1/tenants/rival", trusting("acme")).await.problem(409, "conflict", "jwt.audience");
    app.node.operator().put("/v1/tenants/rival", trusting("rival")).await.expect(201);
    let users = (0..20).map(|user| app.with_token(&provider.key.sign(json!({"sub": user, "aud": ["other", "acme"]}))));
    for user in join_all(users.map(async |user| (user.call("demo.now", "").await.ok(), user).1)).await {
        assert_eq!(user.column("/v1/calls", "user").await.len(), 1);
    }
    assert_eq!(provider.published().fetches, 1);
    let alice = app.with_token(&provider.key.sign(json!({})));
    alice.get("/v1/servers").await.problem(403, "forbidden", "manage");
    alice.user("bob").get("/v1/calls").await.problem(403, "forbidden", "bound to a user");
    let rivals = app.with_token(&provider.key.sign(json!({"aud": "rival"})));
    rivals.call("demo.now", "").await.problem(404, "not_found", "demo");
}

#[tokio::test]
async fn issuer_audience_algorithm_times_and_signature_are_checked() {
    let (app, provider) = setup(json!({})).await;
    app.node.operator().put("/v1/tenants/rival", json!({"jwt": provider.trusted_for("rival")})).await.expect(201);
    let wrong_claims = [
        json!({"iss": ISSUER.trim_end_matches('/')}),
        json!({"iss": null}),
        json!({"iss": "\0"}),
        json!({"aud": "other"}),
        json!({"aud": null}),
        json!({"aud": ["acme", "rival"]}),
        json!({"exp": now() - 60}),
        json!({"exp": null}),
        json!({"exp": "never"}),
        json!({"nbf": now() + 600}),
        json!({"sub": null}),
        json!({"sub": ""}),
        json!({"sub": "line\nbreak"}),
    ];
    // The public key as a shared secret is the classic confusion of algorithms.
    let confused = [Algorithm::HS256, Algorithm::HS384].map(|algorithm| {
        let mut header = Header::new(algorithm);
        let secret = provider.key.public().to_string();
        header.kid = Some("first".into());
        let claims = json!({"iss": ISSUER, "aud": "acme", "sub": "alice", "exp": now() + 600});
        jsonwebtoken::encode(&header, &claims, &EncodingKey::from_secret(secret.as_bytes()).unwrap()).unwrap()
    });
    let strangers = ["first", "unknown"].map(|id| SigningKey::new(id).sign(json!({})));
    for bad in wrong_claims.map(|claims| provider.key.sign(claims)).iter().chain(&confused).chain(&strangers) {
        assert_refused(&app.with_token(bad).get("/v1/calls").await);
    }
    // Clocks differ a little.
    app.with_token(&provider.key.sign(json!({"nbf": now() + 10}))).get("/v1/calls").await.ok();
}

#[tokio::test]
async fn keys_rotate_and_the_last_ones_serve_while_the_provider_is_down() {
    let (app, provider) = setup(json!({})).await;
    let status = async |key: &SigningKey| app.with_token(&key.sign(json!({}))).get("/v1/calls").await.status;
    assert_eq!(status(&provider.key).await, 200);
    let second = SigningKey::new("second");
    provider.published().keys = vec![second.public()];
    until("the new key is known", async || status(&second).await == 200).await;
    assert_eq!(status(&provider.key).await, 401);

    provider.published().is_down = true;
    let before = provider.published().fetches;
    let mut tries = 0;
    until("an unknown key causes a fetch", async || {
        tries += 1;
        let statuses = join_all([(); 10].map(async |()| status(&SigningKey::new("third")).await)).await;
        statuses == [401; 10] && provider.published().fetches > before
    })
    .await;
    assert!(provider.published().fetches - before <= tries, "a fetch for each request");
    assert_eq!(status(&second).await, 200);
}

#[tokio::test]
async fn a_user_has_the_sum_of_their_groups_rights_as_they_are_now() {
    let rights = json!({
        "*": {"scopes": ["call"], "allowed_tools": ["demo.now"]},
        "maths": {"allowed_tools": ["demo.calculate"]},
        "approvers": {"scopes": ["approve"]},
    });
    let claims =
        json!({"user_claim": "https://example.com/email", "groups_claim": "realm.roles", "group_rights": rights});
    let (app, provider) = setup(claims).await;
    let member = |roles: Value| {
        app.with_token(&provider.key.sign(json!({
            "https://example.com/email": "a@example.com",
            "https://example.com/email_verified": true,
            "realm": {"roles": roles},
        })))
    };
    for roles in [json!([]), json!(["unknown"]), json!("approvers")] {
        assert_eq!(member(roles.clone()).column("/v1/tools", "name").await, ["now"]);
        member(roles).get("/v1/runs").await.problem(403, "forbidden", "run");
    }
    let mathematician = member(json!(["maths"]));
    assert_eq!(mathematician.column("/v1/tools", "name").await, ["calculate", "now"]);
    mathematician.call("demo.now", "").await.ok();
    assert_eq!(app.column("/v1/calls", "user").await, ["a@example.com"]);

    app.change_tenant(json!({"jwt": {"group_rights": {"maths": null}}})).await;
    assert_eq!(mathematician.column("/v1/tools", "name").await, ["now"]);
    let managers = json!({"jwt": {"group_rights": {"*": {"scopes": ["manage"]}}}});
    app.node.operator().patch("/v1/tenants/acme", managers).await.problem(400, "invalid_request", "manage");
    app.change_tenant(json!({"jwt": null})).await;
    assert_refused(&mathematician.get("/v1/tools").await);
}

#[tokio::test]
async fn the_key_set_is_fetched_through_the_egress_guard() {
    let app = App::with(&[("TOOLWAY_EGRESS_ALLOW", "")]).await;
    let provider = IdentityProvider::start().await;
    app.change_tenant(json!({"jwt": provider.trusted_for("acme")})).await;
    assert_refused(&app.with_token(&provider.key.sign(json!({}))).get("/v1/calls").await);
    assert_eq!(provider.published().fetches, 0);
    until("the log names the cause", async || app.node.log().contains("cannot fetch `jwt.jwks_url`")).await;
}

#[tokio::test]
async fn narrower_settings_reach_waiting_calls_and_open_streams() {
    let (app, provider) = setup(json!({})).await;
    app.patch("/v1/servers/demo", json!({"require_approval": ["*"]})).await.ok();
    let alice = app.with_token(&provider.key.sign(json!({})));
    let waiting = alice.call("demo.now", "").await.expect(409);
    let mut events = alice.stream("GET", "/v1/events", "").await;
    app.change_tenant(json!({"jwt": {"group_rights": {"*": {"allowed_tools": ["demo.calculate"]}}}})).await;
    app.answer(&waiting["actions"][0], json!({"approve": true})).await.problem(409, "conflict", "no tool `now`");
    assert_eq!(app.ended(&waiting["call_id"]).await["error"]["dispatched"], false);
    app.change_tenant(json!({"jwt": {"audience": "another"}})).await;
    assert_eq!(events.find("error").await["code"], "unauthenticated");
}

#[tokio::test]
async fn an_address_or_number_names_a_user_only_if_the_token_says_that_it_is_verified() {
    let (app, provider) = setup(json!({})).await;
    let address = "a@example.com";
    let number = "+15550100";
    for (user_claim, claims, is_accepted) in [
        ("email", json!({"email": address, "email_verified": true}), true),
        ("email", json!({"email": address, "email_verified": "true"}), true),
        ("email", json!({"email": address, "xms_edov": true}), true),
        ("email", json!({"email": address, "xms_edov": false}), false),
        ("email", json!({"email": address, "xms_edov": "0", "email_verified": true}), false),
        ("email", json!({"email": address, "email_verified": false}), false),
        ("email", json!({"email": address, "email_verified": "False"}), false),
        ("email", json!({"email": address}), false),
        ("user.email", json!({"user": {"email": address, "email_verified": true}}), true),
        ("user.email", json!({"user": {"email": address, "email_verified": false}}), false),
        ("https://a.example/email", json!({"https://a.example/email": address, "email_verified": true}), true),
        ("https://a.example/email", json!({"https://a.example/email": address}), false),
        ("work_email", json!({"work_email": address, "email": "b@example.com", "email_verified": true}), false),
        ("phone_number", json!({"phone_number": number, "phone_number_verified": true}), true),
        ("phone_number", json!({"phone_number": number, "email_verified": true}), false),
    ] {
        app.change_tenant(json!({"jwt": {"user_claim": user_claim}})).await;
        let reply = app.with_token(&provider.key.sign(claims.clone())).get("/v1/calls").await;
        assert_eq!(reply.status, if is_accepted { 200 } else { 401 }, "{user_claim} in {claims}");
    }
}

#[tokio::test]
async fn a_trusted_user_claim_is_refused_only_where_the_token_says_that_it_is_not_verified() {
    let (app, provider) = setup(json!({"user_claim": "email", "trust_user_claim": true})).await;
    let with = |verified: Value| {
        app.with_token(&provider.key.sign(json!({"email": "a@example.com", "email_verified": verified})))
    };
    with(Value::Null).get("/v1/calls").await.ok();
    assert_refused(&with(false.into()).get("/v1/calls").await);
}

/// The claims that differ from a usual token's, as Cognito, Clerk and Keycloak write them.
fn tokens_without_our_aud() -> [(&'static str, Value); 3] {
    [
        ("client_id", json!({"aud": null, "client_id": "acme", "token_use": "access"})),
        ("azp", json!({"aud": null, "azp": "acme", "sid": "sess_1", "note": "any\0text"})),
        ("azp", json!({"aud": "account", "azp": "acme"})),
    ]
}

#[tokio::test]
async fn a_tenant_can_name_the_claim_that_holds_its_audience() {
    let (app, provider) = setup(json!({})).await;
    for (claim, claims) in tokens_without_our_aud() {
        app.change_tenant(json!({"jwt": {"audience_claim": claim}})).await;
        app.with_token(&provider.key.sign(claims)).call("demo.now", "").await.ok();
    }
}

#[tokio::test]
async fn only_aud_holds_the_audience_by_default() {
    let (app, provider) = setup(json!({})).await;
    for (_, claims) in tokens_without_our_aud() {
        assert_refused(&app.with_token(&provider.key.sign(claims)).get("/v1/calls").await);
    }
}

#[tokio::test]
async fn no_other_claim_stands_in_for_the_named_one() {
    let (app, provider) = setup(json!({"audience_claim": "client_id"})).await;
    for claims in [
        json!({"aud": "acme", "token_use": "id"}),
        json!({"aud": "acme", "client_id": "other"}),
        json!({"aud": "client_id\nacme"}),
        json!({"aud": null, "azp": "acme"}),
        json!({"aud": null, "client_id": "acme", "iss": "https://other.example.com/"}),
    ] {
        assert_refused(&app.with_token(&provider.key.sign(claims)).get("/v1/calls").await);
    }
}

#[tokio::test]
async fn the_named_claim_tells_tenants_of_one_issuer_apart() {
    let (app, provider) = setup(json!({"audience_claim": "client_id"})).await;
    let trusting = |id| json!({"jwt": merged(provider.trusted_for(id), json!({"audience_claim": "client_id"}))});
    app.node.operator().put("/v1/tenants/rival", trusting("acme")).await.problem(409, "conflict", "jwt.audience");
    app.node.operator().put("/v1/tenants/rival", trusting("rival")).await.expect(201);
    let of_client = |id| app.with_token(&provider.key.sign(json!({"aud": null, "client_id": id})));
    of_client("acme").call("demo.now", "").await.ok();
    of_client("rival").call("demo.now", "").await.problem(404, "not_found", "demo");
}

#[tokio::test]
async fn changing_the_named_claim_ends_the_tokens_that_were_accepted_by_it() {
    let (app, provider) = setup(json!({"audience_claim": "azp"})).await;
    let alice = app.with_token(&provider.key.sign(json!({"aud": null, "azp": "acme"})));
    alice.get("/v1/calls").await.ok();
    app.change_tenant(json!({"jwt": {"audience_claim": null}})).await;
    assert_refused(&alice.get("/v1/calls").await);
}
