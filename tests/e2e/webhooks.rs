//! Deliveries from the outbox. `outside` has their signatures checked by the `standardwebhooks` package.

use toolway_tests::fixture::model::{Model, call, say};

use crate::support::*;

async fn setup() -> (App, Model) {
    let app = App::start().await;
    let model = Model::scripted([call(&[("demo__now", "")]), say("Done.")]).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    (app, model)
}

async fn run(api: &Api, options: Value) -> Value {
    api.post("/v1/runs", merged(json!({"model": "p/m", "input": "Go."}), options)).await.ok()
}

async fn state(app: &App) -> Value {
    pick(&app.get("/v1/webhooks").await.ok()["data"][0], "pending failed last_error")
}

#[tokio::test]
async fn a_webhook_hears_of_its_own_tenants_events_that_it_asked_for() {
    let (app, model) = setup().await;
    let failures = Receiver::start().await;
    let operators = Receiver::start().await;
    let all = app.webhook().await;
    let rival = app.node.tenant("rival").await;
    app.post("/v1/webhooks", json!({"url": failures.url() + "?key=k", "events": ["run.failed"]})).await.expect(201);
    let shared = json!({"url": operators.url(), "events": ["run.completed"]});
    app.node.operator().post("/v1/shared/webhooks", shared).await.expect(201);
    assert_eq!(app.column("/v1/webhooks", "url").await, [failures.url(), all.url()]);

    let waiting = run(&app.user("alice"), json!({"auto_execute": false, "metadata": {"chat": 7}})).await;
    let action = all.first("action.required").await;
    assert_eq!(pick(&action, "run_id user kind tool"), json!([waiting["id"], "alice", "approval", "now"]));
    app.answer(&action, json!({"approve": true})).await.ok();
    let completed = all.first("run.completed").await;
    assert_eq!(pick(&completed, "id output_text metadata"), json!([waiting["id"], "Done.", {"chat": 7}]));

    app.put("/v1/providers/wrong", merged(model.provider(), json!({"api_key": "sk-wrong"}))).await.expect(201);
    run(&app, json!({"model": "wrong/m"})).await;
    rival.put("/v1/providers/p", model.provider()).await.expect(201);
    run(&rival, json!({})).await;
    app.all_delivered().await;
    assert_eq!(failures.first("run.failed").await["error"]["code"], "upstream_error");
    assert_eq!((all.deliveries().len(), failures.deliveries().len()), (3, 1));
    assert_eq!(failures.deliveries()[0].target, "/hook?key=k");
    let tenants: Vec<_> = operators.of_type("run.completed").iter().map(|it| it["tenant"].clone()).collect();
    assert_eq!(tenants, ["acme", "rival"]);

    let description = app.get("/openapi.json").await.ok();
    let schema = json!({"$ref": "#/components/schemas/WebhookPayload"});
    for delivery in all.deliveries() {
        crate::contract::assert_fits(&description, &schema, delivery.text).await;
    }
}

#[tokio::test]
async fn a_delivery_is_repeated_under_its_id_with_growing_pauses_and_then_given_up() {
    let (app, _model) = setup().await;
    let receiver = app.webhook().await;
    receiver.answer_with(500);
    run(&app, json!({})).await;
    let pause = "SELECT coalesce(max(ceil(extract(epoch FROM due_at - now()))), 0)::bigint FROM deliveries";
    for (attempts, least) in [(4, 200), (5, 1700), (9, 35_000)] {
        while receiver.deliveries().len() < attempts {
            let before = receiver.deliveries().len();
            let failed = "SELECT count(*) FROM deliveries WHERE last_error IS NOT NULL";
            until("the failure is noted", async || app.database.number(failed).await == 1).await;
            app.database.execute("UPDATE deliveries SET due_at = now(), last_error = NULL").await;
            until("it is sent again", async || receiver.deliveries().len() > before).await;
        }
        until("the pause has grown", async || app.database.number(pause).await > least).await;
    }
    app.database.execute("UPDATE deliveries SET due_at = now()").await;
    until("it is given up", async || state(&app).await == json!([0, 1, "it answered HTTP 500 Internal Server Error"]))
        .await;
    let deliveries = receiver.deliveries();
    assert!(deliveries.iter().all(|it| it.headers["webhook-id"] == deliveries[0].headers["webhook-id"]));
    assert_eq!(deliveries.len(), 10);

    receiver.answer_with(410);
    run(&app, json!({})).await;
    until("a 410 ends it at once", async || state(&app).await[1] == 2).await;
    assert_eq!(receiver.deliveries().len(), 11);
}

#[tokio::test]
async fn a_delivery_outlasts_its_node_and_a_stalled_receiver_holds_up_no_other() {
    let (mut app, _model) = setup().await;
    let stalled = app.webhook().await;
    let prompt = app.webhook().await;
    stalled.answer_with(0);
    join_all((0..40).map(async |_| run(&app, json!({})).await)).await;
    until("the prompt one has all", async || prompt.deliveries().len() == 40).await;
    app.restart(Signal::KILL).await;
    stalled.answer_with(200);
    // Makes the deliveries due again, as if their leases had expired.
    until("all is delivered", async || {
        app.database.execute("UPDATE deliveries SET due_at = now()").await;
        app.database.number("SELECT count(*) FROM deliveries").await == 0
    })
    .await;
    let runs: std::collections::HashSet<_> =
        stalled.deliveries().iter().map(|it| it.json["data"]["id"].to_string()).collect();
    assert_eq!(runs.len(), 40);
}

