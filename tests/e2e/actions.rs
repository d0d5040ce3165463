//! Approvals, and servers' questions.

use crate::support::*;

async fn waiting(api: &Api, tool: &str, arguments: Value) -> (Value, Value) {
    let mut problem = api.call(tool, arguments).await.problem(409, "action_required", "");
    (problem["call_id"].take(), problem["actions"][0].take())
}

fn form() -> Value {
    let properties = json!({"name": {"type": "string"}, "age": {"type": "integer", "default": 30}});
    let schema = json!({"type": "object", "properties": properties, "required": ["name", "age"]});
    json!({"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": schema}})
}

fn asking(request: Value) -> Value {
    json!({"requests": {"q": request}})
}

#[tokio::test]
async fn an_approval_waits_through_a_crash_and_runs_the_stored_call_once() {
    let mut app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["*", "!echo"]})).await;
    app.call("s.echo", "").await.ok();
    let alice = app.user("alice").with("Idempotency-Key", "k");
    let (call, action) = waiting(&alice, "s.count", json!({"a": 1})).await;
    assert_eq!(
        [&action["kind"], &action["user"], &action["tool"], &action["arguments"]],
        [&json!("approval"), &json!("alice"), &json!("count"), &json!({"a": 1})]
    );
    assert_eq!(waiting(&alice, "s.count", json!({"a": 1})).await.1, action);
    app.restart(Signal::KILL).await;
    assert_eq!(
        (app.column("/v1/actions?status=pending", "id").await, server.executions()),
        (vec![action["id"].clone()], 0)
    );

    let answers = join_all((0..5).map(|_| app.answer(&action, json!({"approve": true})))).await;
    assert_eq!(answers.iter().filter(|answer| answer.status == 200).count(), 1);
    app.answer(&action, json!({"approve": false})).await.problem(409, "conflict", "approved");
    assert_eq!(app.ended(&call).await["actions"][0]["status"], "approved");
    assert_eq!(alice.at(&app.node.url).call("s.count", json!({"a": 1})).await.said(), "1");
    assert_eq!((server.executions(), &server.seen("tools/call")[1].json["params"]["arguments"]), (1, &json!({"a": 1})));
}

#[tokio::test]
async fn a_call_is_not_sent_if_it_is_denied_supplied_cancelled_or_expired() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"require_approval": ["*"]})).await;
    let (call, action) = waiting(&app, "s.count", json!({})).await;
    app.answer(&action, json!({"response": {}})).await.problem(400, "invalid_request", "`approve` or `result`");
    app.answer(&action, json!({"approve": false, "reason": "too risky"})).await.ok();
    let denied = app.ended(&call).await;
    assert_eq!(
        (text(&denied["status"]), text(&denied["error"]["detail"])),
        ("denied", "the call was denied: too risky")
    );

    let whole = json!({"content": [], "later": 1});
    for (given, result) in [(whole.clone(), whole), (json!("hi"), json!({"content": [{"type": "text", "text": "hi"}]}))]
    {
        let (call, action) = waiting(&app, "s.count", json!({})).await;
        app.answer(&action, json!({"result": given})).await.ok();
        assert_eq!(app.ended(&call).await["result"], result);
    }

    let (call, action) = waiting(&app, "s.count", json!({})).await;
    assert_eq!(app.post(&format!("/v1/calls/{}/cancel", text(&call)), "").await.ok()["error"]["dispatched"], false);
    app.answer(&action, json!({"approve": true})).await.problem(409, "conflict", "cancelled");

    app.patch("/v1/servers/s", json!({"action_timeout_seconds": 1})).await.ok();
    let (call, action) = waiting(&app, "s.count", json!({})).await;
    assert_eq!(app.ended(&call).await["status"], "denied");
    app.answer(&action, json!({"approve": true})).await.problem(409, "conflict", "expired");
    assert_eq!(server.executions(), 0);
}

