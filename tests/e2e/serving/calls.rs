//! A client of either era reaches a server of either era.

use toolway_tests::fixture::collector::Collector;

use super::*;

#[tokio::test]
async fn results_progress_logs_questions_and_tasks_cross_between_any_two_eras() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(asking()).await {
        for client in Mcp::both(&app, &format!("/mcp/{server}"), able()).await {
            let pair = format!("{} to {server}", client.revision);
            assert!(client.list("tools", "name").await.contains(&"echo".into()), "{pair}");
            assert_eq!(client.call("echo", json!({"a": [1]})).await.result()["structuredContent"], json!({"a": [1]}));
            assert_eq!(client.call("task", json!({"id": "plain"})).await.said(), "the task's result", "{pair}");
            assert_eq!(client.call("refuse", json!({})).await.error(-32050, "bad")["data"], json!({"hint": 1}));

            let meta = json!({"progressToken": "mine", "io.modelcontextprotocol/logLevel": "info"});
            let slow =
                client.request("tools/call", json!({"name": "slow", "arguments": {"steps": 1}, "_meta": meta})).await;
            let heard: Vec<_> = slow.notifications.iter().map(|it| it["params"].clone()).collect();
            // Plain JSON has no place for them, and nothing else carries that server's questions either.
            if server.ends_with("json") {
                continue;
            }
            let expected = [json!({"progressToken": "mine", "progress": 1}), json!({"level": "info", "data": 1})];
            assert_eq!(heard, expected, "{pair}");
            let asked = client.call_answering("ask", who(), accept()).await;
            assert_eq!(asked.questions[0]["params"]["message"], "Who?", "{pair}");
            assert_eq!(asked.result()["structuredContent"], json!({"who": accept()}), "{pair}");
        }
    }
    assert!(app.column("/v1/actions", "id").await.is_empty());
}

