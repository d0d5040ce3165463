//! What every route does with unknown parameters, and what an edit does with `If-Match`, `dry_run` and no body.

use crate::{
    operations::{Peers, furnish, operations},
    support::*,
};

/// The path of each kind of thing that has an ETag, with two versions of it.
fn editable() -> [(&'static str, Value, Value); 5] {
    let servers = || (json!({"builtin": "demo"}), json!({"builtin": "demo", "timeout_seconds": 5}));
    let providers = || (json!({"kind": "anthropic"}), json!({"kind": "anthropic", "max_tools": 5}));
    [
        ("/v1/tenants/other", json!({"limits": {"servers": 1}}), json!({"limits": {"servers": 2}})),
        ("/v1/servers/x", servers().0, servers().1),
        ("/v1/providers/x", providers().0, providers().1),
        ("/v1/shared/servers/y", servers().0, servers().1),
        ("/v1/shared/providers/y", providers().0, providers().1),
    ]
}

fn methods(path: &str) -> &'static [&'static str] {
    if path.contains("providers") { &["PUT", "DELETE"] } else { &["PUT", "PATCH", "DELETE"] }
}

#[tokio::test]
async fn a_stale_if_match_stores_nothing() {
    let app = App::start().await;
    let api = app.operator();
    for (path, first, second) in editable() {
        api.with("If-Match", "*").put(path, &first).await.problem(412, "precondition_failed", "nothing of this name");
        let stale = api.put(path, &second).await.header("etag").unwrap().to_owned();
        let current = api.with("If-Match", &stale).put(path, &first).await;
        for method in methods(path) {
            let refused = api.with("If-Match", &stale).send(method, path, &second).await;
            refused.problem(412, "precondition_failed", "If-Match");
        }
        let stored = api.get(path).await;
        assert_eq!((stored.ok(), stored.header("etag")), (current.ok(), current.header("etag")), "{path}");
        api.with("If-None-Match", "*").put(path, &second).await.problem(412, "precondition_failed", "exists");
        api.with("If-Match", stored.header("etag").unwrap()).delete(path).await.expect(204);
    }
}

#[tokio::test]
async fn of_ten_edits_with_one_etag_only_one_is_stored() {
    let app = App::start().await;
    let created = app.put("/v1/servers/x", json!({"builtin": "demo"})).await;
    let api = app.with("If-Match", created.header("etag").unwrap());
    let replies = join_all((0..10).map(|n| api.patch("/v1/servers/x", json!({"metadata": {"n": n}})))).await;
    let count = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!((count(200), count(412)), (1, 9));
}

#[tokio::test]
async fn a_dry_run_shows_the_result_and_stores_nothing() {
    let app = App::start().await;
    let api = app.operator();
    for (path, first, second) in editable() {
        let dry = format!("{path}?dry_run=true");
        api.put(&dry, &first).await.expect(201);
        api.get(path).await.expect(404);
        api.delete(&dry).await.expect(404);
        let stored = api.put(&format!("{path}?dry_run=false"), &first).await.expect(201);
        let audited = app.database.number("SELECT count(*) FROM audit").await;
        for method in methods(path) {
            let reply = api.send(method, &dry, &second).await;
            if *method == "DELETE" {
                reply.expect(204);
            } else {
                assert_eq!((merged(reply.ok(), second.clone()), reply.header("etag")), (reply.ok(), None));
            }
        }
        assert_eq!(api.get(path).await.ok(), stored);
        assert_eq!(app.database.number("SELECT count(*) FROM audit").await, audited);
    }
    api.put("/v1/servers/x?dry_run=true", json!({"url": "ftp://x"})).await.problem(400, "invalid_request", "`url`");
    api.delete("/v1/servers/x?dry_run=yes").await.problem(400, "invalid_request", "dry_run");
}

