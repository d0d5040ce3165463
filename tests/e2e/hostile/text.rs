//! Control characters, quotes and odd Unicode stay text, wherever they are put.

use toolway_tests::fixture::model::{Model, call, say};

use super::*;
use crate::{
    contract::assert_described,
    operations::{Furnished, Peers, Reach, expectation, operations, try_as},
};

/// Text that, if it were not escaped, would break out of a header, an event, a log line, an SQL string, a shell word
/// and an HTML attribute.
const BREAKING: &str =
    "a\r\nInjected: 1\r\n\r\nevent: injected\ndata: {}\n\n'; DROP TABLE keys; --\"$(true)><script>%s\\";
/// A right-to-left override, line and paragraph separators, a joined emoji, a lone accent and a noncharacter.
const ODD: &str = "\u{202e}é\u{2028}\u{2029}👩‍🔬\u{301}\u{feff}\u{ffff}'\"<b>%00İ";

fn texts() -> [String; 3] {
    [BREAKING.into(), ODD.into(), "a\0b".into()]
}

fn encoded(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// The names of the members that a schema allows, through its references.
fn members<'a>(description: &'a Value, schema: &'a Value) -> Vec<&'a str> {
    let target = schema["$ref"].as_str().and_then(|to| description.pointer(&to[1..]));
    let parts = ["allOf", "oneOf"].into_iter().filter_map(|it| schema[it].as_array()).flatten().chain(target);
    let own = schema["properties"].as_object().into_iter().flat_map(|it| it.keys().map(String::as_str));
    own.chain(parts.flat_map(|part| members(description, part))).collect()
}

/// Bodies with a text in one member: as its value, in a list, and as a key.
fn bodies(usual: &Value, member: &str) -> Vec<String> {
    let with = |value| merged(usual.clone(), json!({member: value})).to_string();
    let forms = texts().into_iter().flat_map(|text| [json!(text), json!([text]), json!({&text: text})]);
    forms.map(with).chain([with(json!("half")).replace(r#""half""#, r#""\ud83d""#)]).collect()
}

#[tokio::test]
async fn no_text_in_any_parameter_header_or_member_breaks_an_operation() {
    let app = App::start().await;
    let peers = Peers::start().await;
    let description = app.get("/openapi.json").await.ok();
    let mut requests = 0;
    let mut furnished = Furnished::default();
    // The stream of events never ends, and reading a moment of each would take minutes.
    for (method, route, operation) in operations(&description).filter(|(_, route, _)| *route != "/v1/events") {
        let fill = furnished.for_method(&method, &app, &peers).await;
        let (reach, _, query, usual) = expectation(text(&operation["operationId"]));
        let api = if reach == Reach::Operator { app.node.operator() } else { app.api.clone() };
        let path = fill(route) + query;
        let usual = serde_json::from_str::<Value>(&fill(&usual.to_string())).unwrap();
        let mut attempts = Vec::new();
        for parameter in operation["parameters"].as_array().into_iter().flatten() {
            let name = text(&parameter["name"]);
            let texts = texts().map(|text| encoded(&text)).into_iter().chain(["%FF%C0".into()]);
            let paths: Vec<_> = match text(&parameter["in"]) {
                "path" => texts.map(|it| fill(&route.replace(&format!("{{{name}}}"), &it)) + query).collect(),
                "query" => texts.map(|it| format!("{}?{name}={it}", fill(route))).collect(),
                _ => Vec::new(),
            };
            attempts.extend(paths.into_iter().map(|path| (api.clone(), path, usual.to_string())));
        }
        for member in members(&description, &operation["requestBody"]["content"]["application/json"]["schema"]) {
            attempts.extend(bodies(&usual, member).into_iter().map(|body| (api.clone(), path.clone(), body)));
        }
        for header in
            ["Toolway-Tenant", "Toolway-User", "Toolway-Session", "Idempotency-Key", "Last-Event-ID", "Origin"]
        {
            attempts.push((api.with(header, ODD), path.clone(), usual.to_string()));
        }
        let mut statuses = std::collections::HashSet::new();
        for (api, path, body) in attempts {
            let reply = try_as(&api, &method, &path, &body, "").await;
            assert!(reply.status != 500 && reply.header("injected").is_none(), "{method} {path} {body}");
            let is_page = reply.header("content-type").is_some_and(|it| it.contains("html"));
            assert!(!is_page || !reply.text().contains("<script>"), "{method} {path} {body}");
            if statuses.insert(reply.status) {
                assert_described(&description, operation, &reply).await;
            }
            requests += 1;
        }
    }
    println!("{requests} requests");
    assert!(requests > 1000);
    let refusals = peers.model.refusals();
    assert!(refusals.iter().all(|refusal| refusal.starts_with("Unknown parameter")), "{refusals:?}");
    for line in non_empty(app.node.log().split_inclusive('\n').filter(|line| line.ends_with('\n'))) {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"] != "ERROR"), "{line}");
    }
}

#[tokio::test]
async fn a_text_comes_back_as_it_was_from_a_server_a_model_a_stream_and_the_database() {
    let app = App::start().await;
    let receiver = app.webhook().await;
    let user = app.user(ODD).with("Toolway-Session", ODD);
    for (number, odd) in texts().iter().enumerate() {
        let arguments = json!({odd: odd});
        let metadata = json!({odd: odd});
        // A tool with NUL in its name is left out.
        let tool = odd.replace('\0', "");
        let tools = json!([{"name": tool, "description": odd, "inputSchema": {"type": "object"}}]);
        let mut servers = Vec::new();
        for revision in [LEGACY, MODERN] {
            let script = json!({"revision": revision, "tools": tools});
            let server = Fixture::start(script.clone()).await;
            for (transport, settings) in [("http", json!({"url": server.url()})), ("stdio", stdio::command(script))] {
                let name = format!("{transport}{number}-{revision}");
                app.operator().add_server(&name, settings).await;
                let path = format!("/v1/servers/{name}/tools/{}", encoded(&tool));
                assert_eq!(user.get(&path).await.ok()["definition"]["description"], *odd);
                assert_eq!(user.post(&path, &arguments).await.ok()["structuredContent"], arguments);
                let events = user.stream("POST", &path, &arguments).await.rest().await;
                assert!(!names(&events).contains(&"injected"));
                assert_eq!(events.last().unwrap().data["structuredContent"], arguments, "{events:?}");
            }
            assert!(non_empty(server.seen("tools/call")).all(|seen| !seen.headers.contains_key("injected")));
            servers.push(server);
        }

        let server = format!("http{number}-{MODERN}");
        let tools = user.get(&format!("/v1/servers/{server}/tools")).await.ok();
        let alias = &tools["data"].as_array().unwrap().iter().find(|it| it["name"] == tool).unwrap()["alias"];
        let model = Model::scripted([call(&[(text(alias), &arguments.to_string())]), say(odd)]).await;
        app.put("/v1/providers/p", model.provider()).await;
        let request =
            json!({"model": "p/m", "input": odd, "instructions": odd, "metadata": metadata, "servers": [server]});
        let events = user.stream("POST", "/v1/runs", request).await.rest().await;
        let run = user.get(&format!("/v1/runs/{}", text(&events.last().unwrap().data["id"]))).await.ok();
        assert_eq!(pick(&run, "output_text user"), json!([odd, ODD]), "{run}");
        assert_eq!(pick(&run["request"], "input metadata"), json!([odd, metadata]), "{run}");
        assert_eq!(run["tool_calls"][0]["result"]["structuredContent"], arguments, "{run}");
        assert_eq!(model.requests()[0]["messages"][1]["content"], *odd);
    }
    app.all_delivered().await;
    assert_eq!(receiver.of_type("run.completed").len(), 3);
    until("every call is in the log", async || user.column("/v1/calls?limit=100", "id").await.len() == 27).await;
    assert_eq!(app.node.metric("toolway_call_log_dropped_total").await, Some(0.0));
}
