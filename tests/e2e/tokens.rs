//! Minted tokens, and the browsers that hold them.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use toolway_tests::fixture::model::{Model, say};

use crate::support::*;

/// The token with one of its first two parts changed, and its signature as it was.
fn tampered(token: &str, place: usize, change: Value) -> String {
    let mut parts: Vec<_> = token.split('.').map(str::to_owned).collect();
    let part = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(&parts[place]).unwrap()).unwrap();
    parts[place] = URL_SAFE_NO_PAD.encode(merged(part, change).to_string());
    parts.join(".")
}

#[tokio::test]
async fn a_users_token_acts_as_that_user_on_any_node_and_manages_nothing() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.user("bob").call("demo.now", "").await.ok();
    let other = app.another_node().await;
    let alice = app.new_token(json!({"user": "auth0|Zoë"})).await.at(&other.url);
    alice.call("demo.now", "").await.ok();
    assert_eq!(alice.column("/v1/calls", "user").await, ["auth0|Zoë"]);
    alice.user("bob").get("/v1/calls").await.problem(403, "forbidden", "bound to a user");
    alice.with("Toolway-Tenant", "rival").get("/v1/calls").await.problem(403, "forbidden", "another tenant");
    for path in ["/v1/tokens", "/v1/keys"] {
        alice.post(path, "").await.problem(403, "forbidden", "manage");
    }
    alice.get("/v1/tenants").await.problem(403, "forbidden", "operator");
}

#[tokio::test]
async fn a_token_never_has_more_than_its_maker() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let rights = json!({"scopes": ["call", "run", "manage"], "allowed_tools": ["s.echo", "s.count"], "allowed_models": ["p/small"]});
    let maker = app.new_key(rights).await;
    let token = maker.new_token(json!({"allowed_tools": ["*", "!s.count"], "allowed_models": ["*"]})).await;
    // A key or a token that is made with a token keeps the restrictions of both.
    for holder in [token.new_token(json!({})).await, token.new_key(json!({})).await, token] {
        assert_eq!(holder.column("/v1/tools", "name").await, ["echo"]);
        holder.call("s.count", "").await.problem(404, "not_found", "count");
        assert_eq!(holder.column("/v1/models", "id").await, ["p/small"]);
        holder.post("/v1/runs", json!({"model": "p/big", "input": "Hi."})).await.problem(
            403,
            "forbidden",
            "allowed_models",
        );
        holder.post("/v1/runs", json!({"model": "p/small", "input": "Hi."})).await.ok();
        assert_eq!(model.requests().pop().unwrap()["tools"].as_array().unwrap().len(), 1);
    }
    maker.post("/v1/tokens", json!({"scopes": ["approve"]})).await.problem(403, "forbidden", "approve");
    for (wish, cause) in [
        (json!({"user": "alice", "scopes": ["manage"]}), "manage"),
        (json!({"ttl_seconds": 0}), "ttl_seconds"),
        (json!({"ttl_seconds": 86_401}), "ttl_seconds"),
        (json!({"allowed_tools": (0..200).map(|it| format!("s.{it:0100}")).collect::<Value>()}), "16 KiB"),
    ] {
        maker.post("/v1/tokens", wish).await.problem(400, "invalid_request", cause);
    }
    let operators = app.operator().new_token(json!({})).await;
    operators.put("/v1/servers/c", stdio::command(json!({}))).await.problem(403, "forbidden", "operator");
}

#[tokio::test]
async fn a_restricted_token_sees_only_the_runs_made_under_its_own_restrictions() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let request = json!({"model": "p/m", "input": "Hi."});
    let narrow = json!({"user": "alice", "allowed_tools": ["s.*"]});
    app.user("alice").post("/v1/runs", &request).await.ok();
    let own = app.new_token(narrow.clone()).await.post("/v1/runs", &request).await.ok();
    // A run stays visible after the token that started it is replaced.
    assert_eq!(app.new_token(narrow).await.column("/v1/runs", "id").await, [own["id"].clone()]);
    assert_eq!(app.new_token(json!({"user": "alice"})).await.column("/v1/runs", "id").await.len(), 2);
}

#[tokio::test]
async fn a_forged_expired_or_foreign_token_gets_the_same_refusal() {
    let app = App::start().await;
    let rival = app.node.tenant("rival").await;
    let elsewhere = App::start().await;
    let rivals_key = rival.column("/v1/keys", "id").await.remove(0);
    let good = app.new_token(json!({"user": "alice"})).await;
    let brief = app.new_token(json!({"ttl_seconds": 2})).await;
    good.get("/v1/calls").await.ok();
    until("the token expires", async || brief.get("/v1/calls").await.status != 200).await;
    let token = good.token();
    let unsigned = tampered(good.token(), 0, json!({"alg": "none"}));
    for bad in [
        brief.token(),
        elsewhere.new_token(json!({})).await.token(),
        elsewhere.operator().new_token(json!({})).await.token(),
        &tampered(token, 1, json!({"sub": "bob"})),
        &tampered(token, 1, json!({"exp": 99_999_999_999_u64})),
        &tampered(token, 0, json!({"kid": format!("rival/{}", text(&rivals_key))})),
        &tampered(token, 0, json!({"kid": "acme/operator"})),
        &tampered(token, 0, json!({"kid": "nobody/operator"})),
        &tampered(token, 0, json!({"kid": "(shared)/operator"})),
        &tampered(token, 0, json!({"kid": "acme/\0"})),
        &tampered(token, 0, json!({"alg": "HS512"})),
        &tampered(token, 0, json!({"alg": "RS256"})),
        &unsigned[..=unsigned.rfind('.').unwrap()],
        &token[..token.len() - 2],
        &"a.".repeat(10_000),
        "tw_unknown",
        "x",
    ] {
        assert_refused(&app.with_token(bad).get("/v1/calls").await);
    }
}

#[tokio::test]
async fn only_pages_of_the_listed_origins_may_call() {
    let app = App::with(&[("TOOLWAY_CORS_ORIGINS", "https://App.example.com/, https://*.customers.example")]).await;
    let preflight = async |node: &Node, origin| {
        let page = Api::new(&node.url).with("Origin", origin).with("Access-Control-Request-Method", "POST");
        page.with("Access-Control-Request-Headers", "authorization,last-event-id").send("OPTIONS", "/v1/runs", "").await
    };
    for origin in ["https://app.example.com", "https://acme.customers.example"] {
        let allowed = preflight(&app.node, origin).await;
        assert_eq!((allowed.status, allowed.header("access-control-allow-origin")), (200, Some(origin)));
        assert_eq!(allowed.header("access-control-allow-headers"), Some("authorization,last-event-id"));
        assert_eq!(allowed.header("access-control-allow-credentials"), None);
        // A page has to be able to read a refusal, in order to fetch a new token.
        let page = app.api.with("Origin", origin);
        for headers in
            [page.with_token("x").get("/v1/calls").await.headers, page.stream("GET", "/v1/events", "").await.headers]
        {
            assert_eq!(headers["access-control-allow-origin"], origin);
            assert_eq!(headers["access-control-expose-headers"], "*");
        }
    }
    for origin in
        ["http://app.example.com", "https://app.example.com.evil.example", "https://evilcustomers.example", "null"]
    {
        assert_eq!(preflight(&app.node, origin).await.header("access-control-allow-origin"), None, "{origin}");
    }
    let closed = Node::start(&app.database.url(), &[]).await;
    assert_eq!(preflight(&closed, "https://app.example.com").await.header("access-control-allow-origin"), None);
}
