//! Lists and look-ups with 1 million calls stored, and with 10 million. All the calls belong to one tenant, which is
//! the worst case.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;
use sqlx::AssertSqlSafe;
use toolway_tests::harness::{Database, Node};

use crate::{at_most, median};

/// Inserts five calls per second, going back from now, spread over 20 servers, 200 tools and 1,000 users. One in 50 has
/// failed, and one in a million has `rare` as its user, server and tool.
const FILL: &str = "
    INSERT INTO call_log (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
    SELECT tenant_id, first_call_id(at) || left(md5(n::text), 18), coalesce(rare, 'u' || n % 1000),
           coalesce(rare, 's' || n % 20), coalesce(rare, 't' || n % 200),
           CASE WHEN rare IS NOT NULL THEN 'denied' WHEN n % 50 = 0 THEN 'failed' ELSE 'succeeded' END, at, at
    FROM (SELECT tenant_id FROM tenants WHERE name = 'bench') AS tenant, generate_series($2, $1 + 1, -1) AS n,
         LATERAL (SELECT now() - n * interval '0.2 s' AS at, CASE WHEN n % 1000000 = 0 THEN 'rare' END AS rare) AS it";

/// The partitions that the log has after a month of use.
const DAILY_PARTITIONS: &str = "
    DO $$ BEGIN EXECUTE format('DROP TABLE call_log_until_%s', to_char(now() AT TIME ZONE 'UTC' + '1 day', 'YYYYMMDD')); END $$;
    SELECT add_call_log_partition(today - age, today - age + 1)
    FROM CAST(now() AT TIME ZONE 'UTC' AS date) AS today, generate_series(0, 30) AS age";

/// The rows that were read by scans of whole partitions, and the entries that were read from their indexes.
const COUNTS: [&str; 2] = [
    "SELECT sum(seq_tup_read)::bigint FROM pg_stat_user_tables WHERE starts_with(relname, 'call_log')",
    "SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE starts_with(relname, 'call_log')",
];

async fn counts(database: &Database) -> [i64; 2] {
    [database.statistic(COUNTS[0]).await, database.statistic(COUNTS[1]).await]
}

/// Adds the calls with these numbers to the tenant `bench`. Returns the id and the time of the call in the middle.
pub(crate) async fn fill(database: &Database, from: i32, to: i32) -> (String, String) {
    let mut connection = database.superuser().await;
    // Skip the checks of foreign keys, which would take a third of the time.
    sqlx::raw_sql("SET session_replication_role = replica").execute(&mut connection).await.unwrap();
    sqlx::query(FILL).bind(from).bind(to).execute(&mut connection).await.unwrap();
    sqlx::raw_sql("ANALYZE call_log").execute(&mut connection).await.unwrap();
    let middle = format!(
        "SELECT id, to_json(created_at) #>> '{{}}' FROM call_log ORDER BY tenant_id, id OFFSET {} LIMIT 1",
        to / 2
    );
    sqlx::query_as(AssertSqlSafe(middle)).fetch_one(&mut connection).await.unwrap()
}

pub(crate) async fn measure(database: &Database) -> bool {
    let mut node = Node::start(&database.url(), &[]).await;
    let api = node.tenant("bench").await;
    api.add_server("demo", json!({"builtin": "demo"})).await;
    node.end(Signal::TERM).await;
    database.execute(DAILY_PARTITIONS).await;
    let mut is_met = true;
    for (from, to) in [(0, 1_000_000), (1_000_000, 10_000_000)] {
        let (id, time) = fill(database, from, to).await;
        let before = counts(database).await;
        let time = time.replace('+', "%2B");
        let queries = [
            ("the newest", "calls".into(), 1),
            ("a page in the middle", format!("calls?cursor={id}"), 1),
            ("before a time", format!("calls?until={time}"), 1),
            ("since a time", format!("calls?since={time}"), 1),
            ("a common server and tool", "calls?server=s7&tool=t7".into(), 1),
            ("a rare server", "calls?server=rare".into(), 1),
            ("a rare tool", "calls?tool=rare".into(), 1),
            ("a rare user", "calls?user=rare".into(), 1),
            ("a rare status", "calls?status=denied".into(), 1),
            ("a user's failures", "calls?user=u50&status=failed".into(), 1),
            ("a tool that was never called", "calls?tool=none".into(), 0),
            ("a rule that never matched", "calls?rule=none".into(), 0),
            ("a run's calls", "calls?run_id=none".into(), 0),
            ("one call", format!("calls/{id}"), 0),
            ("usage", "usage".into(), 0),
            ("runs", "runs".into(), 0),
            ("actions", "actions".into(), 0),
            ("tools", "tools".into(), 1),
        ];
        node = Node::start(&database.url(), &[]).await;
        let api = api.at(&node.url);
        for (what, path, least) in &queries {
            let mut times = Vec::new();
            for _ in 0..9 {
                let start = Instant::now();
                let reply = api.get(&format!("/v1/{path}")).await;
                times.push(start.elapsed().as_secs_f64() * 1e3);
                assert!(reply.ok()["data"].as_array().map_or(0, Vec::len) >= *least, "{what}: {}", reply.text());
            }
            println!("{to} calls, {what}: {:.1} ms", median(times));
        }
        node.end(Signal::TERM).await;
        let after = counts(database).await;
        is_met &= at_most("Rows read by scans of the log", (after[0] - before[0]) as f64, 0.0)
            & at_most(
                "Index entries read for a query",
                (after[1] - before[1]) as f64 / (9 * queries.len()) as f64,
                1000.0,
            );
    }
    is_met
}
