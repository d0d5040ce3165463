use super::*;

/// Gives `alice` an access token that has expired. Tokens that are issued afterwards last an hour.
async fn with_expired_token(app: &App, authority: &Authority) -> Api {
    let alice = app.user("alice");
    authority.ledger().lifetime = 1;
    alice.connect("s", "alices").await;
    let expired = "SELECT count(*) FROM credentials WHERE expires_at < now()";
    until("the token expires", async || app.database.number(expired).await == 1).await;
    authority.ledger().lifetime = 3600;
    authority.ledger().revoke_access_tokens();
    alice
}

#[tokio::test]
async fn twenty_calls_on_two_nodes_spend_a_single_use_refresh_token_once() {
    let (mut app, authority, _server) = setup().await;
    let other = app.another_node().await;
    let alice = with_expired_token(&app, &authority).await;
    // Each caller has its own session, and so its own copy of the token.
    let caller = |it: usize| alice.at([&app.node.url, &other.url][it % 2]).with("Toolway-Session", &it.to_string());
    let callers: Vec<_> = (0..20).map(caller).collect();
    // In the first round the gateway knows that the token has expired. In the second, the server refuses open sessions.
    for refreshes in [1, 2] {
        assert_eq!(join_all(callers.iter().map(whoami)).await, ["alices"; 20]);
        assert_eq!(authority.ledger().refreshes(), refreshes);
        authority.ledger().revoke_access_tokens();
    }
    app.restart(Signal::KILL).await;
    assert_eq!(whoami(&app.user("alice")).await, "alices");
}

#[tokio::test]
async fn a_new_token_is_not_used_before_it_is_stored() {
    let (app, authority, server) = setup().await;
    let alice = with_expired_token(&app, &authority).await;
    app.database
        .execute(
            "CREATE SEQUENCE tries; GRANT ALL ON tries TO PUBLIC;
             CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN PERFORM nextval('tries'); RAISE disk_full; END $$;
             CREATE TRIGGER refuse BEFORE UPDATE OF secret ON credentials FOR EACH ROW EXECUTE FUNCTION refuse()",
        )
        .await;
    let has_seen_a_token = || non_empty(server.all_seen()).any(|seen| seen.headers.contains_key("authorization"));
    let mend = async {
        until("the write is tried again", async || app.database.number("SELECT last_value FROM tries").await >= 2)
            .await;
        assert!(!has_seen_a_token());
        app.database.execute("DROP TRIGGER refuse ON credentials").await;
    };
    assert_eq!(tokio::join!(whoami(&alice), mend).0, "alices");
    assert!(has_seen_a_token());
    assert_eq!(authority.ledger().refreshes(), 1);
}

#[tokio::test]
async fn invalid_grant_is_a_424_and_an_event_and_never_an_empty_list() {
    let (app, authority, _server) = setup().await;
    let receiver = app.webhook().await;
    let alice = with_expired_token(&app, &authority).await;
    authority.ledger().failure = Some((400, "invalid_grant"));
    let refused = alice.get("/v1/servers/s/tools").await.problem(424, "authorization_required", "invalid_grant");
    assert!(alice.get("/v1/tools").await.ok()["errors"][0]["authorization_url"].is_string());
    assert_eq!(pick(&receiver.first("credential.failed").await, "server user"), json!(["s", "alice"]));
    assert_eq!(
        (alice.get(CREDENTIAL).await.ok()["state"].take(), authority.ledger().refreshes()),
        (json!("failed"), 1)
    );
    assert_eq!(app.node.logged("an OAuth token could not be refreshed").await["cause"], "invalid_grant");
    authority.ledger().failure = None;
    follow_link(&alice, &refused, "alices").await;
    assert_eq!(whoami(&alice).await, "alices");
}

#[tokio::test]
async fn an_outage_of_the_authorization_server_costs_no_credential() {
    let (app, authority, _server) = setup().await;
    let alice = with_expired_token(&app, &authority).await;
    authority.ledger().failure = Some((503, "invalid_grant"));
    let failed = alice.call("s.whoami", "").await.problem(502, "upstream_unavailable", "503");
    assert_eq!(pick(&failed, "retryable dispatched"), json!([true, false]));
    alice.get("/v1/servers/s/tools").await.expect(502);
    assert_eq!(alice.get(CREDENTIAL).await.ok()["state"], "connected");
    let line = app.node.logged("an OAuth token could not be refreshed").await;
    assert_eq!(pick(&line, "level tenant server"), json!(["WARN", "acme", "s"]));
    assert!(text(&line["cause"]).contains("503"), "{line}");
    authority.ledger().failure = None;
    until("the refresh succeeds", async || alice.call("s.whoami", "").await.status == 200).await;
}

#[tokio::test]
async fn a_token_that_cannot_be_refreshed_asks_for_a_login_when_it_expires() {
    let (app, authority, _server) = setup().await;
    authority.ledger().withholds_refresh_tokens = true;
    let alice = with_expired_token(&app, &authority).await;
    assert_eq!(pick(&alice.get(CREDENTIAL).await.ok(), "state refreshable"), json!(["expired", false]));
    let refused = alice.call("s.whoami", "").await.problem(424, "authorization_required", "expired");
    follow_link(&alice, &refused, "alices").await;
    assert_eq!(whoami(&alice).await, "alices");
}

#[tokio::test]
async fn a_server_that_refuses_every_token_causes_no_loop() {
    let (app, authority, server) = setup().await;
    let alice = app.user("alice");
    alice.connect("s", "alices").await;
    whoami(&alice).await;
    server.intercept(|_| Some(toolway_tests::fixture::http::refusal(401, -32000, "no")));
    assert_eq!(alice.call("s.count", "").await.expect(424)["dispatched"], false);
    assert_eq!((authority.ledger().refreshes(), server.seen("tools/call").len()), (1, 3));
}

#[tokio::test]
async fn a_refresh_whose_node_has_died_is_taken_over() {
    let (app, authority, _server) = setup().await;
    let alice = with_expired_token(&app, &authority).await;
    app.database.execute("UPDATE credentials SET lease_until = now() + interval '1 second'").await;
    assert_eq!(whoami(&alice).await, "alices");
}

#[tokio::test]
async fn a_refusal_that_does_not_blame_the_grant_costs_no_credential() {
    let (app, authority, _server) = setup().await;
    let alice = with_expired_token(&app, &authority).await;
    for failure in
        [(404, "Not Found"), (403, "Forbidden"), (400, "invalid_request"), (200, "incorrect_client_credentials")]
    {
        authority.ledger().failure = Some(failure);
        until("it is tried", async || {
            text(&alice.call("s.whoami", "").await.expect(424)["detail"]).contains(failure.1)
        })
        .await;
    }
    authority.ledger().failure = None;
    until("the refresh succeeds", async || alice.call("s.whoami", "").await.status == 200).await;
}
