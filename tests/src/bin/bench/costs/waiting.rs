//! The transactions of a node on which many streams wait for an approval, against those with one stream.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use toolway_tests::{
    fixture::model::{Model, call},
    harness::{Api, Database, Events, Node, Traffic},
};

use crate::{at_most, median};

const STREAMS: [usize; 2] = [200, 2000];
/// A rate is the median of three of these, since the node's housekeeping falls into one of them each minute.
const SPAN: Duration = Duration::from_secs(5);
/// The loops do not fall into each span equally often.
const TOLERANCE: f64 = 1.15;

#[derive(Clone, Copy)]
enum Kind {
    OneRun,
    ManyRuns,
    ManyCalls,
}

fn run_request() -> Value {
    json!({"model": "p/m", "input": "Go."})
}

/// Opens a stream, and reads it until it waits. `shared_run` is the path of the events of a run that waits.
async fn open(api: &Api, kind: Kind, shared_run: &str) -> Events {
    let mut events = match kind {
        Kind::OneRun => api.stream("GET", shared_run, "").await,
        Kind::ManyRuns => api.stream("POST", "/v1/runs", run_request()).await,
        Kind::ManyCalls => api.stream_call("demo.now", "").await,
    };
    events.find("action.required").await;
    events
}

pub(super) async fn measure(database: &Database) -> bool {
    let model = Model::scripted([call(&[("demo__now", "{}")])]).await;
    let traffic = Traffic::to(database).await;
    let node = Node::start(&traffic.url, &[("TOOLWAY_DATABASE_CONNECTIONS", "16")]).await;
    let api = node.tenant("waiting").await;
    api.put("/v1/providers/p", model.provider()).await.expect(201);
    api.add_server("demo", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    let run = api.post("/v1/runs", run_request()).await.ok();
    let shared_run = format!("/v1/runs/{}/events", run["id"].as_str().unwrap());

    let mut is_met = true;
    for (kind, name) in
        [(Kind::OneRun, "one run"), (Kind::ManyRuns, "as many runs"), (Kind::ManyCalls, "as many calls")]
    {
        let mut streams = Vec::new();
        let mut rate_with = async |count: usize| {
            let opening = stream::iter(streams.len()..count).map(|_| open(&api, kind, &shared_run));
            streams.extend(opening.buffer_unordered(8).collect::<Vec<_>>().await);
            median(stream::iter([SPAN; 3]).then(|span| traffic.transaction_rate(span)).collect().await)
        };
        let alone = rate_with(1).await;
        for count in STREAMS {
            let rate = rate_with(count).await;
            println!("{count} streams of {name}: {rate:.1} transactions a second; one stream: {alone:.1}");
            is_met &= at_most("Transactions, as a multiple of those with one stream", rate / alone, TOLERANCE);
        }
    }
    is_met
}
