//! The cost of calls that are spread over 10,000 tenants, each with its own key, limit, server and session, compared
//! with the calls of one tenant.

use futures_util::{StreamExt, stream};
use toolway_tests::harness::{Database, Node, Served, memory};

use crate::{
    MIB, at_most,
    load::{Target, cpu_ratio, interleave},
    other_build::OtherBuild,
    shipped::{self, has_logged, server, tenant},
    upstream,
};

const TENANTS: usize = 10_000;
const SETTINGS: [(&str, &str); 1] = [("TOOLWAY_MAX_SESSIONS", "20000")];

pub(crate) async fn measure(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let url = served.url("/guarded/json");
    let apart = Database::migrated().await;
    let single = Node::start(&apart.url(), &SETTINGS).await;
    let crowded = Node::start(&database.url(), &SETTINGS).await;
    let (old_single, old_crowded) = (OtherBuild::released(&SETTINGS).await, OtherBuild::released(&SETTINGS).await);

    let targets = [
        shipped::target("One tenant", &single, &url).await,
        crowd("10,000 tenants", &crowded, &url).await,
        shipped::target("One tenant of 0.1.0", &old_single.node, &url).await,
        crowd("10,000 tenants of 0.1.0", &old_crowded.node, &url).await,
    ];
    let [one, many, old_one, old_many] = interleave(database, targets).await;
    println!("MiB resident with 10,000 tenants: {:.0}", memory(crowded.pid(), "VmRSS") as f64 / MIB);
    println!("0.1.0: CPU a call, as a multiple of one tenant's: {}", cpu_ratio(&old_many, &old_one));
    println!("CPU among 10,000 tenants, as a multiple of 0.1.0's: {}", cpu_ratio(&many, &old_many));
    at_most("CPU a call, as a multiple of one tenant's", cpu_ratio(&many, &one), 1.15)
        & has_logged(database, &crowded, &[&many]).await
}

/// Creates the tenants, and returns a target that calls for each in turn.
async fn crowd(name: &'static str, crowded: &Node, url: &str) -> Target {
    let servers = [("up", server(url))];
    let make = async |number| tenant(crowded, &format!("t{number}"), &servers).await.token().to_owned();
    let tokens: Vec<_> = stream::iter(0..TENANTS).map(make).buffer_unordered(4).collect().await;
    // Creating a tenant evicts a few others from the cache. Warm them all again, so that reloading them is not
    // measured.
    let api = &crowded.operator();
    let warm = async |token: &String| drop(api.with_token(token).call("up.echo0", upstream::exchange().0).await.ok());
    stream::iter(&tokens).for_each_concurrent(8, warm).await;
    Target { tokens, ..Target::toolway(name, crowded, "", "up") }
}
