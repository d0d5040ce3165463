//! Lists of tools, their schemas and their names.

use toolway_tests::fixture::{http::event_stream, scripted::notification};

use crate::support::*;

fn tool(name: &str, schema: Value) -> Value {
    json!({"name": name, "inputSchema": schema})
}

async fn has(api: &Api, server: &str, tool: &str) -> bool {
    api.column(&format!("/v1/servers/{server}/tools"), "name").await.contains(&tool.into())
}

#[tokio::test]
async fn all_pages_are_fetched_and_endless_ones_are_an_error() {
    let app = App::start().await;
    let paged = app.fixture("paged", json!({"page_size": 5}), json!({})).await;
    let all = app.column("/v1/servers/paged/tools", "name").await;
    assert_eq!((all.len(), paged.seen("tools/list").len()), (13, 3));
    let first = app.get("/v1/tools?limit=10").await.ok();
    assert_eq!(
        app.column(&format!("/v1/tools?limit=10&cursor={}", text(&first["next_cursor"])), "name").await,
        all[10..]
    );
    assert_eq!(paged.seen("tools/list").len(), 3);

    let _endless = app
        .fixture("endless", json!({"results": {"tools/list": {"tools": [], "nextCursor": "again"}}}), json!({}))
        .await;
    app.get("/v1/servers/endless/tools").await.problem(502, "upstream_error", "repeats a cursor");
}

#[tokio::test]
async fn a_new_tool_is_found_by_notice_by_expiry_or_by_being_called() {
    let app = App::start().await;
    let other = app.another_node().await;
    let nodes = [app.api.clone(), app.at(&other.url)];
    for (name, revision, ttl_ms) in
        [("legacy", "2025-11-25", 3_600_000), ("modern", MODERN, 3_600_000), ("quiet", MODERN, 200)]
    {
        let server = app.fixture(name, json!({"revision": revision, "ttl_ms": ttl_ms}), json!({})).await;
        for node in &nodes {
            until("the node has the server", async || {
                node.get(&format!("/v1/servers/{name}/tools")).await.status == 200
            })
            .await;
        }
        server.script.lock().unwrap().tools.push(tool("new", json!({})));
        if name != "quiet" {
            assert!(!has(&app, name, "new").await);
        }
        for node in &nodes {
            until("the tool is listed", async || {
                // A node may begin to listen only after its first listing, so the notice is repeated.
                if name != "quiet" {
                    let _ = server.shared.send(notification("notifications/tools/list_changed", &json!({})));
                }
                has(node, name, "new").await
            })
            .await;
        }
        server.script.lock().unwrap().tools.push(tool("newer", json!({})));
        app.call(&format!("{name}.newer"), "").await.ok();
    }
}

#[tokio::test]
async fn a_server_without_tools_has_an_empty_list() {
    let app = App::start().await;
    let hello = json!({"protocolVersion": "2024-11-05", "capabilities": {"resources": {}}});
    let resources = json!({"resources": [{"uri": "a://b", "name": "b"}]});
    let server =
        app.fixture("s", json!({"results": {"initialize": hello, "resources/list": resources}}), json!({})).await;
    for empty in ["tools", "prompts", "resource-templates"] {
        assert_eq!(app.get(&format!("/v1/servers/s/{empty}")).await.ok()["data"], json!([]));
    }
    assert_eq!(
        app.get("/v1/resources").await.ok()["data"],
        json!([{"server": "s", "uri": "a://b", "definition": resources["resources"][0]}])
    );
    assert!(server.seen("tools/list").is_empty());
}

#[tokio::test]
async fn servers_that_refuse_or_never_answer_cost_only_their_own_tools() {
    let app = App::start().await;
    let (_port, closed) = refusing_port();
    app.add_server("healthy", json!({"builtin": "demo"})).await;
    app.add_server("refusing", json!({"url": format!("http://{closed}/mcp")})).await;
    let silent = app.fixture("silent", json!({}), json!({"timeout_seconds": 3600})).await;
    silent.intercept(|_| Some(event_stream(futures_util::stream::pending())));
    let listed = app.get("/v1/tools").await.ok();
    let errors: Vec<_> =
        listed["errors"].as_array().unwrap().iter().map(|it| (text(&it["server"]), text(&it["code"]))).collect();
    assert_eq!(
        (listed["data"].as_array().unwrap().len(), errors),
        (2, vec![("refusing", "upstream_unavailable"), ("silent", "timeout")])
    );
}