#[tokio::test]
async fn a_stream_stays_open_through_an_approval_and_a_question() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({"require_approval": ["ask"], "client_features": ["roots"]})).await;
    let other = app.another_node().await;
    let mut events = app.stream_call("s.ask", asking(json!({"method": "roots/list"}))).await;
    let roots = json!({"roots": [{"uri": "file:///work"}]});
    for (kind, answer) in [("approval", json!({"approve": true})), ("input", json!({"response": roots}))] {
        let action = events.find("action.required").await;
        assert_eq!(action["kind"], kind);
        app.at(&other.url).post(&format!("/v1/actions/{}", text(&action["id"])), answer).await.ok();
    }
    assert_eq!(events.find("result").await["structuredContent"]["q"], roots);
}

#[tokio::test]
async fn each_kind_of_question_becomes_an_action_in_both_eras_on_every_transport() {
    let app = App::start().await;
    let sampled = json!({"role": "assistant", "model": "m", "content": {"type": "text", "text": "hi"}});
    let exchanges = [
        (
            form(),
            json!({"action": "accept", "content": {"name": "Ada"}}),
            json!({"action": "accept", "content": {"name": "Ada", "age": 30}}),
        ),
        (
            json!({"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 5}}),
            sampled.clone(),
            sampled,
        ),
        (json!({"method": "roots/list", "params": {}}), json!({"roots": []}), json!({"roots": []})),
    ];
    for (server, _fixture) in
        app.on_every_transport(json!({"client_features": ["elicitation", "sampling", "roots"]})).await
    {
        for (request, response, received) in &exchanges {
            let (call, action) = waiting(&app, &format!("{server}.ask"), asking(request.clone())).await;
            assert_eq!((&action["kind"], &action["request"]), (&json!("input"), request), "{server}");
            app.answer(&action, json!({"response": {"wrong": 1}})).await.problem(422, "invalid_arguments", "required");
            app.answer(&action, json!({"response": response})).await.ok();
            assert_eq!(&app.ended(&call).await["result"]["structuredContent"]["q"], received, "{server}");
        }
    }
}

#[tokio::test]
async fn a_wrong_answer_to_a_form_names_its_field() {
    let app = App::start().await;
    for (name, revision) in [("legacy", "2025-11-25"), ("modern", MODERN)] {
        let _server =
            app.fixture(name, json!({"revision": revision}), json!({"client_features": ["elicitation"]})).await;
        let (_, action) = waiting(&app, &format!("{name}.ask"), asking(form())).await;
        let wrong = json!({"response": {"action": "accept", "content": {"name": 5}}});
        assert_eq!(
            app.answer(&action, wrong).await.problem(422, "invalid_arguments", "")["errors"][0]["pointer"],
            "/response/content/name"
        );
    }
}

#[tokio::test]
async fn a_question_pauses_the_timeout_and_is_declined_when_it_expires() {
    let app = App::start().await;
    join_all(["2025-11-25", MODERN].map(async |revision| {
        let call = with_enough_seconds(async |seconds| {
            let name = format!("s{revision}-{seconds}");
            let settings =
                json!({"client_features": ["elicitation"], "timeout_seconds": seconds, "action_timeout_seconds": seconds + 2});
            let _server = app.fixture(&name, json!({"revision": revision}), settings).await;
            let reply = app.call(&format!("{name}.ask"), asking(form())).await;
            if reply.status != 409 {
                return None;
            }
            let call = app.ended(&reply.expect(409)["call_id"]).await;
            (call["error"]["code"] != "timeout").then_some(call)
        })
        .await;
        assert_eq!(
            (&call["result"]["structuredContent"]["q"], &call["actions"][0]["status"]),
            (&json!({"action": "decline"}), &json!("expired"))
        );
    }))
    .await;
}

#[tokio::test]
async fn the_questions_of_one_round_are_shown_together_and_all_awaited() {
    let app = App::start().await;
    let _server =
        app.fixture("s", json!({"revision": MODERN}), json!({"client_features": ["elicitation", "sampling"]})).await;
    let problem =
        app.call("s.ask", json!({"requests": {"a": form(), "b": form()}})).await.problem(409, "action_required", "");
    app.answer(&problem["actions"][1], json!({"approve": false})).await.ok();
    assert_eq!(app.get(&format!("/v1/calls/{}", text(&problem["call_id"]))).await.ok()["status"], "requires_action");
    app.answer(&problem["actions"][0], json!({"response": {"action": "cancel"}})).await.ok();
    assert_eq!(
        app.ended(&problem["call_id"]).await["result"]["structuredContent"],
        json!({"a": {"action": "cancel"}, "b": {"action": "decline"}})
    );

    let (call, action) = waiting(&app, "s.ask", asking(json!({"method": "sampling/createMessage"}))).await;
    app.answer(&action, json!({"approve": false})).await.ok();
    assert!(text(&app.ended(&call).await["error"]["detail"]).contains("`sampling/createMessage`, which was declined"));
}

#[tokio::test]
async fn only_features_that_are_switched_on_are_advertised_or_served() {
    let app = App::start().await;
    let legacy = app.fixture("legacy", json!({}), json!({"client_features": ["roots"]})).await;
    let modern = app.fixture("modern", json!({"revision": MODERN}), json!({})).await;
    assert_eq!(app.call("legacy.ask", asking(form())).await.ok()["structuredContent"]["q"]["code"], -32601);
    app.call("modern.ask", asking(form())).await.problem(502, "upstream_error", "not switched on");
    assert_eq!(legacy.seen("initialize")[0].json["params"]["capabilities"], json!({"roots": {}}));
    let advertised =
        &modern.seen("tools/call")[0].json["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"];
    assert_eq!(advertised, &json!({"extensions": {"io.modelcontextprotocol/tasks": {}}}));
    assert_eq!(app.column("/v1/actions", "id").await, [""; 0]);
}

#[tokio::test]
async fn a_question_that_names_no_call_is_declined_where_it_could_be_anothers() {
    let app = App::start().await;
    for scope in ["user", "tenant"] {
        let settings = json!({"client_features": ["elicitation"], "session_scope": scope});
        app.operator().add_server(scope, merged(stdio::command(json!({})), settings)).await;
        // The server of a shared session may ask a question because of a call that has already ended.
        app.user("a").call(&format!("{scope}.count"), "").await.ok();
        let mut _held = None;
        if scope == "user" {
            _held = Some(app.user("a").stream_call("user.held", "").await);
            until("the other call has arrived", async || {
                app.user("a").call("user.seen", "").await.text().contains("held")
            })
            .await;
        }
        let asked = app.user("a").call(&format!("{scope}.ask"), asking(form())).await.ok();
        assert_eq!(asked["structuredContent"]["q"]["action"], "decline", "{scope}");
    }
}

#[tokio::test]
async fn roots_in_the_settings_answer_without_an_action() {
    let app = App::start().await;
    for (server, _fixture) in app.on_every_transport(json!({"roots": ["file:///work"]})).await {
        let asked = app.call(&format!("{server}.ask"), asking(json!({"method": "roots/list"}))).await.ok();
        assert_eq!(asked["structuredContent"]["q"], json!({"roots": [{"uri": "file:///work"}]}));
    }
}

#[tokio::test]
async fn a_question_ends_when_its_server_takes_it_back_or_its_session_dies() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({"client_features": ["elicitation"]})).await;
    let (call, action) = waiting(&app, "s.ask", asking(form())).await;
    server
        .shared
        .send(toolway_tests::fixture::scripted::notification("notifications/cancelled", &json!({"requestId": "q0"})))
        .unwrap();
    let call = format!("/v1/calls/{}", text(&call));
    until("it is withdrawn", async || app.get(&call).await.ok()["status"] == "running").await;
    app.answer(&action, json!({"approve": false})).await.problem(409, "conflict", "cancelled");

    let (call, _) = waiting(&app, "s.ask", asking(form())).await;
    app.delete("/v1/sessions").await.expect(204);
    let call = app.ended(&call).await;
    assert_eq!((text(&call["status"]), text(&call["actions"][0]["status"])), ("outcome_unknown", "cancelled"));
}
