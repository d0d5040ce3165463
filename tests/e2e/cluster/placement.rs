//! Which worker holds a session.

use super::*;

#[tokio::test]
async fn new_sessions_go_to_workers_with_room_and_only_then_is_one_closed() {
    // One tenant may use six of a worker's seven sessions.
    let fleet = Fleet::start(2, 2, &[("TOOLWAY_MAX_SESSIONS", "7")]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    for round in 1..=2 {
        for user in 0..12 {
            assert_eq!(count(&fleet.on(round + user).user(&format!("u{user}"))).await, (round as u64, false));
        }
    }
    assert_eq!((fleet.cluster.sessions().await, server.seen("DELETE").len()), (vec![6, 6], 0));
    count(&fleet.user("one more")).await;
    until("one is closed", async || server.seen("DELETE").len() == 1).await;
    assert_eq!(fleet.cluster.sessions().await, [6, 6]);
}

#[tokio::test]
async fn any_node_lists_and_disconnects_the_sessions_of_all_workers() {
    let fleet = Fleet::start(2, 2, &[("TOOLWAY_MAX_SESSIONS", "3")]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    for user in ["a", "b", "c", "d"] {
        count(&fleet.user(user)).await;
    }
    let workers = fleet.on(1).column("/v1/sessions", "worker").await;
    assert_eq!(workers.iter().map(text).collect::<std::collections::HashSet<_>>().len(), 2);
    let first = fleet.on(1).get("/v1/sessions?limit=3").await.ok();
    let rest = format!("/v1/sessions?cursor={}", text(&first["next_cursor"]));
    assert_eq!(fleet.column(&rest, "user").await, ["d"]);
    assert_eq!(fleet.user("b").column("/v1/sessions", "user").await, ["b"]);

    fleet.on(1).delete("/v1/sessions?server=s").await.expect(204);
    assert_eq!(fleet.cluster.sessions().await, [0, 0]);
    for user in ["d", "c", "b", "a"] {
        assert_eq!(count(&fleet.user(user)).await, (1, true));
    }
}

#[tokio::test]
async fn a_session_that_left_no_state_leaves_no_row() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({"idle_seconds": 1})).await;
    fleet.get("/v1/servers/s/tools").await.ok();
    until("its row has gone", async || fleet.database.number("SELECT count(*) FROM placements").await == 0).await;
    assert_eq!(count(&fleet).await, (1, false));
}

#[tokio::test]
async fn the_loss_of_a_session_that_is_older_than_a_day_is_told_too() {
    let mut fleet = Fleet::start(1, 1, &[SHORT_LEASE]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    count(&fleet).await;
    fleet.database.execute("UPDATE placements SET changed_at = now() - interval '25 hours'").await;
    fleet.cluster.workers.remove(0).end(Signal::KILL).await;
    fleet.cluster.settle().await;
    // A worker prunes old rows as it starts.
    fleet.cluster.workers.push(fleet.cluster.new_node("worker").await);
    fleet.cluster.settle().await;
    assert_eq!(count(&fleet).await, (1, true));
}

#[tokio::test]
async fn an_api_node_calls_a_modern_http_server_itself_unless_the_call_is_durable() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let _server = fleet.fixture("s", json!({"revision": MODERN}), json!({})).await;
    let hops = async || fleet.cluster.apis[0].metric(r#"toolway_hops_total{outcome="answered"}"#).await.unwrap();
    for _ in 0..5 {
        count(&fleet).await;
    }
    assert_eq!(hops().await, 1.0);
    count(&fleet.with("Idempotency-Key", "k")).await;
    assert_eq!(hops().await, 2.0);
}

#[tokio::test]
async fn two_nodes_of_the_role_all_share_their_sessions_without_redis() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({}))).await;
    let other = app.another_node().await;
    for turn in 1..=10 {
        assert_eq!(count(&app.at([&app.node.url, &other.url][turn % 2])).await, (turn as u64, false));
    }
}

#[tokio::test]
async fn an_api_node_without_a_worker_says_so_and_keeps_a_run_for_the_first() {
    let mut fleet = Fleet::start(1, 0, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [say("Hi.")]).await;
    let refused = fleet.call("s.count", "").await;
    assert_eq!(refused.problem(503, "unavailable", "--role worker")["dispatched"], false);
    let run = start_run(&fleet, json!({})).await;
    assert_eq!((text(&run["status"]), refused.header("retry-after")), ("queued", Some("1")));
    fleet.cluster.workers.push(fleet.cluster.new_node("worker").await);
    assert_eq!(fleet.run_reaching(&run, "completed").await["output_text"], "Hi.");
}

#[tokio::test]
async fn a_tenants_new_sessions_take_only_its_share_of_the_database() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"sessions": 100}})).await;
    let neighbour = fleet.cluster.apis[0].tenant("neighbour").await;
    neighbour.add_server("s", json!({"url": server.url()})).await;
    // A tenant with a limit counts its sessions under this lock.
    let mut blocker = fleet.database.superuser().await;
    let lock =
        "SELECT pg_advisory_lock(hashtextextended('sessions/' || tenant_id, 0)) FROM tenants WHERE name = 'acme'";
    sqlx::raw_sql(lock).execute(&mut blocker).await.unwrap();
    let waiting = async || fleet.database.waiting_for_locks().await;
    let meanwhile = async {
        until("half of the worker's connections wait", async || waiting().await >= 2).await;
        assert_eq!((count(&neighbour).await, waiting().await), ((1, false), 2));
        drop(blocker);
    };
    let calls = join_all((0..6).map(async |user| count(&fleet.user(&format!("u{user}"))).await));
    assert_eq!(tokio::join!(calls, meanwhile).0, [(1, false); 6]);
}
