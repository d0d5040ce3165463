//! Traces and metrics.

use toolway_tests::fixture::{
    collector::Collector,
    model::{KEY, Model, call, say},
};

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLERS_SPAN: &str = "00f067aa0ba902b7";

async fn traced_fleet(collector: &Collector, more: &[(&str, &str)]) -> Fleet {
    let endpoint = collector.served.url("");
    let settings = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint), ("OTEL_BSP_SCHEDULE_DELAY", "50")];
    Fleet::start(1, 1, &[&settings, more].concat()).await
}

/// The span of this name in the trace, and the names and kinds from the caller's span down to it.
async fn lineage(collector: &Collector, name: &str) -> (Value, String) {
    let mut found = None;
    until(&format!("{name} and its ancestors are exported"), async || {
        let spans: Vec<_> = collector.spans().into_iter().filter(|span| span["trace"] == TRACE).collect();
        let first = spans.iter().find(|span| span["name"] == name);
        let line: Vec<_> =
            std::iter::successors(first, |child| spans.iter().find(|it| it["id"] == child["parent"])).collect();
        let names: Vec<_> =
            line.iter().rev().map(|it| format!("{} ({})", text(&it["name"]), text(&it["kind"]))).collect();
        found = line.last().filter(|root| root["parent"] == CALLERS_SPAN).map(|_| (line[0].clone(), names.join(" > ")));
        found.is_some()
    })
    .await;
    found.unwrap()
}

fn in_trace(api: &Api, flags: &str) -> Api {
    api.with("traceparent", &format!("00-{TRACE}-{CALLERS_SPAN}-{flags}"))
}

