//! Streams, timeouts, cancellation and the call log.

use std::sync::atomic::Ordering::SeqCst;

use crate::support::*;

/// Waits until the server has seen this many cancellations, in whichever form its MCP revision uses.
async fn await_cancellations(app: &App, server: &str, fixture: Option<&Fixture>, count: usize) {
    until(&format!("{server} hears of the cancellation"), async || {
        match fixture.filter(|fixture| fixture.is_modern()) {
            Some(fixture) => fixture.dropped.load(SeqCst) == count as u64,
            None => {
                app.methods_seen(server).await.iter().filter(|method| *method == "notifications/cancelled").count()
                    == count
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_streamed_call_shows_progress_and_logs_and_then_one_result() {
    let app = App::start().await;
    let servers = app.on_every_transport(json!({})).await;
    for (server, fixture) in &servers {
        let stream = app.stream_call(&format!("{server}.slow"), json!({"steps": 2})).await;
        assert!(stream.headers["toolway-call-id"].as_bytes().starts_with(b"call_"));
        let events = stream.rest().await;
        // With JSON replies, notifications use another connection, so the result can arrive before them.
        if *server != "legacy-json" {
            assert_eq!(names(&events), ["progress", "log", "progress", "log", "result"], "{server}");
            assert_eq!(
                (&events[2].data, &events[3].data),
                (&json!({"progress": 2}), &json!({"level": "info", "data": 2}))
            );
        }
        let Some(fixture) = fixture else { continue };
        let level = &fixture.seen("tools/call")[0].json["params"]["_meta"]["io.modelcontextprotocol/logLevel"];
        assert_eq!(
            (level.is_string(), fixture.seen("logging/setLevel").is_empty()),
            (fixture.is_modern(), fixture.is_modern())
        );
    }
    let failed = app.stream_call("sse.refuse", "").await.rest().await;
    assert_eq!(
        (names(&failed), &failed[0].data["status"], &failed[0].data["upstream"]["code"]),
        (vec!["error"], &json!(502), &json!(-32050))
    );
}

#[tokio::test]
async fn a_stream_opens_and_beats_while_its_server_is_still_starting() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({"start_delay_ms": 300_000}))).await;
    let request = app.request("POST", "/v1/servers/s/tools/count").header("Accept", "text/event-stream");
    let mut response = request.send().await.unwrap();
    let mut received = Vec::new();
    while !received.ends_with(b": heartbeat\n\n") {
        received.extend(response.chunk().await.unwrap().unwrap());
    }
    assert_eq!(received, b": open\n\n: heartbeat\n\n");
}

#[tokio::test]
async fn progress_outlasts_the_timeout() {
    with_enough_seconds(async |seconds| {
        let app = App::start().await;
        let servers = app.on_every_transport(json!({"timeout_seconds": seconds})).await;
        // Each step takes a tenth of the timeout, and all steps together take 1.5 times the timeout.
        let steps = json!({"steps": 15, "step_ms": 100 * seconds});
        let replies =
            join_all(servers.iter().map(async |(server, _)| app.call(&format!("{server}.slow"), &steps).await));
        replies.await.iter().all(|reply| reply.status == 200).then_some(())
    })
    .await;
}

#[tokio::test]
async fn silence_ends_in_a_timeout_that_the_server_is_told_of() {
    let (app, servers) = with_enough_seconds(async |seconds| {
        let app = App::start().await;
        let servers = app.on_every_transport(json!({"timeout_seconds": seconds})).await;
        let replies = join_all(servers.iter().map(async |(server, _)| app.call(&format!("{server}.held"), "").await));
        for reply in replies.await {
            // The time may have run out while the server was still starting.
            if reply.expect(reply.status)["dispatched"] == false {
                return None;
            }
            let timeout = reply.problem(504, "timeout", "`timeout_seconds`");
            assert_eq!((&timeout["dispatched"], &timeout["retryable"]), (&json!(true), &json!(false)));
            assert_eq!(app.ended(&timeout["call_id"]).await["status"], "outcome_unknown");
        }
        Some((app, servers))
    })
    .await;
    for (server, fixture) in &servers {
        await_cancellations(&app, server, fixture.as_ref(), 1).await;
    }
}

#[tokio::test]
async fn a_cancellation_or_a_dropped_request_reaches_the_server_and_spares_other_calls() {
    let app = App::start().await;
    for (server, fixture) in app.on_every_transport(json!({})).await {
        let slow = format!("{server}.slow");
        let long = json!({"steps": 10_000, "step_ms": 50});
        let mut sibling = app.stream_call(&slow, &long).await;
        let mut cancelled = app.stream_call(&slow, &long).await;
        cancelled.find("progress").await;
        let path = format!("/v1/calls/{}", cancelled.headers["toolway-call-id"].to_str().unwrap());
        assert_eq!(app.get(&path).await.ok()["status"], "running");
        assert_eq!(app.post(&format!("{path}/cancel"), "").await.ok()["status"], "cancelled", "{server}");
        assert_eq!(cancelled.find("error").await["code"], "cancelled");
        await_cancellations(&app, server, fixture.as_ref(), 1).await;

        let calls = async || app.methods_seen(server).await.iter().filter(|method| *method == "tools/call").count();
        let before = calls().await;
        let mut polls = 0;
        let has_arrived = until("the plain call arrives", async || {
            polls += 1;
            calls().await > before + polls
        });
        tokio::select! {
            _ = app.call(&slow, &long) => panic!("it ended"),
            () = has_arrived => {}
        }
        await_cancellations(&app, server, fixture.as_ref(), 2).await;
        let steps_so_far = sibling.find("progress").await["progress"].as_u64().unwrap();
        while sibling.find("progress").await["progress"].as_u64().unwrap() < steps_so_far + 10 {}
        drop(sibling);
        await_cancellations(&app, server, fixture.as_ref(), 3).await;
    }
}

#[tokio::test]
async fn the_log_has_every_call_without_its_payload_and_can_be_filtered() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let first = app.user("a").call("s.echo", json!({"private": 1})).await;
    app.user("b").call("s.refuse", "").await.expect(502);
    app.user("b").call("demo.calculate", json!({"operation": "divide", "x": 1, "y": 0})).await.ok();
    app.call("demo.calculate", "").await.expect(422);
    let logged = app.get(&format!("/v1/calls/{}", first.header("toolway-call-id").unwrap())).await.ok();
    assert_eq!(
        [&logged["status"], &logged["user"], &logged["arguments"], &logged["result"]],
        [&json!("succeeded"), &json!("a"), &Value::Null, &Value::Null]
    );

    let second = app.column("/v1/calls?tool=refuse", "created_at").await.remove(0);
    let cursor = app.get("/v1/calls?limit=3").await.ok()["next_cursor"].take();
    for (filter, tools) in [
        ("", &["calculate", "calculate", "refuse", "echo"][..]),
        ("server=s", &["refuse", "echo"]),
        ("user=b&status=failed", &["calculate", "refuse"]),
        (&format!("until={}", text(&second)), &["echo"]),
        (&format!("since={}&server=s", text(&second)), &["refuse"]),
        (&format!("cursor={}", text(&cursor)), &["echo"]),
    ] {
        assert_eq!(app.column(&format!("/v1/calls?{filter}"), "tool").await, tools, "{filter}");
    }
}

#[tokio::test]
async fn what_has_ended_is_deleted_after_its_tenants_retention() {
    let mut app = App::start().await;
    let rival = app.node.tenant("rival").await;
    let model = toolway_tests::fixture::model::Model::scripted([Default::default()]).await;
    app.node.operator().patch("/v1/tenants/acme", json!({"retention_days": 2})).await.ok();
    for tenant in [&app.api, &rival] {
        tenant.add_server("demo", json!({"builtin": "demo", "require_approval": ["calculate"]})).await;
        tenant.put("/v1/providers/p", model.provider()).await.expect(201);
        tenant.post("/v1/runs", json!({"model": "p/m", "input": "hi"})).await.ok();
        tenant.call("demo.now", "").await.ok();
        tenant.call("demo.calculate", json!({"operation": "add", "x": 1, "y": 1})).await.expect(409);
    }
    app.get("/v1/calls").await.ok();
    // Two durable calls are inserted that started just as long ago. The denied one has only just ended, so it stays.
    let age =
        "UPDATE call_log SET created_at = created_at - interval '3 days', finished_at = finished_at - interval '3 days',
                   id = first_call_id(created_at - interval '3 days') || right(id, 18);
               INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
                   SELECT tenant_id, left(id, -1) || 'x', end_user, server, tool, 'denied', created_at, now()
                   FROM call_log WHERE tool = 'now' AND tenant_id = (SELECT tenant_id FROM tenants WHERE name = 'acme');
               INSERT INTO calls (tenant_id, id, end_user, server, tool, status, created_at, finished_at)
                   SELECT tenant_id, left(id, -1) || 'y', end_user, server, tool, 'failed', created_at, created_at
                   FROM calls WHERE status = 'denied';
               UPDATE runs SET finished_at = finished_at - interval '3 days'";
    app.database.execute(age).await;
    app.restart(Signal::TERM).await;
    until("they are deleted", async || app.column("/v1/calls", "status").await == ["requires_action", "denied"]).await;
    until("the run is deleted", async || app.column("/v1/runs", "id").await.is_empty()).await;
    let rival = rival.at(&app.node.url);
    assert_eq!(
        [
            app.column("/v1/runs", "id").await.len(),
            rival.column("/v1/runs", "id").await.len(),
            rival.column("/v1/calls", "id").await.len()
        ],
        [0, 1, 2]
    );
}

#[tokio::test]
async fn a_call_that_is_refused_as_it_arrives_was_not_dispatched_unless_its_key_may_have_been() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let too_long = format!(r#"{{"a": "{}"}}"#, "a".repeat(8 * 1024 * 1024));
    for (api, body, status) in [
        (app.with_token("tw_unknown"), "", 401),
        (app.user(""), "", 400),
        (app.api.clone(), "{oops", 400),
        (app.api.clone(), &too_long, 413),
    ] {
        assert_eq!(api.call("s.count", body).await.expect(status)["dispatched"], false);
        assert_eq!(api.with("Idempotency-Key", "k").call("s.count", body).await.expect(status).get("dispatched"), None);
    }
    assert_eq!(server.executions(), 0);
}
