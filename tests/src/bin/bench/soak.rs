//! Checks for leaks: starts and ends sessions, child processes, streams and runs for 20 minutes, or for
//! `TOOLWAY_SOAK_MINUTES`.

use std::{
    env, fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use toolway_tests::{
    fixture::{
        MODERN,
        model::{Model, call, say},
        real, stdio,
    },
    harness::{Api, Cluster, Database, LEGACY, Mcp, Node, memory},
};

use crate::{MIB, at_most, process::family};

/// Enough users that a leak for each user or session shows, and few enough that caches fill during the warm-up.
const USERS: usize = 200;
const KINDS: usize = 8;
const WARM_UP: Duration = Duration::from_secs(120);
/// A pause that is long enough for idle connections to be closed.
const REST: Duration = Duration::from_secs(100);
const FIGURES: [&str; 4] = ["MiB of its own", "tasks", "descriptors", "processes"];

async fn act(api: &Api, kind: usize, turn: usize) {
    let user = api.user(&format!("user{kind}-{}", turn % USERS));
    let echo = json!({"text": "hi"});
    let slow = json!({"steps": 1000, "step_ms": 5});
    let run = json!({"model": "p/m", "input": "Go.", "servers": ["http"]});
    match kind {
        0 => drop(user.with("Toolway-Session", &turn.to_string()).call("http.echo", echo).await.ok()),
        1 => drop(user.with("Idempotency-Key", &turn.to_string()).call("child.echo", echo).await.ok()),
        2 => drop(user.stream_call("child.slow", slow).await.find("progress").await),
        3 => drop(user.call("child.crash", "").await.expect(502)),
        4 => drop(user.stream("GET", "/v1/events?server=http", "").await.next().await),
        5 => drop(user.stream("POST", "/v1/runs", run).await.find("run.completed").await),
        6 => {
            let waiting = user.post(
                "/v1/runs",
                json!({"model": "p/m", "input": "Go.", "servers": ["http"], "require_approval": ["*"]}),
            );
            let run = waiting.await.ok();
            user.post(&format!("/v1/runs/{}/cancel", run["id"].as_str().unwrap()), "").await.ok();
        }
        _ => {
            let client = Mcp::connect(&user, "/mcp/http", [LEGACY, MODERN][turn % 2], json!({})).await;
            client.call("echo", echo).await.result();
            if let Some(session) = &client.session {
                assert!(user.with("Mcp-Session-Id", session).delete("/mcp/http").await.status < 300);
            }
        }
    }
    // Close half of the sessions. The others are left to reach their idle timeout.
    if turn % 4 < 2 {
        user.delete("/v1/sessions").await.expect(204);
    }
}

async fn churn(api: &Api, turns: &[AtomicUsize; KINDS], time: Duration) {
    let since = Instant::now();
    join_all(turns.iter().enumerate().map(async |(kind, turn)| {
        while since.elapsed() < time {
            act(api, kind, turn.fetch_add(1, Relaxed)).await;
            sleep(Duration::from_millis(150)).await;
        }
    }))
    .await;
    sleep(REST).await;
}

async fn level(node: &Node) -> [f64; 4] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().count();
    let own = memory(node.pid(), "RssAnon") as f64 / MIB;
    let tasks = node.metric("toolway_tasks").await.unwrap();
    [own, tasks, descriptors as f64, family(node.pid()).len() as f64]
}

pub(crate) async fn measure(database: &Database) -> bool {
    let minutes = env::var("TOOLWAY_SOAK_MINUTES").map_or(20, |minutes| minutes.parse().unwrap());
    let cluster = Cluster::start(&database.url(), 1, 1, &[]).await;
    let server = real::serve_http().await;
    let model = Model::scripted([call(&[("http__echo", r#"{"text":"hi"}"#)]), say("Done.")]).await;
    let api = cluster.apis[0].tenant("soak").await;
    let mut child = stdio::command(json!({}));
    child["idle_seconds"] = 2.into();
    cluster.apis[0].operator().with("Toolway-Tenant", "soak").add_server("child", child).await;
    api.add_server("http", json!({"url": server.url("/mcp"), "protocol_version": LEGACY, "idle_seconds": 2})).await;
    api.put("/v1/providers/p", model.provider()).await.expect(201);

    let turns = Default::default();
    let levels = async || join_all(cluster.nodes().map(level)).await;
    churn(&api, &turns, WARM_UP).await;
    let before = levels().await;
    churn(&api, &turns, Duration::from_secs(60 * minutes)).await;
    println!("Turns of each kind: {turns:?}");
    let mut is_met = true;
    for ((role, before), after) in ["API node", "Worker"].into_iter().zip(before).zip(levels().await) {
        // The pool of connections to Postgres may have grown, and the allocator keeps some pages.
        for (place, slack) in [8.0, 0.0, 4.0, 0.0].into_iter().enumerate() {
            let what = format!("{role}, {} (before: {:.1})", FIGURES[place], before[place]);
            is_met &= at_most(&what, after[place], before[place].ceil() + slack);
        }
    }
    is_met
}
