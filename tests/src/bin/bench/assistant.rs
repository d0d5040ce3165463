//! Long conversations and the prompt cache, with a stand-in that has a context of 200,000 tokens.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::{Value, json};
use toolway_tests::{
    fixture::{
        http::Fixture,
        model::{CachingModel, Say, call, say, turn_of},
    },
    harness::{Api, Database, Node, memory},
};

use crate::{
    MIB, at_most,
    costs::conversation::tool,
    figures::{Spread, at_least},
};

const CONTEXT_TOKENS: u64 = 200_000;
const EARLY_TURN: usize = 50;
const LATE_TURN: usize = 500;
/// A prompt grows until it is compacted, so one turn's cost depends on its place in that cycle. This many turns cover
/// a whole cycle.
const CYCLE: usize = 20;
const ROUNDS: usize = 5;

/// Calls a tool with a result of 40 KiB for each question, and then answers.
fn look_and_answer(request: &Value) -> Say {
    let last_message = request["messages"].as_array().unwrap().last().unwrap();
    let last_block = last_message["content"].as_array().unwrap().last().unwrap();
    if last_block["text"].as_str().is_some_and(|text| text.starts_with("A question.")) {
        call(&[("s__big", r#"{"bytes": 40960}"#)])
    } else {
        say(&"An answer. ".repeat(18))
    }
}

/// Returns the new run's id.
async fn turn(api: &Api, previous: &Value) -> Value {
    let request = json!({"model": "p/m", "input": "A question. ".repeat(16), "previous_run": previous, "allowed_tools": ["s.big"]});
    let mut run = api.post("/v1/runs", request).await.ok();
    assert_eq!(run["stop_reason"], "answered", "{}", run["error"]);
    assert_eq!(run["tool_calls"][0]["status"], "succeeded");
    run["id"].take()
}

/// Repeats the cycle of turns that ends with `last_turn` on a new node. Returns the mean milliseconds of a turn, and
/// the growth of the node's peak in MiB.
async fn repeat_cycle(database: &Database, api: &Api, runs: &[Value], last_turn: usize) -> (f64, f64) {
    let mut node = Node::start(&database.url(), &[]).await;
    let api = api.at(&node.url);
    turn(&api, &Value::Null).await;

    let (peak_before, start) = (memory(node.pid(), "VmHWM"), Instant::now());
    for previous in &runs[last_turn - CYCLE..last_turn] {
        turn(&api, previous).await;
    }
    let growth = (memory(node.pid(), "VmHWM") - peak_before) as f64 / MIB;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3 / CYCLE as f64;
    node.end(Signal::TERM).await;
    (milliseconds, growth)
}

async fn long_conversation(database: &Database, tenant: &str, models: Value) -> bool {
    let mut node = Node::start(&database.url(), &[]).await;
    let api = &node.tenant(tenant).await;
    let server = Fixture::start(json!({})).await;
    let model = CachingModel::start(CONTEXT_TOKENS, look_and_answer).await;
    let mut provider = model.provider();
    provider["models"] = models;
    api.put("/v1/providers/p", provider).await.expect(201);
    api.add_server("s", json!({"url": server.url()})).await;

    // Each turn's id is at the turn's number.
    let mut runs = vec![Value::Null];
    for previous in 0..LATE_TURN {
        runs.push(turn(api, &runs[previous]).await);
    }
    println!("All {LATE_TURN} turns with results of 40 KiB have completed");
    // Each measured node has to be the only one, or another would hold the session and make its calls.
    node.end(Signal::TERM).await;

    let (mut times, mut memories) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (early_ms, early_mib) = repeat_cycle(database, api, &runs, EARLY_TURN).await;
        let (late_ms, late_mib) = repeat_cycle(database, api, &runs, LATE_TURN).await;
        println!(
            "A turn takes {early_ms:.0} and {late_ms:.0} ms, and the peak grows by {early_mib:.1} and {late_mib:.1} MiB"
        );
        times.push(late_ms / early_ms);
        memories.push(late_mib / early_mib);
    }
    at_most("Time at turn 500, as a multiple of that at turn 50", Spread::of(times), 2.0)
        & at_most("Memory at turn 500, as a multiple of that at turn 50", Spread::of(memories), 2.0)
}

async fn cache_reads(api: &Api) -> bool {
    let server = Fixture::start(json!({"tools": (0..99).map(tool).collect::<Vec<_>>()})).await;
    let ten_rounds = |request: &Value| match turn_of(request) {
        0..9 => call(&[("s__big", r#"{"bytes": 4096}"#)]),
        _ => say("Done."),
    };
    let model = CachingModel::start(CONTEXT_TOKENS, ten_rounds).await;
    api.put("/v1/providers/p", model.provider()).await.expect(201);
    api.add_server("s", json!({"url": server.url()})).await;

    let request =
        json!({"model": "p/m", "input": "Go.", "allowed_tools": ["s.t*", "s.big"], "disabled_tools": ["s.task"]});
    let events = api.stream("POST", "/v1/runs", request).await.rest().await;
    let run = &events.last().unwrap().data;
    assert_eq!((&events[0].data["tools"], &run["rounds"]), (&json!(100), &json!(10)));
    let [read, input] = ["cache_read_tokens", "input_tokens"].map(|count| run["usage"][count].as_f64().unwrap());
    at_least("Input read from the cache in ten rounds with 100 tools, in percent", (100.0 * read / input).into(), 80.0)
}

pub(crate) async fn measure(database: &Database) -> bool {
    println!("With the size of the context among the provider's facts:");
    let facts = json!({"m": {"context_tokens": CONTEXT_TOKENS}});
    let mut is_met = long_conversation(database, "known", facts).await;
    println!("Without it:");
    is_met &= long_conversation(database, "unknown", json!({})).await;
    let node = Node::start(&database.url(), &[]).await;
    is_met & cache_reads(&node.tenant("cache").await).await
}
