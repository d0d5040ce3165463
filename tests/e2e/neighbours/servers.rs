//! Servers and providers that fail or hang: their health is known, and they cost only their own entries in a list.

use std::time::Duration;

use axum::{http::StatusCode, response::IntoResponse};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;
use toolway_tests::fixture::model::{Model, say};

use super::*;

async fn await_health(api: &Api, path: &str, status: &str) -> Value {
    let health = async || api.get(path).await.ok()["health"].take();
    until(&format!("the server is {status}"), async || health().await["status"] == status).await;
    health().await
}

async fn health_webhook(api: &Api) -> Receiver {
    let receiver = Receiver::start().await;
    let events = ["server.failing", "server.recovered"];
    api.post("/v1/webhooks", json!({"url": receiver.url(), "events": events})).await.expect(201);
    receiver
}

fn delivered(receiver: &Receiver) -> Vec<Value> {
    let mut bodies: Vec<_> = receiver.accepted().into_iter().map(|seen| seen.json).collect();
    bodies.sort_by_key(|body| body["timestamp"].to_string());
    bodies.iter().map(|body| json!([body["type"], body["data"]["server"], body["data"]["health"]["status"]])).collect()
}

fn fail_calls(server: &Fixture) {
    server.intercept(|seen| {
        seen.is_call().then(|| (StatusCode::INTERNAL_SERVER_ERROR, "alice is unknown").into_response())
    });
}

