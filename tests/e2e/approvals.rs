//! An approval is accepted only if its call can be sent, and a harmless edit does not undo it.

use crate::support::*;

struct Waiting {
    app: App,
    server: Fixture,
    action: Value,
}

impl Waiting {
    async fn start() -> Self {
        let app = App::start().await;
        let auth = json!({"type": "headers", "headers": {"X-Api-Key": "first-key", "X-Project": "staging"}});
        let server = app.fixture("s", json!({}), json!({"require_approval": ["count"], "auth": auth})).await;
        let action = app.call("s.count", "").await.expect(409)["actions"][0].take();
        Self { app, server, action }
    }

    async fn edit(&self, patch: Value) {
        self.app.patch("/v1/servers/s", patch).await.ok();
    }

    async fn assert_runs(&self) {
        self.app.answer(&self.action, json!({"approve": true})).await.ok();
        assert_eq!(self.app.ended(&self.action["call_id"]).await["status"], "succeeded");
        assert_eq!(self.server.executions(), 1);
    }

    async fn assert_is_cancelled(&self, why: &str) {
        for _ in 0..2 {
            self.app.operator().answer(&self.action, json!({"approve": true})).await.problem(409, "conflict", why);
        }
        assert_eq!(self.app.operator().column("/v1/actions", "status").await, ["cancelled"]);
        let call = self.app.operator().ended(&self.action["call_id"]).await;
        assert_eq!(json!([call["status"], call["error"]["dispatched"]]), json!(["failed", false]));
        assert_eq!(self.server.executions(), 0);
    }
}

#[tokio::test]
async fn it_outlasts_edits_that_do_not_move_the_server() {
    let waiting = Waiting::start().await;
    waiting.edit(json!({"metadata": {"owner": "platform"}})).await;
    waiting
        .edit(json!({"timeout_seconds": 30, "disabled_tools": ["crash"], "require_approval": ["count", "big"]}))
        .await;
    waiting.edit(json!({"auth": {"headers": {"X-Api-Key": "second-key"}}})).await;
    waiting.assert_runs().await;
}

#[tokio::test]
async fn it_outlasts_a_mistyped_host_that_is_restored() {
    let waiting = Waiting::start().await;
    waiting.edit(json!({"url": format!("http://{}/mcp", refusing_port().1)})).await;
    waiting.edit(json!({"url": waiting.server.url()})).await;
    waiting.assert_runs().await;
}

#[tokio::test]
async fn it_is_cancelled_when_the_call_would_go_elsewhere() {
    for patch in [json!({"auth": {"headers": {"X-Project": "production"}}}), json!({"url": "?project=production"})] {
        let waiting = Waiting::start().await;
        let url = patch["url"].as_str().map(|query| json!({"url": waiting.server.url() + query}));
        waiting.edit(url.unwrap_or(patch)).await;
        waiting.assert_is_cancelled("it points elsewhere").await;
    }
}

#[tokio::test]
async fn it_is_cancelled_when_its_tool_is_disabled() {
    let waiting = Waiting::start().await;
    waiting.edit(json!({"disabled_tools": ["count"]})).await;
    waiting.assert_is_cancelled("no tool `count`").await;
}

#[tokio::test]
async fn it_is_cancelled_when_the_server_no_longer_has_its_tool() {
    let waiting = Waiting::start().await;
    waiting.server.script.lock().unwrap().results.insert("tools/list".into(), json!({"tools": []}));
    waiting.assert_is_cancelled("no tool `count`").await;
}

#[tokio::test]
async fn it_leaves_the_inbox_as_soon_as_its_key_or_server_is_deleted() {
    for (list, field, why) in
        [("/v1/keys", "id", "has expired or been revoked"), ("/v1/servers", "name", "no server `s`")]
    {
        let waiting = Waiting::start().await;
        let operator = waiting.app.operator();
        operator.delete(&format!("{list}/{}", text(&operator.column(list, field).await[0]))).await.expect(204);
        until("the inbox is empty", async || operator.column("/v1/actions?status=pending", "id").await.is_empty())
            .await;
        waiting.assert_is_cancelled(why).await;
    }
}

#[tokio::test]
async fn it_goes_on_waiting_while_its_server_is_down() {
    use axum::{http::StatusCode, response::IntoResponse};
    let waiting = Waiting::start().await;
    waiting.server.intercept(|_| Some(StatusCode::BAD_GATEWAY.into_response()));
    // The first round uses the session that is still open, and the second has none.
    for _ in 0..2 {
        let refused = waiting.app.answer(&waiting.action, json!({"approve": true})).await;
        assert_eq!(refused.problem(502, "upstream_unavailable", "still waits")["retryable"], true);
        waiting.app.delete("/v1/sessions").await.expect(204);
    }
    waiting.server.intercept(|_| None);
    assert_eq!(waiting.app.post("/v1/servers/s/check", "").await.ok()["ok"], true);
    waiting.assert_runs().await;
}

#[tokio::test]
async fn a_queued_call_is_put_up_for_approval_if_its_admission_asks_for_one() {
    let mut app = App::start().await;
    let server = app.fixture("s", json!({"list_delay_ms": 600_000}), json!({})).await;
    let call = app.with("Prefer", "respond-async").call("s.count", "").await.expect(202);
    // A node that claimed the call only after the edit would fail it, as in the next test.
    let is_claimed =
        async || app.database.number("SELECT count(*) FROM calls WHERE lease_token IS NOT NULL").await == 1;
    until("the call waits for the list", async || {
        is_claimed().await && app.get("/v1/sessions").await.ok()["data"][0]["in_flight"].as_u64() > Some(0)
    })
    .await;
    app.patch("/v1/servers/s", json!({"require_approval": ["count"]})).await.ok();
    app.node.end(Signal::KILL).await;
    // As if a node that had not yet seen the edit had let the call pass.
    app.database.execute("UPDATE calls SET server_revision = (SELECT revision FROM definitions)").await;
    server.script.lock().unwrap().list_delay_ms = 0;
    app.node = app.another_node().await;

    let api = app.api.at(&app.node.url);
    until("the approval is open", async || api.column("/v1/actions", "status").await == ["pending"]).await;
    assert_eq!(server.executions(), 0);
    api.answer(&api.get("/v1/actions").await.ok()["data"][0], json!({"approve": true})).await.ok();
    assert_eq!(api.ended(&call["id"]).await["status"], "succeeded");
    assert_eq!(server.executions(), 1);
}

#[tokio::test]
async fn a_queued_call_is_not_sent_once_its_tool_needs_approval() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"list_delay_ms": 600_000}), json!({})).await;
    let call = app.with("Prefer", "respond-async").call("s.count", "").await.expect(202);
    let mut app = app;
    app.patch("/v1/servers/s", json!({"require_approval": ["count"]})).await.ok();
    app.node.end(Signal::KILL).await;
    server.script.lock().unwrap().list_delay_ms = 0;
    app.node = app.another_node().await;
    let call = app.api.at(&app.node.url).get(&format!("/v1/calls/{}?wait=60", text(&call["id"]))).await.ok();
    assert_eq!((text(&call["status"]), text(&call["actions"][0]["kind"])), ("requires_action", "approval"));
    assert_eq!(server.executions(), 0);
}
