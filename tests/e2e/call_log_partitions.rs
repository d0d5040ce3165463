//! The call log's partitions: how workers add and drop them, and what retention does to the calls in them.

use crate::support::*;

/// Replaces the log's partitions with one for each of the days from 12 days ago until today, and logs one call for each
/// tenant on each of the days that are 1, 5 and 10 days back. A call's tool is named after its age.
const OLD_CALLS: &str = "
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT relname FROM pg_class WHERE relname ~ '^call_log_until_[0-9]+$' LOOP
            EXECUTE format('DROP TABLE %I', name);
        END LOOP;
    END $$;
    SET TIME ZONE 'UTC';
    SELECT add_call_log_partition(current_date - age, current_date - age + 1) FROM generate_series(0, 12) AS age;
    INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
    SELECT tenant_id, first_call_id(at) || repeat('0', 18), '', 's', 'days' || age, 'succeeded', at, at
    FROM tenants, unnest(ARRAY[1, 5, 10]) AS age, LATERAL (SELECT now() - make_interval(days => age) AS at) AS past
    WHERE tenant_id <> 'shared'";

/// How many days ago the oldest partition ended.
const OLDEST_END: &str = "SELECT max((now() AT TIME ZONE 'UTC')::date - to_date(right(relname, 8), 'YYYYMMDD'))::bigint
    FROM pg_class WHERE relname ~ '^call_log_until_[0-9]+$'";

/// Whether a call that is made tomorrow has a partition.
const COVERS_TOMORROW: &str = "SELECT count(*) FROM pg_class
    WHERE relname ~ '^call_log_until_[0-9]+$' AND to_date(right(relname, 8), 'YYYYMMDD') > (now() AT TIME ZONE 'UTC')::date + 1";

#[tokio::test]
async fn a_partition_is_dropped_when_no_tenant_keeps_it_and_shorter_retentions_still_apply() {
    let mut app = App::start().await;
    let rival = app.node.tenant("rival").await;
    app.change_tenant(json!({"retention_days": 2})).await;
    app.node.operator().patch("/v1/tenants/rival", json!({"retention_days": 7})).await.ok();
    app.node.end(Signal::TERM).await;
    app.database.execute(OLD_CALLS).await;
    assert_eq!(app.database.number(COVERS_TOMORROW).await, 0);

    app.node = app.another_node().await;
    let stored = "SELECT count(*) FROM call_log";
    until("the expired calls are gone", async || app.database.number(stored).await == 3).await;
    assert_eq!(app.api.at(&app.node.url).column("/v1/calls", "tool").await, ["days1"]);
    assert_eq!(rival.at(&app.node.url).column("/v1/calls", "tool").await, ["days1", "days5"]);
    // The partition with the rival's call from 5 days ago is the oldest that is left.
    assert_eq!(app.database.number(OLDEST_END).await, 4);
    assert_eq!(app.database.number(COVERS_TOMORROW).await, 1);
}

#[tokio::test]
async fn an_expired_call_is_hidden_before_any_worker_removes_it() {
    let mut app = App::start().await;
    app.change_tenant(json!({"retention_days": 2})).await;
    app.node.end(Signal::TERM).await;
    app.database.execute(OLD_CALLS).await;

    let api_node = Node::start(&app.database.url(), &[("TOOLWAY_ROLE", "api")]).await;
    assert_eq!(app.api.at(&api_node.url).column("/v1/calls", "tool").await, ["days1"]);
    assert_eq!(app.database.number("SELECT count(*) FROM call_log").await, 3);
}

#[tokio::test]
async fn a_call_on_a_day_without_a_partition_is_logged_all_the_same() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let drop_todays = "DO $$ BEGIN
        EXECUTE format('DROP TABLE call_log_until_%s', to_char(now() AT TIME ZONE 'UTC' + '1 day', 'YYYYMMDD')); END $$";
    app.database.execute(drop_todays).await;

    app.call("demo.now", "").await.ok();
    assert_eq!(app.column("/v1/calls", "tool").await, ["now"]);
    assert_eq!(app.database.number("SELECT count(*) FROM call_log_default").await, 1);
}

#[tokio::test]
async fn the_log_refuses_a_call_that_has_not_ended() {
    let app = App::start().await;
    let insert = "INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
        VALUES ('shared', first_call_id(now()), '', 's', 't', 'running', now(), now())";
    let error = sqlx::raw_sql(insert).execute(&mut app.database.superuser().await).await.unwrap_err();
    assert!(error.to_string().contains("final_status"), "{error}");
}
