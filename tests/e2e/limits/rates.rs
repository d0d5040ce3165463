//! `requests_per_second`. A slow machine refills a bucket too, so each bound is set by the time that has passed.

use std::time::Instant;

use crate::support::*;

/// Sends requests to each in turn until `refusals` have been refused, and gives how many passed, and the seconds.
async fn flood(callers: &[Api], refusals: usize) -> (f64, f64) {
    let (since, mut passed, mut refused) = (Instant::now(), 0.0, 0);
    for caller in callers.iter().cycle() {
        let reply = caller.get("/v1/tools").await;
        match reply.status {
            200 => passed += 1.0,
            _ => {
                let problem = reply.problem(429, "rate_limited", "requests_per_second");
                assert_eq!(reply.header("retry-after"), Some(&*problem["retry_after_seconds"].to_string()));
                assert_eq!(problem["retryable"], true);
                refused += 1;
            }
        }
        if refused == refusals {
            break;
        }
    }
    (passed, since.elapsed().as_secs_f64())
}

#[tokio::test]
async fn a_user_and_a_tenant_each_get_their_rate_and_a_neighbour_is_left_alone() {
    let app = App::start().await;
    let neighbour = app.node.tenant("neighbour").await;
    app.change_tenant(json!({"limits": {"requests_per_second": 10, "per_user": {"requests_per_second": 2}}})).await;
    let (passed, seconds) = flood(&[app.user("a")], 30).await;
    assert!((2.0..=2.0 + 2.0 * seconds).contains(&passed), "{passed} in {seconds} s");
    // What a user was refused has cost the tenant nothing.
    app.user("b").get("/v1/tools").await.ok();

    let many: Vec<_> = (0..50).map(|user| app.user(&user.to_string())).collect();
    let (passed, seconds) = flood(&many, 30).await;
    assert!((7.0..=10.0 + 10.0 * seconds).contains(&passed), "{passed} in {seconds} s");
    for _ in 0..50 {
        neighbour.get("/v1/tools").await.ok();
    }
    assert_eq!(app.node.metric(r#"toolway_refusals_total{limit="requests_per_second"}"#).await, Some(60.0));
    until("the bucket has refilled", async || app.get("/v1/tools").await.status == 200).await;
}

#[tokio::test]
async fn a_refused_request_leaves_nothing_in_redis_for_its_user() {
    let fleet = Fleet::start(2, 0, &[]).await;
    let limits = json!({"requests_per_second": 2, "per_user": {"requests_per_second": 2}});
    fleet.cluster.apis[0].operator().patch("/v1/tenants/acme", json!({"limits": limits})).await.ok();
    let (passed, _) = flood(&(0..200).map(|user| fleet.user(&user.to_string())).collect::<Vec<_>>(), 150).await;
    until("the counts are there", async || fleet.cluster.redis.keys().await as f64 > passed).await;
    // The tenant's own, and the one that nodes write as they connect.
    assert!(fleet.cluster.redis.keys().await as f64 <= passed + 2.0);
}

#[tokio::test]
async fn three_nodes_admit_one_rate_between_them_with_redis_and_without() {
    let mut fleet = Fleet::start(3, 0, &[]).await;
    fleet.set("PATCH", "/v1/tenants/acme", json!({"limits": {"requests_per_second": 20}})).await;
    let nodes = [0, 1, 2].map(|turn| fleet.on(turn));
    for is_up in [true, false] {
        if !is_up {
            fleet.cluster.redis.kill().await;
            fleet.cluster.await_metric("toolway_redis_up", 0.0).await;
        }
        let (mut passed, mut seconds) = (0.0, 0.0);
        while seconds < 4.0 {
            let more = flood(&nodes, 100).await;
            (passed, seconds) = (passed + more.0, seconds + more.1);
        }
        // On their own they would admit 60 in each second.
        assert!((15.0 * seconds..=20.0 * seconds + 70.0).contains(&passed), "{passed} in {seconds} s");
    }
}
