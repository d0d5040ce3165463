//! A worker dies or stalls, or the database goes away.

use super::*;

#[tokio::test]
async fn a_dead_workers_session_reopens_elsewhere_and_its_callers_are_told() {
    let mut fleet = Fleet::start(2, 2, &[SHORT_LEASE]).await;
    let server = fleet.fixture("s", json!({}), json!({"retry_safe": ["slow"]})).await;
    let mut listener = fleet.stream("GET", "/v1/events", "").await;
    listener.find("server.connected").await;
    assert_eq!(count(&fleet).await, (1, false));
    let mut streamed = fleet.stream_call("s.held", "").await;
    let api = fleet.on(1);
    let owner = fleet.worker_with("toolway_sessions").await;
    let keyed = api.with("Idempotency-Key", "k");
    let safe = api.with("Idempotency-Key", "safe");
    // The `retry_safe` call gets no answer until the worker has died.
    server.intercept(|seen| (seen.json["params"]["name"] == "slow").then(|| event_stream(stream::pending())));
    let kill = async {
        until("all four have begun", async || server.executions() == 4 && server.seen("tools/call").len() == 5).await;
        server.intercept(|_| None);
        fleet.cluster.workers.remove(owner).end(Signal::KILL).await;
    };
    let (plain, keyed, safe, ()) =
        tokio::join!(api.call("s.held", ""), keyed.call("s.held", ""), safe.call("s.slow", ""), kill);
    for problem in [plain.expect(502), keyed.expect(502), streamed.find("error").await] {
        assert_eq!(pick(&problem, "code dispatched"), json!(["outcome_unknown", true]));
        assert_eq!(fleet.ended(&problem["call_id"]).await["status"], "outcome_unknown");
    }
    assert_eq!((safe.said().as_str(), safe.header("toolway-session-reset")), ("1", Some("true")));
    listener.find("server.connected").await;
    assert_eq!((count(&fleet).await, server.executions()), ((2, false), 6));
    let line = fleet.cluster.workers[0].logged("took over a session").await;
    assert_eq!(pick(&line, "tenant server"), json!(["acme", "s"]));
}

#[tokio::test]
async fn a_call_waits_until_a_dead_worker_has_been_replaced() {
    let mut fleet = Fleet::start(2, 2, &[SHORT_LEASE]).await;
    fleet.set("PUT", "/v1/servers/s", stdio::command(json!({}))).await;
    assert_eq!([count(&fleet.on(0)).await, count(&fleet.on(1)).await], [(1, false), (2, false)]);
    let owner = fleet.worker_with("toolway_sessions").await;
    fleet.cluster.workers.remove(owner).end(Signal::KILL).await;
    fleet.on(1).get("/v1/servers/s/tools").await.ok();
    assert_eq!([count(&fleet.on(0)).await, count(&fleet.on(1)).await], [(1, true), (2, false)]);
}

