//! Tool search, for catalogs that have more tools than a model can be given.

use toolway_tests::fixture::model::{call, say};

use super::*;

#[tokio::test]
async fn thousands_of_tools_are_an_error_that_names_tool_search_which_then_finds_and_calls_one() {
    let calls = [
        r#"{"name": "s.forecast", "arguments": {"n": 1.10}}"#,
        r#"{"name": "s.count"}"#,
        r#"{"name": "demo.now", "arguments": "{}"}"#,
    ];
    let turns = [
        call(&[("search_tools", r#"{"query": "weather count"}"#)]),
        call(&calls.map(|it| ("call_tool", it))),
        say("Sunny."),
    ];
    let (app, server, model) = setup(turns).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let filler = (0..3000).map(|n| json!({"name": format!("filler{n}"), "description": "Does something else."}));
    server.script.lock().unwrap().tools =
        filler.chain([json!({"name": "forecast", "description": "The weather."})]).collect();
    let refused = run(&app, json!({})).await;
    assert_eq!((ending(&refused), model.requests().len()), (("failed", "invalid_request"), 0));
    assert!(text(&refused["error"]["detail"]).contains("`tool_search`"));

    let options =
        json!({"tool_search": true, "servers": ["s"], "disabled_tools": ["s.count"], "require_approval": ["s.*"]});
    let waiting = run(&app, options).await;
    assert_eq!(waiting["actions"][0]["tool"], "forecast");
    app.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(
        statuses(&journal(&app, &waiting).await.pop().unwrap().data),
        ["succeeded", "succeeded", "failed", "failed"]
    );
    let results = model.results();
    assert!(results[0].contains("s.forecast") && !results[0].contains("s.count"), "{results:?}");
    assert_eq!(
        (results[1].as_str(), model.requests()[0]["tools"].as_array().unwrap().len(), server.executions()),
        (r#"{"n": 1.10}"#, 2, 0)
    );
}

#[tokio::test]
async fn arguments_in_the_wrong_place_are_never_dropped() {
    let calls =
        [r#"{"name": "s.count", "args": {"n": 1}}"#, r#"{"name": "s.count", "n": 1}"#, r#"{"name": "s__count"}"#];
    let (app, server, model) = setup([call(&calls.map(|it| ("call_tool", it))), say("Oh.")]).await;
    let run = run(&app, json!({"tool_search": true})).await;
    assert_eq!((statuses(&run), server.executions()), (vec!["failed", "failed", "succeeded"], 1));
    assert!(model.results()[0].contains("into `arguments`"));
}
