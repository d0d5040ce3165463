//! Concurrent durable calls share their transactions, and keep their own outcomes.

use super::*;

/// Makes every insert into `calls` take 50 ms, so that the calls which arrive meanwhile wait together.
const SLOW_INSERTS: &str = "
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.05); RETURN NULL; END';
    CREATE TRIGGER dawdle AFTER INSERT ON calls EXECUTE FUNCTION dawdle()";

/// A tenant whose server `s` is connected and has had one call, and whose inserts are slow.
async fn setup() -> (App, Fixture) {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    app.call("s.echo", "").await.ok();
    app.database.execute(SLOW_INSERTS).await;
    (app, server)
}

async fn keyed_echo(api: &Api, key: &str, number: usize) -> Reply {
    api.with("Idempotency-Key", key).call("s.echo", json!({"number": number})).await
}

#[tokio::test]
async fn concurrent_calls_share_commits_and_each_replays_its_own_result() {
    let (app, server) = setup().await;

    let call = async |number: usize| {
        let user = app.with("Toolway-User", ["ann", "bob"][number % 2]);
        keyed_echo(&user, &format!("k{}", number / 2), number).await.ok()
    };
    let results = join_all((0..200).map(call)).await;
    assert!(results.iter().enumerate().all(|(number, result)| result.to_string().contains(&format!(":{number}}}"))));
    assert_eq!(join_all((0..200).map(call)).await, results);
    assert_eq!(server.seen("tools/call").len(), 201);

    assert!(app.database.number("SELECT count(DISTINCT xmin::text) FROM calls").await < 200);
    assert_eq!(app.database.number("SELECT sum(calls)::bigint FROM usage WHERE end_user = 'ann'").await, 100);
}

#[tokio::test]
async fn a_key_that_many_requests_bring_at_once_runs_one_call() {
    let (app, server) = setup().await;

    let replies = join_all((0..100).map(async |number| keyed_echo(&app, &format!("k{}", number % 5), 0).await)).await;
    for reply in replies.iter().filter(|reply| reply.status != 200) {
        reply.problem(409, "in_progress", "still running");
    }
    assert_eq!(server.seen("tools/call").len(), 6);
}

#[tokio::test]
async fn a_call_that_postgres_refuses_is_not_sent_and_fails_no_other() {
    let (app, server) = setup().await;
    app.database.execute("ALTER TABLE calls ADD CHECK (idempotency_key <> 'k30')").await;

    let replies = join_all((0..60).map(async |number| keyed_echo(&app, &format!("k{number}"), number).await)).await;
    let failed: Vec<_> = (0..60).filter(|number| replies[*number].status != 200).collect();
    assert_eq!((failed, server.seen("tools/call").len()), (vec![30], 60));
}

#[tokio::test]
async fn a_locked_call_keeps_no_other_result_from_being_stored() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let mut calls = Vec::new();
    for _ in 0..10 {
        calls.push(start_held_call(&app, &server).await);
    }
    let locked = calls.remove(5);
    let mut locks = app.database.superuser().await;
    let lock = format!("BEGIN; SELECT FROM calls WHERE id = '{}' FOR UPDATE", text(&locked));
    sqlx::raw_sql(sqlx::AssertSqlSafe(lock)).execute(&mut locks).await.unwrap();

    server.release.send_replace(true);
    for call in &calls {
        assert_eq!(app.ended(call).await["status"], "succeeded");
    }
    drop(locks);
    assert_eq!(app.ended(&locked).await["status"], "succeeded");
}

#[tokio::test]
async fn a_repeated_key_replays_its_result_although_the_call_would_now_be_refused() {
    let (app, server) = setup().await;
    let first = keyed_echo(&app, "k", 1).await.ok();
    app.put("/v1/rules/closed", json!({"tools": ["s.echo"], "effect": "deny"})).await.expect(201);

    assert_eq!(keyed_echo(&app, "k", 1).await.ok(), first);
    keyed_echo(&app, "k", 2).await.problem(422, "idempotency_mismatch", "different request");
    keyed_echo(&app, "other", 1).await.problem(403, "denied", "closed");
    assert_eq!((server.seen("tools/call").len(), app.column("/v1/calls?status=denied", "id").await.len()), (2, 1));
}
