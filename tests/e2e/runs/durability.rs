//! Runs that wait, are cancelled, or lose their worker.

use toolway_tests::fixture::model::{call, say};

use super::*;

#[tokio::test]
async fn a_run_waits_for_its_approvals_holding_nothing_and_goes_on_after_a_crash() {
    let (mut app, server, model) = setup([call(&[("s__count", "{}"); 3]), say("Done.")]).await;
    let waiting = run(&app, json!({"auto_execute": false})).await;
    assert_eq!((ending(&waiting).0, statuses(&waiting)), ("requires_action", vec!["requires_action"; 3]));
    let leases = "SELECT (SELECT count(lease_token) FROM runs) + (SELECT count(lease_token) FROM calls)";
    assert_eq!(app.database.number(leases).await, 0);
    app.delete(&format!("/v1/runs/{}", text(&waiting["id"]))).await.problem(409, "conflict", "cancel it first");
    app.restart(Signal::KILL).await;

    let answers = [json!({"approve": true}), json!({"approve": false, "reason": "no"}), json!({"result": "by hand"})];
    for (action, answer) in waiting["actions"].as_array().unwrap().iter().zip(answers) {
        app.answer(action, answer).await.ok();
    }
    let events = journal(&app, &waiting).await;
    let count = |name| names(&events).iter().filter(|it| **it == name).count();
    assert_eq!((count("action.required"), count("action.answered"), count("run.completed")), (3, 3, 1));
    assert_eq!(
        (model.results(), server.executions()),
        (["1", "Error (denied): the call was denied: no", "by hand"].map(String::from).to_vec(), 1)
    );
}

