//! The CPU that a call costs when an API node forwards it to a worker, compared with a call that is not forwarded.

use serde_json::json;
use toolway_tests::harness::{Cluster, Database, Node, Served};

use crate::{
    at_most,
    load::{Target, cpu_ratio, interleave},
    upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let apart = Database::migrated().await;
    let single = Node::start(&apart.url(), &[]).await;
    let cluster = Cluster::start(&database.url(), 1, 1, &[]).await;
    let (arguments, _) = upstream::exchange();
    let target = async |name, nodes: Vec<&Node>| {
        let tenant = nodes[0].tenant("bench").await;
        // A legacy server needs a session. API nodes never hold sessions, so every call is forwarded.
        tenant.add_server("up", json!({"url": server.url("/1"), "protocol_version": upstream::LEGACY})).await;
        tenant.call("up.echo0", &arguments).await.ok();
        Target {
            pids: nodes.iter().map(|node| node.pid()).collect(),
            ..Target::toolway(name, nodes[0], tenant.token(), "up")
        }
    };
    let targets = [target("local", vec![&single]).await, target("forwarded", cluster.nodes().collect()).await];
    let [local, forwarded] = interleave(database, targets).await;
    let hops = cluster.apis[0].metric(r#"toolway_hops_total{outcome="answered"}"#).await.unwrap();
    assert!(hops >= forwarded.iter().map(|round| round.calls).sum(), "only {hops} calls were forwarded");
    at_most(
        "CPU of both nodes for a forwarded call, as a multiple of a local one's",
        cpu_ratio(&forwarded, &local),
        2.5,
    )
}
