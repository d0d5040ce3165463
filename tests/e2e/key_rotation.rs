//! A key gets a new secret, and stays the same key.

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

/// A new key, and the path that rotates it.
async fn new_key(app: &App, settings: Value) -> (Api, String) {
    let key = app.post("/v1/keys", settings).await.expect(201);
    (app.with_token(text(&key["secret"])), format!("/v1/keys/{}/rotate", text(&key["id"])))
}

async fn rotate(app: &App, path: &str, overlap: Option<u32>) -> Api {
    app.with_token(text(&app.post(path, json!({"overlap_seconds": overlap})).await.ok()["secret"]))
}

#[tokio::test]
async fn the_old_secret_and_its_tokens_work_until_the_overlap_ends() {
    let mut app = App::start().await;
    let (old, path) = new_key(&app, json!({"name": "backend"})).await;
    let old_token = old.new_token(json!({"user": "alice"})).await;
    let new = rotate(&app, &path, None).await;
    let new_token = new.new_token(json!({"user": "alice"})).await;
    for api in [&old, &old_token, &new, &new_token] {
        api.get("/v1/me").await.ok();
    }
    assert_eq!(app.column("/v1/keys", "name").await, [json!("backend"), Value::Null]);
    assert_eq!(app.column("/v1/audit?action=key.rotated", "action").await.len(), 1);

    let minutes_left = "SELECT round(extract(epoch FROM expires_at - now()) / 600)::bigint * 10 FROM old_secrets";
    assert_eq!(app.database.number(minutes_left).await, 60);
    app.database.execute("UPDATE old_secrets SET expires_at = now()").await;
    app.restart(Signal::TERM).await;
    for (api, status) in [(old, 401), (old_token, 401), (new, 200), (new_token, 200)] {
        api.at(&app.node.url).get("/v1/me").await.expect(status);
    }
}

#[tokio::test]
async fn no_overlap_ends_every_earlier_secret_at_once() {
    let app = App::start().await;
    let (first, path) = new_key(&app, json!({})).await;
    let second = rotate(&app, &path, Some(86_400)).await;
    let token = second.new_token(json!({})).await;
    for api in [&first, &second, &token] {
        api.get("/v1/me").await.ok();
    }
    rotate(&app, &path, Some(0)).await.get("/v1/me").await.ok();
    for api in [&first, &second, &token] {
        assert_refused(&api.get("/v1/me").await);
    }
}

#[tokio::test]
async fn deleting_a_key_ends_its_old_secrets_too() {
    let app = App::start().await;
    let (old, path) = new_key(&app, json!({})).await;
    rotate(&app, &path, None).await;
    old.get("/v1/me").await.ok();
    app.delete(path.trim_end_matches("/rotate")).await.expect(204);
    assert_refused(&old.get("/v1/me").await);
}

#[tokio::test]
async fn a_waiting_run_goes_on_after_its_key_is_rotated() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["count"]})).await;
    let model = Model::scripted([model::call(&[("s__count", "{}")]), model::say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let (old, path) = new_key(&app, json!({"allowed_tools": ["s.*"]})).await;
    let run = old
        .new_token(json!({"user": "alice"}))
        .await
        .post("/v1/runs", json!({"model": "p/m", "input": "Go."}))
        .await
        .ok();
    let new = rotate(&app, &path, Some(0)).await;
    new.answer(&run["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(new.run_reaching(&run, "completed").await["tool_calls"][0]["status"], "succeeded");
    assert_eq!(server.executions(), 1);
}

#[tokio::test]
async fn nobody_gets_the_secret_of_a_key_that_may_do_more() {
    let app = App::start().await;
    let (_, path_of_whole) = new_key(&app, json!({})).await;
    for less in [
        json!({"allowed_tools": ["wiki.*"]}),
        json!({"allowed_models": ["p/small"]}),
        json!({"scopes": ["manage", "call"]}),
        json!({"expires_at": "2100-01-01T00:00:00Z"}),
    ] {
        let (narrow, own_path) = new_key(&app, less).await;
        narrow.post(&path_of_whole, "").await.problem(403, "forbidden", "cannot rotate");
        narrow.post(&own_path, "").await.ok();
    }
    app.new_token(json!({})).await.post(&path_of_whole, "").await.problem(403, "forbidden", "cannot rotate");
}

#[tokio::test]
async fn the_overlap_and_the_number_of_old_secrets_are_limited() {
    let app = App::start().await;
    let (_, path) = new_key(&app, json!({})).await;
    app.post(&path, json!({"overlap_seconds": 2_592_001})).await.problem(400, "invalid_request", "overlap_seconds");
    for _ in 0..10 {
        rotate(&app, &path, None).await;
    }
    app.post(&path, "").await.problem(409, "conflict", "10 old secrets");
    rotate(&app, &path, Some(0)).await;
}
