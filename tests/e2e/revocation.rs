//! What happens to open streams and runs when their caller's access is revoked.

use toolway_tests::fixture::model::{Model, call, say};

use crate::support::*;

/// Opens each kind of stream on another node, with work that is held at the server, and then calls `revoke`.
async fn revoking(code: &str, revoke: impl AsyncFnOnce(&App, &Value)) {
    let app = App::start().await;
    let model = Model::scripted([call(&[("s__held", "")]), say("Done.")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let other = app.another_node().await;
    let key = app.post("/v1/keys", "").await.expect(201);
    let browser = app.with_token(text(&key["secret"])).new_token(json!({"user": "alice"})).await.at(&other.url);
    let streams = [
        browser.stream("GET", "/v1/events", "").await,
        browser.stream_call("s.held", "").await,
        browser.stream("POST", "/v1/runs", json!({"model": "p/m", "input": "Go."})).await,
    ];
    until("both calls have begun", async || server.executions() == 2).await;

    revoke(&app, &key).await;
    for stream in streams {
        let last = stream.rest().await.pop().unwrap();
        let ending = if last.name == "error" { &last.data["code"] } else { &last.data["error"]["code"] };
        // A disabled tenant's sessions are closed under its calls.
        assert!(ending == code || (code == "forbidden" && ending == "outcome_unknown"), "{last:?}");
    }
    assert!(browser.get("/v1/calls").await.status >= 401);
    server.release.send_replace(true);
    let failed = "SELECT count(*) FROM runs WHERE status = 'failed'";
    until("the run fails", async || app.database.number(failed).await == 1).await;
    assert_eq!(model.requests().len(), 1);
}

#[tokio::test]
async fn deleting_a_key_ends_the_streams_and_runs_of_its_tokens() {
    revoking("unauthenticated", async |app, key| {
        app.delete(&format!("/v1/keys/{}", text(&key["id"]))).await.expect(204);
    })
    .await;
}

#[tokio::test]
async fn disabling_a_tenant_ends_its_streams_and_runs() {
    revoking("forbidden", async |app, _| app.change_tenant(json!({"disabled": true})).await).await;
}

#[tokio::test]
async fn a_stream_ends_with_its_token_and_the_run_goes_on_for_the_next() {
    let app = App::start().await;
    let model = Model::scripted([call(&[("s__held", "")]), say("Done.")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let mut events = with_enough_seconds(async |seconds| {
        let brief = app.new_token(json!({"user": "alice", "ttl_seconds": seconds})).await;
        let request = brief.request("POST", "/v1/runs").header("Accept", "text/event-stream");
        let response = request.body(json!({"model": "p/m", "input": "Go."}).to_string()).send().await.unwrap();
        (response.status() != 401).then(|| Events::of(response))
    })
    .await;
    let path = format!("/v1/runs/{}/events", events.headers["toolway-run-id"].to_str().unwrap());
    assert_eq!(events.find("error").await["code"], "unauthenticated");
    server.release.send_replace(true);
    let mut events = app.new_token(json!({"user": "alice"})).await.stream("GET", &path, "").await;
    assert_eq!(events.find("run.completed").await["output_text"], "Done.");
}
