//! What a run does, and what it tells the model.

use toolway_tests::fixture::model::{call, png, say};

use super::*;
use crate::contract::assert_fits;

#[tokio::test]
async fn a_run_calls_tools_over_several_rounds_and_answers() {
    let first = call(&[("s__echo", r#"{"n": 123456789012345678901234567890}"#), ("s__count", "")]);
    let (app, server, model) = setup([first, call(&[("s__count", "{}")]), say("It is two.")]).await;
    let run = run(
        &app.user("alice"),
        json!({"instructions": "Be brief.", "params": {"temperature": 0}, "metadata": {"k": 1}}),
    )
    .await;
    assert_eq!(
        (ending(&run), text(&run["output_text"]), &run["rounds"]),
        (("completed", "answered"), "It is two.", &json!(3))
    );
    assert_eq!(
        run["usage"],
        json!({"input_tokens": 30, "output_tokens": 15, "total_tokens": 45, "cached_input_tokens": 0,
            "cache_read_tokens": 0, "cache_write_tokens": 0, "cost_usd": null})
    );
    assert_eq!(
        (statuses(&run), &run["user"], &run["request"]["metadata"]),
        (vec!["succeeded"; 3], &json!("alice"), &json!({"k": 1}))
    );
    assert_eq!(model.results(), [r#"{"n": 123456789012345678901234567890}"#, "1", "2"]);
    let asked = &model.requests()[0];
    assert_eq!(
        [&asked["model"], &asked["temperature"], &asked["messages"][0]["content"]],
        [&json!("some/model"), &json!(0), &json!("Be brief.")]
    );
    assert_eq!((server.executions(), app.column("/v1/sessions", "user").await), (2, vec![json!("alice")]));

    let path = format!("/v1/runs/{}", text(&run["id"]));
    assert_eq!(
        (app.get(&path).await.ok(), app.get("/v1/runs?status=completed").await.ok()["data"].take()),
        (run.clone(), json!([run]))
    );
    app.delete(&path).await.expect(204);
    assert_eq!(app.column("/v1/calls", "result").await, vec![Value::Null; 3]);
}

#[tokio::test]
async fn a_turns_calls_run_at_the_same_time_and_are_reported_in_their_order() {
    let (app, server, model) = setup([call(&[("s__held", "{}"), ("s__echo", r#"{"a":1}"#)]), say("Done.")]).await;
    let mut events = app.stream("POST", "/v1/runs", request(json!({}))).await;
    assert_eq!(events.find("tool_call.completed").await["tool"], "echo");
    server.release.send_replace(true);
    events.find("run.completed").await;
    assert_eq!(model.results(), ["1", r#"{"a":1}"#]);
}

#[tokio::test]
async fn a_stream_has_the_stored_events_with_ids_and_the_live_ones_without() {
    let (app, _server, _model) = setup([call(&[("s__slow", r#"{"steps": 1}"#)]), say("All done now.")]).await;
    let events = app.stream("POST", "/v1/runs", request(json!({}))).await.rest().await;
    let expected = "run.started round.started message.completed tool_call.started tool_call.progress tool_call.completed \
        round.started text.delta text.delta text.delta message.completed run.completed";
    assert_eq!(names(&events).join(" "), expected);
    let streamed: String =
        events.iter().filter(|it| it.name == "text.delta").map(|it| text(&it.data["text"])).collect();
    let run = &events.last().unwrap().data;
    assert_eq!((streamed.as_str(), text(&run["output_text"])), ("All done now.", "All done now."));

    let stored: Vec<_> = events.iter().filter(|event| event.id.is_some()).map(|event| &event.text).collect();
    assert_eq!(journal(&app, run).await.iter().map(|event| &event.text).collect::<Vec<_>>(), stored);
    let path = format!("/v1/runs/{}/events", text(&run["id"]));
    assert_eq!(
        names(&app.api.with("Last-Event-ID", "6").stream("GET", &path, "").await.rest().await),
        ["message.completed", "run.completed"]
    );
    assert!(app.api.with("Last-Event-ID", "8").stream("GET", &path, "").await.rest().await.is_empty());

    let description = app.get("/openapi.json").await.ok();
    for event in events {
        let event = json!({"event": event.name, "data": event.data}).to_string();
        assert_fits(&description, &json!({"$ref": "#/components/schemas/RunEvent"}), event).await;
    }
}

#[tokio::test]
async fn each_limit_has_its_stop_reason() {
    let (app, server, model) = setup([Say { text: "So far.".into(), ..call(&[("s__count", "{}")]) }]).await;
    let limited = run(&app, json!({"max_rounds": 2})).await;
    assert_eq!(
        (ending(&limited), text(&limited["output_text"]), server.executions()),
        (("completed", "max_rounds"), "So far.", 2)
    );
    let choices: Vec<_> = model.requests().iter().map(|request| request["tool_choice"].clone()).collect();
    assert_eq!(choices, [Value::Null, Value::Null, json!("none")]);

    let spent = run(&app, json!({"max_total_tokens": 20})).await;
    assert_eq!((ending(&spent), &spent["rounds"], server.executions()), (("completed", "max_tokens"), &json!(2), 3));

    let stuck = Model::scripted([call(&[("s__held", "{}")])]).await;
    app.put("/v1/providers/p", stuck.provider()).await.ok();
    let reaches_its_call = async |seconds| {
        Some(run(&app, json!({"timeout_seconds": seconds})).await).filter(|run| !statuses(run).is_empty())
    };
    let late = with_enough_seconds(reaches_its_call).await;
    assert_eq!((ending(&late), statuses(&late)), (("failed", "timeout"), vec!["cancelled"]));
}

#[tokio::test]
async fn a_tool_that_is_disabled_unknown_or_wrongly_called_is_not_run_and_the_model_is_told() {
    let calls = [
        ("s__count", "{}"),
        ("s__slow", "{}"),
        ("made\0up", "{}"),
        ("s__echo", r#"{"a": "#),
        ("demo__calculate", "{}"),
        ("s__refuse", ""),
    ];
    let (app, server, model) = setup([call(&calls), say("Sorry.")]).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let key = app.new_key(json!({"scopes": ["run"], "allowed_tools": ["*", "!s.slow"]})).await;
    let run = run(&key, json!({"disabled_tools": ["s.count"]})).await;
    assert_eq!((ending(&run), statuses(&run), server.executions()), (("completed", "answered"), vec!["failed"; 6], 0));
    let told =
        ["no tool `s__count`", "no tool `s__slow`", "no tool", "not a JSON object", "is a required property", "-32050"];
    assert_eq!(model.results().len(), told.len());
    assert!(model.results().iter().zip(told).all(|(result, cause)| result.contains(cause)), "{:?}", model.results());
    let offered = model.requests()[0]["tools"].to_string();
    assert!(offered.contains("s__echo") && !offered.contains("s__count") && !offered.contains("s__slow"));
}

#[tokio::test]
async fn a_server_that_is_down_is_left_out_and_reported() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    let (_port, closed) = refusing_port();
    app.add_server("down", json!({"url": format!("http://{closed}/mcp")})).await;
    let all = run(&app, json!({})).await;
    assert_eq!((ending(&all), text(&all["server_errors"][0]["server"])), (("completed", "answered"), "down"));
    assert_eq!(run(&app, json!({"servers": ["s"], "allowed_tools": ["*.echo"]})).await["server_errors"], json!([]));
    assert_eq!(model.requests()[1]["tools"].as_array().unwrap().len(), 1);
    run(&app, json!({"servers": []})).await;
    assert!(model.requests()[2]["tools"].is_null());
}

#[tokio::test]
async fn the_model_sees_data_an_excerpt_and_a_placeholder_where_the_caller_gets_everything() {
    let raw = |result: Value| json!({"result": result.to_string()}).to_string();
    let data = raw(json!({"content": [{"type": "hologram", "x": 1}], "structuredContent": {"a": 1}}));
    let image = image("image/png", &png(1, 1));
    let turn = call(&[("s__raw", &data), ("s__big", r#"{"bytes": 3500000}"#), ("s__raw", &raw(image.clone()))]);
    let (app, _server, model) = setup([turn, say("Seen.")]).await;
    let run = run(&app, json!({})).await;
    let results = model.results();
    assert_eq!(results[0], "{\"type\":\"hologram\",\"x\":1}\n{\"a\":1}");
    assert!(results[1].len() < 70_000 && results[1].contains("[truncated: 3434425 more bytes"));
    assert!(results[2].contains("image/png") && !results[2].contains(&png(1, 1)));
    assert_eq!(
        (run["tool_calls"][1]["result"].to_string().len(), &run["tool_calls"][2]["result"]),
        (3_500_000, &image)
    );
}

#[tokio::test]
async fn a_conversation_with_images_can_be_the_input() {
    let (app, _server, model) = setup([say("A dot.")]).await;
    let blocks =
        json!([{"type": "text", "text": "And this?"}, {"type": "image", "mimeType": "image/png", "data": png(1, 1)}]);
    let input = json!([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi\0"}, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": blocks}]);
    assert_eq!(run(&app, json!({"input": input})).await["request"]["input"], input);
    let messages = model.requests().remove(0)["messages"].take();
    assert_eq!(messages.as_array().unwrap()[..3], input.as_array().unwrap()[..3]);
    assert_eq!(messages[3]["content"][1]["image_url"]["url"], format!("data:image/png;base64,{}", png(1, 1)));
}

#[tokio::test]
async fn a_request_that_cannot_run_is_refused_at_once() {
    let (app, _server, _model) = setup([say("Hello.")]).await;
    let narrow = app.new_key(json!({"allowed_models": ["p/small-*"]})).await;
    for (api, options, status, code, cause) in [
        (&app.api, json!({"model": "gpt-5"}), 400, "invalid_request", "provider's name"),
        (&app.api, json!({"model": "other/m"}), 404, "not_found", "provider `other`"),
        (&app.api, json!({"servers": ["none"]}), 404, "not_found", "server `none`"),
        (&app.api, json!({"input": []}), 400, "invalid_request", "`input`"),
        (&app.api, json!({"input": [{"role": "robot", "content": ""}]}), 400, "invalid_request", "robot"),
        (&app.api, json!({"max_rounds": 0}), 400, "invalid_request", "max_rounds"),
        (&app.api, json!({"params": {"tools": []}}), 400, "invalid_request", "params.tools"),
        (&app.api, json!({"params": {"Model": "other"}}), 400, "invalid_request", "params.Model"),
        (&app.api, json!({"params": {"functions": []}}), 400, "invalid_request", "params.functions"),
        (&app.api, json!({"params": {"mcp_servers": []}}), 400, "invalid_request", "params.mcp_servers"),
        (&narrow, json!({"model": "p/small-1", "params": {"prompt": {}}}), 403, "forbidden", "params.prompt"),
        (&narrow, json!({}), 403, "forbidden", "allowed_models"),
    ] {
        api.post("/v1/runs", request(options)).await.problem(status, code, cause);
    }
    run(&app, json!({})).await;
    let own = run(&narrow, json!({"model": "p/small-1"})).await;
    assert_eq!(narrow.column("/v1/runs", "id").await, [own["id"].clone()]);
}

#[tokio::test]
async fn a_providers_key_stays_unless_its_origin_changes() {
    let (app, _server, model) = setup([say("Hello.")]).await;
    let shown = app.get("/v1/providers/p").await.ok();
    assert_eq!(
        (app.put("/v1/providers/p", &shown).await.ok(), &shown["secrets"]),
        (shown.clone(), &json!(["api_key"]))
    );
    assert_eq!(ending(&run(&app, json!({})).await), ("completed", "answered"));
    let elsewhere = Model::scripted([say("")]).await;
    assert_eq!(
        app.put("/v1/providers/p", json!({"kind": "openai_chat", "base_url": elsewhere.served.url("/v1/")})).await.ok()
            ["secrets"],
        json!([])
    );
    assert!(text(&run(&app, json!({})).await["error"]["detail"]).contains("401"));

    app.put("/v1/providers/p", merged(model.provider(), json!({"api_key": "sk-wrong"}))).await.ok();
    let refused = run(&app, json!({})).await;
    assert_eq!(ending(&refused), ("failed", "upstream_error"));
    assert!(text(&refused["error"]["detail"]).ends_with("Incorrect API key provided: [redacted]"), "{refused}");
}
