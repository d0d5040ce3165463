//! A run's process dies, or stalls past its lease, at each of its commits.
//!
//! A trigger blocks the chosen commit inside Postgres, so the program needs no test hook. Both outcomes are tested: the
//! commit is lost, or it succeeds without its process finding out.

use sqlx::PgConnection;
use toolway_tests::fixture::model::{call, say};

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

/// Starts a run, and waits until its `commit`th commit is blocked. Dropping the returned connection unblocks it.
async fn trapped_at(app: &App, commit: i64) -> (Value, PgConnection) {
    let mut holder = app.database.superuser().await;
    sqlx::query("SELECT pg_advisory_lock(7), setval('countdown', $1)").bind(commit).execute(&mut holder).await.unwrap();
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
