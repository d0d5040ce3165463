//! Calls while retention deletes 10 million rows of another tenant one by one, as it does when their partition cannot
//! be dropped. The worker that deletes them is suspended in every other round.

use rustix::process::Signal;
use serde_json::json;
use toolway_tests::harness::{Database, Node, Served, until};

use crate::{
    figures::{at_least, at_most},
    load::{Target, cpu_ratio, interleave_with, rate_ratio},
    queries::fill,
    shipped::{server, tenant},
    upstream,
};

const SUSPENDED: &str = "Retention is suspended";
const ROWS: i32 = 10_000_000;
/// Five calls a second for three days. Calls that are newer than this have not expired.
const KEPT_ROWS: i32 = 5 * 3 * 86_400;
const OLDEST_CALL: &str = "SELECT extract(epoch FROM created_at)::bigint FROM call_log
                           WHERE tenant_id = (SELECT tenant_id FROM tenants WHERE name = 'bench') ORDER BY id LIMIT 1";

pub(crate) async fn measure(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let node = Node::start(&database.url(), &[("TOOLWAY_ROLE", "api")]).await;
    node.operator().put("/v1/tenants/bench", json!({"retention_days": 365})).await.expect(201);
    fill(database, KEPT_ROWS, KEPT_ROWS + ROWS).await;
    // Postgres would otherwise catch up with the new rows during the first rounds.
    database.execute("VACUUM call_log").await;
    database.execute("CHECKPOINT").await;

    let oldest = database.number(OLDEST_CALL).await;
    node.operator().patch("/v1/tenants/bench", json!({"retention_days": 1})).await.ok();
    // A new worker begins with retention. The server is stateless, so the API node calls it without the worker.
    let worker = Node::start(&database.url(), &[("TOOLWAY_ROLE", "worker")]).await;
    until("the API node knows the worker", async || node.metric("toolway_workers").await == Some(1.0)).await;
    let key = tenant(&node, "caller", &[("up", server(&served.url("/guarded/json")))]).await;
    until("retention has begun", async || database.number(OLDEST_CALL).await > oldest).await;
    let targets = [SUSPENDED, "Retention runs"].map(|name| Target::toolway(name, &node, key.token(), "up"));
    let switch = |target: &Target| worker.signal(if target.name == SUSPENDED { Signal::STOP } else { Signal::CONT });
    let [without, during] = interleave_with(database, targets, switch).await;
    // This also shows that rows were left throughout.
    println!("Rows deleted meanwhile: {}", 5 * (database.number(OLDEST_CALL).await - oldest));

    at_most("CPU a call, as a multiple of that without retention", cpu_ratio(&during, &without), 1.05)
        & at_least("Calls a second, as a multiple of those without it", rate_ratio(&during, &without), 0.95)
}