#[tokio::test]
async fn a_dry_run_leaves_credentials_and_pins_alone() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"auth": {"type": "bearer"}})).await;
    app.put("/v1/servers/s/credential", json!({"token": "t"})).await.expect(201);
    app.put("/v1/servers/s/pin", "").await.expect(201);
    app.patch("/v1/servers/s?dry_run=true", json!({"url": "https://other.example.com"})).await.ok();
    app.delete("/v1/servers/s?dry_run=true").await.expect(204);
    app.node.operator().delete("/v1/tenants/acme?dry_run=true").await.expect(204);
    for path in ["/v1/servers/s/credential", "/v1/servers/s/pin"] {
        app.get(path).await.ok();
    }
}

#[tokio::test]
async fn a_put_without_a_body_leaves_what_exists_alone() {
    let app = App::start().await;
    let api = app.operator();
    api.put("/v1/tenants/new", "").await.expect(201);
    for (path, first, _) in editable() {
        let stored = api.put(path, first).await.expect(201);
        assert_eq!(api.put(path, "").await.ok(), stored, "{path}");
    }
    assert_eq!(api.put("/v1/tenants/other", "{}").await.ok()["limits"], json!({}));
    api.put("/v1/servers/absent", "").await.problem(400, "invalid_request", "`url`");
    api.put("/v1/providers/absent", "").await.problem(400, "invalid_request", "`kind`");
}

#[tokio::test]
async fn a_put_without_a_body_keeps_a_credential_and_accepts_no_change_to_pinned_tools() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"auth": {"type": "bearer"}})).await;
    let credential = app.put("/v1/servers/s/credential", json!({"token": "t"})).await.expect(201);
    assert_eq!(app.put("/v1/servers/s/credential", "").await.ok(), credential);
    app.put("/v1/servers/s/pin", "").await.expect(201);
    server.script.lock().unwrap().tools.push(json!({"name": "new", "inputSchema": {"type": "object"}}));
    assert_eq!(app.put("/v1/servers/s/pin", "").await.ok()["added"][0]["name"], "new");
    app.call("s.new", "").await.problem(409, "tool_changed", "");
}

#[tokio::test]
async fn a_harmless_edit_keeps_the_sessions_and_their_state() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    assert_eq!(fleet.call("s.count", "").await.said(), "1");
    fleet.patch("/v1/servers/s", json!({"metadata": {"a": 1}, "disabled_tools": ["echo"]})).await.ok();
    let next = fleet.call("s.count", "").await;
    assert_eq!((next.said().as_str(), next.header("toolway-session-reset")), ("2", None));
    fleet.call("s.echo", "").await.expect(404);
}

#[tokio::test]
async fn every_route_refuses_a_parameter_or_a_condition_that_it_does_not_take() {
    let app = App::start().await;
    let peers = Peers::start().await;
    let fill = furnish(&app, &peers).await;
    let description = app.get("/openapi.json").await.ok();
    let audited = app.database.number("SELECT count(*) FROM audit").await;
    for (method, route, operation) in
        non_empty(operations(&description).filter(|(_, route, _)| route.starts_with("/v1/")))
    {
        let takes = |name: &str| operation["parameters"].as_array().into_iter().flatten().any(|it| it["name"] == name);
        for unknown in ["dryrun", "dry_run"].into_iter().filter(|name| !takes(name)) {
            let refused = app.operator().send(&method, &format!("{}?{unknown}=true", fill(route)), "").await;
            assert!(refused.status == 400 && refused.text().contains(unknown), "{method} {route}: {}", refused.text());
        }
        if method != "GET" {
            let refused = app.operator().with("If-Match", "\"stale\"").send(&method, &fill(route), "").await;
            assert_eq!(refused.status, if takes("If-Match") { 412 } else { 400 }, "{method} {route}");
        }
    }
    app.post("/mcp?server=acmes", "").await.problem(400, "invalid_request", "`server`");
    assert_eq!(app.database.number("SELECT count(*) FROM audit").await, audited);
}
