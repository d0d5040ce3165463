//! `requests_per_second`. A bucket refills while a test runs, so each upper bound follows from the time that has
//! passed.
//!
//! How much of a flood passes is checked on a simulated clock in the gateway's `limits::meter`, and under real load by
//! the benchmark's `neighbour`.

use std::time::Instant;

use crate::support::*;

/// Sends one request for each caller at once, until some are refused. Checks that no more have passed than `rate`
/// allows, and gives how many have passed and how many were refused.
async fn exceed(callers: &[Api], rate: usize) -> (usize, usize) {
    let since = Instant::now();
    let mut passed = 0;
    let mut refused = 0;
    until("a request is refused", async || {
        for reply in join_all(callers.iter().map(|caller| caller.get("/v1/tools"))).await {
            if reply.status == 200 {
                passed += 1;
                continue;
            }
            let problem = reply.problem(429, "rate_limited", "requests_per_second");
            assert_eq!(reply.header("retry-after"), Some(&*problem["retry_after_seconds"].to_string()));
            assert_eq!(problem["retryable"], true);
            refused += 1;
        }
        refused > 0
    })
    .await;
    let seconds = since.elapsed().as_secs_f64();
    assert!(passed as f64 <= rate as f64 * (1.0 + seconds), "{passed} passed in {seconds} s");
    (passed, refused)
}

fn users(api: &Api, count: usize) -> Vec<Api> {
    (0..count).map(|user| api.user(&user.to_string())).collect()
}

#[tokio::test]
async fn a_user_gets_their_rate_and_their_refused_requests_cost_the_tenant_nothing() {
    let app = App::start().await;
    app.change_tenant(json!({"limits": {"requests_per_second": 10, "per_user": {"requests_per_second": 2}}})).await;
    let (passed, _) = exceed(&vec![app.user("a"); 40], 2).await;
    assert!(passed >= 2, "a full bucket has let {passed} through");
    app.user("b").get("/v1/tools").await.ok();
}

#[tokio::test]
async fn a_tenant_gets_its_rate_and_a_neighbour_is_left_alone() {
    let app = App::start().await;
    let neighbour = app.node.tenant("neighbour").await;
    app.change_tenant(json!({"limits": {"requests_per_second": 3}})).await;
    let (passed, refused) = exceed(&users(&app, 50), 3).await;
    assert!(passed >= 3, "a full bucket has let {passed} through");
    for _ in 0..50 {
        neighbour.get("/v1/tools").await.ok();
    }
    assert_eq!(app.node.metric(r#"toolway_refusals_total{limit="requests_per_second"}"#).await, Some(refused as f64));
    until("the bucket has refilled", async || app.get("/v1/tools").await.status == 200).await;
}

#[tokio::test]
async fn a_refused_request_leaves_nothing_in_redis_for_its_user() {
    let fleet = Fleet::start(2, 0, &[]).await;
    let limits = json!({"requests_per_second": 2, "per_user": {"requests_per_second": 2}});
    fleet.cluster.apis[0].operator().patch("/v1/tenants/acme", json!({"limits": limits})).await.ok();
    let (passed, _) = exceed(&users(&fleet, 150), 2).await;
    // A node reports all of its counts together, so a later user's count shows that the earlier ones are there.
    let mut later = 0;
    until("the counts are there", async || {
        later += usize::from(fleet.user(&format!("later-{later}")).get("/v1/tools").await.status == 200);
        later > 0 && fleet.cluster.redis.keys().await > 2
    })
    .await;
    // The two extra keys are the tenant's own, and the one that nodes write when they connect.
    assert!(fleet.cluster.redis.keys().await <= passed + later + 2);
}

/// Three API nodes, and a tenant that may send one request in a second.
async fn three_nodes() -> Fleet {
    let fleet = Fleet::start(3, 0, &[]).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"requests_per_second": 1}})).await;
    fleet
}

/// Adds to the tenant's count of admitted requests in Redis, as another node would, and gives the sum.
async fn add_to_shared_count(redis: &Redis, requests: u32) -> usize {
    let script = "local keys = redis.call('KEYS', '*requests_per_second*'); assert(#keys < 2); \
                  return keys[1] and redis.call('HINCRBY', keys[1], 'total', ARGV[1]) or 0";
    redis.number(&format!(r#"EVAL "{script}" 0 {requests}"#)).await
}

/// Sends two requests at once, and gives the longest `Retry-After`, which is 0 if both have passed.
async fn seconds_to_wait(node: &Api) -> u64 {
    let replies = join_all([(); 2].map(|()| node.get("/v1/tools"))).await;
    replies.iter().filter_map(|reply| reply.header("retry-after")?.parse().ok()).max().unwrap_or(0)
}

#[tokio::test]
async fn every_node_adds_what_it_admits_to_one_count_in_redis() {
    let fleet = three_nodes().await;
    for node in [0, 1, 2].map(|turn| fleet.on(turn)) {
        let before = add_to_shared_count(&fleet.cluster.redis, 0).await;
        until("the node has reported a request", async || {
            node.get("/v1/tools").await;
            add_to_shared_count(&fleet.cluster.redis, 0).await > before
        })
        .await;
    }
}

#[tokio::test]
async fn every_node_refuses_requests_once_other_nodes_have_used_up_the_rate() {
    let fleet = three_nodes().await;
    for node in [0, 1, 2].map(|turn| fleet.on(turn)) {
        until("the node waits for the others' requests to be paid back", async || {
            add_to_shared_count(&fleet.cluster.redis, 10_000).await;
            seconds_to_wait(&node).await > 1000
        })
        .await;
    }
}

#[tokio::test]
async fn without_redis_each_of_three_nodes_keeps_to_a_third_of_the_rate() {
    let mut fleet = Fleet::start(3, 0, &[]).await;
    fleet.cluster.redis.kill().await;
    fleet.cluster.await_metric("toolway_redis_up", 0.0).await;
    // A node keeps the share of the traffic that it had, so the limit begins only now, with equal shares.
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"requests_per_second": 1}})).await;
    // With the whole rate, a node would never ask for a wait of more than one second.
    join_all([0, 1, 2].map(async |turn| {
        until("the node admits one request in three seconds", async || seconds_to_wait(&fleet.on(turn)).await == 3)
            .await;
    }))
    .await;
}