#[tokio::test]
async fn a_servers_question_inside_a_run_is_an_action_and_the_stream_stays_open() {
    let (app, _server, model) =
        setup([call(&[("s__ask", r#"{"requests": {"q": {"method": "roots/list"}}}"#)]), say("Done.")]).await;
    app.patch("/v1/servers/s", json!({"client_features": ["roots"]})).await.ok();
    let mut events = app.stream("POST", "/v1/runs", request(json!({}))).await;
    let action = events.find("action.required").await;
    assert_eq!(app.get(&format!("/v1/runs/{}", text(&action["run_id"]))).await.ok()["status"], "requires_action");
    app.answer(&action, json!({"response": {"roots": []}})).await.ok();
    events.find("run.completed").await;
    assert_eq!(model.results(), [r#"{"q":{"roots":[]}}"#]);
}

#[tokio::test]
async fn a_run_that_is_reading_its_calls_when_a_question_comes_announces_it_only_as_it_parks() {
    /// Holds the question's commit with `actions` locked, and notes the run's status as each event is committed.
    const HOLD_AND_NOTE: &str = "
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
            AS 'BEGIN LOCK actions; PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
        CREATE TRIGGER hold AFTER INSERT ON actions EXECUTE FUNCTION hold();
        CREATE TABLE noted (type text, status text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
            AS 'BEGIN INSERT INTO noted SELECT NEW.type, status FROM runs; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER note AFTER INSERT ON run_events INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        SELECT pg_advisory_lock(1)";
    const RUN_READS: &str = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE datname = current_database() AND NOT granted AND mode = 'AccessShareLock' AND query LIKE '%AS wanted%'";
    let (app, _server, _model) = setup([call(&[("s__ask", r#"{"requests": {"q": {"method": "roots/list"}}}"#)])]).await;
    app.patch("/v1/servers/s", json!({"client_features": ["roots"]})).await.ok();
    let mut blocker = app.database.superuser().await;
    sqlx::raw_sql(HOLD_AND_NOTE).execute(&mut blocker).await.unwrap();

    let mut events = app.stream("POST", "/v1/runs", request(json!({}))).await;
    until("the question is being stored", async || app.database.waiting_for_locks().await > 0).await;
    app.database.execute("UPDATE runs SET wakes = wakes + 1").await;
    until("the run waits in the middle of its read", async || app.database.number(RUN_READS).await > 0).await;
    drop(blocker);

    events.find("action.required").await;
    let parked = "SELECT count(*) FROM noted WHERE type = 'action.required' AND status = 'requires_action'";
    assert_eq!(app.database.number(parked).await, 1);
}

#[tokio::test]
async fn a_dropped_connection_does_not_stop_a_run_and_a_key_gives_the_same_one() {
    let (app, server, _model) = setup([call(&[("s__held", "{}")]), say("Done.")]).await;
    let keyed = app.api.with("Idempotency-Key", "k");
    let started = keyed.stream("POST", "/v1/runs", request(json!({}))).await.find("run.started").await;
    keyed.post("/v1/runs", request(json!({}))).await.problem(409, "in_progress", text(&started["id"]));
    keyed.post("/v1/runs", request(json!({"input": "Other."}))).await.problem(422, "idempotency_mismatch", "");
    server.release.send_replace(true);
    let ended = journal(&app, &started).await.pop().unwrap().data;
    assert_eq!((run(&keyed, json!({})).await, server.executions()), (ended, 1));
}

#[tokio::test]
async fn cancelling_a_run_cancels_its_calls_whether_they_run_or_wait() {
    let (app, server, _model) = setup([call(&[("s__held", "{}")])]).await;
    let running = app.post("/v1/runs", request(json!({"background": true}))).await.expect(202);
    until("the call arrives", async || server.executions() == 1).await;
    for run in [running, run(&app, json!({"require_approval": ["s.*"]})).await] {
        let cancelled = app.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), "").await.ok();
        assert_eq!(
            (ending(&cancelled).0, statuses(&cancelled), &cancelled["actions"]),
            ("cancelled", vec!["cancelled"], &json!([]))
        );
        assert!(names(&journal(&app, &run).await).ends_with(&["tool_call.completed", "run.cancelled"]));
    }
    until("the server hears of it", async || server.seen("notifications/cancelled").len() == 1).await;
}

#[tokio::test]
async fn after_a_kill_the_model_is_told_that_a_calls_outcome_is_unknown() {
    let model = Model::scripted([call(&[("s__held", "{}")]), say("Unsure.")]).await;
    let (mut app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "2")]).await, &model).await;
    let run = app.post("/v1/runs", request(json!({"background": true}))).await.expect(202);
    until("the call arrives", async || server.executions() == 1).await;
    app.restart(Signal::KILL).await;
    let run = journal(&app, &run).await.pop().unwrap().data;
    assert_eq!(
        (ending(&run), statuses(&run), server.executions()),
        (("completed", "answered"), vec!["outcome_unknown"], 1)
    );
    assert!(model.results()[0].starts_with("Error (outcome_unknown)"));
    assert_eq!(pick(&app.node.logged("recovering a run").await, "tenant run"), json!(["acme", run["id"]]));
}

#[tokio::test]
async fn a_run_stops_at_its_next_step_once_its_key_is_deleted() {
    let (app, server, _model) = setup([call(&[("s__held", "{}")]), call(&[("s__count", "{}")])]).await;
    let run = app.new_key(json!({})).await.post("/v1/runs", request(json!({"background": true}))).await.expect(202);
    until("the call arrives", async || server.executions() == 1).await;
    app.delete(&format!("/v1/keys/{}", text(&app.column("/v1/keys", "id").await[0]))).await.expect(204);
    server.release.send_replace(true);
    assert_eq!(
        (ending(&journal(&app, &run).await.pop().unwrap().data), server.executions()),
        (("failed", "unauthenticated"), 1)
    );
}

#[tokio::test]
async fn a_turn_that_a_kill_or_a_stop_cuts_short_is_discarded_and_its_stream_resumes_elsewhere() {
    use futures_util::{StreamExt, stream};
    use toolway_tests::fixture::{http::event_stream, model::delta};

    let model = Model::start(|request, earlier| match earlier % 2 {
        0 => event_stream(
            stream::iter([format!("data: {}\n\n", delta(json!({"content": "So far"})))]).chain(stream::pending()),
        ),
        _ => say("Whole.").response(request),
    })
    .await;
    let settings = [("TOOLWAY_LEASE_SECONDS", "2"), ("TOOLWAY_SHUTDOWN_SECONDS", "0")];
    let (mut app, _server) = with_model(App::with(&settings).await, &model).await;
    for signal in [Signal::KILL, Signal::TERM] {
        let mut first = app.stream("POST", "/v1/runs", request(json!({}))).await;
        first.find("text.delta").await;
        let path = format!("/v1/runs/{}/events", first.headers["toolway-run-id"].to_str().unwrap());
        assert_eq!(app.stream("GET", &path, "").await.find("text.snapshot").await["text"], "So far");
        app.restart(signal).await;
        let mut rest = app.api.with("Last-Event-ID", "2").stream("GET", &path, "").await.rest().await;
        rest.retain(|event| event.id.is_some());
        assert_eq!(
            (rest[0].id, names(&rest)),
            (Some(3), vec!["message.discarded", "message.completed", "run.completed"])
        );
    }
}

#[tokio::test]
async fn a_run_that_keeps_losing_its_workers_is_failed_and_not_left_running() {
    let (app, _server, _model) = setup([call(&[("s__count", "")])]).await;
    let run = run(&app, json!({"auto_execute": false})).await;
    app.database
        .execute(
            "UPDATE run_events SET entry = 'unreadable';
            UPDATE runs SET status = 'running', attempts = 20, lease_token = 'dead', lease_until = now()",
        )
        .await;
    let failed = journal(&app, &run).await.pop().unwrap().data;
    assert_eq!((ending(&failed), statuses(&failed)), (("failed", "internal"), vec!["cancelled"]));
}

#[tokio::test]
async fn waiting_for_an_approval_is_not_the_runs_time() {
    let (app, _server, _model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    let waiting = run(&app, json!({"auto_execute": false, "timeout_seconds": 30})).await;
    let a_day_passes = "UPDATE runs SET created_at = created_at - interval '25 hours';
                        UPDATE actions SET expires_at = expires_at - interval '25 hours'";
    app.database.execute(a_day_passes).await;
    app.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(ending(&journal(&app, &waiting).await.pop().unwrap().data), ("completed", "answered"));
}

#[tokio::test]
async fn a_cancellation_on_another_node_is_heard_before_the_next_call_or_wait() {
    let (release, released) = tokio::sync::watch::channel(false);
    let model = Model::start(move |request, _| call(&[("s__count", "")]).response_after(request, &released)).await;
    // The lease is long, so the worker cannot learn of the cancellation by renewing it.
    let (app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "600")]).await, &model).await;
    let other = app.another_node().await;
    let runs = join_all([true, false].map(async |it| {
        app.post("/v1/runs", request(json!({"background": true, "auto_execute": it}))).await.expect(202)
    }))
    .await;
    until("the model is asked", async || model.requests().len() == 2).await;
    let cancels = join_all(
        runs.iter()
            .map(async |run| app.at(&other.url).post(&format!("/v1/runs/{}/cancel", text(&run["id"])), "").await.ok()),
    );
    tokio::join!(cancels, async {
        until("both are marked", async || {
            app.database.number("SELECT count(*) FROM runs WHERE cancel_requested").await == 2
        })
        .await;
        release.send_replace(true);
    });
    for run in &runs {
        let ended = journal(&app, run).await.pop().unwrap().data;
        assert_eq!((ending(&ended).0, statuses(&ended), server.executions()), ("cancelled", vec!["cancelled"], 0));
    }
}

#[tokio::test]
async fn values_nested_to_the_limit_are_read_back() {
    let deep = |levels| format!(r#"{{"a":{}{}}}"#, "[".repeat(levels), "]".repeat(levels));
    let model = Model::start(move |request, earlier| {
        if earlier == 0 { call(&[("s__count", &deep(124))]) } else { say("Done.") }.response(request)
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    app.put("/v1/providers/p", model.provider_of("anthropic")).await.ok();
    let waiting = app.post("/v1/runs", request(json!({"auto_execute": false}))).await;
    let id = json!({"id": waiting.header("toolway-run-id")});
    assert_eq!(app.post(&format!("/v1/runs/{}/cancel", text(&id["id"])), "").await.status, 200);
    assert_eq!(journal(&app, &id).await.pop().unwrap().name, "run.cancelled");
    let chat =
        format!(r#"{{"model": "p/m", "messages": [{{"role": "user", "content": "Go."}}], "metadata": {}}}"#, deep(125));
    assert_eq!(app.post("/v1/chat/completions", chat).await.ok()["model"], "p/m");
}

#[tokio::test]
async fn a_stream_of_a_run_ends_with_its_readers_key() {
    let (app, server, _model) = setup([call(&[("s__held", "")])]).await;
    let run = app.post("/v1/runs", request(json!({"background": true}))).await.expect(202);
    until("the call arrives", async || server.executions() == 1).await;
    let mut events =
        app.new_key(json!({})).await.stream("GET", &format!("/v1/runs/{}/events", text(&run["id"])), "").await;
    events.find("tool_call.started").await;
    app.delete(&format!("/v1/keys/{}", text(&app.column("/v1/keys", "id").await[0]))).await.expect(204);
    assert_eq!(events.find("error").await["code"], "unauthenticated");
}
