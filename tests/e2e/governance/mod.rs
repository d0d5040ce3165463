//! Toolsets, rules, redaction, hooks and the caller's identity.

mod attributes;
mod corrections;
mod history;
mod hooks;
mod identity;
mod redaction;
mod rule_settings;
mod rules;
mod toolset_rights;
mod toolsets;
mod trials;
mod ways;

use toolway_tests::fixture::model::{Model, Say, say};

use self::ways::{WAYS, in_every_way};
use crate::support::*;

const CARD: &str = "4111 1111 1111 1111";

/// An app with [`shop_script`] as the server `shop`, and an [`obedient_model`] as the provider `p`.
async fn setup() -> (App, Fixture, Model) {
    let app = App::start().await;
    let shop = app.fixture("shop", shop_script(), json!({})).await;
    let model = obedient_model().await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    (app, shop, model)
}

/// Like [`setup`], on an API node that sends every call to a worker.
async fn setup_cluster() -> (Fleet, Fixture, Model) {
    let fleet = Fleet::start(1, 1, &[]).await;
    let shop = fleet.fixture("shop", shop_script(), json!({})).await;
    let model = obedient_model().await;
    fleet.set("PUT", "/v1/providers/p", model.provider()).await;
    (fleet, shop, model)
}

/// Adds `orders` and `refund` to the scripted server. Both answer with their arguments.
fn shop_script() -> Value {
    let properties = json!({"customer_id": {"type": "string"}, "region": {}, "limit": {"type": "integer"}});
    json!({"tools": [
        {"name": "orders", "description": "Lists orders.", "annotations": {"readOnlyHint": true},
         "inputSchema": {"type": "object", "properties": properties, "required": ["customer_id"]}},
        {"name": "refund", "annotations": {"readOnlyHint": false},
         "inputSchema": {"type": "object", "properties": {"customer_id": {"type": "string"}, "amount": {}}}},
    ]})
}

/// A toolset that renames both tools of `shop`, and fixes their `customer_id`.
fn support_toolset() -> Value {
    let own = json!({"customer_id": {"from": "attributes.customer_id"}});
    json!({"tools": [
        {"tool": "shop.orders", "name": "my_orders", "arguments": own},
        {"tool": "shop.refund", "name": "money_back", "arguments": own},
    ]})
}

fn as_customer(api: &Api, id: &str) -> Api {
    api.with("Toolway-Attributes", &json!({"customer_id": id}).to_string())
}

fn large_refunds(effect: &str) -> Value {
    json!({"tools": ["shop.refund"], "when": "args.amount > 100", "effect": effect, "message": "A large refund."})
}

async fn add_rule(api: &Api, name: &str, rule: Value) -> Value {
    api.put(&format!("/v1/rules/{name}"), rule).await.expect(201)
}

/// The arguments of each call that the server has got, as text.
fn arguments_seen(server: &Fixture) -> Vec<String> {
    let arguments = |text: String| toolway_mcp::RawJson::parse(text).ok()?.get("params")?.get("arguments");
    server.seen("tools/call").into_iter().map(|seen| arguments(seen.text).unwrap().to_string()).collect()
}

/// A model that makes the calls which the latest user message lists. [`run_of`] writes that message.
async fn obedient_model() -> Model {
    Model::start(|request, _| {
        let messages = request["messages"].as_array().unwrap();
        let since_asked = &messages[messages.iter().rposition(|it| it["role"] == "user").unwrap()..];
        let turns: Vec<Vec<(String, String)>> = serde_json::from_str(text(&since_asked[0]["content"])).unwrap();
        let turn = turns.get(since_asked.iter().filter(|it| it["role"] == "assistant").count());
        turn.map_or(say("Done."), |calls| Say { text: String::new(), calls: calls.clone() }).response(request)
    })
    .await
}

/// Starts a run in which the [`obedient_model`] takes these turns. Each call is a tool's alias and its arguments.
async fn run_of(api: &Api, turns: &[&[(&str, &str)]], options: Value) -> Value {
    let request = json!({"model": "p/m", "input": json!(turns).to_string()});
    api.post("/v1/runs", merged(request, options)).await.ok()
}

async fn logged_call(api: &Api, reply: &Reply) -> Value {
    let path = format!("/v1/calls/{}", reply.header("toolway-call-id").unwrap());
    until("the call is logged", async || api.get(&path).await.status == 200).await;
    api.get(&path).await.ok()
}
