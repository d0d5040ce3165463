use toolway_tests::fixture::real;

use crate::support::*;

#[tokio::test]
async fn a_key_never_has_more_than_its_maker() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let limits =
        json!({"scopes": ["call", "manage"], "allowed_tools": ["demo.now"], "expires_at": "2999-01-01T00:00:00Z"});
    let maker = app.new_key(limits).await;
    maker.post("/v1/keys", json!({"scopes": ["run"]})).await.problem(403, "forbidden", "`run`");
    maker.post("/v1/keys", json!({"expires_at": "3000-01-01T00:00:00Z"})).await.problem(403, "forbidden", "outlive");
    let made = maker.post("/v1/keys", json!({"allowed_tools": ["*"]})).await.expect(201);
    assert_eq!((&made["scopes"], &made["expires_at"]), (&json!(["call", "manage"]), &json!("2999-01-01T00:00:00Z")));
    assert_eq!(app.with_token(text(&made["secret"])).column("/v1/tools", "name").await, ["now"]);
    assert!(non_empty(app.column("/v1/keys", "secret").await).all(|secret| secret.is_null()));
}

#[tokio::test]
async fn a_key_that_is_bound_to_a_user_is_that_user() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.post("/v1/keys", json!({"user": "u", "scopes": ["manage"]})).await.problem(400, "invalid_request", "manage");
    let user = "auth0|O'Zoë; DROP TABLE calls";
    let key = app.new_key(json!({"user": user})).await;
    assert_eq!(app.column("/v1/keys", "scopes").await[0], json!(["call", "run"]));
    key.call("demo.now", "").await.ok();
    key.user(user).call("demo.now", "").await.ok();
    app.call("demo.now", "").await.ok();
    assert_eq!(key.column("/v1/calls", "user").await, [user, user]);
}

#[tokio::test]
async fn a_key_stops_when_it_expires() {
    let app = App::start().await;
    app.post("/v1/keys", json!({"expires_at": "2020-01-01T00:00:00Z"})).await.problem(400, "invalid_request", "past");
    let key = with_enough_seconds(async |seconds| {
        let soon =
            sqlx::query_scalar("SELECT to_json(now() + make_interval(secs => $1)) #>> '{}'").bind(seconds as f64);
        let soon: String = soon.fetch_one(&mut app.database.superuser().await).await.unwrap();
        let made = app.post("/v1/keys", json!({"expires_at": soon})).await;
        let key = app.with_token(made.expect(made.status)["secret"].as_str()?);
        (key.get("/v1/tools").await.status == 200).then_some(key)
    })
    .await;
    until("the key expires", async || key.get("/v1/tools").await.status != 200).await;
    key.get("/v1/tools").await.problem(401, "unauthenticated", "expired");
}

#[tokio::test]
async fn what_a_keys_patterns_and_a_servers_settings_leave_out_does_not_exist() {
    let app = App::start().await;
    let server = real::serve_http().await;
    for name in ["a", "b", "c"] {
        app.add_server(name, json!({"url": server.url("/mcp"), "disabled_tools": ["st*"]})).await;
    }
    app.call("c.add", json!({"a": 1, "b": 1})).await.ok();
    let key = app.new_key(json!({"allowed_tools": ["a.*", "b.e*", "!*.fail"]})).await;
    assert_eq!(key.column("/v1/tools", "alias").await, ["a__add", "a__echo", "b__echo"]);
    for hidden in ["a.fail", "a.steps", "b.add", "c.add"] {
        assert_eq!(key.call(hidden, "").await.problem(404, "not_found", "")["dispatched"], false);
        key.get(&format!("/v1/servers/{}", hidden.replace('.', "/tools/"))).await.problem(404, "not_found", "");
    }
    assert_eq!(
        (key.column("/v1/resources", "server").await, key.column("/v1/prompts", "server").await),
        (vec![json!("a")], vec![json!("a")])
    );
    key.get("/v1/servers/b/resources/read?uri=note://pixel").await.problem(404, "not_found", "`b.*`");
    assert_eq!(key.column("/v1/calls", "id").await, [""; 0]);
    app.post("/v1/keys", json!({"allowed_tools": ["a"]})).await.problem(400, "invalid_request", "`a.*`");
}
