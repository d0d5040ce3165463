//! Requests that an API node forwards to a worker.

use super::*;

#[tokio::test]
async fn a_stateful_counter_called_round_robin_counts_without_a_gap() {
    let fleet = Fleet::start(2, 2, &[]).await;
    for server in [stdio::command(json!({})), stdio::command(json!({"revision": MODERN}))] {
        fleet.set("PUT", "/v1/servers/s", server).await;
        // The first calls race for the session from both nodes.
        let first = join_all((0..20).map(async |turn| count(&fleet.on(turn)).await.0)).await;
        assert_eq!(first.into_iter().collect::<std::collections::BTreeSet<_>>(), (1..=20).collect());
        for turn in 21..=60 {
            assert_eq!(count(&fleet.on(turn)).await, (turn as u64, false));
        }
        assert_eq!(fleet.cluster.sessions().await.iter().sum::<u64>(), 1);
    }
    assert_eq!(fleet.cluster.apis[0].metric("toolway_sessions").await, Some(0.0));
    until("each call is logged once", async || fleet.database.number("SELECT count(*) FROM plain_calls").await == 120)
        .await;
}

#[tokio::test]
async fn values_errors_lists_and_checks_arrive_as_on_one_node() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let strict = json!({"name": "strict", "inputSchema": {"type": "object", "required": ["a"]}, "later": 1.10});
    let _server = fleet.fixture("s", json!({"tools": [strict]}), json!({})).await;
    fleet.add_server("demo", json!({"builtin": "demo"})).await;
    let odd = r#"{"z":123456789012345678901234567890,"a":1.10,"s":"\u0000\u00e9"}"#;
    for api in [fleet.api.clone(), fleet.with("Idempotency-Key", "k")] {
        assert_eq!(api.call("s.echo", odd).await.text(), format!(r#"{{"content":[],"structuredContent":{odd}}}"#));
    }
    assert_eq!(fleet.call("s.big", json!({"bytes": 20_000_000})).await.bytes.len(), 20_000_000);
    let invalid = fleet.call("s.strict", "").await.problem(422, "invalid_arguments", "\"a\"");
    assert_eq!((&invalid["dispatched"], &invalid["errors"][0]["pointer"]), (&json!(false), &json!("")));
    assert_eq!(fleet.ended(&invalid["call_id"]).await["status"], "failed");
    assert_eq!(fleet.call("s.refuse", "").await.problem(502, "upstream_error", "")["upstream"]["code"], -32050);
    fleet.call("s.absent", "").await.problem(404, "not_found", "absent");

    assert_eq!(fleet.get("/v1/servers/s/tools/strict").await.ok()["definition"], strict);
    let narrow = fleet.new_key(json!({"allowed_tools": ["s.echo"]})).await;
    assert_eq!(narrow.column("/v1/tools", "alias").await, ["s__echo"]);
    assert_eq!(fleet.column("/v1/servers/demo/resources", "uri").await, ["demo://welcome"]);
    fleet.get("/v1/servers/demo/resources/read?uri=demo://welcome").await.ok();
    fleet.get("/v1/servers/demo/resources/read?uri=demo://absent").await.problem(404, "not_found", "");
    assert_eq!(
        pick(&fleet.post("/v1/servers/s/check", "").await.ok(), "ok transport"),
        json!([true, "streamable_http"])
    );
    assert_eq!(fleet.put("/v1/servers/s/pin", "").await.expect(201)["tools"], 14);
    assert_eq!(fleet.get("/v1/servers/s/pin").await.ok()["changed"], json!([]));
}

#[tokio::test]
async fn a_stream_and_its_cancellation_cross_the_hop() {
    let fleet = Fleet::start(2, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let events = fleet.stream_call("s.slow", json!({"steps": 2})).await.rest().await;
    assert_eq!(names(&events), ["progress", "log", "progress", "log", "result"]);
    let cancelled =
        async |times| until("the server is told", async || server.seen("notifications/cancelled").len() == times).await;
    let begun = async |times| until("the tool has begun", async || server.executions() == times).await;

    let mut held = fleet.stream_call("s.held", "").await;
    begun(2).await;
    let path = format!("/v1/calls/{}", held.headers["toolway-call-id"].to_str().unwrap());
    assert_eq!(fleet.on(1).get(&path).await.ok()["status"], "running");
    fleet.on(1).user("stranger").post(&format!("{path}/cancel"), "").await.problem(404, "not_found", "");
    assert_eq!(fleet.on(1).post(&format!("{path}/cancel"), "").await.ok()["status"], "cancelled");
    assert_eq!(held.find("error").await["code"], "cancelled");
    cancelled(1).await;

    let left = fleet.stream_call("s.held", "").await;
    begun(3).await;
    drop(left);
    cancelled(2).await;

    tokio::select! {
        _ = fleet.call("s.held", "") => panic!("it was not released"),
        () = begun(4) => {}
    }
    cancelled(3).await;

    let durable = fleet.with("Prefer", "respond-async").call("s.held", "").await.expect(202);
    begun(5).await;
    let path = format!("/v1/calls/{}/cancel", text(&durable["id"]));
    assert_eq!(fleet.on(1).post(&path, "").await.ok()["status"], "cancelled");
    cancelled(4).await;
}

#[tokio::test]
async fn a_question_or_an_approval_is_raised_on_one_node_and_answered_on_another() {
    let fleet = Fleet::start(2, 2, &[]).await;
    let form =
        json!({"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {"type": "object"}}});
    let asking = json!({"requests": {"q": form}});
    let accepted = json!({"action": "accept", "content": {}});
    for (name, revision) in [("legacy", "2025-11-25"), ("modern", MODERN)] {
        let settings = json!({"client_features": ["elicitation"], "require_approval": ["slow"]});
        let _server = fleet.fixture(name, json!({"revision": revision}), settings).await;
        let mut events = fleet.stream_call(&format!("{name}.ask"), &asking).await;
        fleet.on(1).answer(&events.find("action.required").await, json!({"response": accepted})).await.ok();
        assert_eq!(events.find("result").await["structuredContent"]["q"], accepted);

        let waiting = fleet.call(&format!("{name}.ask"), &asking).await.problem(409, "action_required", "");
        fleet.on(1).answer(&waiting["actions"][0], json!({"response": accepted})).await.ok();
        assert_eq!(fleet.on(1).ended(&waiting["call_id"]).await["result"]["structuredContent"]["q"], accepted);

        let mut events = fleet.stream_call(&format!("{name}.slow"), json!({"steps": 1})).await;
        fleet.on(1).answer(&events.find("action.required").await, json!({"approve": true})).await.ok();
        assert_eq!(names(&events.rest().await), ["progress", "log", "result"], "{name}");
    }
}

#[tokio::test]
async fn a_stream_that_reads_the_end_from_the_database_still_has_the_progress() {
    let fleet = Fleet::start(2, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), json!({"require_approval": ["slow"]})).await;
    let approve_and_follow = async |_| {
        let mut events = fleet.stream_call("s.slow", json!({"steps": 1})).await;
        fleet.on(1).answer(&events.find("action.required").await, json!({"approve": true})).await.ok();
        assert_eq!(names(&events.rest().await), ["progress", "log", "result"]);
    };
    // Among this many, some read their call's row only after the call has ended.
    stream::iter(0..300).for_each_concurrent(50, approve_and_follow).await;
}

#[tokio::test]
async fn a_notification_reaches_listeners_on_every_node() {
    let fleet = Fleet::start(2, 2, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let mut listeners = Vec::new();
    for (turn, query) in ["", "?server=s&resource=file:///a"].into_iter().enumerate() {
        listeners.push(fleet.on(turn).stream("GET", &format!("/v1/events{query}"), "").await);
        listeners[turn].find("server.connected").await;
    }
    fleet
        .call("s.notify", json!({"method": "notifications/resources/updated", "params": {"uri": "file:///a"}}))
        .await
        .ok();
    for listener in &mut listeners {
        assert_eq!(listener.find("notification").await["params"]["uri"], "file:///a");
    }
    drop(listeners);
    until("it is unsubscribed", async || server.seen("resources/unsubscribe").len() == 1).await;
}

#[tokio::test]
async fn a_worker_is_never_behind_the_node_that_asks_it_even_without_redis() {
    let mut fleet = Fleet::start(1, 1, &[]).await;
    fleet.cluster.redis.kill().await;
    let server = Fixture::start(json!({})).await;
    for round in 0..10 {
        let name = format!("s{round}");
        let token = format!("token-{round}");
        fleet.add_server(&name, json!({"url": server.url(), "auth": {"type": "bearer", "token": "first"}})).await;
        fleet.call(&format!("{name}.echo"), "").await.ok();
        fleet.put(&format!("/v1/servers/{name}/credential"), json!({"token": token})).await.expect(201);
        fleet.call(&format!("{name}.echo"), "").await.ok();
        assert_eq!(server.seen("tools/call").pop().unwrap().headers["authorization"], format!("Bearer {token}"));
    }
}

#[tokio::test]
async fn a_revocation_on_one_node_reaches_the_others() {
    let fleet = Fleet::start(2, 1, &[]).await;
    fleet.set("PUT", "/v1/servers/s", stdio::command(json!({}))).await;
    let doomed = fleet.new_key(json!({})).await.at(&fleet.cluster.apis[1].url);
    let mut held = doomed.stream_call("s.held", "").await;
    let child = doomed.call("s.inspect", "").await.ok();
    fleet.delete(&format!("/v1/keys/{}", text(&fleet.column("/v1/keys", "id").await[0]))).await.expect(204);
    assert_eq!(held.find("error").await["code"], "unauthenticated");
    assert_refused_with(&doomed.call("s.count", "").await, json!({"dispatched": false}));
    fleet.delete("/v1/servers/s").await.expect(204);
    until("the worker has ended the child", async || !is_running(child["pid"].as_u64().unwrap())).await;
}

#[tokio::test]
async fn a_worker_makes_a_login_link_only_to_the_public_url() {
    let authority = Authority::start().await;
    let server = authority.protected_server().await;
    for public_url in ["", "https://toolway.example.com"] {
        let fleet = Fleet::start(1, 1, &[("TOOLWAY_PUBLIC_URL", public_url)]).await;
        fleet.add_server("s", json!({"url": server.url(), "auth": {"type": "oauth", "per_user": true}})).await;
        let cure = if public_url.is_empty() { "TOOLWAY_PUBLIC_URL" } else { "`authorization_url`" };
        let problem = fleet.user("a").call("s.echo", "").await.problem(424, "authorization_required", cure);
        assert_eq!(problem["authorization_url"].as_str().unwrap_or_default().split("/oauth/").next(), Some(public_url));
    }
}

#[tokio::test]
async fn neither_the_internal_port_nor_a_worker_serves_the_api() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let worker = &fleet.cluster.workers[0];
    fleet.at(&worker.url).get("/readyz").await.ok();
    fleet.at(&worker.url).get("/v1/servers").await.problem(404, "not_found", "");
    fleet.get("/metrics").await.problem(404, "not_found", "");
    fleet.at(&fleet.cluster.apis[0].internal_url).get("/v1/servers").await.expect(404);
}
