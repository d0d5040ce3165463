//! A failed `check` names the stage that failed, and how to fix it.

use axum::response::{Html, IntoResponse};

use crate::support::*;

#[tokio::test]
async fn each_mistake_fails_its_own_stage() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let certificate = Certificate::generate();
    let tls = Relay::start(server.served.address, Some(&certificate)).await;
    let (_port, closed) = refusing_port();
    server.intercept(|seen| match seen.target.as_str() {
        "/page" => Some(Html("<html>Welcome</html>").into_response()),
        "/locked" => Some((axum::http::StatusCode::UNAUTHORIZED, "token expired").into_response()),
        _ => None,
    });
    let endless = Fixture::start(json!({"results": {"tools/list": {"tools": [], "nextCursor": "x"}}})).await;
    let url = |url: String| json!({"url": url});
    let rejected = json!({"url": server.served.url("/locked"), "auth": {"type": "bearer", "token": "old"}});
    for (settings, stages, cause) in [
        // A label of more than 63 characters cannot be put in a DNS query, so none is sent.
        (
            url(format!("http://{}.invalid/mcp", "a".repeat(70))),
            "failed skipped skipped skipped skipped",
            "does not resolve",
        ),
        (url(format!("http://{closed}/mcp")), "ok failed skipped skipped skipped", "refused"),
        (url(format!("https://{}/mcp", tls.address)), "ok ok failed skipped skipped skipped", "TOOLWAY_EGRESS_CA"),
        (
            url(format!("https://{}/mcp", server.served.address)),
            "ok ok failed skipped skipped skipped",
            "starts with http://",
        ),
        (rejected, "ok ok failed skipped skipped", "401 Unauthorized: token expired; check its `auth`"),
        (url(server.served.url("/wrong")), "ok ok ok failed skipped", "check the URL's path"),
        (url(server.served.url("/page")), "ok ok ok failed skipped", "text/html"),
        (url(endless.url()), "ok ok ok ok failed", "repeats a cursor"),
        (json!({"command": "no-such-program"}), "failed skipped skipped", "`no-such-program`: No such file"),
        (json!({"command": "sh", "cwd": "/no/such"}), "failed skipped skipped", "`cwd`"),
        (
            json!({"command": "sh", "args": ["-c", "echo 'TOKEN is not set' >&2; exit 2"]}),
            "ok failed skipped",
            "exit status: 2",
        ),
    ] {
        app.operator().put("/v1/servers/s", &settings).await;
        let report = app.post("/v1/servers/s/check", "").await.ok();
        let found: Vec<_> = report["stages"].as_array().unwrap().iter().map(|stage| text(&stage["status"])).collect();
        assert_eq!((found.join(" ").as_str(), &report["ok"]), (stages, &json!(false)), "{report}");
        assert!(text(&report["error"]["detail"]).contains(cause), "{report}");
    }
    assert_eq!(app.post("/v1/servers/s/check", "").await.ok()["stderr"], "TOKEN is not set\n");
}

#[tokio::test]
async fn a_good_server_is_described_and_asked_anew_each_time() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"revision": "2025-06-18"}), json!({"disabled": true})).await;
    let report = app.post("/v1/servers/s/check", "").await.ok();
    let facts = [&report["ok"], &report["protocol_version"], &report["server_info"]["name"], &report["tools"]];
    assert_eq!(facts, [&json!(true), &json!("2025-06-18"), &json!("scripted"), &json!(13)]);
    server.intercept(|_| Some(axum::http::StatusCode::FORBIDDEN.into_response()));
    assert_eq!(app.post("/v1/servers/s/check", "").await.ok()["stages"][2]["status"], "failed");
}
