//! One set of tests for a server on each SDK. The Rust one is here; `outside` has the others.

use toolway_tests::fixture::{real, sibling};

use crate::support::*;

/// Registers a server with `settings`, expects this transport and revision to be settled on, and uses all of it.
pub async fn exercise(app: &App, settings: Value, transport: &str, revision: &str) {
    app.operator().put("/v1/servers/s", &settings).await;
    let report = app.post("/v1/servers/s/check", "").await.ok();
    assert_eq!(
        [&report["ok"], &report["transport"], &report["protocol_version"]],
        [&json!(true), &json!(transport), &json!(revision)],
        "{report}"
    );

    let tools = app.column("/v1/servers/s/tools", "name").await;
    assert!(["add", "echo", "fail", "steps"].iter().all(|tool| tools.contains(&json!(tool))), "{tools:?}");
    let sums = join_all((0..20).map(async |n| app.call("s.add", json!({"a": n, "b": 0.5})).await.said())).await;
    assert_eq!(sums, (0..20).map(|n| format!("{n}.5")).collect::<Vec<_>>());
    app.call("s.add", json!({"a": "one"})).await.problem(422, "invalid_arguments", "/a");
    for text in ["line\nbreak \u{2028} \"é😀\" \0".to_owned(), "long ".repeat(200_000)] {
        assert!(app.call("s.echo", json!({"text": text})).await.said() == text);
    }
    assert_eq!(app.call("s.fail", "").await.ok()["isError"], true);
    let events = app.stream_call("s.steps", "").await.rest().await;
    assert_eq!(names(&events), ["progress", "progress", "progress", "result"], "{settings}");

    assert_eq!(app.column("/v1/servers/s/resources", "uri").await, ["note://pixel"]);
    assert_eq!(app.column("/v1/servers/s/resource-templates", "uri").await, ["greeting://{name}"]);
    assert_eq!(
        app.get("/v1/servers/s/resources/read?uri=greeting://ada").await.ok()["contents"][0]["text"],
        "Hello, ada!"
    );
    let pixel = app.get("/v1/servers/s/resources/content?uri=note://pixel").await;
    assert_eq!((&pixel.bytes[..], pixel.header("content-type")), (&[0, 1, 254, 255][..], Some("image/png")));
    app.get("/v1/servers/s/resources/read?uri=note://none").await.problem(404, "not_found", "");

    assert_eq!(app.column("/v1/servers/s/prompts", "name").await, ["review"]);
    assert_eq!(
        app.post("/v1/servers/s/prompts/review", json!({"code": "this"})).await.ok()["messages"][0]["content"]["text"],
        "Review this"
    );
    app.post("/v1/servers/s/prompts/none", "").await.problem(404, "not_found", "prompt");

    app.delete("/v1/sessions").await.expect(204);
    assert_eq!(app.call("s.add", json!({"a": 1, "b": 1.5})).await.said(), "2.5");
}

/// The newest revision is found, and each older one can be asked for.
pub async fn exercise_both_eras(app: &App, settings: Value, transport: &str) {
    exercise(app, settings.clone(), transport, MODERN).await;
    for revision in ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"] {
        exercise(app, merged(settings.clone(), json!({"protocol_version": revision})), transport, revision).await;
    }
}

#[tokio::test]
async fn rmcp() {
    let app = App::start().await;
    let server = real::serve_http().await;
    exercise_both_eras(&app, json!({"url": server.url("/mcp")}), "streamable_http").await;
    exercise_both_eras(&app, json!({"command": sibling("fixture"), "args": ["real"]}), "stdio").await;
}
