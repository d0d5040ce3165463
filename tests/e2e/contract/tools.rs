//! The description of a caller's tools.

use std::collections::HashSet;

use super::{
    assert_described, assert_fits, assert_self_contained,
    awkward::{Awkward, listing},
    violations,
};
use crate::support::*;

const ROUTE: &str = "/v1/tools/openapi.json";

async fn describe(api: &Api, servers: &str) -> Reply {
    api.get(&format!("{ROUTE}?servers={servers}")).await
}

fn operation_ids(description: &Value) -> Vec<&str> {
    description["paths"].as_object().unwrap().values().map(|item| text(&item["post"]["operationId"])).collect()
}

/// Finds a tool's operation in the description. `tool` has the form `server/tools/name`.
fn operation<'a>(description: &'a Value, tool: &str) -> &'a Value {
    &description["paths"][format!("/v1/servers/{tool}")]["post"]
}

fn arguments(operation: &Value) -> &Value {
    &operation["requestBody"]["content"]["application/json"]["schema"]
}

fn resolved<'a>(description: &'a Value, part: &Value) -> &'a Value {
    description.pointer(&text(&part["$ref"])[1..]).unwrap()
}

#[tokio::test]
async fn a_tool_is_an_operation_with_the_headers_and_problems_of_a_call() {
    let app = App::start().await;
    let output = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let tool = json!({"name": "same", "title": "Same", "description": "Gives its arguments.", "inputSchema": output,
        "outputSchema": output});
    let _server = app.fixture("s", json!({"tools": [tool]}), json!({"require_approval": ["echo"]})).await;
    let description = app.get(ROUTE).await.ok();
    assert_self_contained(&description, &description);
    assert_eq!(json!(operation_ids(&description)), json!(app.column("/v1/tools", "alias").await));

    let same = operation(&description, "s/tools/same");
    assert_eq!(
        pick(same, "operationId tags summary description security"),
        json!(["s__same", ["s"], "Same", "Gives its arguments.", [{"bearer": []}]])
    );
    let headers: Vec<_> =
        same["parameters"].as_array().unwrap().iter().map(|it| text(&resolved(&description, it)["name"])).collect();
    assert_eq!(headers, ["Idempotency-Key", "Toolway-Tenant", "Toolway-User", "Toolway-Session", "Toolway-Attributes"]);
    assert!(same["responses"]["200"]["headers"]["Toolway-Call-Id"].is_object());
    assert_eq!(resolved(&description, arguments(same)), &output);
    let requires_body = |operation: &Value| operation["requestBody"]["required"] == true;
    assert!(requires_body(same) && !requires_body(operation(&description, "s/tools/echo")));

    assert_described(&description, same, &app.call("s.same", json!({"n": 1})).await).await;
    let result = &same["responses"]["200"]["content"]["application/json"]["schema"];
    let wrong = violations(&description, result, r#"{"content": [], "structuredContent": {"n": "x"}}"#).await;
    assert_eq!(wrong[0].pointer, "/structuredContent/n");

    let problem = &resolved(&description, &same["responses"]["default"])["content"]["application/problem+json"];
    for (refusal, status, member) in
        [(app.call("s.same", "").await, 422, "errors"), (app.call("s.echo", "").await, 409, "actions")]
    {
        assert!(refusal.expect(status)[member].is_array());
        assert!(description["components"]["schemas"]["Failure"]["properties"][member].is_object());
        assert_fits(&description, &problem["schema"], refusal.text()).await;
    }
}

#[tokio::test]
async fn only_the_tools_that_the_caller_may_call_are_described() {
    let app = App::start().await;
    for name in ["a", "b", "c"] {
        app.add_server(name, json!({"builtin": "demo", "disabled_tools": ["calculate"]})).await;
    }
    app.add_server("off", json!({"builtin": "demo", "disabled": true})).await;
    for (servers, expected) in [
        ("", vec!["a__now", "b__now", "c__now"]),
        ("c,a,c", vec!["a__now", "c__now"]),
        ("b&servers=c", vec!["b__now", "c__now"]),
    ] {
        assert_eq!(operation_ids(&describe(&app, servers).await.ok()), expected);
    }
    let narrow = app.new_key(json!({"allowed_tools": ["b.*"]})).await;
    assert_eq!(operation_ids(&narrow.get(ROUTE).await.ok()), ["b__now"]);
    assert_eq!(app.node.tenant("rival").await.get(ROUTE).await.ok()["paths"], json!({}));

    describe(&narrow, "a,b").await.problem(404, "not_found", "no server `a`");
    describe(&app, "a,nothing").await.problem(404, "not_found", "no server `nothing`");
    describe(&app, "off").await.problem(404, "not_found", "disabled");
    app.get(&format!("{ROUTE}?server=a")).await.problem(400, "invalid_request", "`servers`");
    app.new_key(json!({"scopes": ["manage"]})).await.get(ROUTE).await.problem(403, "forbidden", "`call`");
}

#[tokio::test]
async fn it_fails_while_a_server_is_down_or_needs_a_login() {
    let app = App::start().await;
    let (_port, closed) = refusing_port();
    let authority = Authority::start().await;
    app.add_server("healthy", json!({"builtin": "demo"})).await;
    app.add_server("refusing", json!({"url": format!("http://{closed}/mcp")})).await;
    let failed = app.get(ROUTE).await.problem(502, "upstream_unavailable", "lack the tools of `refusing`");
    assert_eq!(failed["retryable"], true);
    describe(&app, "healthy,refusing").await.problem(502, "upstream_unavailable", "refusing");
    assert_eq!(operation_ids(&describe(&app, "healthy").await.ok()).len(), 2);

    let _protected = app.oauth_server("locked", &authority).await;
    let alice = app.user("alice");
    let locked = alice.get(ROUTE).await.problem(424, "authorization_required", "`refusing` fails too");
    assert!(locked["authorization_url"].is_string());
    alice.connect("locked", "alices").await;
    assert!(operation_ids(&describe(&alice, "locked").await.ok()).contains(&"locked__echo"));
}

#[tokio::test]
async fn awkward_schemas_keep_their_meaning_and_their_tools_stay_callable() {
    let app = App::start().await;
    let awkward = Awkward::start(&app).await;
    let description = app.get(ROUTE).await.ok();
    assert_self_contained(&description, &description);
    for case in &awkward.cases {
        let operation = &description["paths"][text(&case["path"])]["post"];
        let values = |key: &str| case[key].as_array().unwrap().iter().map(Value::to_string).collect::<Vec<_>>();
        for good in values("good") {
            assert_fits(&description, arguments(operation), good.clone()).await;
            let reply = app.post(text(&case["path"]), good).await;
            reply.ok();
            assert_described(&description, operation, &reply).await;
        }
        for bad in [values("mistyped"), values("refused")].concat() {
            assert_ne!(violations(&description, arguments(operation), &bad).await, [], "{} takes {bad}", case["name"]);
        }
    }
    awkward.assert_each_was_called();

    let said = |tool: &str, property: &str| {
        let schema = resolved(&description, arguments(operation(&description, &format!("odd/tools/{tool}"))));
        text(&schema["properties"][property]["description"]).to_owned()
    };
    assert_eq!(said("remote", "lost"), r##"The tool's schema also has `"$ref": "#/$defs/nothing"`."##);
    assert_eq!(
        said("references_as_data", "fixed"),
        r##"The tool's schema also has `"const": {"$ref": "#/nowhere"}`."##
    );
    assert_eq!(said("wrong_defaults", "b"), r#"The tool's schema also has `"default": 0`."#);
    assert!(said("broken", "a").contains(r#"`"pattern": "("`"#));
}

#[tokio::test]
async fn aliases_that_a_generator_would_merge_all_get_a_hash() {
    let app = App::start().await;
    let tools = |names: &[&str]| json!(names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>());
    let _first = listing(&app, "s", tools(&["get_item", "get-item", "get.item", "other", ".."])).await;
    let description = app.get(ROUTE).await.ok();
    let aliases = app.column("/v1/tools", "alias").await;
    let ids = operation_ids(&description);
    // These are the names of functions in people's programs, so they must never change.
    assert_eq!(ids[..2], ["s__get_item_2c10bc4a", "s__get-item_9da1bcdc"]);
    assert_eq!(json!(ids[2..]), json!(aliases[2..]));
    assert!(operation(&description, "s/tools/%2E%2E").is_object());
}

#[tokio::test]
async fn numbers_keep_their_digits() {
    let app = App::start().await;
    let members = [
        r#""minimum":-123456789012345678901234567890"#,
        r#""maximum":9007199254740993"#,
        r#""default":1.10"#,
        r#""examples":[0.1000000000000000000001]"#,
        r#""multipleOf":1E-2"#,
        r#""enum":[9007199254740993,9007199254740992]"#,
        r#""const":123456789012345678901234567890"#,
    ];
    let schemas = [members[..4].join(","), members[4].into(), members[5].into(), members[6].into()];
    let properties: Vec<_> =
        schemas.iter().enumerate().map(|(n, it)| format!(r#""p{n}":{{"type":"number",{it}}}"#)).collect();
    let tools = format!(r#"[{{"name":"t","inputSchema":{{"properties":{{{}}}}}}}]"#, properties.join(","));
    let _server = listing(&app, "s", tools).await;
    let description = app.get(ROUTE).await.text();
    for member in members {
        assert!(description.contains(member), "{member} is not in {description}");
    }
}

/// A property `a` that is definition 0, where each definition is made by `link` from a reference to the next.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> String {
    let links = (0..length).map(|n| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", n + 1)}))));
    json!({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links.collect::<Value>()}).to_string()
}

#[tokio::test]
async fn a_schema_over_a_limit_leaves_only_its_own_tool_untyped() {
    let app = App::start().await;
    let cases = [
        ("larger than 1 MiB", json!({"description": "x".repeat(1 << 20)}).to_string()),
        ("more than 64 deep", format!("{}{{}}{}", r#"{"items":"#.repeat(50_000), "}".repeat(50_000))),
        ("more than 100,000 parts", json!({"allOf": vec![true; 100_000]}).to_string()),
        ("too complex", chain(30, |next| json!({"anyOf": [next, next]}))),
        ("too complex", chain(7, |next| json!({"prefixItems": vec![next; 20]}))),
        ("too complex", chain(20_000, |next| next)),
        ("more than 32 unions", chain(40, |next| json!({"anyOf": [next]}))),
        ("more than 500 kinds of object", chain(500, |next| json!({"properties": {"a": next}}))),
    ];
    let schemas =
        cases.iter().map(|(_, schema)| schema.clone()).chain([chain(499, |it| json!({"properties": {"a": it}}))]);
    let tool = |(n, schema)| format!(r#"{{"name": "t{n}", "inputSchema": {schema}, "outputSchema": {schema}}}"#);
    let _server =
        listing(&app, "s", format!("[{}]", schemas.enumerate().map(tool).collect::<Vec<_>>().join(","))).await;
    let description = app.get(ROUTE).await.ok();
    assert_self_contained(&description, &description);
    let of = |n: usize| arguments(operation(&description, &format!("s/tools/t{n}")));
    for (n, (cause, _)) in cases.iter().enumerate() {
        assert_eq!(of(n)["$ref"], "#/components/schemas/JsonObject", "{cause}");
        let output = &description["components"]["schemas"][format!("ST{n}Result")]["properties"]["structuredContent"];
        assert!([of(n), output].iter().all(|it| text(&it["description"]).contains(cause)), "{cause}: {}", of(n));
        app.call(&format!("s.t{n}"), "").await.ok();
    }
    assert!(resolved(&description, of(cases.len()))["properties"]["a"].is_object());
}

#[tokio::test]
async fn thousands_of_tools_are_described_and_too_many_are_refused() {
    let app = App::start().await;
    let schema = json!({"title": "Arguments", "required": ["query"],
        "$defs": {"Item": {"properties": {"id": {"type": "integer"}}}},
        "properties": {"query": {"type": "string", "pattern": "^\\w+$"}, "order": {"enum": ["up", "down"]},
            "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}}}});
    let tool = |n| json!({"name": format!("tool_{n}"), "inputSchema": schema, "outputSchema": schema});
    let _many = listing(&app, "many", (0..5000).map(tool).collect::<Value>()).await;
    let description = describe(&app, "many").await.ok();
    assert_self_contained(&description, &description);
    assert_eq!(operation_ids(&description).into_iter().collect::<HashSet<_>>().len(), 5000);
    let last = resolved(&description, arguments(operation(&description, "many/tools/tool_4999")));
    assert_eq!(last["properties"]["items"]["items"]["$ref"], "#/components/schemas/ManyTool4999InputItem");

    let _more = listing(&app, "more", (0..5001).map(|n| json!({"name": format!("t{n}")})).collect::<Value>()).await;
    describe(&app, "many,more").await.problem(502, "result_too_large", "more than 10,000 tools");
    app.get(ROUTE).await.problem(502, "result_too_large", "`servers`");
}

#[tokio::test]
async fn schemas_that_together_grow_too_large_or_too_complex_are_refused() {
    let app = App::start().await;
    // Each use of a definition that is no object repeats it.
    let tools = |count: usize, uses: usize| {
        let properties: Value = (0..uses).map(|n| (format!("p{n}"), json!({"$ref": "#/$defs/long"}))).collect();
        let long = json!({"type": "string", "examples": ["x".repeat(200_000)]});
        let schema = json!({"properties": properties, "$defs": {"long": long}});
        (0..count).map(|n| json!({"name": format!("t{n}"), "inputSchema": schema})).collect::<Value>()
    };
    let _servers = [listing(&app, "large", tools(30, 12)).await, listing(&app, "complex", tools(30, 100)).await];
    describe(&app, "large").await.problem(502, "result_too_large", "64 MiB, above all `large__t");
    describe(&app, "complex").await.problem(502, "result_too_large", "too complex");
}
