//! API nodes and workers, as real processes on one Postgres and one Redis.

mod drain;
mod failures;
mod hop;
mod placement;
mod redis;
mod runs;
mod tls;

use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use toolway_tests::fixture::{
    http::event_stream,
    model::{Model, Say, call, delta, ending, say},
};

use crate::support::*;

const SHORT_LEASE: (&str, &str) = ("TOOLWAY_LEASE_SECONDS", "3");

/// Adds the fleet's first worker, and returns the relay through which the other nodes reach it.
async fn add_worker_behind_relay(fleet: &mut Fleet) -> Relay {
    let (reserved, address) = refusing_port();
    reserved.set_reuseaddr(true).unwrap();
    let relay = Relay::start(address, None).await;
    let listen = address.to_string();
    let url = format!("http://{}", relay.address);
    let settings = [("TOOLWAY_ROLE", "worker"), ("TOOLWAY_INTERNAL_LISTEN", &listen), ("TOOLWAY_ADVERTISE_URL", &url)];
    fleet.cluster.workers.push(Node::start(&fleet.database.url(), &settings).await);
    fleet.cluster.await_metric("toolway_workers", 1.0).await;
    relay
}

async fn add_model(fleet: &Fleet, turns: impl Into<Vec<Say>>) -> Model {
    let model = Model::scripted(turns).await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    model
}

/// Adds a model that streams `one `, `two ` and `three` in each turn. The sender sets how many of these it may send.
async fn add_gated_model(fleet: &Fleet) -> (Model, watch::Sender<usize>) {
    let (gate, open) = watch::channel(0);
    let model = Model::start(move |_, _| {
        let words = ["one ", "two ", "three"].map(|word| vec![delta(json!({"content": word}))]);
        let open = open.clone();
        let pieces = stream::iter(words.into_iter().enumerate()).then(move |(place, mut data)| {
            let mut open = open.clone();
            async move {
                let _ = open.wait_for(|allowed| *allowed > place).await;
                data.extend((place == 2).then(|| ending("stop")).into_iter().flatten());
                data.iter().map(|data| format!("data: {data}\n\n")).collect()
            }
        });
        event_stream(pieces)
    })
    .await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    (model, gate)
}

fn request(options: Value) -> Value {
    merged(json!({"model": "p/m", "input": "Go."}), options)
}

async fn start_run(api: &Api, options: Value) -> Value {
    api.post("/v1/runs", request(merged(options, json!({"background": true})))).await.expect(202)
}

async fn follow(api: &Api, run: &Value) -> Events {
    api.stream("GET", &format!("/v1/runs/{}/events", text(&run["id"])), "").await
}

/// The count that `s.count` gives, and whether the caller was told that the server's state had been lost.
async fn count(api: &Api) -> (u64, bool) {
    let reply = api.call("s.count", "").await;
    (reply.said().parse().unwrap(), reply.header("toolway-session-reset").is_some())
}
