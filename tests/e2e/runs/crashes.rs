//! A run's process dies, or stalls past its lease, at each of its commits.
//!
//! A trigger blocks the chosen commit inside Postgres, so the program needs no test hook. Both outcomes are tested: the
//! commit is lost, or it succeeds without its process finding out.

use std::pin::pin;

use axum::{http::StatusCode, response::IntoResponse};
use sqlx::PgConnection;
use toolway_tests::fixture::model::{call, require, say};

use super::*;

/// A three-round run commits once at its start and once at its end. Each of its two rounds with a call adds three
/// commits: the turn, the result and the start of the next round.
const COMMITS: i64 = 8;
const TRAP: &str = "
    CREATE SEQUENCE countdown MINVALUE -1000 MAXVALUE 1000 INCREMENT -1;
    CREATE FUNCTION trap() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('countdown') = 0 THEN PERFORM pg_advisory_xact_lock(7); END IF;
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER trap AFTER UPDATE OF summary, wakes ON runs INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION trap()";
const TRAPPED: &str = "SELECT count(*) FROM pg_locks JOIN pg_database ON database = oid
    WHERE locktype = 'advisory' AND NOT granted AND datname = current_database()";
const LOSE_COMMIT: &str = "SELECT pg_terminate_backend(pid, 30000) FROM pg_locks JOIN pg_database ON database = oid
    WHERE locktype = 'advisory' AND NOT granted AND datname = current_database()";

