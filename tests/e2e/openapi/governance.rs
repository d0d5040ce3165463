//! What governs any server's calls governs an OpenAPI service's too.

use super::*;

#[tokio::test]
async fn a_toolset_fixes_a_parameter() {
    let (app, rest) = setup(shop(), json!({})).await;
    let entry = json!({"tool": "shop.get_order", "arguments": {"customer": {"from": "user"}}});
    app.add_server("mine", json!({"tools": [entry]})).await;
    app.user("ann").call("mine.get_order", json!({"id": "1", "customer": "bob"})).await.ok();
    assert_eq!(rest.calls()[0].target, "/orders/1?customer=ann");
}

#[tokio::test]
async fn rules_see_the_method_and_redact_the_result() {
    let (app, rest) = setup(shop(), json!({})).await;
    app.put("/v1/rules/reads", json!({"tools": ["shop.*"], "when": "!annotations.readOnlyHint", "effect": "deny"}))
        .await
        .expect(201);
    app.put("/v1/rules/ids", json!({"tools": ["shop.*"], "effect": "redact", "patterns": ["ACME-[0-9]+"]}))
        .await
        .expect(201);

    app.call("shop.create_order", json!({"item": "tea"})).await.problem(403, "denied", "");
    let result = get_order(&app, "ACME-123").await.text();
    assert!(result.contains("/orders/[redacted]") && !result.contains("ACME") && rest.calls().len() == 1, "{result}");
}

#[tokio::test]
async fn a_keyed_call_waits_for_approval_and_is_sent_once_by_a_worker() {
    let fleet = Fleet::start(1, 1, &[]).await;
    let rest = Rest::start(shop()).await;
    fleet.set("PUT", "/v1/servers/shop", merged(rest.settings(), json!({"require_approval": ["create_*"]}))).await;
    let keyed = fleet.with("Idempotency-Key", "one");
    let waiting = keyed.call("shop.create_order", json!({"item": "tea"})).await.expect(409);
    assert_eq!(rest.calls().len(), 0);

    fleet.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(fleet.ended(&waiting["call_id"]).await["status"], "succeeded");
    assert_eq!(
        keyed.call("shop.create_order", json!({"item": "tea"})).await.ok()["structuredContent"]["method"],
        "POST"
    );
    assert_eq!(rest.calls().len(), 1);
}

#[tokio::test]
async fn a_pin_notices_that_a_name_has_come_to_mean_another_path() {
    let (app, rest) = setup(shop(), json!({})).await;
    app.put("/v1/servers/shop/pin", "").await.expect(201);
    rest.describe(shop().to_string().replace("/orders/{id}", "/admin/{id}"));
    check(&app).await;

    get_order(&app, "1").await.problem(409, "tool_changed", "");
    assert_eq!((tools(&app).await, rest.calls().len()), (vec![json!("create_order")], 0));
}

#[tokio::test]
async fn deleting_the_server_ends_its_calls() {
    let (app, rest) = setup(shop(), json!({})).await;
    let deleting = async {
        until("the call has arrived", async || rest.calls().len() == 1).await;
        app.delete("/v1/servers/shop").await.expect(204);
    };
    let (reply, _) = tokio::join!(get_order(&app, "hang"), deleting);
    reply.problem(502, "outcome_unknown", "deleted");
}

#[tokio::test]
async fn a_fixed_argument_is_fixed_in_every_place_that_has_its_name() {
    let mut description = shop();
    description["paths"]["/orders"]["post"]["parameters"] = json!([{"name": "item", "in": "query"}]);
    let (app, rest) = setup(description, json!({})).await;
    let fixed = json!({"item": {"value": "tea"}});
    let freed = merged(fixed.clone(), json!({"body_item": {"description": "Any."}}));
    let tools = json!([{"tool": "shop.create_order", "arguments": fixed},
        {"tool": "shop.create_order", "name": "freed", "arguments": freed}]);
    app.add_server("set", json!({"tools": tools})).await;

    let offered = app.get("/v1/servers/set/tools/create_order").await.ok();
    assert_eq!(offered["definition"]["inputSchema"]["properties"], json!({"amount": {"type": "number"}}));
    for (tool, in_body) in [("set.create_order", "tea"), ("set.freed", "gold")] {
        app.call(tool, json!({"body_item": "gold"})).await.ok();
        let sent = rest.calls().pop().unwrap();
        assert_eq!((sent.target.as_str(), sent.json), ("/orders?item=tea", json!({"item": in_body})));
    }
}

