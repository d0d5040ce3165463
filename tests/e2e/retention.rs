//! A retention that is raised while a worker is still deleting by the old one.

use toolway_tests::fixture::model::Model;

use crate::support::*;

/// The first batch that is deleted from `TABLE_NAME` raises the retention. Sequences count the batches and their rows, and can
/// be read before a batch has committed.
const RAISE_AFTER_FIRST_BATCH: &str = "
    CREATE SEQUENCE batches;
    CREATE SEQUENCE deleted_rows;
    CREATE FUNCTION raise_retention() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
    BEGIN
        UPDATE tenants SET retention_days = 365;
        PERFORM nextval('deleted_rows') FROM gone;
        PERFORM nextval('batches');
        RETURN NULL;
    END $$;
    CREATE TRIGGER raise_retention AFTER DELETE ON TABLE_NAME REFERENCING OLD TABLE AS gone
        FOR EACH STATEMENT EXECUTE FUNCTION raise_retention()";

/// 2,500 calls that ended 40 days ago.
const OLD_CALLS: &str = "
    INSERT INTO TABLE_NAME (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
    SELECT tenant_id, first_call_id(at) || repeat('0', 18), '', 's', 't', 'succeeded', at, at
    FROM tenants, generate_series(1, 2500) AS n, LATERAL (SELECT now() - make_interval(days => 40, secs => n) AS at) AS past
    WHERE name = 'acme'";

/// Runs `make_old` while no worker is up. Returns how many rows a new worker deletes from `table` in its first two batches.
async fn rows_deleted(mut app: App, table: &str, make_old: &str) -> i64 {
    app.node.end(Signal::TERM).await;
    let statements = format!("{make_old}; {RAISE_AFTER_FIRST_BATCH}").replace("TABLE_NAME", table);
    app.database.execute(statements.leak()).await;

    app.node = app.another_node().await;
    until("a second batch has run", async || app.database.number("SELECT last_value FROM batches").await >= 2).await;
    app.database.number("SELECT last_value FROM deleted_rows").await
}

#[tokio::test]
async fn raising_the_retention_stops_the_deletion_of_plain_calls() {
    assert_eq!(rows_deleted(App::start().await, "call_log", OLD_CALLS).await, 2000);
}

#[tokio::test]
async fn raising_the_retention_stops_the_deletion_of_durable_calls() {
    assert_eq!(rows_deleted(App::start().await, "calls", OLD_CALLS).await, 1000);
}

#[tokio::test]
async fn raising_the_retention_stops_the_deletion_of_runs() {
    let app = App::start().await;
    let model = Model::scripted([Default::default()]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    // A batch takes only the latest run of a conversation.
    let first = app.post("/v1/runs", json!({"model": "p/m", "input": "hi"})).await.ok();
    app.post("/v1/runs", json!({"model": "p/m", "input": "hi", "conversation": first["conversation"]})).await.ok();

    let make_old = "UPDATE runs SET finished_at = finished_at - interval '40 days'";
    assert_eq!(rows_deleted(app, "runs", make_old).await, 1);
}
