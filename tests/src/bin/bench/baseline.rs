//! This build beside another, such as the one from before a change. `TOOLWAY_BASELINE_BIN` names the other.

use std::path::PathBuf;

use tokio::process::Command;
use toolway_tests::{
    fixture::MODERN,
    harness::{Database, Node, Served},
};

use crate::{
    at_most,
    load::{NOISE, Target, cpu_ratio, interleave, ratio, side_by_side},
    mcp, shipped, upstream,
};

pub(crate) async fn measure(database: &Database) -> bool {
    let program = PathBuf::from(std::env::var_os("TOOLWAY_BASELINE_BIN").expect("set TOOLWAY_BASELINE_BIN"));
    let its_database = Database::create().await;
    let migrated = Command::new(&program).arg("migrate").env("DATABASE_URL", its_database.url()).status().await;
    assert!(migrated.unwrap().success(), "the baseline could not migrate its database");

    let upstream = Served::start(upstream::routes()).await;
    let nodes = [
        ("This build", Node::start(&database.url(), &[]).await),
        ("Baseline", Node::start_program(&program, &its_database.url(), &[]).await),
    ];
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
    let keyed = pair(&rest).map(|target| Target { headers: vec!["Idempotency-Key: {once}".into()], ..target });
    let [ours, theirs] = interleave(database, keyed).await;
    println!("Keyed calls a second, as a multiple of the baseline's: {}", ratio(&ours, &theirs, |it| it.per_second));
    is_met
}