#[tokio::test]
async fn no_place_in_a_request_leaves_a_fixed_argument_to_the_caller() {
    let object = |member: &str| json!({"type": "object", "properties": {member: {}, "q": {}}});
    let post = |parameters: Value, schema: Value| json!({"post": {"parameters": parameters, "requestBody": {"content": {"application/json": {"schema": schema}}}}});
    let paths = json!({
        "/spelt/{customer_id}": post(json!([{"name": "X-Customer.Id", "in": "header"}, {"name": "customer_id[]", "in": "query", "schema": {"type": "array"}}]),
            json!({"properties": {"customerId": {"type": "integer"}}})),
        "/filter": post(json!([{"name": "filter", "in": "query", "schema": object("customerId")}]), object("other")),
        "/both/{customer_id}": post(json!([{"name": "filter", "in": "query", "schema": object("customerId")}]), object("other")),
        "/either": post(json!([]), json!({"oneOf": [object("customer_id"), object("other")]})),
        "/free": post(json!([{"name": "extra", "in": "query", "schema": {"type": "object"}}]), json!({})),
        "/map": post(json!([]), json!({"type": "object", "additionalProperties": {"type": "integer"}})),
    });
    let (app, rest) = setup(json!({"openapi": "3.1.0", "paths": paths}), json!({})).await;
    let entry = |tool: &str, value: &str| json!({"tool": tool, "arguments": {"customer_id": {"value": value}}});
    let singles = ["spelt_customer_id", "filter", "either"].map(|name| entry(&format!("shop.post_{name}"), "7"));
    app.add_server("pattern", json!({"tools": [entry("shop.*", "7")]})).await;
    app.add_server("single", json!({"tools": singles})).await;
    app.add_server("both", json!({"tools": [entry("shop.*", "1"), singles[0], singles[1], singles[2]]})).await;
    let sent = async |tool: &str, arguments: Value| {
        app.call(tool, arguments).await.ok();
        let seen = rest.calls().pop().unwrap();
        json!([seen.target, seen.json, seen.headers.get("x-customer.id").map(|it| it.to_str().unwrap())])
    };

    for set in ["pattern", "single", "both"] {
        let all = json!({"X-Customer.Id": "8", "customer_id[]": ["8"], "customerId": 8});
        let expected = json!(["/spelt/7?customer_id%5B%5D=7", {"customerId": 7}, "7"]);
        assert_eq!(sent(&format!("{set}.post_spelt_customer_id"), all).await, expected);
        for arguments in [json!({}), json!({"filter": {"customerId": "8", "Customer_ID[0]": "8"}})] {
            assert_eq!(sent(&format!("{set}.post_filter"), arguments).await[0], "/filter?customerId=7");
        }
        let body = json!({"body": {"customer_id": "8", "q": 1}});
        assert_eq!(sent(&format!("{set}.post_either"), body).await[1], json!({"customer_id": "7", "q": 1}));

        let offered = app.get(&format!("/v1/servers/{set}/tools/post_filter")).await.ok();
        assert_eq!(offered["definition"]["inputSchema"]["properties"]["filter"]["properties"], json!({"q": {}}));
        assert_eq!(app.post(&format!("/v1/servers/{set}/check"), "").await.ok()["ok"], true);
    }
    let free = json!({"extra": {"customerId": "8"}, "body": {"customer_id": "8"}});
    assert_eq!(sent("pattern.post_free", free).await, json!(["/free?customer_id=7", {"customer_id": "7"}, null]));
    assert_eq!(sent("pattern.post_both_customer_id", json!({"filter": {"q": 1}})).await[0], "/both/7?q=1");
    app.call("pattern.post_both_customer_id", json!({"filter": {"customerId": "8"}})).await.expect(422);
    assert_eq!(sent("pattern.post_map", json!({"a": 1})).await[1], json!({"a": 1}));
}

#[tokio::test]
async fn an_approval_does_not_outlast_a_change_of_what_its_tool_does() {
    let (app, rest) = setup(shop(), json!({"require_approval": ["*"]})).await;
    let changes = [
        shop().to_string().replace(r#""get":"#, r#""delete":"#),
        merged(shop(), json!({"servers": [{"url": "/production"}]})).to_string(),
    ];
    for changed in changes {
        rest.describe(shop());
        check(&app).await;
        let waiting = get_order(&app, "1").await.expect(409);
        rest.describe(changed);
        app.answer(&waiting["actions"][0], json!({"approve": true})).await.problem(409, "conflict", "another request");
    }
    assert_eq!(rest.calls().len(), 0);

    let waiting = get_order(&app, "1").await.expect(409);
    rest.describe(merged(shop_with("/stock", json!({})), json!({"servers": [{"url": "/production"}]})));
    app.answer(&waiting["actions"][0], json!({"approve": true})).await.ok();
    assert_eq!(app.ended(&waiting["call_id"]).await["status"], "succeeded");
}
