//! Work that is committed is never answered with a refusal, and work that is refused never runs.

use std::collections::HashSet;

use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

/// Triggers that slow down inserts. The tenant's transactions then queue up, and most of them time out.
const SLOW_INSERTS: &str = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.2); RETURN NULL; END';
    CREATE TRIGGER slow BEFORE INSERT ON runs EXECUTE FUNCTION slow();
    CREATE TRIGGER slow BEFORE INSERT ON calls EXECUTE FUNCTION slow()";

/// Checks that a burst was partly refused, and that exactly the accepted part was stored.
async fn assert_stored_is_accepted(app: &App, replies: Vec<Reply>, stored_ids: &'static str) {
    let (accepted, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 202);
    assert!(!accepted.is_empty() && !refused.is_empty());
    refused.iter().for_each(|reply| assert_eq!(reply.problem(503, "overloaded", "")["retryable"], true));
    let accepted: HashSet<_> = accepted.iter().map(|reply| text(&reply.expect(202)["id"]).to_owned()).collect();
    let stored: Vec<String> =
        sqlx::query_scalar(stored_ids).fetch_all(&mut app.database.superuser().await).await.unwrap();
    assert_eq!(HashSet::from_iter(stored), accepted);
}

#[tokio::test]
async fn in_a_burst_of_background_runs_exactly_the_accepted_ones_are_stored() {
    let app = App::start().await;
    let model = Model::scripted([model::say("Hello.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    app.database.execute(SLOW_INSERTS).await;
    let request = json!({"model": "p/m", "input": "Hi.", "background": true});
    let replies = join_all((0..200).map(|_| app.post("/v1/runs", &request))).await;
    assert_stored_is_accepted(&app, replies, "SELECT id FROM runs").await;
}

#[tokio::test]
async fn in_a_burst_of_asynchronous_calls_exactly_the_accepted_ones_are_stored() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    app.call("demo.now", "").await.ok();
    app.database.execute(SLOW_INSERTS).await;
    let api = app.with("Prefer", "respond-async");
    // One user's calls share their transactions, and would all get through.
    let call = async |number| api.with("Toolway-User", &format!("u{}", number % 150)).call("demo.now", "").await;
    let replies = join_all((0..300).map(call)).await;
    assert_stored_is_accepted(&app, replies, "SELECT id FROM calls").await;
}
