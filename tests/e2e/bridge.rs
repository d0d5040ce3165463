//! `toolway bridge`.

use rustix::process::{Pid, kill_process};
use toolway_tests::fixture::sibling;

use crate::{
    serving::{accept, cancel, hear, notice, who},
    support::*,
};

async fn scripted(flags: &[&str], script: Value) -> Bridge {
    Bridge::start(flags, [path_of(&sibling("fixture")), "scripted", &script.to_string()]).await
}

async fn child_of(client: &Mcp) -> u64 {
    client.call("inspect", json!({})).await.result()["pid"].as_u64().unwrap()
}

/// Opens an HTTP+SSE session, and returns its event stream and the path to post messages to.
async fn open_sse(bridge: &Bridge) -> (Events, String) {
    let mut events = bridge.stream("GET", "/sse", "").await;
    let endpoint = events.next().await.unwrap();
    assert!(endpoint.name == "endpoint" && endpoint.text.starts_with("/message?sessionId="), "{endpoint:?}");
    (events, endpoint.text)
}

fn call(tool: &str, arguments: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}})
}

#[tokio::test]
async fn a_client_of_either_era_uses_all_that_a_child_of_either_era_has() {
    for revision in ["2024-11-05", MODERN] {
        let bridge = scripted(&[], json!({"revision": revision})).await;
        for (count, client) in (1..).zip(Mcp::both(&bridge, "/mcp", json!({"elicitation": {}})).await) {
            assert_eq!(client.call("task", json!({"id": "plain"})).await.said(), "the task's result");
            let asked = client.call_answering("ask", who(), accept()).await;
            assert_eq!(asked.result()["structuredContent"]["who"], accept());
            client.call("refuse", json!({})).await.error(-32050, "bad");
            client.request("vendor/method", json!({})).await.error(-32601, "unknown method");

            let seen =
                async |what: &str| client.call("seen", json!({})).await.result().to_string().matches(what).count();
            cancel(&client, "held", async || seen("held").await == count).await;
            until("the child is told", async || seen("notifications/cancelled").await >= count).await;
            let mut stream = client.listen(&["note://1"]).await;
            for (method, params) in
                [("resources/updated", json!({"uri": "note://1"})), ("tools/list_changed", json!({}))]
            {
                hear(&mut stream, method, async || drop(client.call("notify", notice(method, params.clone())).await))
                    .await;
            }
        }
    }
}

#[tokio::test]
async fn clients_that_use_the_same_ids_and_tokens_at_once_each_get_their_own() {
    let bridge = scripted(&[], json!({})).await;
    let on_streamable = (1..=8).map(async |steps| {
        let client = Mcp::connect(&bridge, "/mcp", if steps % 2 == 0 { LEGACY } else { MODERN }, json!({})).await;
        let params =
            json!({"name": "slow", "arguments": {"steps": steps, "step_ms": 5}, "_meta": {"progressToken": 1}});
        let heard = client.request("tools/call", params).await.notifications;
        assert_eq!(heard.iter().filter(|it| it["params"]["progressToken"] == 1).count(), steps);
        child_of(&client).await
    });
    let on_sse = (0..8).map(async |number| {
        let (mut events, endpoint) = open_sse(&bridge).await;
        bridge.post(&endpoint, call("echo", json!({"number": number}))).await.expect(202);
        while let Some(message) = events.next().await.map(|event| event.data) {
            if message["id"] == 1 {
                return assert_eq!(message["result"]["structuredContent"]["number"], number);
            }
        }
        panic!("the stream ended");
    });
    let (children, _) = tokio::join!(join_all(on_streamable), join_all(on_sse));
    assert!(children.iter().all(|pid| *pid == children[0]));
}

