//! The memory of an idle session. Each has its own user, its catalog, and an open stream for notifications.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use toolway_tests::harness::{Cluster, Database, Served, memory};

use crate::{at_most, cpu, upstream};

const SESSIONS: usize = 10_000;
const IDLE_TIME: Duration = Duration::from_secs(10);

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let cluster = Cluster::start(&database.url(), 1, 1, &[("TOOLWAY_MAX_SESSIONS", "30000")]).await;
    let tenant = cluster.apis[0].tenant("bench").await;
    let worker = &cluster.workers[0];
    let settings = json!({"url": server.url("/10"), "protocol_version": upstream::LEGACY, "idle_seconds": 3600});
    tenant.add_server("up", settings).await;
    let call =
        async |user: usize| drop(tenant.user(&user.to_string()).call("up.echo0", upstream::exchange().0).await.ok());
    call(SESSIONS).await;
    let before = memory(worker.pid(), "VmRSS");
    stream::iter(0..SESSIONS).for_each_concurrent(16, call).await;

    let busy = cpu(worker.pid());
    tokio::time::sleep(IDLE_TIME).await;
    let after = memory(worker.pid(), "VmRSS");
    let idle_cpu = cpu(worker.pid()) - busy;
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", worker.pid())).unwrap().count();
    assert!(cluster.sessions().await == [SESSIONS as u64 + 1] && descriptors > SESSIONS, "{descriptors} descriptors");
    println!("{SESSIONS} idle sessions take {:.1}% of a core", 100.0 * idle_cpu.div_duration_f64(IDLE_TIME));
    at_most("KiB resident for each", (after - before) as f64 / 1024.0 / SESSIONS as f64, 64.0)
}