#[tokio::test]
async fn a_server_that_fails_and_recovers_changes_its_health_with_one_webhook_each() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": MODERN}), json!({})).await;
    let receiver = health_webhook(&app).await;
    let second_node = app.another_node().await;
    let nodes = [app.api.clone(), app.at(&second_node.url)];
    let unknown = json!({"status": "unknown", "since": null, "error": null});
    assert_eq!(app.get("/v1/servers/s").await.ok()["health"], unknown);
    for api in &nodes {
        api.call("s.echo", "").await.ok();
    }
    present(&await_health(&app, "/v1/servers/s", "ok").await["since"]);

    fail_calls(&server);
    for api in &nodes {
        for _ in 0..7 {
            assert_eq!(api.call("s.echo", "").await.status, 502);
        }
    }
    let health = await_health(&app, "/v1/servers/s", "failing").await;
    assert_eq!(health["error"], json!({"code": "upstream_unavailable", "detail": "HTTP 500 Internal Server Error"}));
    assert_eq!(nodes[1].column("/v1/servers", "health").await, [health]);
    assert_eq!(app.node.metric(r#"toolway_servers_failing{owner="tenant"}"#).await, Some(1.0));

    server.intercept(|_| None);
    until("it answers again", async || nodes[1].call("s.echo", "").await.status == 200).await;
    assert_eq!(await_health(&app, "/v1/servers/s", "ok").await["error"], Value::Null);
    until("the other node knows", async || {
        app.node.metric(r#"toolway_servers_failing{owner="tenant"}"#).await == Some(0.0)
    })
    .await;
    app.all_delivered().await;
    assert_eq!(
        delivered(&receiver),
        [json!(["server.failing", "s", "failing"]), json!(["server.recovered", "s", "ok"])]
    );
}

#[tokio::test]
async fn an_unreachable_server_is_failing_until_it_is_pointed_elsewhere() {
    let app = App::start().await;
    let receiver = health_webhook(&app).await;
    let (_held, address) = refusing_port();
    app.add_server("s", json!({"url": format!("http://{address}/mcp")})).await;
    for _ in 0..7 {
        assert_eq!(app.call("s.echo", "").await.status, 502);
    }
    let health = await_health(&app, "/v1/servers/s", "failing").await;
    assert!(text(&health["error"]["detail"]).contains("cannot connect"), "{health}");
    assert_eq!(pick(&app.node.logged("a server is failing").await, "tenant server"), json!(["acme", "s"]));

    // What a GET shows can be sent back, and changes nothing.
    let shown = app.get("/v1/servers/s").await.ok();
    assert_eq!(app.put("/v1/servers/s", &shown).await.ok(), shown);
    let server = Fixture::start(json!({})).await;
    assert_eq!(app.patch("/v1/servers/s", json!({"url": server.url()})).await.ok()["health"]["status"], "unknown");
    let failing = async || app.node.metric(r#"toolway_servers_failing{owner="tenant"}"#).await;
    until("the old address no longer counts", async || failing().await == Some(0.0)).await;
    app.post("/v1/servers/s/check", "").await.ok();
    await_health(&app, "/v1/servers/s", "ok").await;
    app.all_delivered().await;
    assert_eq!(delivered(&receiver).len(), 2);
}

#[tokio::test]
async fn errors_that_are_not_the_servers_fault_leave_it_healthy() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"auth": {"type": "bearer", "per_user": true}})).await;
    let alice = app.user("alice");
    alice.put("/v1/servers/s/credential", json!({"token": "alices-token"})).await.expect(201);
    alice.call("s.echo", "").await.ok();
    for _ in 0..7 {
        assert_eq!(app.user("bob").call("s.echo", "").await.status, 424);
        alice.call("s.refuse", "").await.problem(502, "upstream_error", "");
    }
    server.intercept(|seen| seen.is_call().then(|| StatusCode::UNAUTHORIZED.into_response()));
    for _ in 0..7 {
        assert_eq!(alice.call("s.echo", "").await.status, 424);
    }
    await_health(&app, "/v1/servers/s", "ok").await;
    assert_eq!(app.node.metric(r#"toolway_servers_failing{owner="tenant"}"#).await, Some(0.0));
}

#[tokio::test]
async fn a_shared_servers_health_is_each_tenants_own_and_hides_its_address() {
    let app = App::start().await;
    let quiet = quiet_tenant(&app.node).await;
    let (_held, address) = refusing_port();
    let operator = app.node.operator();
    operator.put("/v1/shared/servers/s", json!({"url": format!("http://{address}/mcp")})).await.expect(201);
    for _ in 0..7 {
        app.call("s.echo", "").await.problem(502, "upstream_unavailable", "cannot connect to its host");
    }

    let health = await_health(&app, "/v1/servers/s", "failing").await;
    assert!(!health.to_string().contains(&address.to_string()), "{health}");
    assert_eq!(quiet.get("/v1/servers/s").await.ok()["health"]["status"], "unknown");
    await_health(&operator, "/v1/shared/servers/s", "failing").await;
    assert_eq!(app.node.metric(r#"toolway_servers_failing{owner="operator"}"#).await, Some(1.0));
}

#[tokio::test]
async fn a_providers_outage_is_counted_apart_from_its_refusals() {
    let app = App::start().await;
    let model = Model::start(|request, number| match number {
        0 => (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "0")], "down").into_response(),
        1 => say("Done.").response(request),
        _ => (StatusCode::UNAUTHORIZED, "wrong key").into_response(),
    })
    .await;
    app.node.operator().put("/v1/shared/providers/p", model.provider()).await.expect(201);
    for status in ["completed", "failed"] {
        let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);
        app.run_reaching(&run, status).await;
    }

    for outcome in ["unavailable", "answered", "refused"] {
        let series = format!(r#"toolway_provider_attempts_total{{outcome="{outcome}",owner="operator"}}"#);
        assert_eq!(app.node.metric(&series).await, Some(1.0), "{outcome}");
    }
}

/// Lists 300 servers, of which the first 150 accept connections and never answer.
async fn assert_hanging_servers_cost_only_their_own_entries(user: Option<&str>) {
    let app = App::start().await;
    let hanging = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let hanging_url = format!("http://{}/mcp", hanging.local_addr().unwrap());
    let add = async |number: usize| {
        let settings = if number < 150 { json!({"url": hanging_url}) } else { json!({"builtin": "demo"}) };
        app.operator().add_server(&format!("s{number:03}"), settings).await;
    };
    stream::iter(0..300).for_each_concurrent(3, add).await;
    let api = user.map_or(app.api.clone(), |user| app.user(user));

    let errors = async || api.get("/v1/tools?limit=1").await.ok()["errors"].as_array().unwrap().len();
    errors().await;
    errors().await;
    assert_eq!(errors().await, 150);

    let tasks = async || app.node.metric("toolway_tasks").await.unwrap();
    let before = tasks().await;
    join_all([(); 20].map(|()| api.request("GET", "/v1/tools").timeout(Duration::from_secs(2)).send())).await;
    until("the lists have left no tasks", async || tasks().await < before + 300.0).await;
}

#[tokio::test]
async fn hanging_servers_cost_a_tenant_only_their_own_entries() {
    assert_hanging_servers_cost_only_their_own_entries(None).await;
}

#[tokio::test]
async fn hanging_servers_cost_a_user_only_their_own_entries() {
    assert_hanging_servers_cost_only_their_own_entries(Some("alice")).await;
}
