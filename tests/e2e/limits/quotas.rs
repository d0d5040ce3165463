//! `concurrent_runs`, `tokens_per_month` and `servers`.

use toolway_tests::fixture::model::{Model, call, say};

use crate::support::*;

fn statuses(replies: &[Reply], status: u16) -> usize {
    replies.iter().filter(|reply| reply.status == status).count()
}

#[tokio::test]
async fn runs_at_once_are_exact_however_many_nodes_race() {
    let fleet = Fleet::start(2, 1, &[]).await;
    let model = Model::scripted([call(&[("s__held", "{}")]), say("")]).await;
    fleet
        .set("PATCH", "/v1/tenants/acme", json!({"limits": {"concurrent_runs": 5, "per_user": {"concurrent_runs": 2}}}))
        .await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let request = json!({"model": "p/m", "input": "Go.", "background": true});
    let start = async |turn: usize, user: String| fleet.on(turn).user(&user).post("/v1/runs", &request).await;

    let replies = join_all((0..10).map(|turn| start(turn, "a".into()))).await;
    assert_eq!((statuses(&replies, 202), statuses(&replies, 429)), (2, 8));
    start(0, "a".into()).await.problem(429, "rate_limited", "limits.per_user.concurrent_runs");
    assert_eq!(statuses(&join_all((0..10).map(|turn| start(turn, turn.to_string()))).await, 202), 3);
    start(1, "b".into()).await.problem(429, "rate_limited", "limits.concurrent_runs");
    assert_eq!(fleet.user("b").column("/v1/runs", "id").await, [""; 0]);
    server.release.send_replace(true);
    until("a run has ended", async || start(1, "a".into()).await.status == 202).await;
}

#[tokio::test]
async fn tokens_end_a_run_after_the_turn_that_crosses_the_limit_until_the_next_month() {
    let app = App::start().await;
    let model = Model::scripted([call(&[("s__count", "{}")])]).await;
    app.change_tenant(json!({"limits": {"tokens_per_month": 40, "per_user": {"tokens_per_month": 20}}})).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let _server = app.fixture("s", json!({}), json!({})).await;
    let start = async |user| app.user(user).post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await;
    // Each turn of the scripted model costs 15 tokens.
    for (user, rounds, limit) in [("a", 30, "limits.per_user.tokens_per_month"), ("b", 15, "limits.tokens_per_month")] {
        let run = start(user).await.ok();
        assert_eq!((&run["error"]["code"], &run["usage"]["total_tokens"]), (&json!("quota_exceeded"), &json!(rounds)));
        let refused = start(user).await;
        refused.problem(429, "quota_exceeded", limit);
        assert!((1..=31 * 86_400).contains(&refused.header("retry-after").unwrap().parse::<u64>().unwrap()));
    }
    assert_eq!(model.requests().len(), 3);
    app.call("s.count", "").await.ok();
    app.database.execute("UPDATE usage SET day = date_trunc('month', day)::date - 1").await;
    assert_eq!(start("a").await.ok()["usage"]["total_tokens"], 30);
}

#[tokio::test]
async fn a_tenant_has_so_many_servers_and_a_user_so_many_credentials() {
    let app = App::start().await;
    app.change_tenant(json!({"limits": {"servers": 3, "per_user": {"servers": 2}}})).await;
    let server = json!({"url": "https://example.com/mcp", "auth": {"type": "bearer", "per_user": true}});
    let replies = join_all((0..8).map(async |name| app.put(&format!("/v1/servers/s{name}"), &server).await)).await;
    assert_eq!((statuses(&replies, 201), statuses(&replies, 429)), (3, 5));
    app.put("/v1/servers/more", &server).await.problem(429, "quota_exceeded", "limits.servers");
    let names = app.column("/v1/servers", "name").await;
    let path = |place: usize| format!("/v1/servers/{}", text(&names[place]));
    app.patch(&path(0), json!({"timeout_seconds": 5})).await.ok();

    let store =
        async |user, place, token| app.user(user).put(&(path(place) + "/credential"), json!({"token": token})).await;
    for (user, place, token, status) in [("a", 0, "x", 201), ("a", 1, "x", 201), ("a", 1, "y", 200), ("b", 2, "x", 201)]
    {
        store(user, place, token).await.expect(status);
    }
    store("a", 2, "x").await.problem(429, "quota_exceeded", "limits.per_user.servers");
    app.delete(&path(0)).await.expect(204);
    store("a", 2, "x").await.expect(201);
    app.put("/v1/servers/more", &server).await.expect(201);
}
