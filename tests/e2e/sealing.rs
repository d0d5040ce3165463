//! Payloads are sealed at rest.

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

#[tokio::test]
async fn a_dump_holds_no_payload() {
    let mut app = App::start().await;
    app.change_tenant(json!({"log_payloads": "all"})).await;
    let _server = app.fixture("s", json!({}), json!({"client_features": ["elicitation"]})).await;
    app.webhook().await.answer_with(503);
    let model =
        Model::scripted([model::call(&[("s__echo", r#"{"a":"private-call"}"#)]), model::say("private-answer")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);

    let failure = json!({"content": [{"type": "text", "text": "private-failure"}], "isError": true});
    app.call("s.raw", json!({"result": failure.to_string()})).await.ok();
    app.with("Idempotency-Key", "short").call("s.echo", json!({"a": "private-short"})).await.ok();
    app.with("Idempotency-Key", "long").call("s.echo", json!({"a": "private-long".repeat(100_000)})).await.ok();
    let question =
        json!({"method": "elicitation/create", "params": {"message": "private-question", "requestedSchema": {}}});
    let asked = app.call("s.ask", json!({"requests": {"q": question}})).await.expect(409);
    let response = json!({"action": "accept", "content": {"a": "private-response"}});
    app.answer(&asked["actions"][0], json!({"response": response})).await.ok();
    app.ended(&asked["call_id"]).await;
    let request = json!({"model": "p/m", "input": "private-input", "instructions": "private-instructions",
        "metadata": {"a": "private-metadata"}, "require_approval": ["s.echo"]});
    let run = app.post("/v1/runs", request).await.ok();
    app.answer(&run["actions"][0], json!({"approve": false, "reason": "private-reason"})).await.ok();
    app.run_reaching(&run, "completed").await;

    // Another process reads all of it back.
    app.restart(Signal::TERM).await;
    let shown = app.get("/v1/calls").await.text() + &app.get("/v1/runs").await.text();
    for payload in "call answer failure short question response input instructions metadata reason".split(' ') {
        assert!(shown.contains(&format!("private-{payload}")), "{payload}");
    }
    let replayed =
        app.with("Idempotency-Key", "long").call("s.echo", json!({"a": "private-long".repeat(100_000)})).await;
    assert_eq!(text(&replayed.ok()["structuredContent"]["a"]).len(), 1_200_000);
    assert_eq!(app.database.number("SELECT count(*) FROM deliveries").await, 3);
    assert!(!is_in(&app.database.dump().await, "private-"));
}

#[tokio::test]
async fn a_payload_that_is_copied_to_another_row_does_not_open() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    for user in ["alice", "bob"] {
        app.user(user).with("Idempotency-Key", "k").call("demo.now", "").await.ok();
    }
    let copy = "UPDATE calls SET result = (SELECT result FROM calls WHERE end_user = 'alice') WHERE end_user = 'bob'";
    app.database.execute(copy).await;
    app.user("bob").get("/v1/calls").await.problem(500, "internal", "");
}