#[tokio::test]
async fn one_trace_goes_from_the_request_across_the_hop_to_the_mcp_server() {
    let collector = Collector::start().await;
    let fleet = traced_fleet(&collector, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    in_trace(&fleet, "01").with("tracestate", "vendor=1").call("s.count", "").await.ok();
    let (span, line) = lineage(&collector, "tools/call count").await;
    let request = "POST /v1/servers/{server}/tools/{tool} (SERVER)";
    assert_eq!(line, format!("{request} > hop call (CLIENT) > hop call (SERVER) > tools/call count (CLIENT)"));
    let sent = server.seen("tools/call").remove(0).json;
    let expected = json!({
        "mcp.method.name": "tools/call", "mcp.protocol.version": "2025-11-25", "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "count", "jsonrpc.request.id": sent["id"].to_string(), "network.transport": "tcp",
        "network.protocol.name": "http", "server.address": "127.0.0.1", "server.port": server.served.address.port(),
        "toolway.server": "s",
    });
    assert_eq!((&span["attributes"], text(&span["resource"]["service.name"])), (&expected, "toolway"));
    let parent = format!("00-{TRACE}-{}-01", text(&span["id"]));
    assert_eq!(pick(&sent["params"]["_meta"], "traceparent tracestate"), json!([parent, "vendor=1"]));

    in_trace(&fleet, "01").call("s.refuse", "").await.expect(502);
    let (span, _) = lineage(&collector, "tools/call refuse").await;
    assert_eq!(pick(&span["attributes"], "error.type rpc.response.status_code"), json!(["-32050", "-32050"]));
    in_trace(&fleet, "01").call("s.raw", json!({"result": r#"{"content":[],"isError":true}"#})).await.ok();
    let (span, _) = lineage(&collector, "tools/call raw").await;
    assert_eq!((&span["failed"], text(&span["attributes"]["error.type"])), (&json!(true), "tool_error"));
}

#[tokio::test]
async fn a_runs_trace_reaches_the_model_and_outlasts_a_wait_and_holds_nothing_private() {
    let collector = Collector::start().await;
    let secret = "private-words";
    let fleet = traced_fleet(&collector, &[("OTEL_SERVICE_NAME", "gateway")]).await;
    let server = Fixture::start(json!({})).await;
    let arguments = json!({"a": secret}).to_string();
    let model = Model::scripted([call(&[("s__echo", &arguments)]), say(secret)]).await;
    let auth = json!({"type": "bearer", "token": secret});
    fleet.add_server("s", json!({"url": format!("{}?key={secret}", server.url()), "auth": auth})).await;
    fleet.put("/v1/providers/p", model.provider()).await.expect(201);
    fleet.user(secret).get(&format!("/v1/servers/s/resources/read?uri=x://{secret}")).await;
    fleet.call("s.refuse", "").await.expect(502);
    fleet.delete(&format!("/v1/users/{secret}")).await.expect(204);
    let request = json!({"model": "p/m", "input": secret, "auto_execute": false});
    let run = in_trace(&fleet, "01").user(secret).post("/v1/runs", request).await.ok();
    fleet.answer(&run["actions"][0], json!({"approve": true})).await.ok();
    fleet.run_reaching(&run, "completed").await;

    let start = "POST /v1/runs (SERVER) > invoke_agent (INTERNAL)";
    assert_eq!(lineage(&collector, "tools/call echo").await.1, format!("{start} > tools/call echo (CLIENT)"));
    let (turn, line) = lineage(&collector, "chat m").await;
    assert_eq!((line, text(&turn["resource"]["service.name"])), (format!("{start} > chat m (CLIENT)"), "gateway"));
    let fields = "gen_ai.operation.name gen_ai.provider.name gen_ai.request.model gen_ai.usage.input_tokens \
        gen_ai.usage.output_tokens gen_ai.response.finish_reasons";
    assert_eq!(pick(&turn["attributes"], fields), json!(["chat", "openai", "m", 10, 5, ["tool_call"]]));
    assert_eq!(model.requests()[0]["traceparent"], format!("00-{TRACE}-{}-01", text(&turn["id"])));
    assert!(text(&model.requests()[1]["traceparent"]).contains(TRACE));

    let metrics = join_all(fleet.cluster.nodes().map(Node::metrics)).await.concat();
    let token = fleet.token().to_owned();
    // A node that stops sends the spans that are left.
    drop(fleet);
    let exported = collector.text();
    assert!(exported.contains("resources/read") && exported.contains("DELETE /v1/users/{user}"));
    assert!(metrics.contains("toolway_"), "{metrics}");
    for private in [secret, KEY, &token, ADMIN_TOKEN] {
        assert!(!exported.contains(private) && !metrics.contains(private), "{private}");
    }
}

#[tokio::test]
async fn the_callers_choice_not_to_sample_is_kept_and_a_malformed_header_begins_a_new_trace() {
    let collector = Collector::start().await;
    let fleet = traced_fleet(&collector, &[]).await;
    let server = fleet.fixture("s", json!({}), json!({})).await;
    in_trace(&fleet, "00").call("s.count", "").await.ok();
    fleet.with("traceparent", "00-nonsense").call("s.echo", "").await.ok();
    until("the second is exported", async || collector.text().contains("tools/call echo")).await;
    assert!(non_empty(collector.spans()).all(|span| span["trace"] != TRACE));
    let sent: Vec<_> =
        server.seen("tools/call").iter().map(|it| it.json["params"]["_meta"]["traceparent"].clone()).collect();
    assert!(
        text(&sent[0]).contains(TRACE) && text(&sent[0]).ends_with("-00") && text(&sent[1]).len() == 55,
        "{sent:?}"
    );
}

#[tokio::test]
async fn calls_go_on_without_the_collector_and_nothing_is_traced_without_an_endpoint() {
    let (_port, closed) = refusing_port();
    let endpoint = format!("http://{closed}");
    for (settings, is_traced) in [(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint)][..], true), (&[], false)] {
        let mut app = App::with(settings).await;
        let server = app.fixture("s", json!({}), json!({})).await;
        app.call("s.count", "").await.ok();
        assert_eq!(server.seen("tools/call")[0].text.contains("traceparent"), is_traced);
        assert!(app.node.end(Signal::TERM).await.success());
    }
}

#[tokio::test]
async fn metrics_count_what_happens_and_no_caller_can_add_a_series() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let round = async |name: &str| {
        let tenant = app.node.tenant(name).await;
        tenant.add_server(name, json!({"builtin": "demo"})).await;
        tenant.user(name).call(&format!("{name}.{name}"), "").await.expect(404);
        tenant.get(&format!("/{name}")).await.expect(404);
        tenant.send(&name.to_uppercase(), "/v1/tools", "").await.expect(405);
        app.call("s.count", "").await.ok();
        app.call("s.refuse", "").await.expect(502);
        app.node.metrics().await.lines().count()
    };
    assert_eq!(round("first").await, round("second").await);
    let route =
        r#"http_request_method="POST",http_response_status_code="200",http_route="/v1/servers/{server}/tools/{tool}""#;
    for (series, value) in [
        (format!("http_server_request_duration_seconds_count{{{route}}}").as_str(), 2.0),
        (r#"mcp_client_operation_duration_seconds_count{error_type="",mcp_method_name="tools/call"}"#, 2.0),
        (
            r#"mcp_client_operation_duration_seconds_count{error_type="upstream_error",mcp_method_name="tools/call"}"#,
            2.0,
        ),
        ("toolway_sessions", 3.0),
        ("toolway_workers", 1.0),
        ("toolway_database_up", 1.0),
        ("toolway_call_log_dropped_total", 0.0),
    ] {
        assert_eq!(app.node.metric(series).await, Some(value), "{series}");
    }
    assert_eq!(app.node.metric("toolway_redis_up").await, None);
}
