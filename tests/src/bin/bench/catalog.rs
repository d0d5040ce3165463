//! What a catalog of 5,000 tools costs, as a multiple of one of 500, and what a search costs beside a list.

use serde_json::json;
use toolway_tests::harness::{Database, Node, Served, memory};

use crate::{MIB, at_most, cpu, figures::Spread, median, upstream};

const ROUNDS: usize = 5;
/// The small catalog is requested more often, so that both measurements span a similar number of CPU clock ticks.
const TOOLS_PER_MEASURE: usize = 200_000;
const KEPT_CATALOGS: usize = 40;
const COSTS: [&str; 4] =
    ["ms CPU to fetch and list", "ms CPU to list from the cache", "ms CPU to search", "MiB to keep"];

async fn costs(database: &Database, url: String, tools: usize) -> [f64; 4] {
    let node = Node::start(&database.url(), &[]).await;
    let api = node.tenant("bench").await;
    api.add_server("s", json!({"url": url})).await;
    assert_eq!(api.column("/v1/tools", "name").await.len(), tools);

    let before = memory(node.pid(), "VmRSS");
    for user in 0..KEPT_CATALOGS {
        api.user(&user.to_string()).get("/v1/servers/s/tools/echo0").await.ok();
    }
    let kept = (memory(node.pid(), "VmRSS") - before) as f64 / MIB / KEPT_CATALOGS as f64;

    let times = TOOLS_PER_MEASURE / tools;
    let ms_each = async |path: &str, is_cold: bool| {
        let before = cpu(node.pid());
        for _ in 0..times {
            if is_cold {
                api.delete("/v1/sessions").await.expect(204);
            }
            assert_eq!(api.get(path).await.status, 200);
        }
        (cpu(node.pid()) - before).as_secs_f64() * 1e3 / times as f64
    };
    let costs = [
        ms_each("/v1/tools", true).await,
        ms_each("/v1/tools", false).await,
        ms_each("/v1/tools?q=give+back+the+text+of+tool+7", false).await,
        kept,
    ];
    node.operator().delete("/v1/tenants/bench").await.expect(204);
    costs
}

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([costs(database, server.url("/500"), 500).await, costs(database, server.url("/5000"), 5000).await]);
    }
    let mut is_met = true;
    for (place, cost) in COSTS.iter().enumerate() {
        let [small, large] = [0, 1].map(|size| median(rounds.iter().map(|round| round[size][place]).collect()));
        is_met &= at_most(&format!("{cost}: {small:.2} for 500, {large:.2} for 5,000; ratio"), large / small, 12.0);
    }
    for (size, tools) in ["500", "5,000"].iter().enumerate() {
        let ratios = Spread::of(rounds.iter().map(|round| round[size][2] / round[size][1]));
        is_met &= at_most(&format!("CPU to search {tools} tools, as a multiple of that to list them"), ratios, 3.0);
    }
    is_met
}