#[tokio::test]
async fn a_wrong_enum_is_named_together_with_the_way_around_it() {
    let app = App::start().await;
    let schema =
        json!({"properties": {"operation": {"enum": ["add", "substract", "multiply", "devide"]}}, "required": ["x"]});
    let server = app.fixture("s", json!({"tools": [tool("calculate", schema)]}), json!({})).await;
    let refused = app.call("s.calculate", json!({"operation": "divide"})).await.problem(
        422,
        "invalid_arguments",
        "`validate_arguments`",
    );
    let errors = refused["errors"].as_array().unwrap();
    let wrong = errors.iter().find(|error| error["pointer"] == "/operation").unwrap();
    assert_eq!(wrong["detail"], r#"value is not one of ["add","substract","multiply","devide"]"#);
    assert_eq!((errors.len(), &refused["dispatched"], server.seen("tools/call").len()), (2, &json!(false), 0));
    app.patch("/v1/servers/s", json!({"validate_arguments": false})).await.ok();
    app.call("s.calculate", json!({"operation": "divide"})).await.ok();
}

#[tokio::test]
async fn odd_schemas_validate_where_they_can_and_never_block_their_tool() {
    let app = App::start().await;
    let canary = Fixture::start(json!({})).await;
    let item = |kind| json!({"properties": {"a": {"$ref": "#/$defs/Item"}}, "$defs": {"Item": {"type": kind}}});
    let tree =
        json!({"$ref": "#/$defs/n", "$defs": {"n": {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}}}});
    let draft7 = json!({"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"a": {"items": [{"type": "string"}], "format": "email"}}});
    let cases = [
        (
            "sibling",
            json!({"properties": {"b": {"type": "integer"}, "a": {"$ref": "#/properties/b"}}}),
            json!(1),
            Some(json!("x")),
        ),
        ("recursive", tree, json!({"a": {}}), Some(json!({"a": 1}))),
        (
            "nullable",
            json!({"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}),
            Value::Null,
            Some(json!(1)),
        ),
        ("text_item", item("string"), json!("x"), Some(json!(1))),
        ("number_item", item("number"), json!(1), Some(json!("x"))),
        ("draft7", draft7, json!("no address"), Some(json!([1]))),
        ("remote", json!({"properties": {"a": {"$ref": canary.url()}}}), json!(1), None),
        ("broken", json!({"type": 5, "properties": {"a": {"pattern": "("}}}), json!(1), None),
        ("none", Value::Null, json!(1), None),
    ];
    let tools: Vec<_> = cases
        .iter()
        .map(|(name, schema, ..)| tool(name, schema.clone()))
        .chain([json!({"no": "name"}), json!(7)])
        .collect();
    let _server = app.fixture("s", json!({"tools": tools}), json!({})).await;
    for (name, schema, good, bad) in cases {
        assert_eq!(app.get(&format!("/v1/servers/s/tools/{name}")).await.ok()["definition"]["inputSchema"], schema);
        app.call(&format!("s.{name}"), json!({"a": good})).await.ok();
        if let Some(bad) = bad {
            app.call(&format!("s.{name}"), json!({"a": bad})).await.problem(422, "invalid_arguments", "/a");
        }
    }
    assert!(canary.seen("GET").is_empty());
}

#[tokio::test]
async fn aliases_are_safe_unique_and_unchanged_by_other_servers() {
    let app = App::start().await;
    let long = "x".repeat(40);
    let script =
        json!({"results": {"tools/list": {"tools": ([&long, "a.b", "a_b", "a/b"].map(|name| tool(name, json!({}))))}}});
    let _first = app.fixture(&long, script.clone(), json!({})).await;
    let before = app.column("/v1/tools", "alias").await;
    let _second = app.fixture(&format!("{long}y"), script, json!({})).await;
    let after = app.column("/v1/tools", "alias").await;
    assert_eq!((&after[..4], after.iter().map(text).collect::<std::collections::HashSet<_>>().len()), (&before[..], 8));
    assert!(
        after
            .iter()
            .map(text)
            .all(|it| it.len() <= 64 && it.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it)))
    );
    assert_eq!(before[2], format!("{long}__a_b"));
    app.call(&format!("{long}.a%2Fb"), "").await.ok();
}

#[tokio::test]
async fn a_search_ranks_by_relevance() {
    let app = App::start().await;
    let described = [
        ("createIssue", "Open a new issue in a repository."),
        ("list_issues", "List the issues of a repository."),
        ("read_file", "Read the contents of a file from disk."),
        ("get_weather", "Forecast for a city."),
    ];
    let tools = described.map(|(name, description)| json!({"name": name, "description": description}));
    let _server = app.fixture("s", json!({"results": {"tools/list": {"tools": tools}}}), json!({})).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    assert_eq!(app.column("/v1/tools?q=create+issues", "name").await, ["createIssue", "list_issues"]);
    assert_eq!(app.column("/v1/tools?q=Reading%20files&limit=1", "name").await, ["read_file"]);
    assert_eq!(app.column("/v1/tools?q=now", "name").await, ["now"]);
    assert_eq!(app.column("/v1/servers/s/tools?q=zebra", "name").await, [""; 0]);
}

#[tokio::test]
async fn a_list_that_fails_leaves_the_last_one_in_use_and_a_slow_one_gets_there() {
    let app = App::start().await;
    let server = app.fixture("s", json!({"list_delay_ms": 6000}), json!({})).await;
    assert_eq!(app.get("/v1/tools").await.ok()["errors"][0]["code"], "timeout");
    until("it is listed", async || !app.column("/v1/tools", "name").await.is_empty()).await;
    assert_eq!(server.seen("tools/list").len(), 1);
    server.intercept(|seen| {
        (seen.method() == "tools/list").then(|| toolway_tests::fixture::http::refusal(500, -32603, "down"))
    });
    app.call("s.mistyped", "").await.problem(502, "upstream_error", "down");
    app.call("s.count", "").await.ok();
}

#[tokio::test]
async fn an_empty_cursor_that_means_the_end_repeats_nothing() {
    let app = App::start().await;
    for (name, revision) in [("legacy", "2025-11-25"), ("modern", MODERN)] {
        let page = json!({"resources": [{"uri": "a://b"}], "nextCursor": ""});
        let _server =
            app.fixture(name, json!({"revision": revision, "results": {"resources/list": page}}), json!({})).await;
        assert_eq!(app.column(&format!("/v1/servers/{name}/resources"), "uri").await, ["a://b"]);
    }
}
