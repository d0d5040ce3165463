//! What a turn of a long conversation reads from Postgres, against the size of its prompt.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use serde_json::{Value, json};
use toolway_tests::{
    fixture::{
        http::Fixture,
        model::{Model, say},
    },
    harness::{Api, Database, Node, Traffic},
};

use crate::at_most;

const TURNS: [usize; 2] = [50, 500];

pub(crate) fn tool(number: usize) -> Value {
    let property = json!({"type": "string", "description": "words ".repeat(25)});
    let properties = json!({"a": property, "b": property, "c": property, "d": property});
    json!({"name": format!("t{number}"), "description": "words ".repeat(50),
        "inputSchema": {"type": "object", "properties": properties}})
}

/// Returns the new run's id.
async fn turn(api: &Api, previous: &Value) -> Value {
    let request = json!({"model": "p/m", "input": "A question. ".repeat(16), "previous_run": previous,
        "allowed_tools": ["s.t*"], "disabled_tools": ["s.task"]});
    let mut run = api.post("/v1/runs", request).await.ok();
    assert_eq!(run["status"], "completed", "{}", run["error"]);
    run["id"].take()
}

pub(super) async fn measure(database: &Database) -> bool {
    let prompt_bytes = Arc::<AtomicUsize>::default();
    let latest = prompt_bytes.clone();
    let model = Model::start(move |request, _| {
        latest.store(request.to_string().len(), SeqCst);
        say(&"An answer. ".repeat(18)).response(request)
    })
    .await;
    let server = Fixture::start(json!({"tools": (0..100).map(tool).collect::<Vec<_>>()})).await;
    let node = Node::start(&database.url(), &[]).await;
    let api = node.tenant("conversation").await;
    api.put("/v1/providers/p", model.provider()).await.expect(201);
    api.add_server("s", json!({"url": server.url()})).await;

    let (mut last, mut done, mut is_met) = (Value::Null, 0, true);
    for turns in TURNS {
        for _ in done..turns - 2 {
            last = turn(&api, &last).await;
        }
        done = turns;

        // Only the measured turn, and one that warms its node up, go through the relay.
        let traffic = Traffic::to(database).await;
        let relayed = Node::start(&traffic.url, &[]).await;
        last = turn(&api.at(&relayed.url), &last).await;
        let before = traffic.bytes_read();
        last = turn(&api.at(&relayed.url), &last).await;

        let (read, prompt) = (traffic.bytes_read() - before, prompt_bytes.load(SeqCst));
        println!("Turn {turns} with 100 tools reads {read} bytes for a prompt of {prompt}");
        is_met &= at_most("Bytes read, as a multiple of the prompt", read as f64 / prompt as f64, 5.0);
    }
    is_met
}