async fn three_rounds() -> (App, Fixture, Model) {
    let model = Model::scripted([
        call(&[("s__count", r#"{"round": 1}"#)]),
        call(&[("s__count", r#"{"round": 2}"#)]),
        say("Done."),
    ])
    .await;
    let (app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "1")]).await, &model).await;
    app.database.execute(TRAP).await;
    (app, server, model)
}

/// Blocks the `commit`th commit from now, for as long as the returned connection is open.
async fn set_trap(app: &App, commit: i64) -> PgConnection {
    let mut holder = app.database.superuser().await;
    sqlx::query("SELECT pg_advisory_lock(7), setval('countdown', $1)").bind(commit).execute(&mut holder).await.unwrap();
    holder
}

/// Starts a run, and waits until its `commit`th commit is blocked. Dropping the returned connection unblocks it.
async fn trapped_at(app: &App, commit: i64) -> (Value, PgConnection) {
    let holder = set_trap(app, commit).await;
    let run = app.post("/v1/runs", request(json!({"background": true}))).await.expect(202);
    until("the commit is held", async || app.database.number(TRAPPED).await == 1).await;
    (run, holder)
}

/// Asserts that the run has finished, that no event is missing, and that the server got each call at most once.
async fn assert_whole(api: &Api, run: &Value, server: &Fixture, calls_before: usize, case: &str) {
    let mut events = journal(api, run).await;
    events.retain(|event| event.name != "message.discarded");
    let round = "round.started message.completed tool_call.started tool_call.completed";
    assert_eq!(
        names(&events).join(" "),
        format!("run.started {round} {round} round.started message.completed run.completed"),
        "{case}"
    );
    let run = events.pop().unwrap().data;
    // The total may include an estimate for a turn that the dead worker requested, so subtract the estimated tokens.
    let tokens = |key: &str| run["usage"][key].as_u64().unwrap_or(0);
    assert_eq!(
        (ending(&run), text(&run["output_text"]), tokens("total_tokens") - tokens("estimated_tokens")),
        (("completed", "answered"), "Done.", 45)
    );
    for (status, round) in non_empty(statuses(&run).into_iter().zip(1..)) {
        let sent = server.seen("tools/call")[calls_before..]
            .iter()
            .filter(|it| it.json["params"]["arguments"]["round"] == round)
            .count();
        assert!(
            matches!((status, sent), ("succeeded", 1) | ("outcome_unknown", 0 | 1)),
            "{case}: round {round} is {status}, sent {sent} times"
        );
    }
    assert_eq!(server.executions(), server.seen("tools/call").len() as u64);
}

async fn kill_at_every_commit(is_lost: bool) {
    let (mut app, server, _model) = three_rounds().await;
    for commit in 1..=COMMITS {
        let calls_before = server.seen("tools/call").len();
        let (run, holder) = trapped_at(&app, commit).await;
        app.restart(Signal::KILL).await;
        if is_lost {
            app.database.execute(LOSE_COMMIT).await;
        }
        drop(holder);
        assert_whole(&app, &run, &server, calls_before, &format!("commit {commit}")).await;
    }
}

#[tokio::test]
async fn killed_just_before_each_commit() {
    kill_at_every_commit(true).await;
}

#[tokio::test]
async fn killed_just_after_each_commit() {
    kill_at_every_commit(false).await;
}

#[tokio::test]
async fn paused_past_its_lease_at_each_commit_while_another_node_takes_over() {
    let (mut app, server, _model) = three_rounds().await;
    for commit in 1..=COMMITS {
        let calls_before = server.seen("tools/call").len();
        let (run, holder) = trapped_at(&app, commit).await;
        app.node.signal(Signal::STOP);
        drop(holder);
        let other = app.another_node().await;
        let case = format!("commit {commit}");
        let there = app.at(&other.url);
        assert_whole(&there, &run, &server, calls_before, &case).await;
        // Stop the resumed node gracefully, so that it attempts any writes that it still has pending.
        app.node.signal(Signal::CONT);
        assert!(app.node.end(Signal::TERM).await.success());
        assert_whole(&there, &run, &server, calls_before, &case).await;
        (app.api, app.node) = (there, other);
    }
}

#[tokio::test]
async fn those_are_all_of_its_commits() {
    let (app, _server, _model) = three_rounds().await;
    run(&app, json!({})).await;
    assert_eq!(app.database.number("SELECT 1001 - last_value FROM countdown").await, COMMITS);
}

/// Has `drive` take a run to its end with each commit in turn blocked, kills the node there, and has it go on with
/// the restarted node. `drive` gets the commit's number, and returns `None` if it loses the node. Returns the runs.
async fn kill_while_driving(
    app: &mut App,
    is_lost: bool,
    drive: impl AsyncFn(&Api, i64) -> Option<Value>,
) -> Vec<Value> {
    let mut runs = Vec::new();
    for commit in 1.. {
        let holder = set_trap(app, commit).await;
        let api = app.api.clone();
        let mut driving = pin!(drive(&api, commit));
        let is_held = until("the commit is held", async || app.database.number(TRAPPED).await == 1);
        tokio::select! {
            run = &mut driving => return runs.into_iter().chain([run.unwrap()]).collect(),
            () = is_held => {}
        }

        app.restart(Signal::KILL).await;
        if is_lost {
            app.database.execute(LOSE_COMMIT).await;
        }
        drop(holder);
        runs.push(drive(app, commit).await.unwrap());
    }
    unreachable!()
}

/// Posts with an idempotency key until the answer is no longer `in_progress`.
async fn post_once(api: &Api, path: &str, body: &Value, key: i64) -> Option<Value> {
    loop {
        let request = api.with("Idempotency-Key", &key.to_string()).request("POST", path).body(body.to_string());
        let reply = Reply::try_read(request.send().await.ok()?).await.ok()?;
        if reply.status != 409 {
            return Some(reply.ok());
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
}

/// A model that calls a function and a tool, then the function again, then answers in prose, and then mends that. Its
/// context is too small for the history with one result, and for two results.
async fn assistant() -> Model {
    let model = Model::start(|request, _| {
        let messages = request["messages"].as_array().unwrap();
        let latest_turn = messages.iter().rfind(|message| message["role"] == "assistant").map(Value::to_string);
        match latest_turn.unwrap_or_default() {
            _ if request["tools"].is_null() => say("They have talked."),
            turn if turn.contains("Prose.") => say(r#"{"done": true}"#),
            turn if turn.contains("s__count") => call(&[("lookup", r#"{"order": 2}"#)]),
            turn if turn.contains("lookup") => say("Prose."),
            _ => call(&[("lookup", r#"{"order": 1}"#), ("s__count", "")]),
        }
        .response(request)
    })
    .await;
    model.enforce(|request| require(request["messages"].to_string().len() < 40_000, "prompt is too long"));
    model
}

async fn kill_an_assistant_at_every_commit(is_lost: bool) {
    let model = assistant().await;
    let down = Model::start(|_, _| (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "30")]).into_response()).await;
    let (mut app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "1")]).await, &down).await;
    let prices = json!({"models": {"*": {"price": {"input": 1, "output": 2}}}});
    app.put("/v1/providers/backup", merged(model.provider(), prices)).await.expect(201);
    app.database.execute(TRAP).await;

    let message = |at: usize| json!({"role": (["user", "assistant"][at % 2]), "content": "word ".repeat(200)});
    let body = request(json!({"input": (0..31).map(message).collect::<Value>(), "tools": [lookup()],
        "fallback_models": ["backup/m"], "output_schema": {"type": "object"}}));
    let drive = async |api: &Api, commit| loop {
        let run = post_once(api, "/v1/runs", &body, commit).await?;
        let Some(action) = run["actions"].get(0) else {
            if run["finished_at"].is_null() {
                continue;
            }
            return Some(run);
        };
        let answer = json!({"result": "item ".repeat(5000)}).to_string();
        api.request("POST", &format!("/v1/actions/{}", text(&action["id"]))).body(answer).send().await.ok()?;
    };
    let runs = kill_while_driving(&mut app, is_lost, drive).await;

    assert!(runs.len() > 14, "only {} commits", runs.len());
    for (commit, run) in (1..).zip(&runs) {
        assert_eq!(
            pick(run, "output model_used"),
            json!([{"done": true}, "backup/m"]),
            "commit {commit}: {}",
            run["error"]
        );
        let is_new =
            |event: &Event| ["model.", "action.", "context.", "output."].iter().any(|it| event.name.starts_with(it));
        let steps: Vec<_> = journal(&app, run).await.into_iter().filter(is_new).collect();
        let answered = "action.required action.answered context.compacted";
        assert_eq!(
            names(&steps).join(" "),
            format!("model.switched {answered} {answered} output.rejected"),
            "commit {commit}"
        );
        assert_eq!([&steps[3].data["method"], &steps[6].data["method"]], ["summarized", "cleared"], "commit {commit}");
    }
    let succeeded = runs.iter().filter(|run| statuses(run)[1] == "succeeded").count() as u64;
    assert!((succeeded..=runs.len() as u64).contains(&server.executions()));
    let nanos = |usage: &Value| (usage["cost_usd"].as_f64().unwrap() * 1e9).round() as u64;
    let billed = nanos(&app.get("/v1/usage?group_by=").await.ok()["data"][0]);
    assert_eq!(billed, runs.iter().map(|run| nanos(&run["usage"])).sum::<u64>());
    assert!(!model.refusals().is_empty());
}

#[tokio::test]
async fn an_assistant_is_killed_just_before_each_commit() {
    kill_an_assistant_at_every_commit(true).await;
}

#[tokio::test]
async fn an_assistant_is_killed_just_after_each_commit() {
    kill_an_assistant_at_every_commit(false).await;
}

#[tokio::test]
async fn a_run_that_returns_a_call_to_its_client_is_killed_at_each_commit() {
    for is_lost in [true, false] {
        let model = Model::scripted([call(&[("lookup", "{}"), ("s__count", "")])]).await;
        let (mut app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "1")]).await, &model).await;
        app.database.execute(TRAP).await;
        let body = json!({"model": "p/m", "input": "Go.", "tools": [{"type": "function", "name": "lookup"}]});
        let drive = async |api: &Api, commit| post_once(api, "/v1/responses", &body, commit).await;

        let responses = kill_while_driving(&mut app, is_lost, drive).await;
        assert!(responses.len() > 4 && server.executions() <= responses.len() as u64);
        for response in responses {
            assert_eq!(
                (response["output"].as_array().unwrap().len(), text(&response["output"][0]["name"])),
                (1, "lookup")
            );
        }
    }
}

#[tokio::test]
async fn a_new_message_that_declines_an_approval_is_killed_at_each_commit() {
    for is_lost in [true, false] {
        let model = Model::scripted([call(&[("s__count", "")]), say("All right.")]).await;
        let (mut app, server) = with_model(App::with(&[("TOOLWAY_LEASE_SECONDS", "1")]).await, &model).await;
        app.database.execute(TRAP).await;
        let drive = async |api: &Api, commit: i64| {
            let waiting = post_once(api, "/v1/runs", &request(json!({"auto_execute": false})), -commit).await?;
            post_once(api, "/v1/runs", &json!({"conversation": waiting["conversation"], "input": "No."}), commit).await
        };

        let runs = kill_while_driving(&mut app, is_lost, drive).await;
        assert!(runs.len() > 6 && runs.iter().all(|run| run["output_text"] == "All right."));
        assert_eq!(
            (server.executions(), app.column("/v1/actions", "status").await),
            (0, vec![json!("denied"); runs.len()])
        );
    }
}
