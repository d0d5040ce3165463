//! Tools that need approval.

use super::*;

async fn setup() -> (App, Fixture) {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), merged(json!({"require_approval": ["*"]}), asking())).await;
    (app, server)
}

#[tokio::test]
async fn a_client_that_may_approve_is_asked_each_time_and_its_user_decides() {
    let (app, server) = setup().await;
    for (round, client) in (0..).zip(Mcp::both(&app, "/mcp/s", able()).await) {
        for count in [2 * round + 1, 2 * round + 2] {
            let approved = client.call_answering("count", json!({"to": "all"}), json!({"action": "accept"})).await;
            assert!(text(&approved.questions[0]["params"]["message"]).contains(r#"{"to":"all"}"#));
            assert_eq!(approved.said(), count.to_string());
        }
        client.call_answering("count", json!({}), json!({"action": "decline"})).await.failure("denied", "denied");
        let asked = client.call_answering("ask", who(), accept()).await;
        assert_eq!((asked.questions.len(), &asked.result()["structuredContent"]["who"]), (2, &accept()));
    }
    assert_eq!(server.seen("tools/call").len(), 6);
    let audited = app.column("/v1/audit", "action").await;
    assert_eq!(audited.iter().filter(|action| *action == "action.approved").count(), 6);
}

#[tokio::test]
async fn any_other_is_told_where_to_act_and_its_repeated_call_uses_the_approval_once() {
    let (mut app, server) = setup().await;
    let user = app.new_key(json!({"user": "alice"})).await;
    // The first caller may not approve, and the second has a client that cannot be asked.
    for (count, (caller, revision, capabilities)) in
        (1..).zip([(user, LEGACY, able()), (app.api.clone(), MODERN, json!({}))])
    {
        let connect =
            async |app: &App| Mcp::connect(&caller.at(&app.node.url), "/mcp", revision, capabilities.clone()).await;
        let client = connect(&app).await;
        let arguments = json!({"a": 1, "b": 2});
        let first = client.call("s__count", arguments.clone()).await;
        let again = client.call("s__count", arguments.clone()).await;
        let path = format!("/v1/actions?call_id={}", text(&first.failure("action_required", "approve")["call_id"]));
        let action = app.get(&path).await.ok()["data"][0].take();
        again.failure("action_required", &format!("POST /v1/actions/{}", text(&action["id"])));

        app.restart(Signal::KILL).await;
        let client = connect(&app).await;
        app.answer(&action, json!({"approve": true})).await.ok();
        client.call("s__count", json!({"a": 1, "b": 3})).await.failure("action_required", "");
        let message = client.message("tools/call", json!({"name": "s__count", "arguments": arguments}));
        let reordered = message.to_string().replace(r#"{"a":1,"b":2}"#, r#"{"b": 2, "a": 1}"#);
        assert_eq!(
            client.send("POST", &message, reordered).await.next().await.unwrap()["result"]["content"][0]["text"],
            "1"
        );
        client.call("s__count", arguments).await.failure("action_required", "");
        assert_eq!(server.executions(), count);
    }
}

#[tokio::test]
async fn someone_else_may_answer_while_the_client_is_asked_and_cancelling_withdraws_the_action() {
    let (app, server) = setup().await;
    let client = Mcp::connect(&app, "/mcp/s", LEGACY, able()).await;
    let mut exchange = client.post(&client.message("tools/call", json!({"name": "count"}))).await;
    assert_eq!(exchange.next().await.unwrap()["method"], "elicitation/create");
    app.answer(&pending(&app).await, json!({"result": "done by hand"})).await.ok();
    assert_eq!(exchange.next().await.unwrap()["method"], "notifications/cancelled");
    assert_eq!(exchange.next().await.unwrap()["result"]["content"][0]["text"], "done by hand");

    let message = client.message("tools/call", json!({"name": "count"}));
    let mut exchange = client.post(&message).await;
    exchange.next().await.unwrap();
    client
        .post(&json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": message["id"]}}))
        .await;
    until("the action is withdrawn", async || pending(&app).await.is_null()).await;

    let dismissed = client.call_answering("held", json!({}), json!({"action": "cancel"})).await;
    assert_eq!(dismissed.failure("action_required", "")["call_id"], text(&pending(&app).await["call_id"]));
    assert_eq!(server.executions(), 0);
}

/// Returns the pending action.
async fn pending(app: &App) -> Value {
    app.get("/v1/actions?status=pending").await.ok()["data"][0].clone()
}

#[tokio::test]
async fn an_outcome_that_reached_no_client_is_kept_for_the_repeated_call() {
    let (app, server) = setup().await;
    let asked = Mcp::connect(&app, "/mcp/s", MODERN, able()).await;
    let waiting = asked.post(&asked.message("tools/call", json!({"name": "count"}))).await.whole().ok();
    assert_eq!(waiting["result"]["resultType"], "input_required");
    app.ended(&app.answer(&pending(&app).await, json!({"approve": true})).await.ok()["call_id"]).await;
    assert_eq!(asked.call("count", json!({})).await.said(), "1");

    // Each of these retries disconnects while the call runs. None of them may cancel the call or lose its outcome.
    let [legacy, modern] = Mcp::both(&app, "/mcp/s", json!({})).await;
    legacy.call("held", json!({})).await.failure("action_required", "");
    let call = app.answer(&pending(&app).await, json!({"approve": true})).await.ok()["call_id"].take();
    let repeat = async |client: &Mcp| client.post(&client.message("tools/call", json!({"name": "held"}))).await;
    assert!(matches!(tokio::join!(repeat(&legacy), repeat(&modern)), (Exchange::Stream(_), Exchange::Stream(_))));
    legacy.request("ping", json!({})).await.result();
    server.release.send_replace(true);
    assert_eq!(app.ended(&call).await["status"], "succeeded");
    // The abandoned question is still among them.
    until("the repeats have ended", async || app.node.metric("toolway_requests_in_flight").await == Some(1.0)).await;
    assert_eq!((legacy.call("held", json!({})).await.said(), server.executions()), ("2", 2));
}

#[tokio::test]
async fn an_approval_outlasts_the_token_that_asked_for_it() {
    let (app, _server) = setup().await;
    let token = async |seconds| app.new_token(json!({"ttl_seconds": seconds})).await;
    let (client, waiting) = with_enough_seconds(async |seconds| {
        let client = Mcp::new(&token(seconds).await, "/mcp/s", MODERN, able());
        let reply = client.post(&client.message("tools/call", json!({"name": "count"}))).await.whole();
        (reply.status != 401).then(|| (client, reply.ok()))
    })
    .await;
    // A stream that goes by the same token ends or is refused, so any check of the call's own would have failed too.
    assert!(client.api.get("/v1/events").await.text().contains("unauthenticated"));
    let answers = json!({"approval": {"action": "accept"}});
    let retry = json!({"name": "count", "requestState": waiting["result"]["requestState"], "inputResponses": answers});
    assert_eq!(client.by(&token(600).await).request("tools/call", retry).await.said(), "1");
}

#[tokio::test]
async fn a_client_is_not_asked_to_approve_another_call_that_has_taken_its_key() {
    let (app, server) = setup().await;
    let unable = Mcp::connect(&app, "/mcp/s", LEGACY, json!({})).await;
    unable.call("count", json!({})).await.failure("action_required", "");
    app.with("Idempotency-Key", "planted").call("s.echo", "").await.expect(409);
    // A REST caller can work out the key of an MCP client's call, and send it as its own.
    let plant = "UPDATE calls SET idempotency_key = '-' || idempotency_key WHERE tool = 'count';
        UPDATE calls SET idempotency_key = (SELECT substr(idempotency_key, 2) FROM calls WHERE tool = 'count')
        WHERE tool = 'echo'";
    app.database.execute(plant).await;

    let client = Mcp::connect(&app, "/mcp/s", LEGACY, able()).await;
    let refused = client.call_answering("count", json!({}), json!({"action": "accept"})).await;
    refused.failure("idempotency_mismatch", "");
    assert_eq!((refused.questions.len(), server.seen("tools/call").len()), (0, 0));
}
