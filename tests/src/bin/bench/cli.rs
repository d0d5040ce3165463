//! How long `toolway call` takes from start to exit, compared with curl for the same call.

use std::time::Instant;

use serde_json::json;
use tokio::process::Command;
use toolway_tests::harness::{Database, Node, Served, toolway};

use crate::{at_most, median, upstream};

const PAIRS: usize = 200;

async fn ms_to_run(command: &mut Command, expected: &str) -> f64 {
    let since = Instant::now();
    let output = command.output().await.unwrap();
    let elapsed = since.elapsed();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    elapsed.as_secs_f64() * 1e3
}

pub(crate) async fn measure(database: &Database) -> bool {
    let server = Served::start(upstream::routes()).await;
    let node = Node::start(&database.url(), &[]).await;
    let tenant = node.tenant("bench").await;
    let (arguments, expected) = upstream::exchange();
    tenant.add_server("up", json!({"url": server.url("/1")})).await;
    tenant.call("up.echo0", &arguments).await.ok();

    let mut curl = Command::new("curl");
    let mut ours = toolway();
    curl.args(["--disable", "--silent", "--noproxy", "*", "--data", &arguments.to_string()]);
    curl.args(["--oauth2-bearer", tenant.token(), &format!("{}/v1/servers/up/tools/echo0", node.url)]);
    ours.args(["call", "up", "echo0", "--text", arguments["text"].as_str().unwrap()]);
    ours.env("TOOLWAY_URL", &node.url).env("TOOLWAY_KEY", tenant.token());

    // Alternate the two, so that drift in the machine's speed affects both equally.
    let mut pairs = Vec::new();
    for _ in 0..PAIRS {
        pairs.push([ms_to_run(&mut curl, &expected).await, ms_to_run(&mut ours, &expected).await]);
    }
    for (place, name) in ["curl", "toolway call"].iter().enumerate() {
        println!("{name}: {:.1} ms from start to end", median(pairs.iter().map(|pair| pair[place]).collect()));
    }
    let ratios = pairs.iter().map(|[curl, ours]| ours / curl).collect();
    at_most("Time for a command, as a multiple of curl's", median(ratios), 3.0)
}
