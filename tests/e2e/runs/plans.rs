//! The number of rows that a run and the search for waiting work read does not grow with the tables, even if the query
//! planner's statistics are out of date.

use toolway_tests::fixture::model::{call, say};

use super::*;

/// Adds 2,000 ended runs, each with a call and an action, for the tenant that this expression gives. Their ids come
/// before those of new rows, so a scan that stops at its first match reads them all.
macro_rules! fill {
    ($tenant:literal) => {
        concat!(
            "SET session_replication_role = replica;
             CREATE TEMP TABLE new AS SELECT ",
            $tenant,
            " AS tenant_id, n, first_call_id(now() - interval '1 hour') || n AS id
                 FROM generate_series(1, 2000) AS n;
             INSERT INTO runs (tenant_id, id, end_user, caller, mark, conversation, request, status, summary, finished_at)
             SELECT tenant_id, id, '', '', '', id, '{}', 'completed', '{}', now() FROM new;
             INSERT INTO calls (tenant_id, id, run_id, end_user, server, tool, status, created_at, finished_at)
             SELECT tenant_id, id, id, '', 's', 'echo', 'succeeded', now(), now() FROM new;
             INSERT INTO actions (tenant_id, id, call_id, run_id, end_user, server, kind, status, expires_at)
             SELECT tenant_id, n::text, id, id, '', 's', 'approval', 'approved', now() FROM new;"
        )
    };
}

const NO_ANALYSIS: &str = "ALTER TABLE runs SET (autovacuum_enabled = false);
    ALTER TABLE calls SET (autovacuum_enabled = false); ALTER TABLE actions SET (autovacuum_enabled = false)";
const ROWS_READ: &str =
    "SELECT sum(seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid))::bigint
    FROM pg_stat_user_tables AS t WHERE relname IN ('runs', 'calls', 'actions')";

#[tokio::test]
async fn a_tenant_that_has_outgrown_the_statistics_has_its_rows_looked_up_and_not_scanned() {
    for beliefs in ["", concat!(fill!("n::text"), "ANALYZE")] {
        let model = Model::scripted([call(&[("s__echo", "{}")]), say("Done.")]).await;
        let (mut app, _server) = with_model(App::with(&[("TOOLWAY_DATABASE_CONNECTIONS", "2")]).await, &model).await;
        app.database.execute(NO_ANALYSIS).await;
        app.database.execute(beliefs).await;
        // Postgres caches a prepared statement's plan from its sixth use on a connection.
        for _ in 0..12 {
            run(&app, json!({})).await;
        }
        app.database.execute(fill!("(SELECT tenant_id FROM definitions LIMIT 1)")).await;
        assert_eq!(statuses(&run(&app, json!({})).await), ["succeeded"]);
        // After an approval, a worker has to find the call, the run and its conversation.
        let waiting = run(&app, json!({"auto_execute": false})).await;
        app.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
        assert_eq!(statuses(&app.run_reaching(&waiting, "completed").await), ["succeeded"]);
        app.node.end(Signal::TERM).await;
        let rows = app.database.statistic(ROWS_READ).await;
        let by_index = "SELECT string_agg(indexrelname || ': ' || idx_tup_read, ', ') FROM pg_stat_user_indexes
            WHERE idx_tup_read >= 500";
        let by_index: Option<String> =
            sqlx::query_scalar(by_index).fetch_one(&mut app.database.superuser().await).await.unwrap();
        assert!(rows < 2000, "{rows} rows were read; {by_index:?}");
    }
}
