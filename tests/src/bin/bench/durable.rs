//! Keyed calls and whole runs, compared with release 0.1.0.

use serde_json::json;
use toolway_tests::{
    fixture::model::{Model, call, say},
    harness::{Database, Node, Served},
};

use crate::{
    figures::{at_least, at_most},
    load::{Target, cpu_ratio, interleave, rate_ratio},
    other_build::OtherBuild,
    peers::Peer,
    shipped, upstream,
};

const SETTINGS: [(&str, &str); 1] = [("TOOLWAY_DATABASE_CONNECTIONS", "16")];

pub(crate) async fn measure(database: &Database) -> bool {
    let node = Node::start(&database.url(), &SETTINGS).await;
    let released = OtherBuild::released(&SETTINGS).await;
    keyed_calls(database, &node, &released.node).await & runs(database, &node, &released.node).await
}

async fn keyed_calls(database: &Database, node: &Node, released: &Node) -> bool {
    let served = Served::start(upstream::routes()).await;
    let url = served.url("/guarded/json");
    let nginx = Peer::nginx(served.address, "/guarded/json").await;
    let ours = shipped::target("Keyed calls", node, &url).await.keyed();
    let old = shipped::target("Keyed calls of 0.1.0", released, &url).await.keyed();
    let [nginx, ours, old] = interleave(database, [nginx.target.clone(), ours, old]).await;

    let stored = database.number("SELECT count(*) FROM calls WHERE status = 'succeeded'").await;
    assert!(stored as f64 >= ours.iter().map(|round| round.calls).sum(), "only {stored} calls are stored");
    println!("0.1.0: CPU for a keyed call, as a multiple of nginx's: {}", cpu_ratio(&old, &nginx));
    at_most("CPU for a keyed call, as a multiple of nginx's", cpu_ratio(&ours, &nginx), 10.0)
        & at_least("Keyed calls a second, as a multiple of 0.1.0's", rate_ratio(&ours, &old), 6.0)
}

/// Each run has two rounds: one call, and an answer.
async fn runs(database: &Database, node: &Node, released: &Node) -> bool {
    let model = Model::scripted([call(&[("demo__now", "{}")]), say("Done.")]).await;
    let target = async |name, node: &Node| {
        let api = node.tenant("runs").await;
        api.add_server("demo", json!({"builtin": "demo"})).await;
        api.put("/v1/providers/p", model.provider()).await.expect(201);
        Target {
            url: format!("{}/v1/runs", node.url),
            body: json!({"model": "p/m", "input": "Go."}).to_string(),
            expected: r#""output_text":"Done.""#.into(),
            ..Target::toolway(name, node, api.token(), "demo")
        }
    };
    let targets = [target("Runs", node).await, target("Runs of 0.1.0", released).await];
    let [ours, old] = interleave(database, targets).await;
    at_least("Runs a second, as a multiple of 0.1.0's", rate_ratio(&ours, &old), 3.0)
}
