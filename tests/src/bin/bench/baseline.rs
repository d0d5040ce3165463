//! This build beside another, such as the one from before a change. `TOOLWAY_BASELINE_BIN` names the other.

use toolway_tests::{
    fixture::MODERN,
    harness::{Database, Node, Served},
};

use crate::{
    at_most,
    load::{NOISE, Target, cpu_ratio, interleave, ratio, side_by_side},
    mcp,
    other_build::OtherBuild,
    shipped, upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let baseline = OtherBuild::start("TOOLWAY_BASELINE_BIN", &[]).await;
    let this_build = Node::start(&database.url(), &[]).await;
    let upstream = Served::start(upstream::routes()).await;
    let nodes = [("This build", &this_build), ("Baseline", &baseline.node)];
    let mut rest = Vec::new();
    let mut through_mcp = Vec::new();
    for (name, node) in &nodes {
        let key = shipped::tenant(node, "bench", &[("up", shipped::server(&upstream.url("/guarded/json")))]).await;
        rest.push(Target::toolway(name, node, key.token(), "up"));
        through_mcp.push(mcp::target(name, node, &key, MODERN).await);
    }
    let pair = |targets: &[Target]| [targets[0].clone(), targets[1].clone()];

    let [ours, theirs] = side_by_side(database, pair(&rest)).await;
    let mut is_met = at_most("CPU for a warm call, as a multiple of the baseline's", cpu_ratio(&ours, &theirs), NOISE);
    let [ours, theirs] = side_by_side(database, pair(&through_mcp)).await;
    is_met &= at_most("The same through /mcp", cpu_ratio(&ours, &theirs), NOISE);

    let [ours, theirs] = interleave(database, pair(&rest)).await;
    println!("Warm calls a second, as a multiple of the baseline's: {}", ratio(&ours, &theirs, |it| it.per_second));
    let keyed = pair(&rest).map(Target::keyed);
    let [ours, theirs] = interleave(database, keyed).await;
    println!("Keyed calls a second, as a multiple of the baseline's: {}", ratio(&ours, &theirs, |it| it.per_second));
    is_met
}
