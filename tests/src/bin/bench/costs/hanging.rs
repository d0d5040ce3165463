//! Lists across servers of which half hang: how many of the others are listed, and what the lists leave behind.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::{net::TcpSocket, time::sleep};
use toolway_tests::harness::{Api, Database, Node, Served};

use crate::{at_most, figures::at_least, upstream};

const SERVERS: [usize; 2] = [100, 1000];
const LISTS: usize = 100;

/// How many servers have failed in a list.
async fn errors(api: &Api) -> usize {
    api.get("/v1/tools?limit=1").await.ok()["errors"].as_array().unwrap().len()
}

pub(super) async fn measure(database: &Database) -> bool {
    let working = Served::start(upstream::routes()).await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let hanging = socket.listen(4096).unwrap();
    let urls = [format!("http://{}/mcp", hanging.local_addr().unwrap()), working.url("/1")];

    let mut is_met = true;
    for servers in SERVERS {
        let node = Node::start(&database.url(), &[("TOOLWAY_DATABASE_CONNECTIONS", "16")]).await;
        let tenant = node.tenant(&format!("hanging{servers}")).await;
        // The hanging servers come first in the order of names.
        let add = async |number: usize| {
            let settings = json!({"url": urls[2 * number / servers], "protocol_version": upstream::LEGACY});
            tenant.add_server(&format!("s{number:04}"), settings).await;
        };
        stream::iter(0..servers).for_each_concurrent(2, add).await;

        // The user comes first, so that the node knows nothing of these servers yet.
        for (who, api) in [("a user", tenant.user("alice")), ("a key without a user", tenant.clone())] {
            let mut listed = Vec::new();
            for _ in 0..3 {
                listed.push(servers - errors(&api).await);
            }
            println!("{servers} servers, for {who}: the first three lists have {listed:?}");
            let share = listed[2] as f64 / (servers / 2) as f64;
            is_met &= at_least("Working servers in the third list, as a share of all", share.into(), 1.0);
        }

        let tasks = async || node.metric("toolway_tasks").await.unwrap();
        let before = tasks().await;
        for _ in 0..LISTS / 20 {
            join_all([(); 20].map(|()| errors(&tenant))).await;
        }
        sleep(Duration::from_secs(1)).await;
        let after = tasks().await;
        println!("{servers} servers: {before} tasks before {LISTS} more lists, and {after} after them");
        is_met &= at_most("Tasks after those lists, as a multiple of those before", after / before, 1.2);
    }
    is_met
}