#[tokio::test]
async fn a_worker_that_stalls_loses_the_sessions_that_were_needed_and_keeps_the_others() {
    let mut fleet = Fleet::start(1, 1, &[SHORT_LEASE]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let busy = fleet.user("busy");
    let quiet = fleet.user("quiet");
    assert_eq!([count(&busy).await, count(&quiet).await], [(1, false); 2]);
    fleet.cluster.workers.push(fleet.cluster.new_node("worker").await);
    fleet.cluster.settle().await;

    fleet.cluster.workers[0].signal(Signal::STOP);
    busy.call("s.echo", "").await.problem(502, "outcome_unknown", "stopped");
    assert_eq!(count(&busy).await, (1, true));
    fleet.cluster.workers[0].signal(Signal::CONT);
    until("it has closed what it lost", async || server.seen("DELETE").len() == 1).await;
    fleet.cluster.settle().await;
    assert_eq!([count(&busy).await, count(&quiet).await], [(2, false); 2]);
}

#[tokio::test]
async fn a_keyed_call_and_an_inquiry_are_sent_again_when_the_hop_breaks() {
    let mut fleet = Fleet::start(2, 0, &[]).await;
    let relay = add_worker_behind_relay(&mut fleet).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;

    relay.break_next_after_handshake();
    let reply = fleet.with("Idempotency-Key", "k").call("s.count", "").await;
    assert_eq!((reply.said().as_str(), server.executions(), relay.connections()), ("1", 1, 2));
    assert_eq!(fleet.column("/v1/calls", "id").await, [reply.header("toolway-call-id").unwrap()]);

    relay.break_next_after_handshake();
    assert_eq!(fleet.on(1).column("/v1/sessions", "server").await, ["s"]);
    assert_eq!(relay.connections(), 4);
}

#[tokio::test]
async fn a_dead_api_node_takes_only_its_plain_calls_with_it() {
    let mut fleet = Fleet::start(2, 1, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    let _model = add_model(&fleet, [call(&[("s__held", "{}")]), say("Done.")]).await;
    let doomed = fleet.on(1);
    let keyed = fleet.with("Idempotency-Key", "k");
    let run = start_run(&doomed, json!({})).await;
    let _streams =
        join_all([&doomed, &keyed.at(&fleet.cluster.apis[1].url)].map(|it| it.stream_call("s.held", ""))).await;
    until("all three have begun", async || server.executions() == 3).await;
    fleet.cluster.apis.remove(1).end(Signal::KILL).await;
    until("one is cancelled", async || server.seen("notifications/cancelled").len() == 1).await;
    server.release.send_replace(true);
    keyed.stream_call("s.held", "").await.find("result").await;
    assert_eq!(fleet.run_reaching(&run, "completed").await["tool_calls"][0]["status"], "succeeded");
    assert_eq!(count(&fleet).await, (4, false));
}

#[tokio::test]
async fn sessions_outlast_an_outage_of_the_database_that_is_longer_than_a_lease() {
    let database = Database::for_cluster().await;
    let relay = Relay::start(database.address(), None).await;
    let cluster = Cluster::start(&database.url_at(relay.address.port()), 1, 2, &[SHORT_LEASE]).await;
    let api = cluster.apis[0].tenant("acme").await;
    let server = Fixture::start(json!({})).await;
    api.add_server("s", json!({"url": server.url()})).await;
    assert_eq!(count(&api).await, (1, false));

    relay.set_cut(true);
    cluster.await_metric("toolway_database_up", 0.0).await;
    until("every row has run out", async || {
        database.number("SELECT count(*) FROM nodes WHERE alive_until > now()").await == 0
    })
    .await;
    assert_eq!(count(&api).await, (2, false));
    assert_eq!(api.user("new").call("s.count", "").await.problem(503, "unavailable", "database")["dispatched"], false);
    relay.set_cut(false);
    cluster.await_metric("toolway_database_up", 1.0).await;
    assert_eq!([count(&api).await, count(&api.user("new")).await], [(3, false), (1, false)]);
    assert!(cluster.nodes().all(|node| !node.log().contains("for dead")));
}

#[tokio::test]
async fn killing_a_worker_loses_no_run_and_repeats_no_call() {
    let mut fleet = Fleet::start(2, 2, &[SHORT_LEASE]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    // Each call's arguments name its run and its round.
    let model = Model::start(|request, _| {
        let round = toolway_tests::fixture::model::turn_of(request);
        let arguments = json!({"run": request["messages"][0]["content"], "round": round, "steps": 1, "step_ms": 150});
        // No run gets past its fourth round before the worker has been killed.
        let tool = if round == 3 { "s__held" } else { "s__slow" };
        if round < 6 { call(&[(tool, &arguments.to_string())]) } else { say("Done.") }.response(request)
    })
    .await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    let start =
        async |run| start_run(&fleet.on(run).user(&format!("u{run}")), json!({"input": format!("run {run}")})).await;
    let runs = join_all((0..12).map(start)).await;
    until("they are under way", async || server.executions() >= 24).await;
    let leases = join_all(fleet.cluster.workers.iter().map(|it| it.metric("toolway_leases"))).await;
    assert!(leases.iter().any(|count| *count > Some(0.0)));
    fleet.cluster.workers.remove(usize::from(leases[1] > leases[0])).end(Signal::KILL).await;
    server.release.send_replace(true);

    let mut succeeded = 0;
    for run in &runs {
        let mut events = follow(&fleet.on(1), run).await.rest().await;
        events.retain(|event| event.id.is_some());
        assert!(events.iter().map(|event| event.id.unwrap()).eq(1..=events.len() as u64));
        let run = events.pop().unwrap().data;
        let statuses: Vec<_> = run["tool_calls"].as_array().unwrap().iter().map(|it| text(&it["status"])).collect();
        assert_eq!((text(&run["output_text"]), statuses.len()), ("Done.", 6), "{run}");
        assert!(statuses.iter().all(|status| ["succeeded", "outcome_unknown"].contains(status)), "{run}");
        succeeded += statuses.iter().filter(|status| **status == "succeeded").count();
    }
    let sent: Vec<_> = server.seen("tools/call").iter().map(|it| it.json["params"]["arguments"].to_string()).collect();
    assert_eq!(sent.iter().collect::<std::collections::HashSet<_>>().len(), sent.len());
    assert!(succeeded >= 60 && sent.len() >= succeeded, "{succeeded} of {}", sent.len());
}
