//! `GET /v1/events`.

use toolway_tests::fixture::scripted::notification;

use crate::support::*;

fn updated(uri: &str) -> Value {
    json!({"method": "notifications/resources/updated", "params": {"uri": uri}})
}

#[tokio::test]
async fn one_stream_hears_every_server_and_follows_a_new_one() {
    let app = App::start().await;
    let mut events = app.stream("GET", "/v1/events", "").await;
    assert_eq!(events.headers["x-accel-buffering"], "no");
    let servers = app.on_every_transport(json!({})).await;
    for _ in &servers {
        events.find("server.connected").await;
    }
    for (server, _) in &servers {
        app.call(
            &format!("{server}.notify"),
            json!({"method": "notifications/tools/list_changed", "params": {"later": 1}}),
        )
        .await
        .ok();
        let expected = json!({"server": server, "method": "notifications/tools/list_changed", "params": {"later": 1}});
        assert_eq!(events.find("notification").await, expected);
    }
}

#[tokio::test]
async fn a_subscription_lasts_as_long_as_its_stream_and_survives_a_lost_connection() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({})).await {
        let mut events =
            app.stream("GET", &format!("/v1/events?server={server}&resource=a://1&resource=a://2"), "").await;
        for uri in ["a://other", "a://2"] {
            app.call(&format!("{server}.notify"), updated(uri)).await.ok();
        }
        assert_eq!(events.find("notification").await["params"]["uri"], "a://2", "{server}");
        if server == "legacy-stdio" {
            app.call("legacy-stdio.crash", "").await.expect(502);
            events.find("server.connected").await;
            assert!(app.methods_seen(server).await.contains(&"resources/subscribe".into()));
            drop(events);
            until("it unsubscribes", async || app.methods_seen(server).await.contains(&"resources/unsubscribe".into()))
                .await;
        }
    }
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.get("/v1/events?server=demo&resource=demo://welcome").await.problem(502, "upstream_error", "subscriptions");
    app.get("/v1/events?resource=a://1").await.problem(400, "invalid_request", "`server`");
}

#[tokio::test]
async fn a_listener_hears_nothing_of_other_users() {
    let app = App::start().await;
    let log = json!({"method": "notifications/message", "params": {"level": "info", "data": "private"}});
    for (server, scope) in [("own", "user"), ("shared", "tenant")] {
        app.operator().add_server(server, merged(stdio::command(json!({})), json!({"session_scope": scope}))).await;
        let mut events = app.user("b").stream("GET", &format!("/v1/events?server={server}"), "").await;
        let notify = format!("{server}.notify");
        events.find("server.connected").await;
        app.user("a").call(&notify, &log).await.ok();
        app.user("a").call(&notify, updated("a://private")).await.ok();
        app.user("b").call(&notify, json!({"method": "notifications/prompts/list_changed"})).await.ok();
        assert_eq!(events.find("notification").await["method"], "notifications/prompts/list_changed", "{server}");
    }
}

#[tokio::test]
async fn a_listener_that_does_not_read_slows_nothing_and_is_told_what_it_missed() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let mut stalled = app.stream("GET", "/v1/events", "").await;
    stalled.find("server.connected").await;
    let line = notification("notifications/message", &json!({"level": "info", "data": "x".repeat(100_000)}));
    for count in 1..=20 {
        (0..25).for_each(|_| drop(server.shared.send(line.clone())));
        until("they have left the server", async || server.shared.is_empty()).await;
        assert_eq!(app.call("s.count", "").await.said(), count.to_string());
    }
    assert!(stalled.find("lagged").await["missed"].as_u64().unwrap() > 0);
}

#[tokio::test]
async fn a_stream_reports_a_server_that_is_down_and_ends_with_its_key() {
    let app = App::start().await;
    let (_port, closed) = refusing_port();
    app.add_server("down", json!({"url": format!("http://{closed}/mcp")})).await;
    let mut events = app.new_key(json!({})).await.stream("GET", "/v1/events", "").await;
    assert_eq!(events.find("server.error").await["code"], "upstream_unavailable");
    app.delete(&format!("/v1/keys/{}", text(&app.column("/v1/keys", "id").await[0]))).await.expect(204);
    let rest = events.rest().await;
    assert_eq!((names(&rest), &rest[0].data["code"]), (vec!["error"], &json!("unauthenticated")));
}
