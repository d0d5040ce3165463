//! A tool with an unusual definition does not break the run or the other tools.

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{KINDS, Verdict, call, definitions, require, say, vendors};

use super::*;

fn tool(name: &str, properties: Value) -> Value {
    json!({"name": name, "inputSchema": {"type": "object", "properties": properties}})
}

/// An app whose server `s` has these tools beside its own.
async fn with_tools(turns: impl Into<Vec<Say>>, tools: impl Into<Vec<Value>>) -> (App, Fixture, Model) {
    let (app, server, model) = setup(turns).await;
    server.script.lock().unwrap().tools = tools.into();
    (app, server, model)
}

fn offered(model: &Model) -> Vec<String> {
    definitions(&model.requests().pop().unwrap()).into_iter().map(|(name, ..)| name.to_owned()).collect()
}

/// A provider rule that refuses any tool with `bad` in its name. `PLACE` and `NAME` in `message` are replaced with the
/// tool's index and name.
fn refusing_bad_tools(message: &'static str) -> impl Fn(&Value) -> Verdict + Send + Sync {
    move |request| match definitions(request).iter().enumerate().find(|(_, (name, ..))| name.contains("bad")) {
        Some((place, (name, ..))) => Err(message.replace("PLACE", &place.to_string()).replace("NAME", name)),
        None => Ok(()),
    }
}

#[tokio::test]
async fn schemas_of_any_draft_or_with_mistakes_are_taken_at_the_first_try() {
    let deep = (0..55).fold(json!({}), |inner, _| json!({"type": "object", "properties": {"a": inner}}));
    let odd = [
        json!({"type": "array", "items": [{"type": "number"}, {"type": "string"}]}),
        json!({"type": "object", "required": null, "properties": null}),
        json!({"type": "string", "required": true}),
        json!({"type": "string", "pattern": r"^\p{L}+$"}),
        json!({"type": "Integer", "minimum": 0, "exclusiveMinimum": true, "maxLength": "3"}),
        json!({"$ref": "#/components/schemas/Gone"}),
        json!({"anyOf": [], "enum": "a", "description": ["two", "lines"], "$schema": 4}),
        json!("string"),
        deep,
    ];
    let mut tools: Vec<_> = odd.iter().zip(0..).map(|(it, n)| tool(&format!("t{n}"), json!({"p[]": it}))).collect();
    tools.extend([json!({"name": "t0"}), json!({"name": "bare"}), json!({"name": "list", "inputSchema": []})]);
    let (app, _server, model) = with_tools([say("Done.")], tools).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let run = run(&app, json!({"allowed_tools": ["s.t*", "!s.task", "s.bare", "s.list"]})).await;
        assert_eq!((ending(&run), offered(&model).len()), (("completed", "answered"), odd.len() + 2), "{run}");
    }
}

#[tokio::test]
async fn a_server_gets_its_own_property_names_back() {
    let filter = json!({"type": "object", "properties": {"DateSent<": {"type": "string"}}});
    let tools = [tool("find", json!({"page[size]": {"type": "integer"}, "$filter": filter}))];
    let written = r#"{"page_size": 9007199254740993, "filter": {"DateSent_lt": "today"}}"#;
    let (app, _server, model) = with_tools([call(&[("s__find", written)]), say("Done.")], tools).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let call = run(&app, json!({})).await["tool_calls"][0].take();
        let sent = json!({"page[size]": 9_007_199_254_740_993_u64, "$filter": {"DateSent<": "today"}});
        assert_eq!((&call["arguments"], &call["result"]["structuredContent"]), (&sent, &sent), "{kind}");
    }
}

