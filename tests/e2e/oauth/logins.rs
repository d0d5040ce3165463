use super::*;

#[tokio::test]
async fn a_login_uses_the_advertised_urls_and_can_pass_through_any_node() {
    let (app, authority, server) = setup().await;
    let alice = app.user("alice");
    let other = app.another_node().await;
    let returned = Browser::signed_in_as("account-1").open(&alice.at(&other.url).authorize("s").await).await;
    assert!(returned.url.as_str().starts_with(&format!("{APPLICATION}?server=s&code=")));
    assert_eq!(returned.reply.header("referrer-policy"), Some("no-referrer"));
    alice.call("s.whoami", "").await.expect(424);

    let credential = alice.complete("s", &returned.code()).await.ok();
    assert_eq!(pick(&credential, "user state scopes refreshable"), json!(["alice", "connected", ["read"], true]));
    assert_eq!([whoami(&alice).await, whoami(&alice.at(&other.url)).await], ["account-1"; 2]);
    alice.complete("s", &returned.code()).await.problem(404, "not_found", "has been used");
    let login = authority.ledger().logins[0].clone();
    assert_eq!([&login["resource"], &login["code_challenge_method"]], [&server.url(), "S256"]);
}

#[tokio::test]
async fn the_link_of_a_424_leads_to_a_page_that_shows_the_code() {
    let (app, _authority, _server) = setup().await;
    let alice = app.user("alice");
    let mut browser = Browser::signed_in_as("alices");
    let link = alice.call("s.whoami", "").await.problem(424, "authorization_required", "authorization_url");
    let link = text(&link["authorization_url"]);
    let page = browser.open(&format!("{link}&utm_source=mail")).await;
    assert!(
        page.reply.text().contains(&page.code())
            && page.reply.header("content-type").unwrap().starts_with("text/plain")
    );
    alice.complete("s", &format!(" {}\n", page.code())).await.ok();
    assert_eq!(whoami(&alice).await, "alices");
    assert!(alice.get("/v1/tools").await.ok()["errors"].as_array().unwrap().is_empty());

    app.node.tenant("rival").await;
    for damaged in [&link[..link.len() - 4], &link.replace("=acme.", "=rival.")] {
        browser.open(damaged).await.reply.problem(400, "invalid_request", "expired or is damaged");
    }
}

#[tokio::test]
async fn whoever_forwards_a_link_gains_nothing_and_plants_nothing() {
    let (app, _authority, server) = setup().await;
    let rival = app.node.tenant("rival").await;
    rival.add_server("s", json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}})).await;
    let a = app.user("a");
    let b = app.user("b");
    // The code goes to the browser that signed in, whose application completes as its own user.
    let code = Browser::signed_in_as("account-of-b").open(&a.authorize("s").await).await.code();
    for completer in [&b, &app.api, &rival.user("a")] {
        completer.complete("s", &code).await.problem(404, "not_found", "that this user began");
    }
    for user in [&a, &b] {
        user.call("s.whoami", "").await.expect(424);
    }
    assert_eq!(app.column("/v1/credentials", "id").await, [""; 0]);
}

#[tokio::test]
async fn a_code_goes_only_to_a_return_url_that_the_operator_has_listed() {
    let (app, _authority, _server) = setup().await;
    app.change_tenant(json!({"return_urls": ["https://app.example/done", "myapp://done"]})).await;
    let alice = app.user("alice");
    let mut browser = Browser::signed_in_as("alices");
    let authorize = async |url: Value| alice.post("/v1/servers/s/authorize", json!({"return_url": url})).await;
    for (wish, start) in [
        (Value::Null, "https://app.example/done?server=s&code="),
        (json!("https://app.example/done?chat=7&code=planted"), "https://app.example/done?chat=7&server=s&code="),
        (json!("myapp://done"), "myapp://done?server=s&code="),
    ] {
        let returned = browser.open(text(&authorize(wish).await.ok()["authorization_url"])).await;
        assert!(returned.url.as_str().starts_with(start), "{}", returned.url);
    }
    let link = alice.call("s.whoami", "").await.expect(424)["authorization_url"].take();
    for foreign in [
        "https://evil.example/done",
        "https://app.example/done/../other",
        "https://app.example.evil.example/done",
        "https://app.example@evil.example/done",
        "http://localhost.evil.example/",
        "javascript:alert(1)",
    ] {
        authorize(foreign.into()).await.problem(400, "invalid_request", "return_urls");
        browser.open(&format!("{}&return_url={foreign}", text(&link))).await.reply.expect(400);
    }
}

