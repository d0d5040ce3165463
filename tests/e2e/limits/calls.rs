//! `concurrent_calls` and `sessions`.

use toolway_tests::fixture::model::{Model, call, say};

use crate::support::*;

async fn hold(api: &Api, server: &Fixture) -> Events {
    let before = server.executions();
    let events = api.stream_call("s.held", "").await;
    until("the tool has begun", async || server.executions() > before).await;
    events
}

/// Another worker hears of a call only with the next reconciliation.
async fn once_refused(api: &Api) -> Reply {
    let mut refusal = None;
    until("a call is refused", async || {
        refusal = Some(api.call("s.count", "").await).filter(|reply| reply.status != 200);
        refusal.is_some()
    })
    .await;
    refusal.unwrap()
}

#[tokio::test]
async fn calls_at_once_are_counted_over_all_workers_for_a_user_and_for_a_tenant() {
    // Two sessions of a tenant fit on a worker, so four conversations are on both.
    let fleet = Fleet::start(2, 2, &[("TOOLWAY_MAX_SESSIONS", "3")]).await;
    fleet
        .set(
            "PATCH",
            "/v1/tenants/acme",
            json!({"limits": {"concurrent_calls": 2, "per_user": {"concurrent_calls": 1}}}),
        )
        .await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let chats = [0, 1, 2, 3].map(|chat| fleet.on(chat).user("a").with("Toolway-Session", &chat.to_string()));
    // One at a time is within the limit, however it moves between the workers. A worker waits only briefly for the
    // other's newest count, so a round may fail on a busy machine.
    until("twelve calls in a row pass", async || {
        for chat in chats.iter().cycle().take(12) {
            if chat.call("s.count", "").await.status != 200 {
                return false;
            }
        }
        true
    })
    .await;
    let held = hold(&chats[0], &server).await;
    for chat in &chats {
        let refused = once_refused(chat).await;
        assert_eq!(refused.problem(429, "rate_limited", "limits.per_user.concurrent_calls")["dispatched"], false);
        assert_eq!(refused.header("retry-after"), Some("1"));
    }
    let _second = hold(&fleet.user("b"), &server).await;
    for user in ["c", "d", "e"] {
        once_refused(&fleet.user(user)).await.problem(429, "rate_limited", "limits.concurrent_calls");
    }
    drop(held);
    until("its place is free", async || chats[3].call("s.count", "").await.status == 200).await;
}

#[tokio::test]
async fn a_call_that_ends_while_redis_is_away_stops_counting_when_it_is_back() {
    let fleet = Fleet::start(1, 1, &[]).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"concurrent_calls": 1}})).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    // The API node calls this one itself.
    let _modern = fleet.fixture("m", json!({"revision": MODERN}), json!({})).await;
    fleet.call("m.echo", "").await.ok();
    let mut held = hold(&fleet, &server).await;
    until("the API node has heard of it", async || fleet.call("m.echo", "").await.status == 429).await;

    // Redis keeps its data, and takes no command that would change them.
    fleet.cluster.redis.command("CLIENT PAUSE 600000 WRITE").await;
    until("the worker has given up", async || fleet.cluster.workers[0].metric("toolway_redis_up").await == Some(0.0))
        .await;
    server.release.send_replace(true);
    held.find("result").await;
    fleet.cluster.redis.command("CLIENT UNPAUSE").await;
    fleet.cluster.settle().await;
    until("a call passes", async || fleet.call("m.echo", "").await.status == 200).await;
}

#[tokio::test]
async fn calls_that_wait_for_their_turn_go_to_another_worker_when_theirs_stops() {
    let mut fleet = Fleet::start(1, 1, &[]).await;
    let model = Model::scripted([call(&[("s__held", "{}"); 20]), say("Done.")]).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"concurrent_calls": 1}})).await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let run = fleet.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);
    until("the worker has them", async || fleet.cluster.workers[0].metric("toolway_leases").await == Some(21.0)).await;
    fleet.cluster.workers.push(fleet.cluster.new_node("worker").await);
    fleet.cluster.settle().await;
    let mut first = fleet.cluster.workers.remove(0);
    first.signal(Signal::TERM);
    until("the worker has them", async || fleet.cluster.workers[0].metric("toolway_leases").await == Some(19.0)).await;
    server.release.send_replace(true);
    let calls = fleet.run_reaching(&run, "completed").await["tool_calls"].take();
    assert!(non_empty(calls.as_array().unwrap()).all(|call| call["status"] == "succeeded"));
    assert_eq!((server.executions(), first.exited().await.success()), (20, true));
}

#[tokio::test]
async fn a_runs_calls_wait_for_their_turn_and_can_be_cancelled_meanwhile() {
    let app = App::start().await;
    let model = Model::scripted([call(&[("s__held", "{}"); 3]), say("Done.")]).await;
    app.change_tenant(json!({"limits": {"concurrent_calls": 1}})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let server = app.fixture("s", json!({}), json!({})).await;
    let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "background": true})).await.expect(202);
    let asked = async || app.node.metric(r#"toolway_refusals_total{limit="concurrent_calls"}"#).await;
    until("two have asked again", async || asked().await > Some(6.0)).await;
    let waiting = app.column("/v1/calls?status=pending", "id").await;
    assert_eq!((waiting.len(), server.executions()), (2, 1));
    let cancelled = app.post(&format!("/v1/calls/{}/cancel", text(&waiting[0])), "").await.ok();
    assert_eq!(pick(&cancelled["error"], "code dispatched"), json!(["cancelled", false]));
    server.release.send_replace(true);
    app.run_reaching(&run, "completed").await;
    assert_eq!(server.executions(), 2);
}

#[tokio::test]
async fn sessions_are_counted_over_all_workers_and_an_idle_one_makes_room() {
    let fleet = Fleet::start(2, 2, &[]).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"sessions": 3, "per_user": {"sessions": 2}}})).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let chat = |user: &str, chat: usize| fleet.on(chat).user(user).with("Toolway-Session", &chat.to_string());
    for (user, most) in [("a", 2), ("b", 3)] {
        for number in 0..8 {
            chat(user, number).call("s.count", "").await.ok();
            assert!(fleet.cluster.sessions().await.iter().sum::<u64>() <= most);
        }
    }
    let _busy = [hold(&chat("b", 6), &server).await, hold(&chat("b", 7), &server).await];
    chat("b", 8).call("s.count", "").await.problem(429, "rate_limited", "limits.per_user.sessions");
    let _third = hold(&chat("c", 0), &server).await;
    chat("d", 0).call("s.count", "").await.problem(429, "rate_limited", "limits.sessions");
    chat("b", 7).call("s.count", "").await.ok();
}
