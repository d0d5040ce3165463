//! The cost of calls that are spread over 10,000 tenants, each with its own key, limit, server and session, compared
//! with the calls of one tenant.

use futures_util::{StreamExt, stream};
use toolway_tests::harness::{Database, Node, Served, memory};

use crate::{
    MIB, at_most,
    load::{Round, Target, cpu_ratio, interleave},
    other_build::OtherBuild,
    shipped::{self, has_logged, server, tenant},
    upstream,
};

const TENANTS: usize = 10_000;
const SETTINGS: [(&str, &str); 1] = [("TOOLWAY_MAX_SESSIONS", "20000")];

pub(crate) async fn measure(database: &Database) -> bool {
    let served = Served::start(upstream::routes()).await;
    let url = served.url("/guarded/json");
    {
        let (single, crowded) = (OtherBuild::released(&SETTINGS).await, OtherBuild::released(&SETTINGS).await);
        let [one, many] = compare(database, &single.node, &crowded.node, &url).await;
        println!("0.1.0: CPU a call, as a multiple of one tenant's: {}", cpu_ratio(&many, &one));
    }

    let apart = Database::migrated().await;
    let single = Node::start(&apart.url(), &SETTINGS).await;
    let crowded = Node::start(&database.url(), &SETTINGS).await;
    let [one, many] = compare(database, &single, &crowded, &url).await;
    at_most("CPU a call, as a multiple of one tenant's", cpu_ratio(&many, &one), 1.15)
        & has_logged(database, &crowded, &[&many]).await
}

async fn compare(database: &Database, single: &Node, crowded: &Node, url: &str) -> [Vec<Round>; 2] {
    let servers = [("up", server(url))];
    let one = shipped::target("one tenant", single, url).await;
    let make = async |number| tenant(crowded, &format!("t{number}"), &servers).await.token().to_owned();
    let tokens: Vec<_> = stream::iter(0..TENANTS).map(make).buffer_unordered(4).collect().await;
    // Creating a tenant evicts a few others from the cache. Warm them all again, so that reloading them is not
    // measured.
    let api = &crowded.operator();
    let warm = async |token: &String| drop(api.with_token(token).call("up.echo0", upstream::exchange().0).await.ok());
    stream::iter(&tokens).for_each_concurrent(8, warm).await;
    let many = Target { tokens, ..Target::toolway("10,000 tenants", crowded, "", "up") };
    let rounds = interleave(database, [one, many]).await;
    println!("MiB resident with 10,000 tenants: {:.0}", memory(crowded.pid(), "VmRSS") as f64 / MIB);
    rounds
}
