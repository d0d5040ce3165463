//! The memory that greedy readers and long conversations make a node hold, against its default budget.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpSocket, time::sleep};
use toolway_tests::{
    fixture::{
        http::Fixture,
        model::{Model, call, say},
    },
    harness::{Api, Database, Node, memory},
};

use crate::{MIB, at_most};

const BUDGET_MIB: f64 = 512.0;

/// Starts a node for `load` alone, and compares the growth of its peak with the budget.
async fn within_budget(database: &Database, api: &Api, what: &str, load: impl AsyncFnOnce(&Node, Api)) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let before = memory(node.pid(), "VmHWM");
    load(&node, api.at(&node.url)).await;
    at_most(&format!("Growth in MiB with {what}"), (memory(node.pid(), "VmHWM") - before) as f64 / MIB, BUDGET_MIB)
}

async fn unread_streams(database: &Database, api: &Api) -> bool {
    let server = Fixture::start(json!({})).await;
    let model = Model::scripted([call(&[("s__big", r#"{"bytes": 3500000}"#); 5]), say("Done.")]).await;
    api.add_server("s", json!({"url": server.url()})).await;
    api.put("/v1/providers/p", model.provider()).await;
    let run = api.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await.ok();
    assert_eq!(run["tool_calls"][4]["status"], "succeeded");

    let (id, token) = (run["id"].as_str().unwrap(), api.token());
    let request = format!("GET /v1/runs/{id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n");
    let load = async |node: &Node, _| {
        let mut unread = Vec::new();
        // They come one after another, so that they share no read.
        for _ in 0..60 {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            let mut stream = socket.connect(node.url["http://".len()..].parse().unwrap()).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
            unread.push(stream);
            sleep(Duration::from_millis(100)).await;
        }
        sleep(Duration::from_secs(5)).await;
    };
    within_budget(database, api, "60 unread streams of a run with five results of 3.5 MB", load).await
}

async fn long_conversation(database: &Database, api: &Api) -> bool {
    let model = Model::scripted([say("Yes.")]).await;
    api.put("/v1/providers/p", model.provider()).await;
    let mut last = Value::Null;
    for _ in 0..10 {
        let request = json!({"model": "p/m", "input": "x".repeat(8_000_000), "servers": [], "previous_run": last});
        last = api.post("/v1/runs", request).await.ok()["id"].take();
    }

    let next = json!({"model": "p/m", "input": "Go on.", "previous_run": last});
    let load = async |_: &Node, api: Api| {
        let replies = join_all((0..8).map(|_| api.post("/v1/runs", &next))).await;
        let (refused, accepted): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 503);
        assert!(!accepted.is_empty() && accepted.iter().all(|reply| reply.ok()["status"] == "completed"));
        println!("{} continuations completed, and {} were refused", accepted.len(), refused.len());
    };
    within_budget(database, api, "eight continuations at once of ten runs of 8 MB", load).await
}

pub(crate) async fn measure(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[]).await;
    let api = node.tenant("runs").await;
    unread_streams(database, &api).await & long_conversation(database, &api).await
}