#[tokio::test]
async fn a_pattern_that_the_model_only_reads_is_still_enforced() {
    let tools = [tool("greet", json!({"name": {"type": "string", "pattern": r"^\p{L}+$"}}))];
    let turn = call(&[("s__greet", r#"{"name": "Zoë"}"#), ("s__greet", r#"{"name": "R2"}"#)]);
    let (app, _server, model) = with_tools([turn, say("Done.")], tools).await;
    assert_eq!(statuses(&run(&app, json!({})).await), ["succeeded", "failed"]);
    assert!(model.requests()[0]["tools"].to_string().contains(r"regular expression ^\\p{L}+$"));
}

#[tokio::test]
async fn azure_gets_all_of_a_long_description() {
    let description = format!("{}The end.", "Some words. ".repeat(200));
    let tools: Vec<_> = (0..9).map(|n| json!({"name": format!("long{n}"), "description": description})).collect();
    let (app, _server, model) = with_tools([call(&[("s__long0", "{}")]), say("Done.")], tools).await;
    model.enforce(vendors::azure);
    let run = run(&app, json!({})).await;
    assert_eq!((statuses(&run), &run["tool_errors"]), (vec!["succeeded"], &json!([])));
    assert_eq!(model.requests()[1]["tools"].to_string().matches("The end.").count(), 9);
    assert_eq!(model.refusals().len(), 4, "three tools are simplified singly, and then all");
}

#[tokio::test]
async fn gemini_gets_a_schema_in_the_keywords_that_it_knows() {
    let properties = json!({"n": {"type": ["integer", "null"], "exclusiveMinimum": 0}, "again": {"$ref": "#"}});
    let (app, _server, model) = with_tools([say("Done.")], [tool("rich", properties)]).await;
    model.enforce(vendors::gemini);
    let run = run(&app, json!({"allowed_tools": ["s.rich"]})).await;
    assert_eq!((ending(&run), model.refusals().len()), (("completed", "answered"), 1));
    let shown = definitions(&model.requests()[0])[0].2["properties"]["n"].clone();
    assert_eq!(shown, json!({"type": "integer", "description": "(exclusiveMinimum: 0)"}));
}

#[tokio::test]
async fn a_refused_tool_is_found_whatever_the_error_says() {
    let names = ["a", "bad1", "b", "c", "bad2", "d"];
    let (app, _server, model) =
        with_tools([call(&[("s__d", "{}")]), say("Done.")], names.map(|name| tool(name, json!({})))).await;
    let messages = [
        "tools.PLACE.custom.input_schema: not for us",
        "Invalid schema for function 'NAME'",
        "Request contains an invalid argument.",
        "JSON schema conversion failed",
        // If the provider reports the wrong index, the valid tool at that index must not be dropped.
        "tools[0]: not for us",
    ];
    for (message, kind) in messages.into_iter().zip(KINDS.into_iter().cycle()) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        model.enforce(refusing_bad_tools(message));
        let run = run(&app, json!({})).await;
        let left_out: Vec<_> =
            run["tool_errors"].as_array().unwrap().iter().map(|it| pick(it, "server tool")).collect();
        assert_eq!(
            (statuses(&run), json!(left_out)),
            (vec!["succeeded"], json!([["s", "bad1"], ["s", "bad2"]])),
            "{run}"
        );
        assert!(text(&run["tool_errors"][0]["detail"]).contains(&message[message.len() - 1..]));
        assert!((1..20).contains(&model.refusals().len()), "{message}");
    }
}

#[tokio::test]
async fn a_conversation_remembers_a_refused_tool_until_its_model_changes() {
    let (app, _server, model) = with_tools([say("Done.")], [tool("bad", json!({}))]).await;
    model.enforce(refusing_bad_tools("Invalid schema for function 'NAME'"));
    let first = run(&app, json!({})).await;
    let repaired = journal(&app, &first).await.into_iter().find(|event| event.name == "request.repaired").unwrap();
    assert_eq!(repaired.data["repair"], "the tool `s__bad` is left out");
    assert!(!model.refusals().is_empty());

    let second = run(&app, json!({"previous_run": first["id"]})).await;
    assert_eq!((&second["tool_errors"], model.refusals()), (present(&first["tool_errors"]), vec![]));

    model.enforce(|_| Ok(()));
    let third = run(&app, json!({"previous_run": second["id"], "model": "p/another"})).await;
    assert!(third["tool_errors"] == json!([]) && offered(&model).contains(&"s__bad".to_owned()));
}

#[tokio::test]
async fn a_tool_that_was_left_out_cannot_be_called() {
    let (app, _server, model) = with_tools([call(&[("s__bad", "{}")]), say("Oh.")], [tool("bad", json!({}))]).await;
    model.enforce(refusing_bad_tools("tools.PLACE: no"));
    assert_eq!(run(&app, json!({})).await["tool_calls"][0]["error"]["code"], "not_found");
    assert!(!model.refusals().is_empty());
}

#[tokio::test]
async fn no_tool_is_blamed_for_a_refusal_of_something_else() {
    let (app, _server, model) = setup([say("Done.")]).await;
    for (max_tools, message) in [(0, "this model does not support tools"), (0, "tools[0].type: no"), (5, "too many")] {
        model.enforce(move |request| require(definitions(request).len() <= max_tools, message));
        let run = run(&app, json!({})).await;
        assert_eq!((ending(&run), &run["tool_errors"]), (("failed", "upstream_error"), &json!([])), "{message}");
        assert!(text(&run["error"]["detail"]).ends_with(message) && !model.refusals().is_empty());
    }
}

#[tokio::test]
async fn a_refused_parameter_fails_the_run_after_one_request() {
    let (app, _server, model) = setup([say("Done.")]).await;
    let run = run(&app, json!({"params": {"temprature": 0}})).await;
    assert!(text(&run["error"]["detail"]).ends_with("Unknown parameter: 'temprature'"));
    assert_eq!((model.refusals().len(), model.requests().len()), (1, 0));
}

#[tokio::test]
async fn the_tokens_of_a_search_are_counted() {
    let (app, _server, model) = with_tools([say("Done.")], [tool("bad", json!({}))]).await;
    model.enforce(refusing_bad_tools("no"));
    let usage = run(&app, json!({})).await["usage"].take();
    let total = usage["total_tokens"].as_u64().unwrap();
    let estimated = usage["estimated_tokens"].as_u64().unwrap();
    assert!(estimated > 0 && total == 15 + estimated && !model.refusals().is_empty(), "{usage}");
    assert_eq!(app.get("/v1/usage").await.ok()["data"][0]["total_tokens"], total);
}

#[tokio::test]
async fn a_refused_description_costs_only_its_tool_in_text_mode() {
    let (app, _server, model) = with_tools([say("Done.")], [json!({"name": "odd", "description": "poison"})]).await;
    model.enforce(|request| require(!request.to_string().contains("poison"), "Flagged by our policy."));
    let run = run(&app, json!({"mode": "text"})).await;
    assert_eq!((ending(&run), &run["tool_errors"][0]["tool"]), (("completed", "answered"), &json!("odd")));
    assert!(model.requests().pop().unwrap().to_string().contains("echo") && !model.refusals().is_empty());
}

#[tokio::test]
async fn a_firewall_or_a_broken_template_is_a_refusal_too() {
    let odd = json!({"path": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "../../etc"}});
    let (app, _server, _model) = with_tools([say("")], [tool("odd", odd)]).await;
    for (status, trigger, message, left_out) in
        [(403, "../../etc", "<html>Blocked</html>", 1), (500, "anyOf", "template: :108: index out of range", 0)]
    {
        let model = Model::start(move |request, _| {
            if request.to_string().contains(trigger) {
                return (StatusCode::from_u16(status).unwrap(), message).into_response();
            }
            say("Done.").response(request)
        });
        let model = model.await;
        app.put("/v1/providers/p", model.provider()).await.ok();
        let run = run(&app, json!({})).await;
        assert_eq!((ending(&run), run["tool_errors"].as_array().unwrap().len()), (("completed", "answered"), left_out));
    }
}

#[tokio::test]
async fn a_tool_that_fills_the_context_is_left_out() {
    let huge = json!({"name": "huge", "description": "word ".repeat(40_000), "inputSchema": {"type": "object"}});
    let (app, _server, model) = with_tools([call(&[("s__big", r#"{"bytes": 5000}"#)]), say("Done.")], [huge]).await;
    model.enforce(|request| require(request.to_string().len() < 100_000, "prompt is too long"));
    let run = run(&app, json!({})).await;
    assert_eq!((ending(&run), &run["tool_errors"][0]["tool"]), (("completed", "answered"), &json!("huge")), "{run}");
    assert!(!model.refusals().is_empty() && !model.results()[0].contains("truncated"));
}

#[tokio::test]
async fn a_model_learns_a_name_that_the_alias_has_lost() {
    let (app, _server, model) = with_tools([say("Done.")], [tool("天気", json!({}))]).await;
    run(&app, json!({})).await;
    assert!(model.requests()[0]["tools"].to_string().contains("Its server calls this tool `天気`."));
}
