//! Saving servers, and where their credentials go.

use crate::support::*;

/// The credential and the query that the server got with a call.
async fn sent(app: &App, server: &Fixture) -> (Option<String>, String) {
    app.call("s.echo", "").await.ok();
    let call = server.seen("tools/call").pop().unwrap();
    let credential = call.headers.get("authorization").or(call.headers.get("x-key"));
    (credential.map(|value| value.to_str().unwrap().to_owned()), call.target)
}

#[tokio::test]
async fn an_identical_put_changes_nothing_and_a_left_out_secret_stays() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let settings = json!({"url": server.url() + "?k=v", "auth": {"type": "bearer", "token": " t0ken\n"}});
    let made = app.put("/v1/servers/s", &settings).await.expect(201);
    assert_eq!((&made["url"], &made["secrets"]), (&json!(server.url()), &json!(["url.query", "auth.token"])));
    let with_secrets = (Some("Bearer t0ken".to_owned()), "/mcp?k=v".to_owned());
    assert_eq!(sent(&app, &server).await, with_secrets);

    until("it is healthy", async || app.get("/v1/servers/s").await.ok()["health"]["status"] == "ok").await;
    let made = merged(made, json!({"health": app.get("/v1/servers/s").await.ok()["health"]}));

    assert_eq!(app.put("/v1/servers/s", &settings).await.ok(), made);
    assert_eq!(app.put("/v1/servers/s", &made).await.ok(), made);
    assert_eq!((sent(&app, &server).await, server.seen("initialize").len()), (with_secrets.clone(), 1));

    app.patch("/v1/servers/s", json!({"url": server.url(), "timeout_seconds": 5})).await.ok();
    assert_eq!((sent(&app, &server).await, server.seen("initialize").len()), (with_secrets, 2));
    app.patch(
        "/v1/servers/s",
        json!({"url": server.url() + "?", "auth": {"type": "headers", "headers": {"X-Key": "k"}}}),
    )
    .await
    .ok();
    assert_eq!(sent(&app, &server).await, (Some("k".into()), "/mcp".into()));
    app.patch("/v1/servers/s", json!({"auth": null})).await.ok();
    assert_eq!(sent(&app, &server).await.0, None);
}

#[tokio::test]
async fn a_key_in_a_urls_path_is_write_only() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let shown = server.served.url("/s/[redacted]/mcp");
    let whole = json!({"url": shown.replace("[redacted]", "NGY3a2Vd8x1QpZ0mT5rW9sLc")});
    let made = app.put("/v1/servers/s", &whole).await.expect(201);
    assert_eq!((&made["url"], &made["secrets"]), (&json!(shown), &json!(["url.path"])));

    // Only an edit that changes nothing keeps the revision, so the key is still stored after each of these.
    assert_eq!(app.put("/v1/servers/s", &made).await.ok(), made);
    assert_eq!(app.patch("/v1/servers/s", json!({"url": shown})).await.ok(), made);
    for url in ["http://127.0.0.1:1/s/[redacted]/mcp".to_owned(), server.served.url("/[redacted]/mcp")] {
        app.patch("/v1/servers/s", json!({"url": url})).await.problem(400, "invalid_request", "the whole URL");
    }
    assert_eq!(app.put("/v1/servers/s", &whole).await.ok(), made);
    assert_eq!(app.post("/v1/webhooks", &whole).await.expect(201)["url"], shown);

    let plain = server.served.url("/my-long-server-name-v2/0b9c1d2e-3f40-4a5b-8c6d-7e8f90a1b2c3/mcp");
    assert_eq!(app.put("/v1/servers/s", json!({"url": plain})).await.ok()["url"], plain);
}

#[tokio::test]
async fn a_credential_does_not_follow_its_server_to_another_origin() {
    let app = App::start().await;
    let old = Fixture::start(json!({})).await;
    let new = Fixture::start(json!({})).await;
    for method in ["PUT", "PATCH"] {
        app.put("/v1/servers/s", json!({"url": old.url() + "?k=v", "auth": {"type": "bearer", "token": "t"}})).await;
        let moved = app.send(method, "/v1/servers/s", json!({"url": new.url(), "auth": {"type": "bearer"}})).await.ok();
        assert_eq!(moved["secrets"], json!([]));
        app.call("s.echo", "").await.problem(424, "authorization_required", "auth.token");
    }
    assert!(new.seen("initialize").is_empty() && new.seen("server/discover").is_empty());
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_by_name() {
    let app = App::start().await;
    let url = |more| merged(json!({"url": "http://127.0.0.1/mcp"}), more);
    for (settings, cause) in [
        (json!({}), "exactly one"),
        (url(json!({"builtin": "demo"})), "exactly one"),
        (json!({"url": "example.com/mcp"}), "`url` is not a URL"),
        (json!({"url": "file:///etc/passwd"}), "http://"),
        (json!({"url": "http://u:p@127.0.0.1/"}), "password"),
        (json!({"builtin": "nope"}), "demo"),
        (json!({"template": "nope"}), "/v1/templates"),
        (url(json!({"args": []})), "`args` goes only with `command`"),
        (url(json!({"transport": "websocket"})), "streamable_http"),
        (url(json!({"timeout_seconds": 0})), "timeout_seconds"),
        (url(json!({"protocol_version": "1.0"})), "2025-06-18"),
        (url(json!({"auth": {"type": "bearer", "token": "a\r\nX-Evil: 1"}})), "auth.token"),
        (url(json!({"auth": {"type": "bearer", "token": "a\u{a0}b"}})), "no-break space"),
        (url(json!({"auth": {"type": "headers", "headers": {"Mcp-Session-Id": "1"}}})), "mcp-session-id"),
        (url(json!({"require_approval": ["!get_*"]})), "require_approval"),
        (url(json!({"metadata": {"a": "x".repeat(20_000)}})), "16 KiB"),
    ] {
        app.put("/v1/servers/s", settings).await.problem(400, "invalid_request", cause);
    }
    assert_eq!(app.column("/v1/servers", "name").await, [""; 0]);
}

#[tokio::test]
async fn a_disabled_server_is_kept_but_not_used() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo", "disabled": true})).await;
    app.call("demo.now", "").await.problem(404, "not_found", "disabled");
    assert_eq!(app.column("/v1/tools", "name").await, [""; 0]);
    app.patch("/v1/servers/demo", json!({"disabled": false})).await.ok();
    let divided = app.call("demo.calculate", json!({"operation": "divide", "x": 1, "y": 0})).await;
    assert_eq!((divided.said().as_str(), &divided.ok()["isError"]), ("cannot divide by zero", &json!(true)));
    app.delete("/v1/servers/demo").await.expect(204);
    app.delete("/v1/servers/demo").await.problem(404, "not_found", "demo");
}
