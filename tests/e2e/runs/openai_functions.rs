//! An OpenAI client's own functions, and what such a client is told.

use toolway_tests::fixture::model::{KINDS, call, delta, events, require, say};

use super::*;

fn both_calls() -> Say {
    Say { text: "Let me see.".into(), ..call(&[("lookup", r#"{"order": 1}"#), ("s__count", "")]) }
}

fn function() -> Value {
    json!({"type": "function", "name": "lookup", "parameters": lookup()["input_schema"]})
}

fn chat(messages: &[Value]) -> Value {
    json!({"model": "p/m", "messages": messages, "tools": [{"type": "function", "function": function()}]})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

/// The transcript that a client sends once it has run the function that the first answer calls.
async fn with_result(api: &Api) -> [Value; 3] {
    let first = api.post("/v1/chat/completions", chat(&[user("Go.")])).await.ok();
    let answer = first["choices"][0]["message"].clone();
    assert_eq!(
        (text(&first["choices"][0]["finish_reason"]), answer["tool_calls"].as_array().unwrap().len()),
        ("tool_calls", 1)
    );
    let result = json!({"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "shipped"});
    [user("Go."), answer, result]
}

fn data_lines(reply: &Reply) -> Vec<Value> {
    reply.text().lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}

#[tokio::test]
async fn the_model_still_has_the_servers_results_when_the_clients_result_comes_back() {
    let (app, server, model) = setup([both_calls(), say("Done.")]).await;
    for (kind, executions) in KINDS.into_iter().zip(1..) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let second = app.post("/v1/chat/completions", chat(&with_result(&app).await)).await.ok();
        assert_eq!(second["choices"][0]["message"]["content"], "Done.");
        assert_eq!(
            (model.results().len(), &*model.results()[0], server.executions()),
            (2, "shipped", executions),
            "{kind}"
        );
    }
    assert!(app.column("/v1/actions", "id").await.is_empty());
}

#[tokio::test]
async fn a_changed_transcript_or_another_user_gets_only_what_was_sent() {
    let (app, _server, model) = setup([both_calls(), say("Done.")]).await;
    let messages = with_result(&app.user("ann")).await;
    let mut edited = messages.clone();
    edited[0] = user("Something else.");

    for (api, messages) in [(app.user("ann"), &edited), (app.user("bob"), &messages), (app.api.clone(), &messages)] {
        api.post("/v1/chat/completions", chat(messages)).await.ok();
        let asked = model.requests().pop().unwrap();
        assert_eq!((model.results(), &asked["messages"][0]), (vec!["shipped".to_owned()], &messages[0]));
    }
}

#[tokio::test]
async fn rules_remember_the_calls_from_before_the_clients_function() {
    let (app, server, _model) = setup([both_calls(), call(&[("s__count", "")]), say("Done.")]).await;
    let rule = json!({"tools": ["s.count"], "when": "size(history) > 0", "effect": "deny"});
    app.put("/v1/rules/once", rule).await.expect(201);
    app.post("/v1/chat/completions", chat(&with_result(&app).await)).await.ok();
    assert_eq!(server.executions(), 1);
}

#[tokio::test]
async fn a_response_is_continued_by_its_id_and_keeps_the_result_for_later_turns() {
    let (app, _server, model) = setup([both_calls(), say("Done."), say("Still done.")]).await;
    let respond = async |more: Value| {
        app.post("/v1/responses", merged(json!({"model": "p/m", "tools": [function()]}), more)).await
    };
    let first = respond(json!({"input": "Go.", "instructions": "Be brief."})).await.ok();
    let output = |id: &Value| json!([{"type": "function_call_output", "call_id": id, "output": "shipped"}]);

    let wrong = json!({"previous_response_id": first["id"], "input": output(&json!("call_other"))});
    respond(wrong).await.problem(400, "invalid_request", "call_other");
    let second = respond(json!({"previous_response_id": first["id"], "input": output(&first["output"][1]["call_id"])}))
        .await
        .ok();
    let third = respond(json!({"previous_response_id": second["id"], "input": "And?"})).await.ok();
    respond(json!({"previous_response_id": third["id"], "input": "And?"})).await.ok();

    assert_eq!((model.results().len(), &*model.results()[0]), (2, "shipped"));
    assert!(!model.requests()[1].to_string().contains("Be brief."));
    assert_eq!(app.get(&format!("/v1/responses/{}", text(&third["id"]))).await.ok(), third);
}

#[tokio::test]
async fn a_reference_stands_for_the_text_of_a_run_that_the_caller_may_see() {
    let (app, _server, model) = setup([say("Blue.")]).await;
    let first = app.user("ann").post("/v1/responses", json!({"model": "p/m", "input": "Pick."})).await.ok();
    let input = json!([user("Changed."), {"type": "item_reference", "id": first["output"][0]["id"]}, user("Why?")]);
    let body = json!({"model": "p/m", "input": input});

    app.user("bob").post("/v1/responses", &body).await.problem(404, "not_found", "run");
    app.user("ann").post("/v1/responses", &body).await.ok();
    assert_eq!(model.requests().pop().unwrap()["messages"][1]["content"], "Blue.");
}

#[tokio::test]
async fn a_stream_ends_with_an_error_that_names_the_approval_and_the_run_goes_on_waiting() {
    let (app, _server, _model) = setup([call(&[("s__count", "")]), say("Done.")]).await;
    let options = json!({"model": "p/m", "stream": true, "toolway": {"auto_execute": false}});
    for (path, input) in [("/v1/chat/completions", "messages"), ("/v1/responses", "input")] {
        let reply = app.post(path, merged(options.clone(), json!({input: [user("Go.")]}))).await;
        let last = data_lines(&reply).pop().unwrap();
        assert_eq!(last["error"]["code"], "action_required");
        assert!(text(&last["error"]["message"]).contains("an approval of `s.count`"));

        app.answer(&last["actions"][0], json!({"approve": true})).await.ok();
        assert_eq!(at_rest(&app, &json!({"id": reply.header("toolway-run-id")})).await["output_text"], "Done.");
    }
}

#[tokio::test]
async fn the_client_and_the_model_are_told_of_a_server_that_was_left_out() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    let (_socket, closed) = refusing_port();
    app.add_server("crm", json!({"url": format!("http://{closed}/mcp")})).await;

    for (path, input) in [("/v1/chat/completions", "messages"), ("/v1/responses", "input")] {
        let body = json!({"model": "p/m", input: [user("Go.")]});
        let whole = app.post(path, &body).await;
        assert_eq!(
            (whole.header("toolway-servers-left-out"), text(&whole.ok()["toolway"]["server_errors"][0]["server"])),
            (Some("crm"), "crm")
        );
        let last = data_lines(&app.post(path, merged(body, json!({"stream": true}))).await).pop().unwrap();
        assert_eq!(last.get("response").unwrap_or(&last)["toolway"]["server_errors"][0]["server"], "crm");
    }
    assert!(model.requests()[0].to_string().contains("cannot be used now: crm"));
}

#[tokio::test]
async fn a_stream_with_a_schema_has_only_the_answer_that_fits() {
    let (app, _server, _model) = setup([say("Three."), say("```json\n{\"a\": 3}\n```")]).await;
    let body =
        json!({"model": "p/m", "messages": [user("Go.")], "stream": true, "response_format": {"type": "json_object"}});
    let chunks = data_lines(&app.post("/v1/chat/completions", body).await);
    let streamed: String = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect();
    assert_eq!(streamed, r#"{"a": 3}"#);
}

#[tokio::test]
async fn an_edit_of_the_latest_answer_is_what_the_model_gets() {
    let (app, _server, model) = setup([both_calls(), say("Done.")]).await;
    for (pointer, edit, is_continued) in [
        ("/content", json!("Edited."), false),
        ("/tool_calls/0/function/name", json!("other"), false),
        ("/tool_calls/0/function/arguments", json!(r#"{"order": 1.0, "unit": "kg"}"#), true),
        ("/content", Value::Null, true),
    ] {
        let mut messages = with_result(&app).await;
        *messages[1].pointer_mut(pointer).unwrap() = edit.clone();
        app.post("/v1/chat/completions", chat(&messages)).await.ok();
        let has_edit = model.requests().pop().unwrap()["messages"][1].pointer(pointer) == Some(&edit);
        assert_eq!((has_edit, model.results().len()), (!is_continued, 1 + usize::from(is_continued)), "{edit}");
    }
}

#[tokio::test]
async fn a_streamed_response_is_one_message_of_paragraphs_and_its_items_can_be_referred_to() {
    let looks = Say { text: "Let me look.".into(), ..call(&[("s__count", "")]) };
    let (app, _server, model) = setup([looks, both_calls(), say("Done.")]).await;
    let body = |input: Value| json!({"model": "p/m", "tools": [function()], "input": input, "stream": true});
    let events = data_lines(&app.post("/v1/responses", body(json!([user("Go.")]))).await);
    let [message, call] = [0, 1].map(|at| &events.last().unwrap()["response"]["output"][at]);
    assert_eq!(message["content"][0]["text"], "Let me look.\n\nLet me see.");
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "shipped"});

    app.post("/v1/responses", body(json!([user("Go."), message, call, result]))).await;
    assert_eq!(model.results().len(), 3);

    let asked_before = model.request_count();
    app.post("/v1/responses", body(json!([user("Edited."), {"id": message["id"]}, {"id": call["id"]}, result]))).await;
    let turn = &model.requests()[asked_before]["messages"][1];
    assert_eq!(
        (&turn["content"], &turn["tool_calls"][0]["function"]["arguments"]),
        (&message["content"][0]["text"], &call["arguments"])
    );
}

#[tokio::test]
async fn a_developer_message_stays_in_its_conversation_and_instructions_do_not() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    let input = json!([{"role": "developer", "content": "Stays."}, user("Go.")]);
    let mut last =
        app.post("/v1/responses", json!({"model": "p/m", "instructions": "Goes.", "input": input})).await.ok();
    for input in [json!("More."), input, json!("More.")] {
        let body = json!({"model": "p/m", "previous_response_id": last["id"], "instructions": "New.", "input": input});
        last = app.post("/v1/responses", body).await.ok();
        assert_eq!(model.requests().pop().unwrap()["messages"][0]["content"], "New.\n\nStays.");
    }

    let chat = json!({"model": "p/m", "messages": [user("So?")], "toolway": {"previous_run": last["id"]}});
    app.post("/v1/chat/completions", chat).await.ok();
    assert_eq!(model.requests().pop().unwrap()["messages"][0]["content"], "New.\n\nStays.");
}

#[tokio::test]
async fn a_client_with_a_schema_gets_no_text_that_it_cannot_parse() {
    let (app, _server, _model) = setup([both_calls()]).await;
    let format = json!({"type": "json_object"});
    let chat = merged(chat(&[user("Go.")]), json!({"response_format": format}));
    let response = json!({"model": "p/m", "input": "Go.", "tools": [function()], "text": {"format": format}});
    let bodies = async || {
        let mut bodies = Vec::new();
        for (path, body) in [("/v1/chat/completions", &chat), ("/v1/responses", &response)] {
            for stream in [false, true] {
                bodies.push(app.post(path, merged(body.clone(), json!({"stream": stream}))).await.text());
            }
        }
        bodies
    };
    assert!(bodies().await.iter().all(|body| body.contains("order") && !body.contains("Let me see.")));

    let refusal =
        || [delta(json!({"refusal": "I cannot."}))].into_iter().chain(toolway_tests::fixture::model::ending("stop"));
    let refusing = Model::start(move |_, _| events(refusal())).await;
    app.put("/v1/providers/p", refusing.provider()).await.ok();
    assert!(bodies().await.iter().all(|body| body.contains(r#""refusal":"I cannot.""#)));
}

#[tokio::test]
async fn a_function_that_the_provider_refuses_is_an_error() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    model.enforce(|request| {
        require(!request["tools"].to_string().contains("lookup"), "Invalid schema for function 'lookup'")
    });
    app.post("/v1/chat/completions", chat(&[user("Go.")])).await.problem(400, "invalid_request", "function `lookup`");
    assert!(!model.refusals().is_empty());
}

#[tokio::test]
async fn a_transcript_that_follows_a_named_response_keeps_the_servers_results() {
    let (app, _server, model) = setup([say("Hi."), both_calls(), say("Done.")]).await;
    let respond = async |previous: &Value, input: Value| {
        let body =
            json!({"model": "p/m", "tools": [function()], "previous_response_id": previous["id"], "input": input});
        app.post("/v1/responses", body).await.ok()
    };
    let first = respond(&Value::Null, json!("Hello.")).await;
    let second = respond(&first, json!("Go.")).await;
    let call = &second["output"][1];
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "shipped"});
    let in_blocks = json!({"role": "user", "content": [{"type": "input_text", "text": "Go."}]});

    for (previous, input) in
        [(&first, json!([in_blocks, call, result])), (&second, json!([{"id": call["id"]}, result]))]
    {
        respond(previous, input).await;
        assert_eq!((model.results().len(), &*model.results()[0]), (2, "shipped"));
    }
}

#[tokio::test]
async fn a_streamed_answer_with_a_broken_attempt_is_no_edit() {
    let model = Model::start(|request, earlier| match earlier {
        0 => call(&[("s__count", "")]).response(request),
        1 => events([delta(json!({"content": "Broken"}))]),
        _ => say("Whole.").response(request),
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let events = data_lines(&app.post("/v1/responses", json!({"model": "p/m", "input": "Go.", "stream": true})).await);
    let message = &events.last().unwrap()["response"]["output"][0];
    assert_eq!(message["content"][0]["text"], "Broken\n\nWhole.");

    app.post("/v1/responses", json!({"model": "p/m", "input": [user("Go."), message, user("And?")]})).await.ok();
    assert_eq!(model.results(), ["1"]);
}