#[tokio::test]
async fn a_child_that_dies_is_started_again_and_sessions_and_subscriptions_outlast_it() {
    let mut bridge = scripted(&[], json!({})).await;
    let client = Mcp::connect(&bridge, "/mcp", LEGACY, json!({})).await;
    let mut stream = client.listen(&["note://1"]).await;
    let (mut events, endpoint) = open_sse(&bridge).await;
    assert_eq!(bridge.get("/health").await.ok(), json!({"status": "ok", "restarts": 0}));
    client.call("crash", json!({})).await.error(-32603, "may have run");
    stream.find("resources/updated").await;
    assert!(client.call("seen", json!({})).await.result().to_string().contains("resources/subscribe"));

    kill_process(Pid::from_raw(child_of(&client).await as i32).unwrap(), Signal::KILL).unwrap();
    until("it is back", async || bridge.get("/health").await.text() == r#"{"status":"ok","restarts":2}"#).await;
    bridge.post(&endpoint, call("count", json!({}))).await.expect(202);
    assert_eq!(events.find("message").await["method"], "notifications/tools/list_changed");
    while events.find("message").await["result"]["content"][0]["text"] != "1" {}

    let child = child_of(&client).await;
    assert!(bridge.stop().await.success() && !is_running(child));
    assert!(events.rest().await.is_empty());
}

#[tokio::test]
async fn a_child_that_does_not_start_is_reported_until_it_does() {
    let folder = tempfile::tempdir().unwrap();
    let ready = folder.path().join("ready");
    let script = r#"test -e "$1" && exec "$0" scripted {}; echo no key >&2; exit 7"#;
    let bridge = Bridge::start(&[], ["sh", "-c", script, path_of(&sibling("fixture")), path_of(&ready)]).await;
    until("it is down", async || bridge.get("/health").await.expect(503)["status"] == "down").await;
    let refusal = Mcp::new(&bridge, "/mcp", LEGACY, json!({})).greet().await.ok();
    assert!(text(&refusal["error"]["message"]).contains("not running") && bridge.log().contains("no key"), "{refusal}");
    std::fs::write(ready, "").unwrap();
    until("it is up", async || bridge.get("/health").await.status == 200).await;
}

#[tokio::test]
async fn a_token_or_a_loopback_name_is_needed_and_the_child_gets_its_variables() {
    let bridge = scripted(&["--env", "GREETING=a=b c", "--token", "the-secret"], json!({})).await;
    for (method, path) in [("POST", "/mcp"), ("GET", "/sse"), ("POST", "/message")] {
        bridge.send(method, path, "").await.expect(401);
        bridge.with_token("the-secre").send(method, path, "").await.expect(401);
    }
    let client =
        Mcp::connect(&bridge.with_token("the-secret").with("Host", "tools.example"), "/mcp", MODERN, json!({})).await;
    let about = client.call("inspect", json!({"say": "to the terminal"})).await;
    assert_eq!(about.result()["env"]["GREETING"], "a=b c");
    client.by(&client.api.with("Origin", "https://evil.example")).greet().await.expect(403);
    bridge.get("/health").await.ok();
    until("its stderr is shown", async || bridge.log().contains("to the terminal")).await;

    let open = scripted(&[], json!({})).await;
    for (header, value) in [("Host", "evil.example"), ("Origin", "https://evil.example")] {
        open.with(header, value).get("/sse").await.expect(403);
    }
    open.post("/message?sessionId=none", call("echo", json!({}))).await.expect(404);
    open.post("/mcp", " ".repeat((8 << 20) + 1)).await.expect(413);
}

#[tokio::test]
async fn a_command_line_that_cannot_work_is_refused_with_its_cause() {
    let taken = Served::start(axum::Router::new()).await;
    for (arguments, code, cause) in [
        ("--listen 0.0.0.0:0 -- cat", 1, "--token"),
        (&*format!("--listen {} -- cat", taken.address), 1, "--listen chooses another"),
        ("--listen 127.0.0.1:0 -- no-such-program", 1, "cannot start"),
        ("--env NOTHING -- cat", 2, "NAME=VALUE"),
        ("--token= -- cat", 2, "visible ASCII"),
        ("--", 2, "COMMAND"),
    ] {
        let output = toolway().arg("bridge").args(arguments.split(' ')).output().await.unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(cause), "{arguments}: {said}");
    }
}