#[tokio::test]
async fn numbers_and_unknown_fields_arrive_as_they_were_written() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for client in Mcp::both(&app, "/mcp/s", json!({})).await {
        let odd = r#"{"n":12345678901234567890123,"f":1.10,"s":"\u00e9"}"#;
        let message = client.message("tools/call", json!({"name": "echo", "arguments": "ODD", "_meta": {"app/k": 1}}));
        let reply = client.send("POST", &message, message.to_string().replace(r#""ODD""#, odd)).await.whole();
        assert!(reply.text().contains(odd), "{}", reply.text());
        assert_eq!(server.seen("tools/call").pop().unwrap().json["params"]["_meta"]["app/k"], 1);

        let result = r#"{"content":[{"type":"hologram"}],"future":1e400}"#;
        let message = client.message("tools/call", json!({"name": "raw", "arguments": {"result": result}}));
        assert!(client.post(&message).await.whole().text().contains(&result[1..]));
    }
}

#[tokio::test]
async fn a_server_is_told_of_no_more_than_both_its_settings_and_the_client_allow() {
    let app = App::start().await;
    let server =
        app.fixture("s", json!({"revision": MODERN}), json!({"client_features": ["elicitation", "roots"]})).await;
    for client in Mcp::both(&app, "/mcp/s", json!({"sampling": {}, "roots": {}})).await {
        let declined = client.call("ask", who()).await;
        assert_eq!(declined.result()["structuredContent"]["who"], json!({"action": "decline"}));
        let mut sent = server.seen("tools/call").pop().unwrap().json;
        let told = sent["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"].take();
        assert_eq!(pick(&told, "elicitation sampling roots"), json!([null, null, {}]));
    }
}

#[tokio::test]
async fn cancelling_reaches_the_server_and_the_log_but_a_legacy_disconnect_is_no_cancellation() {
    let app = App::start().await;
    for (name, revision) in [("old", LEGACY), ("new", MODERN)] {
        let server = app.fixture(name, json!({"revision": revision}), json!({})).await;
        let clients = Mcp::both(&app, &format!("/mcp/{name}"), json!({})).await;
        for (count, client) in (1..).zip(&clients) {
            cancel(client, "held", async || server.executions() == count as u64).await;
            until("the server stops", async || has_stopped(&server, count)).await;
        }
        tokio::select! {
            _ = clients[0].call("held", json!({})) => unreachable!(),
            () = until("it has begun", async || server.executions() == 3) => {}
        }
        clients[0].request("ping", json!({})).await.result();
        server.release.send_replace(true);
        let statuses = async || app.column(&format!("/v1/calls?server={name}"), "status").await;
        until("it has ended", async || statuses().await.len() == 3).await;
        assert_eq!(statuses().await, ["succeeded", "cancelled", "cancelled"]);
    }
}

#[tokio::test]
async fn what_a_model_can_act_on_is_a_result_and_a_wrong_name_is_an_error() {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    for client in Mcp::both(&app, "/mcp", json!({})).await {
        let wrong = client.call("demo__calculate", json!({"operation": "add", "x": "1", "y": 2})).await;
        assert_eq!(wrong.failure("invalid_arguments", "/x")["dispatched"], false);
        let lost = client.call("s__crash", json!({})).await;
        let id = &lost.failure("outcome_unknown", "may have run")["call_id"];
        assert_eq!(app.ended(id).await["status"], "outcome_unknown");
        server.forget_sessions();
        assert_eq!(client.call("s__count", json!({})).await.result()["_meta"]["toolway/sessionReset"], true);

        for unknown in ["demo__none", "none__now", "now", ""] {
            client.call(unknown, json!({})).await.error(-32602, "there is no tool");
        }
        client.call("demo__now", json!([])).await.error(-32602, "must be a JSON object");
        client.request("tools/call", json!({"name": "demo__now", "arguments": null})).await.said();
        client.request("tools/list", json!({"cursor": "2"})).await.error(-32602, "no cursor");
        client.request("tasks/list", json!({})).await.error(-32601, "tasks/list");
    }
}

#[tokio::test]
async fn resources_prompts_and_completions_pass_in_either_era_with_its_own_error_code() {
    let app = App::start().await;
    let upstream = showcase::serve().await;
    for (name, revision) in [("old", LEGACY), ("new", MODERN)] {
        app.add_server(name, merged(json!({"url": upstream.url("/mcp"), "protocol_version": revision}), asking()))
            .await;
        for client in Mcp::both(&app, &format!("/mcp/{name}"), able()).await {
            assert_eq!(client.server["capabilities"]["resources"], json!({"subscribe": true, "listChanged": true}));
            assert_eq!(client.list("resourceTemplates", "uriTemplate").await, ["test://template/{id}/data"]);
            let read = client.request("resources/read", json!({"uri": "test://static-text"})).await;
            assert_eq!(read.result()["contents"][0]["text"], "static-text");
            assert!(!client.is_modern() || read.result()["cacheScope"] == "private");
            let missing = client.request("resources/read", json!({"uri": "test://none"})).await;
            missing.error(if client.is_modern() { -32602 } else { -32002 }, "no such resource");
            let asking = json!({"name": "test_input_required_result_prompt"});
            let prompt = client.talk("prompts/get", asking, async |_| accept()).await;
            assert!(text(&prompt.result()["messages"][0]["content"]["text"]).contains("Ada"));
        }
    }
}

#[tokio::test]
async fn a_trace_that_a_message_names_goes_on_to_the_server() {
    let collector = Collector::start().await;
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let endpoint = collector.served.url("");
    let app = App::with(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint), ("OTEL_BSP_SCHEDULE_DELAY", "50")]).await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let meta = json!({"traceparent": format!("00-{trace}-00f067aa0ba902b7-01"), "baggage": "k=v"});
    let client = Mcp::connect(&app, "/mcp/s", MODERN, json!({})).await;
    client.request("tools/call", json!({"name": "count", "_meta": meta})).await.said();
    let span = |name: &str| collector.spans().into_iter().find(|span| span["name"] == name && span["trace"] == trace);
    until("both are exported", async || span("tools/call").and(span("tools/call count")).is_some()).await;
    let served = span("tools/call").unwrap();
    let sent = span("tools/call count").unwrap();
    assert_eq!((&served["parent"], &sent["parent"]), (&json!("00f067aa0ba902b7"), present(&served["id"])));
    let seen = server.seen("tools/call").remove(0);
    assert_eq!(seen.text.matches("traceparent").count(), 1);
    let expected = json!([format!("00-{trace}-{}-01", text(&sent["id"])), "k=v"]);
    assert_eq!(pick(&seen.json["params"]["_meta"], "traceparent baggage"), expected);
}

#[tokio::test]
async fn a_legacy_server_cannot_ask_for_input_by_writing_a_modern_result() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let client = Mcp::connect(&app, "/mcp/s", MODERN, able()).await;
    for member in [r#""resultType":"input_required""#, r#""result\u0054ype":"input_required""#, r#""resultType":null"#]
    {
        let result = format!(r#"{{{member},"inputRequests":{{"q":{{"method":"roots/list"}}}}}}"#);
        assert_eq!(client.call("raw", json!({"result": result})).await.result()["resultType"], "complete");
    }
}
