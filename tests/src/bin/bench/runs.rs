//! What runs cost, with a scripted model that answers at once.

use std::time::Instant;

use futures_util::{StreamExt, future::join_all, stream};
use serde_json::json;
use tokio::sync::watch;
use toolway_tests::{
    fixture::{
        http::event_stream,
        model::{KEY, Model, call, say, turn_of},
    },
    harness::{Api, Database, Node, memory},
};

use crate::{MIB, at_most, figures::Spread, load::CONNECTIONS};

const AT_ONCE: usize = 1000;

/// Measures many runs that stream at once. Each makes a call, and is then paused in the middle of its answer until all
/// have got that far.
async fn streaming(node: &Node, api: &Api) -> bool {
    let (release, released) = watch::channel(false);
    let model = Model::start(move |request, _| {
        if turn_of(request) == 0 {
            return call(&[("demo__now", "{}")]).response(request);
        }
        let mut head: Vec<_> =
            say(&"word ".repeat(100)).data(request).iter().map(|data| format!("data: {data}\n\n")).collect();
        let tail = head.split_off(50);
        let mut released = released.clone();
        let pause = stream::once(async move { released.wait_for(|it| *it).await.map(|_| stream::iter(tail)).unwrap() });
        event_stream(stream::iter(head).chain(pause.flatten()))
    })
    .await;
    api.put("/v1/providers/p", model.provider()).await;
    let starts = stream::iter(0..AT_ONCE).map(async |_| {
        let mut events = api.stream("POST", "/v1/runs", json!({"model": "p/m", "input": "Go."})).await;
        // A reader that has fallen behind gets a snapshot in place of the deltas.
        while !events.next().await.unwrap().name.starts_with("text.") {}
        events
    });
    let mut streams: Vec<_> = starts.buffer_unordered(CONNECTIONS).collect().await;
    release.send_replace(true);
    for run in join_all(streams.iter_mut().map(|events| events.find("run.completed"))).await {
        assert_eq!(
            (run["output_text"].as_str().unwrap().len(), &run["tool_calls"][0]["status"]),
            (500, &json!("succeeded"))
        );
    }
    at_most("Peak MiB with 1,000 runs streaming at once", memory(node.pid(), "VmHWM") as f64 / MIB, 256.0)
}

/// Returns the number of write transactions and the bytes stored for a run of `rounds` rounds with one call each.
async fn stored(database: &Database, api: &Api, rounds: usize) -> (f64, f64) {
    const TRANSACTIONS: &str = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint";
    const BYTES: &str = "SELECT ((SELECT coalesce(sum(length(t::text)), 0) FROM runs t)
        + (SELECT coalesce(sum(length(t::text)), 0) FROM run_events t)
        + (SELECT coalesce(sum(length(t::text)), 0) FROM calls t))::bigint";
    let model = Model::scripted([vec![call(&[("demo__now", "{}")]); rounds], vec![say("Done.")]].concat()).await;
    api.put("/v1/providers/p", model.provider()).await;
    let bytes = database.number(BYTES).await;
    let transactions = database.number(TRANSACTIONS).await;
    let run = api.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "max_rounds": 200})).await.ok();
    assert_eq!(run["tool_calls"].as_array().unwrap().len(), rounds);
    ((database.number(TRANSACTIONS).await - transactions) as f64, (database.number(BYTES).await - bytes) as f64)
}

/// The time until the first text of a streamed run, compared with sending the same request straight to the model.
async fn first_token(api: &Api) {
    let model = Model::scripted([say("A few words.")]).await;
    api.put("/v1/providers/p", model.provider()).await;
    let run = json!({"model": "p/m", "input": "Go."});
    let direct = Api::new(&model.served.url("")).with_token(KEY);
    api.post("/v1/runs", &run).await.ok();
    let request = &model.requests()[0];
    let direct = direct.with("Content-Type", "application/json");
    let mut added = Vec::new();
    for _ in 0..200 {
        let start = Instant::now();
        let mut reply = direct.request("POST", "/v1/chat/completions").body(request.to_string()).send().await.unwrap();
        assert!(reply.status() == 200 && reply.chunk().await.unwrap().is_some());
        let straight = start.elapsed();
        reply.bytes().await.unwrap();

        let start = Instant::now();
        let mut events = api.stream("POST", "/v1/runs", &run).await;
        while !events.next().await.unwrap().name.starts_with("text.") {}
        added.push((start.elapsed().as_secs_f64() - straight.as_secs_f64()) * 1e3);
        events.rest().await;
    }
    println!("ms added to the first token: {:.2}", Spread::of(added));
}

pub(crate) async fn measure(database: &Database) -> bool {
    let node = Node::start(&database.url(), &[("TOOLWAY_DATABASE_CONNECTIONS", "16")]).await;
    let api = node.tenant("bench").await;
    api.add_server("demo", json!({"builtin": "demo"})).await;
    let short = stored(database, &api, 10).await;
    let long = stored(database, &api, 100).await;
    println!("10 rounds: {} transactions, {} bytes; 100 rounds: {} and {}", short.0, short.1, long.0, long.1);
    let is_met = at_most("Writing transactions for each further round", (long.0 - short.0) / 90.0, 4.0)
        & at_most("Bytes of 100 rounds, as a multiple of those of 10", long.1 / short.1, 10.5)
        & streaming(&node, &api).await;
    first_token(&api).await;
    is_met
}
