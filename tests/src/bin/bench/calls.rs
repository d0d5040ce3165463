//! The cost of a warm call, compared with other gateways.

use std::{env, fs, time::Duration};

use serde_json::json;
use toolway_tests::harness::{Certificate, Database, Node, Relay, Served, memory};

use crate::{
    chart,
    figures::{MIB, at_least, at_most},
    load::{CONNECTIONS, Target, cpu_ratio, interleave, postgres_ratio, rate_ratio},
    other_build::OtherBuild,
    peers::{Peer, Way, own_program},
    shipped::{self, has_logged, server, tenant},
    upstream::{self, ESCAPED, PLAIN, STDIO_FLAG},
};

pub(crate) async fn over_http(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let node = Node::start(&database.url(), &[]).await;
    let url = served.url("/guarded/json");
    let ours = shipped::target("Toolway", &node, &url).await;
    let released = OtherBuild::released(&[]).await;
    let old = shipped::target("Toolway 0.1.0", &released.node, &url).await;
    let nginx = Peer::nginx(served.address, "/guarded/json").await;
    let proxy = Peer::mcp_proxy(Way::Url(&url)).await;
    let mcpo = Peer::mcpo(Way::Url(&url)).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let resident = |field| memory(node.pid(), field) as f64 / MIB;
    let idle = resident("VmRSS");
    let own = resident("RssAnon");

    let targets = [nginx.target.clone(), ours, old, proxy.target.clone(), mcpo.target.clone()];
    let names = targets.each_ref().map(|target| target.name);
    let rounds = interleave(database, targets).await;
    chart::draw(&names, &rounds);
    let [nginx, ours, old, proxy, mcpo] = rounds;
    let megabytes = |variable| fs::metadata(env::var_os(variable).unwrap()).unwrap().len() as f64 / 1e6;
    println!(
        "0.1.0: CPU {} and Postgres's {} times nginx's, {} times mcp-proxy's calls a second, and {:.1} MB",
        cpu_ratio(&old, &nginx),
        postgres_ratio(&old, &nginx),
        rate_ratio(&old, &proxy),
        megabytes("TOOLWAY_RELEASED_BIN")
    );
    println!("MiB idle that are not mapped files: {own:.1}; resident after the load: {:.1}", resident("VmRSS"));
    at_most("CPU a call, as a multiple of nginx's", cpu_ratio(&ours, &nginx), 2.0)
        & at_most("Postgres's CPU a call, as a multiple of nginx's", postgres_ratio(&ours, &nginx), 0.5)
        & at_most("CPU a call, as a multiple of mcp-proxy's", cpu_ratio(&ours, &proxy), 0.5)
        & at_least("Calls a second, as a multiple of mcp-proxy's", rate_ratio(&ours, &proxy), 3.0)
        & at_least("Calls a second, as a multiple of mcpo's", rate_ratio(&ours, &mcpo), 50.0)
        & at_most("MB of the program", megabytes("TOOLWAY_BIN"), 40.0)
        & at_most("MiB resident when idle", idle, 30.0)
        & has_logged(database, &node, &[&ours]).await
}

pub(crate) async fn over_stdio(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let proxy = Peer::mcp_proxy(Way::Stdio).await;
    let settings = json!({"command": own_program(), "args": [STDIO_FLAG]});
    let key = tenant(&node, "bench", &[("up", settings)]).await;
    let mcpo = Peer::mcpo(Way::Stdio).await;
    let targets = [Target::toolway("Toolway", &node, key.token(), "up"), proxy.target.clone(), mcpo.target.clone()];
    let [ours, proxy, _] = interleave(database, targets).await;
    at_most("CPU a call, as a multiple of mcp-proxy's", cpu_ratio(&ours, &proxy), 0.6)
        & has_logged(database, &node, &[&ours]).await
}

/// Compares the standard call with two variants: SSE replies, and an upstream behind TLS.
pub(crate) async fn variants(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let streams = Served::start(upstream::routes()).await;
    let certificate = Certificate::generate();
    let relay = Relay::start(served.address, Some(&certificate)).await;
    let node = Node::start(&database.url(), &[("TOOLWAY_EGRESS_CA", certificate.ca.path().to_str().unwrap())]).await;
    let servers = [
        ("json", server(&served.url("/guarded/json"))),
        ("sse", server(&streams.url("/guarded/sse"))),
        ("tls", server(&format!("https://{}/guarded/json", relay.address))),
    ];
    let key = tenant(&node, "bench", &servers).await;
    let target = |name, server| Target::toolway(name, &node, key.token(), server);
    let targets = [target("JSON", "json"), target("SSE", "sse"), target("TLS", "tls")];
    let [json, sse, tls] = interleave(database, targets).await;
    println!("CPU a call with TLS, as a multiple of that without: {}", cpu_ratio(&tls, &json));
    // Each round ends with calls under way. Those are cancelled, which closes their connections.
    let opened = streams.connections() as f64 / (sse.len() + 1) as f64;
    at_most("CPU a call with SSE, as a multiple of that with JSON", cpu_ratio(&sse, &json), 1.25)
        & at_most("Connections opened for SSE in a round", opened, 2.0 * CONNECTIONS as f64)
        & has_logged(database, &node, &[&json, &sse, &tls]).await
}

pub(crate) async fn long_results(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let node = Node::start(&database.url(), &[]).await;
    let mut is_met = true;
    for (kind, text) in [("plain", &*PLAIN), ("escaped", &*ESCAPED)] {
        let path = format!("/guarded/{kind}");
        let key = tenant(&node, kind, &[("up", server(&served.url(&path)))]).await;
        let nginx = Peer::nginx(served.address, &path).await;
        let targets = [nginx.target.clone(), Target::toolway("Toolway", &node, key.token(), "up")];
        let [nginx, ours] = interleave(database, targets.map(|it| Target { expected: text.clone(), ..it })).await;
        is_met &= at_most(&format!("CPU for 1 MiB, {kind}, as a multiple of nginx's"), cpu_ratio(&ours, &nginx), 2.0);
    }
    is_met
}