#[tokio::test]
async fn a_refusal_a_mix_up_or_a_replay_at_the_callback_stores_nothing() {
    let (app, authority, _server) = setup().await;
    let alice = app.user("alice");
    let declined = Browser::default().open(&alice.authorize("s").await).await.query();
    assert_eq!((declined["error"].as_str(), declined.get("code")), ("access_denied", None));

    for issuer in ["&iss=https://evil.example", ""] {
        let state = reqwest::Url::parse(&alice.authorize("s").await).unwrap();
        let state = state.query_pairs().find(|(name, _)| name == "state").unwrap().1;
        let callback = format!("{}/oauth/callback?state={state}&code=stolen{issuer}", app.node.url);
        assert!(Browser::default().open(&callback).await.query()["error_description"].contains("`iss`"));
        Browser::default().open(&callback).await.reply.problem(400, "invalid_request", "has been used");
    }
    assert!(authority.ledger().token_requests.is_empty());

    let page = alice.authorize("s").await;
    let mut browser = Browser::signed_in_as("alices");
    let code = browser.open(&alice.authorize("s").await).await.code();
    app.database.execute("UPDATE logins SET expires_at = now()").await;
    browser.open(&page).await.reply.problem(400, "invalid_request", "expired");
    alice.complete("s", &code).await.problem(404, "not_found", "expired");
}

#[tokio::test]
async fn a_tool_that_needs_another_scope_asks_for_it_beside_the_earlier_ones() {
    let (app, authority, _server) = setup().await;
    let alice = app.user("alice");
    alice.connect("s", "alices").await;
    let refused = alice.call("s.admin", "").await.problem(424, "authorization_required", "the scope `admin`");
    assert_eq!((&refused["dispatched"], whoami(&alice).await), (&json!(false), "alices".into()));
    follow_link(&alice, &refused, "alices").await;
    assert_eq!(authority.ledger().logins[1]["scope"], "read admin");
    assert_eq!(alice.call("s.admin", "").await.said(), "alices");
}

#[tokio::test]
async fn metadata_that_cannot_be_trusted_is_refused_by_name() {
    let (app, authority, _server) = setup().await;
    for (member, value, cause) in [
        ("issuer", json!("https://evil.example"), "another issuer"),
        ("code_challenge_methods_supported", json!(["plain"]), "PKCE"),
        ("authorization_endpoint", json!("javascript:alert(1)"), "not an HTTPS URL"),
    ] {
        authority.ledger().metadata = [(member.to_owned(), value)].into_iter().collect();
        app.user("alice").post("/v1/servers/s/authorize", "").await.problem(502, "upstream_error", cause);
    }
}

#[tokio::test]
async fn the_tenants_own_login_serves_all_of_its_users() {
    let (app, _authority, _server) = setup().await;
    app.patch("/v1/servers/s", json!({"auth": {"per_user": false}})).await.ok();
    // With a link, a user could have their own account taken for the tenant's.
    let refused = app.user("alice").call("s.whoami", "").await.problem(424, "authorization_required", "the tenant's");
    assert!(
        refused["authorization_url"].is_null()
            && app.call("s.whoami", "").await.expect(424)["authorization_url"].is_string()
    );
    app.user("alice").post("/v1/servers/s/authorize", "").await.problem(400, "invalid_request", "per_user");
    app.connect("s", "the-companys").await;
    assert_eq!(whoami(&app.user("alice")).await, "the-companys");
}

#[tokio::test]
async fn a_token_is_not_sent_to_another_path_than_it_was_issued_for() {
    let (app, _authority, server) = setup().await;
    app.user("alice").connect("s", "alices").await;
    app.patch("/v1/servers/s", json!({"url": server.served.url("/other/mcp")})).await.ok();
    app.user("alice").call("s.whoami", "").await.problem(424, "authorization_required", "another path");
    assert!(non_empty(server.seen("server/discover")).all(|seen| seen.target == "/mcp"));
}
