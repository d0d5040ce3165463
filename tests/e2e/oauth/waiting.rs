//! Runs that wait for a login.

use toolway_tests::fixture::model::{Model, call, say};

use super::*;

async fn with_model(app: &App, tool: &str) -> Model {
    let model = Model::scripted([call(&[(tool, "")]), say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    model
}

async fn run(api: &Api, servers: Value) -> Value {
    api.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "servers": servers})).await.ok()
}

#[tokio::test]
async fn a_run_that_names_a_server_waits_for_its_login_across_a_restart() {
    let (mut app, _authority, _server) = setup().await;
    let model = with_model(&app, "s__whoami").await;
    let receiver = app.webhook().await;
    let waiting = run(&app.user("alice"), json!(["s"])).await;
    let action = &waiting["actions"][0];
    assert_eq!(pick(action, "kind server user call_id"), json!(["authorization", "s", "alice", null]));
    assert_eq!(receiver.first("action.required").await["authorization_url"], text(&action["authorization_url"]));

    app.restart(Signal::KILL).await;
    app.user("bob").connect("s", "bobs").await;
    assert!(app.run_reaching(&waiting, "requires_action").await["rounds"] == 0 && model.requests().is_empty());
    app.user("alice").connect("s", "alices").await;
    assert_eq!(app.run_reaching(&waiting, "completed").await["server_errors"], json!([]));
    assert_eq!(model.results(), ["alices"]);
}

#[tokio::test]
async fn a_run_goes_on_without_a_server_that_it_did_not_name_or_whose_login_is_declined() {
    let (app, _authority, _server) = setup().await;
    let _model = with_model(&app, "s__whoami").await;
    let alice = app.user("alice");
    let unnamed = run(&alice, Value::Null).await;
    assert!(unnamed["status"] == "completed" && unnamed["server_errors"][0]["authorization_url"].is_string());

    let declined = run(&alice, json!(["s"])).await;
    app.answer(&declined["actions"][0], json!({"approve": false})).await.ok();
    assert_eq!(app.run_reaching(&declined, "completed").await["server_errors"][0]["code"], "authorization_required");

    let cancelled = run(&alice, json!(["s"])).await;
    assert_eq!(
        alice.post(&format!("/v1/runs/{}/cancel", text(&cancelled["id"])), "").await.ok()["status"],
        "cancelled"
    );
    assert_eq!(alice.column("/v1/actions", "status").await, ["cancelled", "denied"]);
}

#[tokio::test]
async fn a_call_that_needs_another_scope_waits_for_it_in_an_open_stream() {
    let (app, _authority, _server) = setup().await;
    let model = with_model(&app, "s__admin").await;
    let alice = app.new_token(json!({"user": "alice"})).await;
    alice.connect("s", "alices").await;
    let mut events = alice.stream("POST", "/v1/runs", json!({"model": "p/m", "input": "Go."})).await;
    let action = events.find("action.required").await;
    assert_eq!(pick(&action, "kind tool"), json!(["authorization", "admin"]));
    follow_link(&alice, &action, "alices").await;
    assert_eq!(events.find("action.answered").await["status"], "approved");
    assert_eq!(events.find("run.completed").await["tool_calls"][0]["status"], "succeeded");
    assert_eq!(model.results(), ["alices"]);
}

#[tokio::test]
async fn a_login_that_nobody_makes_expires_and_the_model_is_told() {
    let (app, _authority, _server) = setup().await;
    let model = with_model(&app, "s__admin").await;
    let alice = app.user("alice");
    app.patch("/v1/servers/s", json!({"action_timeout_seconds": 1})).await.ok();
    alice.connect("s", "alices").await;
    app.run_reaching(&run(&alice, Value::Null).await, "completed").await;
    assert!(model.results()[0].contains("nobody has signed in"), "{:?}", model.results());
}

#[tokio::test]
async fn a_stored_token_lets_a_waiting_run_go_on_too() {
    let app = App::start().await;
    let server = crate::credentials::mirror().await;
    let model = with_model(&app, "s__whoami").await;
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer", "per_user": true}})).await;
    let waiting = run(&app.user("alice"), json!(["s"])).await;
    assert_eq!(pick(&waiting["actions"][0], "kind authorization_url"), json!(["authorization", null]));
    app.user("alice").put(CREDENTIAL, json!({"token": "alices"})).await.expect(201);
    app.run_reaching(&waiting, "completed").await;
    assert_eq!(model.results(), ["ALICES"]);
}

#[tokio::test]
async fn a_token_in_the_servers_settings_lets_it_go_on_and_replaces_a_stored_one() {
    let app = App::start().await;
    let server = crate::credentials::mirror().await;
    let model = with_model(&app, "s__whoami").await;
    app.add_server("s", json!({"url": server.url(), "auth": {"type": "bearer"}})).await;
    let waiting = run(&app, json!(["s"])).await;
    app.patch("/v1/servers/s", json!({"auth": {"token": "first"}})).await.ok();
    app.run_reaching(&waiting, "completed").await;
    assert_eq!(model.results(), ["FIRST"]);
    app.put(CREDENTIAL, json!({"token": "second"})).await.expect(201);
    assert_eq!(whoami(&app).await, "second");
    app.patch("/v1/servers/s", json!({"auth": {"token": "third"}})).await.ok();
    assert_eq!(whoami(&app).await, "third");
}
