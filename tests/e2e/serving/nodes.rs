//! Any request may come to any node.

use super::*;

#[tokio::test]
async fn each_message_of_a_conversation_may_come_to_another_node() {
    let fleet = Fleet::start(2, 1, &[]).await;
    let front = balance(vec![fleet.on(0), fleet.on(1)]).await;
    for (name, revision) in [("old", LEGACY), ("new", MODERN)] {
        let settings = merged(json!({"require_approval": ["count"]}), asking());
        let server = fleet.fixture(name, json!({"revision": revision}), settings).await;
        let clients = Mcp::both(&Api::new(&front.url("")), &format!("/mcp/{name}"), able()).await;
        // Each client goes twice, so that its requests also reach the nodes in the other order.
        for (round, client) in (1..).zip(clients.iter().chain(&clients)) {
            let two = json!({"requests": merged(who()["requests"].take(), json!({"too": who()["requests"]["who"]}))});
            let asked = client.call_answering("ask", two, accept()).await;
            assert_eq!(asked.result()["structuredContent"], json!({"who": accept(), "too": accept()}));
            let slow = json!({"name": "slow", "arguments": {"steps": 2}, "_meta": {"progressToken": 7}});
            let heard = client.request("tools/call", slow).await.notifications;
            assert_eq!(heard.iter().filter(|it| it["params"]["progressToken"] == 7).count(), 2);
            client.call_answering("count", json!({}), json!({"action": "accept"})).await.said();
            client.call("refuse", json!({})).await.error(-32050, "bad");

            let before = server.executions();
            cancel(client, "held", async || server.executions() > before).await;
            until("the server stops", async || has_stopped(&server, round)).await;
            let mut stream = client.listen(&["note://1"]).await;
            client.call("notify", notice("resources/updated", json!({"uri": "note://1"}))).await.said();
            stream.find("resources/updated").await;
        }
        let stranger = clients[0].by(&fleet.on(1).user("bob"));
        for node in 0..2 {
            stranger
                .by(&fleet.on(node).user("bob"))
                .post(&stranger.message("ping", json!({})))
                .await
                .whole()
                .expect(404);
        }
    }
}

#[tokio::test]
async fn a_dead_worker_leaves_an_unknown_outcome_and_a_dead_api_node_an_ended_session() {
    let mut fleet = Fleet::start(2, 2, &[("TOOLWAY_LEASE_SECONDS", "3")]).await;
    let server = fleet.fixture("s", json!({}), asking()).await;
    let [legacy, modern] = Mcp::both(&fleet.on(0), "/mcp/s", able()).await;
    let worker = fleet.worker_with("toolway_sessions").await;
    let kill = async {
        until("it has begun", async || server.executions() == 1).await;
        fleet.cluster.workers[worker].signal(Signal::KILL);
    };
    tokio::join!(legacy.call("held", json!({})), kill).0.failure("outcome_unknown", "may have run");
    // While its sockets are being closed, a call could still be written to one.
    fleet.cluster.workers[worker].exited().await;
    let counted = legacy.call("count", json!({})).await;
    assert_eq!(counted.result()["_meta"]["toolway/sessionReset"], true, "{counted:?}");
    assert_eq!(server.executions(), 2);

    let params = json!({"name": "ask", "arguments": who()});
    let state =
        modern.post(&modern.message("tools/call", params.clone())).await.whole().ok()["result"]["requestState"].take();
    fleet.cluster.apis[0].end(Signal::KILL).await;
    let legacy = legacy.by(&fleet.on(1));
    let modern = modern.by(&fleet.on(1));
    let ping = legacy.message("ping", json!({}));
    until("the session has ended", async || legacy.post(&ping).await.whole().status == 404).await;
    modern.request("tools/call", merged(params, json!({"requestState": state}))).await.error(-32602, "may have run");
    Mcp::connect(&fleet.on(1), "/mcp/s", LEGACY, json!({})).await.call("count", json!({})).await.said();
}

#[tokio::test]
async fn a_node_that_stops_ends_its_streams_and_still_takes_the_answer_to_its_question() {
    let mut fleet = Fleet::start(2, 1, &[]).await;
    let _server = fleet.fixture("s", json!({}), asking()).await;
    let client = Mcp::connect(&fleet.on(0), "/mcp/s", MODERN, able()).await;
    let mut stream = client.listen(&[]).await;
    let params = json!({"name": "ask", "arguments": who()});
    let waiting = client.post(&client.message("tools/call", params.clone())).await.whole().ok()["result"].take();
    fleet.cluster.apis[0].signal(Signal::TERM);
    assert_eq!(stream.next().await.unwrap()["result"]["resultType"], "complete");

    let key = waiting["inputRequests"].as_object().unwrap().keys().next().unwrap();
    let retry = merged(params, json!({"requestState": waiting["requestState"], "inputResponses": {key: accept()}}));
    assert_eq!(
        client.by(&fleet.on(1)).request("tools/call", retry).await.result()["structuredContent"]["who"],
        accept()
    );
    assert!(fleet.cluster.apis[0].exited().await.success());
}

#[tokio::test]
async fn a_node_that_cannot_be_reached_is_named_as_the_cause() {
    let (_port, nowhere) = refusing_port();
    let app = App::start().await;
    let hidden = Node::start(&app.database.url(), &[("TOOLWAY_ADVERTISE_URL", &format!("http://{nowhere}"))]).await;
    let client = Mcp::connect(&app.at(&hidden.url), "/mcp", LEGACY, json!({})).await;
    let reply = client.by(&app).post(&client.message("ping", json!({}))).await.whole();
    reply.problem(503, "unavailable", "TOOLWAY_ADVERTISE_URL");
}
