//! A run is started, followed, approved and cancelled on different nodes.

use super::*;

#[tokio::test]
async fn a_run_started_on_one_node_is_watched_approved_and_cancelled_through_others() {
    let fleet = Fleet::start(3, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [call(&[("s__slow", r#"{"steps": 1}"#)]), call(&[("s__held", "{}")])]).await;
    let run = start_run(&fleet.on(0), json!({"require_approval": ["s.slow"]})).await;
    let mut events = follow(&fleet.on(1), &run).await;
    let action = events.find("action.required").await;
    assert_eq!(fleet.on(2).run_reaching(&run, "requires_action").await["actions"][0]["id"], action["id"]);
    fleet.on(2).answer(&action, json!({"approve": true})).await.ok();
    assert_eq!(events.find("tool_call.progress").await["progress"], json!({"progress": 1}));
    assert_eq!(events.find("tool_call.completed").await["status"], "succeeded");

    until("the second tool has begun", async || server.executions() == 2).await;
    assert_eq!(
        fleet.on(2).post(&format!("/v1/runs/{}/cancel", text(&run["id"])), "").await.ok()["status"],
        "cancelled"
    );
    assert_eq!(events.find("run.cancelled").await["tool_calls"][1]["status"], "cancelled");
    until("the server is told", async || server.seen("notifications/cancelled").len() == 1).await;
}

#[tokio::test]
async fn a_reader_on_any_node_gets_the_turn_so_far_and_then_each_delta() {
    let fleet = Fleet::start(2, 2, &[]).await;
    let (_model, gate) = add_gated_model(&fleet).await;
    let mut first = fleet.stream("POST", "/v1/runs", request(json!({}))).await;
    let run = first.find("run.started").await;
    first.find("round.started").await;
    gate.send_replace(1);
    assert_eq!(first.next().await.unwrap().data["text"], "one ");
    let mut late = follow(&fleet.on(1), &run).await;
    assert_eq!(late.find("text.snapshot").await["text"], "one ");
    gate.send_replace(2);
    for reader in [&mut first, &mut late] {
        assert_eq!(reader.find("text.delta").await["text"], "two ");
    }
    gate.send_replace(3);
    assert_eq!(late.find("run.completed").await["output_text"], "one two three");
}

#[tokio::test]
async fn a_runs_calls_go_to_the_session_that_its_user_has_on_whichever_worker() {
    let fleet = Fleet::start(2, 2, &[("TOOLWAY_MAX_SESSIONS", "3")]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [call(&[("s__count", "{}")]), call(&[("s__count", "{}")]), say("Done.")]).await;
    let users = ["a", "b", "c", "d"].map(|user| fleet.user(user));
    for user in &users {
        count(user).await;
    }
    for round in 0..3 {
        for run in join_all(users.iter().map(|user| user.post("/v1/runs", request(json!({}))))).await {
            let counts = [0, 1].map(|call| run.ok()["tool_calls"][call]["result"]["content"][0]["text"].clone());
            assert_eq!(counts, [2, 3].map(|count| json!((count + 2 * round).to_string())));
        }
    }
    let hops = fleet.cluster.workers.iter().map(|it| it.metric(r#"toolway_hops_total{outcome="answered"}"#));
    assert!(join_all(hops).await.into_iter().flatten().sum::<f64>() > 0.0);
}

#[tokio::test]
async fn a_run_waits_for_a_login_and_goes_on_with_it() {
    let fleet = Fleet::start(2, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({"auth": {"type": "bearer", "per_user": true}})).await;
    let _model = add_model(&fleet, [call(&[("s__count", "{}")]), say("Done.")]).await;
    for user in ["a", "b", "c", "d"] {
        // Now the session has a worker, which need not be the run's.
        fleet.user(user).call("s.count", "").await.problem(424, "authorization_required", "credential");
        let run = fleet.user(user).post("/v1/runs", request(json!({"servers": ["s"]}))).await.ok();
        assert_eq!(run["actions"][0]["kind"], "authorization", "{run}");
        fleet.on(1).user(user).put("/v1/servers/s/credential", json!({"token": user})).await.expect(201);
        assert_eq!(fleet.run_reaching(&run, "completed").await["tool_calls"][0]["status"], "succeeded");
        assert_eq!(server.seen("tools/call").pop().unwrap().headers["authorization"], format!("Bearer {user}"));
    }
}
