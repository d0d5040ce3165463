//! Changing a key, and seeing when it was used.

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

/// Creates a key. Returns its path, and a client that uses it.
async fn create_key(app: &App, settings: Value) -> (String, Api) {
    let key = app.post("/v1/keys", settings).await.expect(201);
    (format!("/v1/keys/{}", text(&key["id"])), app.with_token(text(&key["secret"])))
}

#[tokio::test]
async fn a_key_and_its_tokens_follow_a_change_on_every_node() {
    let app = App::start().await;
    let other = app.another_node().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let (path, key) = create_key(&app, json!({"name": "old"})).await;
    let callers = [key.at(&other.url), key.new_token(json!({"user": "alice"})).await.at(&other.url), key];
    let statuses = async || join_all(callers.iter().map(async |it| it.call("demo.now", "").await.status)).await;
    until("all can call", async || statuses().await == [200; 3]).await;

    let patch = json!({"name": "new", "allowed_tools": ["demo.calculate"], "attributes": {"plan": "gold"}});
    let changed = app.patch(&path, patch).await.ok();
    assert_eq!(
        pick(&changed, "name allowed_tools attributes secret"),
        json!(["new", ["demo.calculate"], {"plan": "gold"}, null])
    );
    until("none can call", async || statuses().await == [404; 3]).await;

    app.patch(&path, json!({"allowed_tools": null})).await.ok();
    until("all can call", async || statuses().await == [200; 3]).await;
    assert_eq!(app.column("/v1/audit?action=key.updated", "action").await.len(), 2);
}

#[tokio::test]
async fn a_key_cannot_give_itself_or_another_more_than_it_has() {
    let app = App::start().await;
    let (stronger, _) = create_key(&app, json!({})).await;
    let (own, key) = create_key(
        &app,
        json!({
            "scopes": ["manage", "call"], "allowed_tools": ["demo.now"], "allowed_models": ["p/small"],
            "attributes": {"customer_id": "c1"}, "expires_at": "2100-01-01T00:00:00Z",
        }),
    )
    .await;
    app.add_server("demo", json!({"builtin": "demo"})).await;

    for patch in [
        json!({"scopes": ["manage", "call", "approve"]}),
        json!({"attributes": {"customer_id": "c2"}}),
        json!({"attributes": null}),
        json!({"expires_at": null}),
    ] {
        key.patch(&own, &patch).await.problem(403, "forbidden", "");
    }
    for patch in [json!({"allowed_tools": null}), json!({"allowed_tools": ["*"]})] {
        key.patch(&own, patch).await;
        key.call("demo.calculate", "").await.expect(404);
    }
    assert!(matches!(key.patch(&stronger, json!({"scopes": ["call"]})).await.status, 403 | 404));
    app.patch(&own, json!({"user": "alice"})).await.problem(400, "invalid_request", "user");
}

#[tokio::test]
async fn a_waiting_call_is_not_sent_once_its_key_has_lost_the_tool() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["count"]})).await;
    let (path, key) = create_key(&app, json!({})).await;
    let action = key.call("s.count", "").await.expect(409)["actions"][0].take();
    app.patch(&path, json!({"allowed_tools": ["s.echo"]})).await.ok();
    app.answer(&action, json!({"approve": true})).await.expect(409);
    assert_eq!(server.executions(), 0);
}

#[tokio::test]
async fn a_key_shows_when_it_was_last_used() {
    let app = App::start().await;
    let (_, used) = create_key(&app, json!({"user": "alice"})).await;
    create_key(&app, json!({"user": "bob"})).await;
    used.get("/v1/me").await.ok();
    let last_used = async |user| app.column(&format!("/v1/keys?user={user}"), "last_used_at").await.remove(0);
    until("the use is recorded", async || last_used("alice").await.is_string()).await;
    assert_eq!(last_used("bob").await, Value::Null);
}

#[tokio::test]
async fn waiting_work_and_open_streams_end_once_their_key_has_lost_its_scopes() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["count"]})).await;
    let model = Model::scripted([model::call(&[("s__count", "{}")])]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let (path, key) = create_key(&app, json!({})).await;
    let action = key.call("s.count", "").await.expect(409)["actions"][0].take();
    let run = key.post("/v1/runs", json!({"model": "p/m", "input": "Count."})).await.ok();
    let others_run = app.post("/v1/runs", json!({"model": "p/m", "input": "Count."})).await.ok();
    let streams = [
        key.stream("GET", "/v1/events", "").await,
        key.stream("GET", &format!("/v1/runs/{}/events", text(&others_run["id"])), "").await,
    ];

    app.patch(&path, json!({"scopes": ["manage"]})).await.ok();
    for mut stream in streams {
        assert_eq!(stream.find("error").await["code"], "forbidden");
    }
    for action in [&action, &run["actions"][0]] {
        app.answer(action, json!({"approve": true})).await.expect(409);
    }
    app.run_reaching(&run, "failed").await;
    assert_eq!((server.executions(), model.requests().len()), (0, 2));
}

#[tokio::test]
async fn a_token_is_refused_once_its_key_contradicts_its_attributes() {
    let app = App::start().await;
    let (path, key) = create_key(&app, json!({})).await;
    let token = key.new_token(json!({"user": "alice", "attributes": {"customer_id": "c1"}})).await;
    app.patch(&path, json!({"attributes": {"plan": "gold"}})).await.ok();
    assert_eq!(token.get("/v1/me").await.ok()["attributes"], json!({"customer_id": "c1", "plan": "gold"}));
    app.patch(&path, json!({"attributes": {"customer_id": "c2"}})).await.ok();
    assert_refused(&token.get("/v1/me").await);
}