#[tokio::test]
async fn an_event_that_cannot_be_queued_has_not_happened() {
    let (app, _model) = setup().await;
    let _receiver = app.webhook().await;
    app.patch("/v1/servers/demo", json!({"require_approval": ["*"]})).await.ok();
    app.database.execute("ALTER TABLE deliveries ADD CHECK (false)").await;
    app.call("demo.now", "").await.expect(500);
    assert_eq!(app.column("/v1/actions", "id").await, [""; 0]);
}

#[tokio::test]
async fn deliveries_pass_the_egress_guard_and_end_with_their_webhook() {
    let app = App::with(&[("TOOLWAY_EGRESS_ALLOW", "")]).await;
    app.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    let receiver = app.webhook().await;
    app.call("demo.now", "").await.expect(409);
    until("it is refused", async || state(&app).await[2].as_str().is_some_and(|it| it.contains("127.0.0.1"))).await;
    app.delete(&format!("/v1/webhooks/{}", text(&app.column("/v1/webhooks", "id").await[0]))).await.expect(204);
    app.all_delivered().await;
    assert!(receiver.deliveries().is_empty());
}

#[tokio::test]
async fn a_secret_that_cannot_be_read_is_a_failed_attempt_with_its_cause() {
    let (app, _model) = setup().await;
    let receiver = app.webhook().await;
    app.database.execute("UPDATE webhooks SET secret = secret || 'x'::bytea").await;
    run(&app, json!({})).await;
    let failed = "SELECT count(*) FROM deliveries WHERE last_error LIKE '%cannot be read' AND due_at IS NOT NULL";
    until("the attempt has failed", async || app.database.number(failed).await == 1).await;
    assert!(receiver.deliveries().is_empty());
}

#[tokio::test]
async fn a_webhook_that_could_not_work_or_would_show_too_much_is_refused() {
    let app = App::start().await;
    let url = "http://127.0.0.1/unused";
    for (webhook, cause) in [
        (json!({"url": "ftp://127.0.0.1"}), "http"),
        (json!({"url": url, "events": []}), "empty"),
        (json!({"url": url, "events": ["run.started"]}), "run.completed"),
    ] {
        app.post("/v1/webhooks", webhook).await.problem(400, "invalid_request", cause);
    }
    for partial in [app.user("alice"), app.new_key(json!({"allowed_tools": ["demo.*"]})).await] {
        partial.post("/v1/webhooks", json!({"url": url})).await.problem(403, "forbidden", "whole tenant");
    }
    let made = join_all((0..21).map(async |_| app.post("/v1/webhooks", json!({"url": url})).await.status)).await;
    assert_eq!(made.iter().filter(|status| **status == 429).count(), 1);
}

#[tokio::test]
async fn one_tenants_stalled_receivers_hold_up_no_other_tenant() {
    let (app, model) = setup().await;
    let stalled = Receiver::start().await;
    let prompt = Receiver::start().await;
    stalled.answer_with(0);
    join_all((0..20).map(async |_| app.post("/v1/webhooks", json!({"url": stalled.url()})).await.expect(201))).await;
    join_all((0..10).map(async |_| run(&app, json!({})).await)).await;
    let rival = app.node.tenant("rival").await;
    rival.put("/v1/providers/p", model.provider()).await.expect(201);
    rival.post("/v1/webhooks", json!({"url": prompt.url()})).await.expect(201);
    run(&rival, json!({})).await;
    assert_eq!(prompt.first("run.completed").await["status"], "completed");
}

#[tokio::test]
async fn a_stalled_receiver_gets_sixteen_deliveries_at_once() {
    let (app, _model) = setup().await;
    let stalled = Receiver::start().await;
    stalled.answer_with(0);
    app.post("/v1/webhooks", json!({"url": stalled.url()})).await.expect(201);
    let in_flight = "SELECT count(*) FROM deliveries WHERE attempts = 1 AND last_error IS NULL";
    join_all((0..10).map(async |_| run(&app, json!({})).await)).await;
    until("the first ten are in flight", async || app.database.number(in_flight).await == 10).await;

    join_all((0..20).map(async |_| run(&app, json!({})).await)).await;
    // A delivery that is queued later shows that a claim has seen the others.
    let prompt = app.webhook().await;
    run(&app, json!({})).await;
    prompt.first("run.completed").await;
    until("the prompt one is done", async || app.database.number(in_flight).await <= 16).await;
    assert_eq!(app.database.number(in_flight).await, 16);
    until("their payloads count as memory", async || app.node.metric("toolway_buffered_bytes").await > Some(1600.0))
        .await;
}
