//! How long it takes to revoke a key on all nodes and to fail over from a dead worker, with the default lease and
//! without Redis.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::json;
use toolway_tests::harness::{Cluster, Database, until};

use crate::at_most;

const REVOCATIONS: usize = 10;
const KILLS: usize = 3;

pub(crate) async fn measure(database: &Database) -> bool {
    let mut cluster = Cluster::start(&database.url(), 2, KILLS + 1, &[]).await;
    cluster.redis.kill().await;
    let tenant = cluster.apis[0].tenant("bench").await;
    tenant.add_server("demo", json!({"builtin": "demo"})).await;

    let mut slowest_revocation = 0.0_f64;
    for _ in 0..REVOCATIONS {
        let key = tenant.post("/v1/keys", "").await.expect(201);
        let elsewhere = tenant.with_token(key["secret"].as_str().unwrap()).at(&cluster.apis[1].url);
        elsewhere.get("/v1/servers").await.ok();
        tenant.delete(&format!("/v1/keys/{}", key["id"].as_str().unwrap())).await.expect(204);
        let since = Instant::now();
        until("the key is refused", async || elsewhere.get("/v1/servers").await.status == 401).await;
        slowest_revocation = slowest_revocation.max(since.elapsed().as_secs_f64());
    }

    let call = async || tenant.call("demo.calculate", json!({"operation": "add", "x": 1, "y": 2})).await;
    call().await.ok();
    let mut slowest_failover = 0.0_f64;
    for _ in 0..KILLS {
        let owner = cluster.sessions().await.iter().position(|count| *count == 1).unwrap();
        let since = Instant::now();
        cluster.workers.remove(owner).end(Signal::KILL).await;
        let reply = call().await;
        assert_eq!((reply.status, reply.header("toolway-session-reset")), (200, Some("true")));
        slowest_failover = slowest_failover.max(since.elapsed().as_secs_f64());
    }
    at_most("seconds until another node refuses a deleted key", slowest_revocation, 2.0)
        & at_most("seconds from `kill -9` of a worker to a result from another", slowest_failover, 15.0)
}
