//! The caller's own functions.

use toolway_tests::fixture::model::{KINDS, call, say};

use super::*;

const ORDER: &str = r#"{"order": 12345678901234567890123}"#;

async fn waiting(api: &Api) -> Value {
    let run = run(api, json!({"tools": [lookup()]})).await;
    assert_eq!(run["status"], "requires_action", "{run}");
    run
}

#[tokio::test]
async fn a_function_and_a_servers_tool_share_a_turn_on_each_kind_of_provider() {
    let (app, server, model) = setup([call(&[("lookup", ORDER), ("s__count", "")]), say("Done.")]).await;
    for (kind, executions) in KINDS.into_iter().zip(1..) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let run = waiting(&app).await;
        let action = &run["actions"][0];
        assert_eq!((pick(action, "kind tool"), server.executions()), (json!(["tool", "lookup"]), executions));
        assert!(app.get(&format!("/v1/actions/{}", text(&action["id"]))).await.text().contains(ORDER));

        app.answer(action, json!({"result": {"state": "shipped"}})).await.ok();
        let run = at_rest(&app, &run).await;
        assert_eq!((ending(&run), statuses(&run)), (("completed", "answered"), vec!["succeeded"; 2]));
        assert_eq!(model.results()[0], r#"{"state":"shipped"}"#, "{kind}");
    }
}

#[tokio::test]
async fn a_run_that_waits_for_a_function_holds_no_lease_and_outlives_its_node() {
    let (mut app, _server, _model) = setup([call(&[("lookup", ORDER)]), say("Done.")]).await;
    let run = waiting(&app).await;
    let held = "SELECT count(*) FROM (SELECT lease_token FROM runs UNION ALL SELECT lease_token FROM calls) AS work
        WHERE lease_token IS NOT NULL";
    assert_eq!(app.database.number(held).await, 0);

    app.restart(Signal::KILL).await;
    app.answer(&run["actions"][0], json!({"result": "here"})).await.ok();
    assert_eq!(at_rest(&app, &run).await["output_text"], "Done.");
}

#[tokio::test]
async fn any_value_is_a_result_and_a_failure_reaches_the_model() {
    let (app, _server, model) = setup([call(&[("lookup", ORDER)]), say("Done.")]).await;
    for (answer, shown) in [
        (json!({"result": null}), "null"),
        (json!({"result": false}), "false"),
        (json!({"result": {"content": [{"id": 1}]}}), r#"{"content":[{"id":1}]}"#),
        (json!({"result": {"content": [{"type": "text", "text": "No."}], "isError": true}}), "Error:\nNo."),
        (json!({"approve": false, "reason": "closed", "result": null}), "Error (denied): the call was denied: closed"),
    ] {
        let run = waiting(&app).await;
        app.answer(&run["actions"][0], answer).await.ok();
        at_rest(&app, &run).await;
        assert_eq!(model.results(), [shown]);
    }
}

#[tokio::test]
async fn only_a_caller_that_sees_the_run_answers_its_function() {
    let (app, _server, _model) = setup([call(&[("lookup", ORDER)]), say("Done.")]).await;
    let own = app.new_token(json!({"user": "ann", "scopes": ["run"], "allowed_tools": ["s.count"]})).await;
    let action = &waiting(&own).await["actions"][0];
    let result = json!({"result": 1});

    for other in [json!({"user": "bob"}), json!({"scopes": ["call", "approve"]}), json!({"allowed_tools": ["*"]})] {
        app.new_token(other).await.answer(action, result.clone()).await.problem(404, "not_found", "action");
    }
    own.answer(action, json!({"approve": true})).await.problem(400, "invalid_request", "`result`");
    own.answer(action, result.clone()).await.ok();
    own.answer(action, result).await.problem(409, "conflict", "already answered");
}

#[tokio::test]
async fn arguments_that_do_not_fit_go_back_to_the_model() {
    let (app, _server, model) = setup([call(&[("lookup", r#"{"order": "one"}"#)]), say("Sorry.")]).await;
    let run = run(&app, json!({"tools": [lookup()]})).await;
    assert_eq!((ending(&run), statuses(&run)), (("completed", "answered"), vec!["failed"]));
    assert!(model.results()[0].contains("/order"));
}

#[tokio::test]
async fn a_function_works_in_text_mode_and_beside_tool_search() {
    let block = r#"<MCP_HOST_TASK>{"server": "_", "tool": "lookup", "args": {"order": 1}}</MCP_HOST_TASK>"#;
    for (turn, options) in
        [(say(block), json!({"mode": "text"})), (call(&[("lookup", ORDER)]), json!({"tool_search": true}))]
    {
        let (app, _server, _model) = setup([turn]).await;
        let run = run(&app, merged(json!({"tools": [lookup()]}), options)).await;
        assert_eq!(pick(&run["actions"][0], "kind tool"), json!(["tool", "lookup"]));
    }
}

#[tokio::test]
async fn a_run_whose_function_is_never_answered_asks_its_model_no_more() {
    let (app, _server, model) = setup([call(&[("lookup", ORDER)])]).await;
    let run = waiting(&app).await;
    app.database.execute("UPDATE actions SET expires_at = now()").await;
    assert_eq!(ending(&app.run_reaching(&run, "failed").await), ("failed", "timeout"));
    assert_eq!(model.request_count(), 1);
}

#[tokio::test]
async fn a_function_that_cannot_be_offered_is_refused_with_the_cause() {
    let (app, _server, _model) = setup([say("Hi.")]).await;
    for (tools, cause) in [
        (json!([{"name": "a b"}]), "letters, digits"),
        (json!([lookup(), lookup()]), "twice"),
        (json!([{"name": "read_stored_result"}]), "provides itself"),
        (json!([{"name": "f", "input_schema": {"type": "string"}}]), "`object`"),
        (json!([{"name": "f", "parameters": {}}]), "parameters"),
    ] {
        app.post("/v1/runs", request(json!({"tools": tools}))).await.problem(400, "invalid_request", cause);
    }
    let clash = run(&app, json!({"tools": [{"name": "s__count"}]})).await;
    assert!(text(&clash["error"]["detail"]).contains("rename the function"), "{clash}");
}

#[tokio::test]
async fn a_result_with_a_vendors_attachment_is_refused_and_can_be_given_again() {
    let (app, _server, _model) = setup([call(&[("lookup", ORDER)]), say("Done.")]).await;
    let action = &waiting(&app).await["actions"][0];
    for result in [
        json!({"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}),
        json!([{"type": "document", "source": {"type": "base64", "data": "AAAA"}}]),
    ] {
        app.answer(action, json!({"result": result})).await.problem(400, "invalid_request", "give an MCP result");
    }
    app.answer(action, json!({"result": [{"type": "file", "name": "a.txt"}]})).await.ok();
}

#[tokio::test]
async fn a_null_default_does_not_let_null_through() {
    let (app, _server, _model) = setup([call(&[("f", r#"{"a": null}"#)]), say("Sorry.")]).await;
    let schema = json!({"type": "object", "properties": {"a": {"type": "string", "default": null}}});
    assert_eq!(statuses(&run(&app, json!({"tools": [{"name": "f", "input_schema": schema}]})).await), ["failed"]);
}
