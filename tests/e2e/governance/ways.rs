//! The same policy holds however a call is made, and on whichever node it is admitted.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::*;

/// The number of calls that [`in_every_way`] makes.
pub const WAYS: usize = 9;

/// Calls `server.tool` in each way that there is. Returns each way's name, and what its caller or model was told.
pub async fn in_every_way(api: &Api, model: &Model, tool: &str, arguments: &str) -> [(&'static str, String); WAYS] {
    static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
    let (server, name) = tool.split_once('.').unwrap();
    let alias = format!("{server}__{name}");

    let through_mcp = async |path: &str, revision, name: &str| {
        let client = Mcp::connect(api, path, revision, json!({})).await;
        let message = client.message("tools/call", json!({"name": name, "arguments": "ARGUMENTS"}));
        let body = message.to_string().replace(r#""ARGUMENTS""#, arguments);
        client.send("POST", &message, body).await.next().await.unwrap().to_string()
    };
    let through_run = async |call: (&str, &str), tool_search: bool| {
        let run = run_of(api, &[&[call]], json!({"servers": [server], "tool_search": tool_search})).await;
        if run["status"] == "completed" { model.results().remove(0) } else { run["actions"].to_string() }
    };
    let detached = async || {
        let reply = api.with("Prefer", "respond-async").call(tool, arguments).await;
        if reply.status != 202 {
            return reply.text();
        }
        let mut call = api.get(&format!("/v1/calls/{}?wait=30", text(&reply.expect(202)["id"]))).await.ok();
        call["arguments"].take();
        call.to_string()
    };
    let path = format!("/v1/servers/{server}/tools/{name}");
    let streamed = async || {
        let mut response = api.request("POST", &path).header("Accept", "text/event-stream");
        response = response.body(arguments.to_owned());
        let mut response = response.send().await.unwrap();
        let mut received = String::new();
        while !(received.contains("action.required") && received.ends_with("\n\n"))
            && let Some(chunk) = response.chunk().await.unwrap()
        {
            received.push_str(str::from_utf8(&chunk).unwrap());
        }
        received
    };
    let keyed = api.with("Idempotency-Key", &NEXT_KEY.fetch_add(1, SeqCst).to_string());
    let searched = format!(r#"{{"name": "{tool}", "arguments": {arguments}}}"#);
    [
        ("plain", api.call(tool, arguments).await.text()),
        ("streamed", streamed().await),
        ("keyed", keyed.call(tool, arguments).await.text()),
        ("detached", detached().await),
        ("legacy MCP", through_mcp(&format!("/mcp/{server}"), LEGACY, name).await),
        ("modern MCP", through_mcp(&format!("/mcp/{server}"), MODERN, name).await),
        ("MCP for all servers", through_mcp("/mcp", MODERN, &alias).await),
        ("run", through_run((&alias, arguments), false).await),
        ("tool search", through_run(("call_tool", &searched), true).await),
    ]
}

async fn assert_policy_holds(api: &Api, shop: &Fixture, model: &Model) {
    let token = json!({"user": "alice", "allowed_tools": ["support.*"], "attributes": {"customer_id": "c1"}});
    let alice = api.new_token(token).await;

    let arguments = format!(r#"{{"customer_id": "c2", "region": "{CARD}"}}"#);
    for (way, told) in in_every_way(&alice, model, "support.my_orders", &arguments).await {
        assert!(told.contains("c1") && told.contains("[redacted]") && !told.contains(CARD), "{way}: {told}");
    }
    for (way, told) in in_every_way(&alice, model, "support.money_back", r#"{"amount": 5000}"#).await {
        assert!(told.contains("Never that much."), "{way}: {told}");
    }
    for (way, told) in in_every_way(&alice, model, "support.money_back", r#"{"amount": 500}"#).await {
        assert!(told.contains("A large refund."), "{way}: {told}");
    }

    let sent: Vec<_> = shop.seen("tools/call").iter().map(|seen| seen.json["params"]["arguments"].clone()).collect();
    assert_eq!(sent, vec![json!({"customer_id": "c1", "region": CARD}); WAYS]);
}

fn policy() -> [(&'static str, Value); 4] {
    let never = json!({"when": "args.amount > 1000", "message": "Never that much."});
    [
        ("/v1/servers/support", support_toolset()),
        ("/v1/rules/large", large_refunds("require_approval")),
        ("/v1/rules/never", merged(large_refunds("deny"), never)),
        ("/v1/rules/cards", json!({"tools": ["shop.*"], "effect": "redact", "detect": ["card_number"]})),
    ]
}

#[tokio::test]
async fn a_policy_holds_for_every_way_of_calling() {
    let (app, shop, model) = setup().await;
    for (path, settings) in policy() {
        app.put(path, settings).await.expect(201);
    }
    assert_policy_holds(&app, &shop, &model).await;
}

#[tokio::test]
async fn a_policy_holds_for_calls_that_cross_nodes() {
    let (fleet, shop, model) = setup_cluster().await;
    for (path, settings) in policy() {
        fleet.set("PUT", path, settings).await;
    }
    assert_policy_holds(&fleet, &shop, &model).await;

    let reply = as_customer(&fleet, "c1").call("support.my_orders", json!({"region": CARD})).await;
    let source = json!({"server": "shop", "tool": "orders"});
    assert_eq!(pick(&logged_call(&fleet, &reply).await, "source rules"), json!([source, ["cards"]]));
}

#[tokio::test]
async fn a_worker_applies_a_rule_as_soon_as_the_api_node_has_it() {
    let (fleet, shop, _model) = setup_cluster().await;
    for round in 0..10 {
        fleet.call("shop.refund", json!({"amount": 500})).await.ok();
        add_rule(&fleet, "large", large_refunds("deny")).await;
        fleet.call("shop.refund", json!({"amount": 500})).await.problem(403, "denied", "A large refund.");
        fleet.delete("/v1/rules/large").await.expect(204);
        assert_eq!(shop.seen("tools/call").len(), round + 1);
    }
}

#[tokio::test]
async fn a_call_that_is_stored_before_its_server_answers_still_meets_the_rules() {
    let (app, shop, _model) = setup().await;
    for (path, settings) in policy() {
        app.put(path, settings).await.expect(201);
    }
    shop.script.lock().unwrap().list_delay_ms = 1500;

    let detached = as_customer(&app, "c1").with("Prefer", "respond-async");
    let start = async |amount| {
        let call = detached.call("support.money_back", json!({"customer_id": "c2", "amount": amount})).await;
        let path = format!("/v1/calls/{}?wait=30", text(&call.expect(202)["id"]));
        pick(&app.get(&path).await.ok(), "status rules")
    };
    let expected =
        [json!(["succeeded", []]), json!(["requires_action", ["large"]]), json!(["denied", ["large", "never"]])];
    assert_eq!(join_all([5, 500, 5000].map(start)).await, expected);
    assert_eq!(app.column("/v1/actions", "arguments").await, [json!({"customer_id": "c1", "amount": 500})]);
    assert_eq!(arguments_seen(&shop), [r#"{"amount":5,"customer_id":"c1"}"#]);
}

#[tokio::test]
async fn a_call_keeps_its_rules_when_its_client_hangs_up() {
    let (app, local_shop, _model) = setup().await;
    let (fleet, remote_shop, _fleets_model) = setup_cluster().await;
    for (api, shop) in [(&app.api, &local_shop), (&*fleet, &remote_shop)] {
        add_rule(api, "watch", json!({"tools": ["*"], "effect": "deny", "mode": "log"})).await;
        tokio::select! {
            reply = api.call("shop.held", "") => panic!("{}", reply.text()),
            () = until("the call is sent", async || shop.seen("tools/call").len() == 1) => {}
        }
        until("it is logged", async || api.column("/v1/calls", "status").await == ["cancelled"]).await;
        assert_eq!(api.column("/v1/calls", "rules").await, [json!(["watch"])]);
    }
}
