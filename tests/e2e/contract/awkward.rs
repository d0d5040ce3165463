//! A server whose tools have the schemas and names that trip generators. Each tool answers with its arguments.
//!
//! A case of `awkward.json` has a tool's `name`, and a `schema` for its input and, unless `output` is false, its
//! output. Its arguments are `good`, `mistyped` so that a type refuses them, or `refused` only by a validator. `CANARY`
//! stands for a server that nothing may ask.

use std::fmt::Display;

use axum::response::IntoResponse;
use toolway_mcp::RawJson;

use crate::support::*;

pub struct Awkward {
    /// Each case without its schema, and with the `path` and `operation_id` that the description gives it.
    pub cases: Vec<Value>,
    pub server: Fixture,
    canary: Fixture,
}

/// Registers a server that lists exactly this text as its tools.
pub async fn listing(app: &App, name: &str, tools: impl Display) -> Fixture {
    let server = app.fixture(name, json!({}), json!({})).await;
    let tools = tools.to_string();
    server.intercept(move |seen| {
        let reply = || format!(r#"{{"jsonrpc": "2.0", "id": {}, "result": {{"tools": {tools}}}}}"#, seen.json["id"]);
        (seen.method() == "tools/list").then(|| ([("content-type", "application/json")], reply()).into_response())
    });
    server
}

impl Awkward {
    /// Starts the server, and registers it as `odd`.
    pub async fn start(app: &App) -> Self {
        let canary = Fixture::start(json!({})).await;
        let cases = RawJson::parse(include_str!("awkward.json").replace("CANARY", &canary.served.url(""))).unwrap();
        let tool = |case: RawJson| {
            let output = case.get("schema").filter(|_| case.get("output").is_none());
            let members = [("name", case.get("name")), ("inputSchema", case.get("schema")), ("outputSchema", output)];
            members.into_iter().filter_map(|(key, value)| Some((key, value?))).collect::<RawJson>()
        };
        let server = listing(app, "odd", RawJson::of(&cases.items().into_iter().map(tool).collect::<Vec<_>>())).await;

        let description = app.get("/v1/tools/openapi.json?servers=odd").await.ok();
        let paths = description["paths"].as_object().unwrap();
        assert_eq!(paths.len(), cases.items().len());
        let placed = |(case, (path, item)): (RawJson, (&String, &Value))| {
            let values = |key| case.field(key).unwrap_or(json!([]));
            json!({"name": values("name"), "path": path, "operation_id": item["post"]["operationId"],
                "good": values("good"), "mistyped": values("mistyped"), "refused": values("refused")})
        };
        Self { cases: cases.items().into_iter().zip(paths).map(placed).collect(), server, canary }
    }

    /// Checks that each tool, and no other, was called once with each of its good arguments, and that no reference was
    /// followed.
    pub fn assert_each_was_called(&self) {
        let expected = self.cases.iter().flat_map(|case| {
            case["good"].as_array().unwrap().iter().map(|good| json!({"name": case["name"], "arguments": good}))
        });
        let calls = self.server.seen("tools/call");
        assert_eq!(
            calls.iter().map(|seen| pick(&seen.json["params"], "name arguments")).collect::<Vec<_>>(),
            expected.map(|call| pick(&call, "name arguments")).collect::<Vec<_>>()
        );
        assert!(self.canary.seen("GET").is_empty());
    }
}
