//! Children are admitted by memory. Each takes 30 MiB, and a worker has 200 MiB for them.

use tempfile::NamedTempFile;

use super::*;

const MAX_BYTES: u32 = 200 << 20;

fn large_template() -> NamedTempFile {
    file_with(&format!("[templates.t]\ncommand = {}\nargs = ['large', '30']", json!(sibling("fixture"))))
}

/// A node on which the tenants `acme` and `quiet` each have the server `s`.
async fn start(templates: &NamedTempFile) -> (App, Api) {
    let max = MAX_BYTES.to_string();
    let app =
        App::with(&[("TOOLWAY_TEMPLATES", path_of(templates)), ("TOOLWAY_MAX_CHILDREN_MEMORY_BYTES", &max)]).await;
    let quiet = app.node.tenant("quiet").await;
    for tenant in [&app.api, &quiet] {
        tenant.add_server("s", json!({"template": "t"})).await;
    }
    (app, quiet)
}

async fn stopped(node: &Node, reason: &str) -> f64 {
    node.metric(&format!(r#"toolway_children_stopped_total{{reason="{reason}"}}"#)).await.unwrap()
}

#[tokio::test]
async fn a_full_worker_closes_idle_children_of_the_largest_tenant() {
    let templates = large_template();
    let (app, quiet) = start(&templates).await;
    assert_eq!(quiet.call("s.count", "").await.said(), "1");
    for user in 0..9 {
        app.user(&user.to_string()).call("s.count", "").await.ok();
    }
    assert!(stopped(&app.node, "evicted").await >= 4.0);
    assert_eq!(stopped(&app.node, "node_memory").await, 0.0);

    // The quiet tenant's session is the least recently used of all.
    assert_eq!(quiet.call("s.count", "").await.said(), "2");
    assert_eq!(app.user("8").call("s.count", "").await.said(), "2");
    quiet.user("new").call("s.count", "").await.ok();
    let memory = app.node.metric("toolway_children_memory_bytes").await.unwrap();
    assert!((f64::from(60 << 20)..f64::from(MAX_BYTES)).contains(&memory), "{memory}");
}

#[tokio::test]
async fn a_burst_beyond_the_memory_is_refused_unsent_and_costs_a_quiet_tenant_nothing() {
    let templates = large_template();
    let (app, quiet) = start(&templates).await;
    assert_eq!(quiet.call("s.count", "").await.said(), "1");
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let wait = format!("until [ -e {} ]; do sleep 0.1; done", go.display());

    // Each `Toolway-Session` is a session of its own.
    let sessions: Vec<_> = (0..12).map(|number| app.with("Toolway-Session", &number.to_string())).collect();
    let mut calls = Vec::new();
    for (number, session) in sessions.into_iter().enumerate() {
        let wait = wait.clone();
        calls.push(tokio::spawn(async move { run_script(&session, "s", &wait).await }));
        // The first three make the tenant large, and the others arrive together.
        if number < 3 {
            until("it runs", async || app.node.metric("toolway_children").await == Some(number as f64 + 2.0)).await;
        }
    }
    until("the burst is decided", async || {
        let refused = calls.iter().filter(|call| call.is_finished()).count() as f64;
        app.node.metric("toolway_children").await == Some(13.0 - refused)
    })
    .await;
    std::fs::write(&go, "").unwrap();

    let replies = join_all(calls).await.into_iter().map(Result::unwrap);
    let refused: Vec<_> = replies.filter(|reply| reply.status != 200).collect();
    assert!((7..=9).contains(&refused.len()), "{}", refused.len());
    for reply in refused {
        assert_eq!(reply.problem(503, "overloaded", "no memory")["dispatched"], false);
    }
    assert_eq!(stopped(&app.node, "node_memory").await, 0.0);
    assert_eq!(quiet.call("s.count", "").await.said(), "2");
}

#[tokio::test]
async fn a_child_that_outgrows_the_worker_is_killed_and_no_other() {
    let templates = large_template();
    let (app, quiet) = start(&templates).await;
    assert_eq!(quiet.call("s.count", "").await.said(), "1");
    run_script(&app, "s", "$0 hold 160 0").await.problem(502, "outcome_unknown", "the worker ran out of memory");
    assert_eq!(quiet.call("s.count", "").await.said(), "2");
}

#[tokio::test]
async fn a_full_worker_passes_new_sessions_on_before_it_closes_any() {
    let templates = large_template();
    let max = MAX_BYTES.to_string();
    let settings = [("TOOLWAY_TEMPLATES", path_of(&templates)), ("TOOLWAY_MAX_CHILDREN_MEMORY_BYTES", &max)];
    let mut fleet = Fleet::start(1, 1, &settings).await;
    fleet.set("PUT", "/v1/servers/s", json!({"template": "t"})).await;
    // This node takes requests and holds sessions, so it always asks itself first.
    let both = fleet.cluster.new_node("all").await;
    let api = fleet.api.at(&both.url);
    fleet.cluster.workers.push(both);
    fleet.cluster.settle().await;

    for user in 0..7 {
        api.user(&user.to_string()).call("s.count", "").await.ok();
    }
    let sessions = fleet.cluster.sessions().await;
    assert!(sessions[0] > 0 && sessions[1] > 0, "{sessions:?}");
    assert_eq!(sessions.iter().sum::<u64>(), 7);
}
