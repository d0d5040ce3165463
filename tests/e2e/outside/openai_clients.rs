//! Unchanged OpenAI clients, which complete loops with one function of their own and one MCP tool.

use toolway_tests::fixture::model::{KINDS, Model, Say, call, say};

use super::*;

/// Runs `client` against each kind of provider. It has to complete `loops` loops.
async fn completes(loops: usize, client: impl AsyncFn(&[&str])) {
    let app = App::start().await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    let calls = [("lookup", r#"{"order": 7}"#), ("demo__calculate", r#"{"operation": "multiply", "x": 6, "y": 7}"#)];
    let turns = [Say { text: "Let me see.".into(), ..call(&calls) }, say(r#"{"state": "shipped", "total": 42}"#)];

    for kind in KINDS {
        let model = Model::scripted(turns.clone()).await;
        app.put("/v1/providers/p", model.provider_of(kind)).await;
        client(&[&app.node.url, app.token()]).await;

        let requests = model.requests();
        assert_eq!(requests.len(), 2 * loops, "{kind}");
        for second in requests.iter().skip(1).step_by(2).map(Value::to_string) {
            assert!(second.contains("shipped") && second.contains(r#""42""#), "{kind}: {second}");
        }
    }
}

#[tokio::test]
#[ignore = "needs the vendors' SDKs; run tests/outside.sh"]
async fn the_openai_package_and_the_agents_sdk_complete_their_loops() {
    completes(10, async |arguments| python("openai_loops.py", arguments).await).await;
}

#[tokio::test]
#[ignore = "needs the AI SDK; run tests/outside.sh"]
async fn the_ai_sdk_completes_its_loops() {
    let script = installed("node/ai_sdk.js");
    completes(4, async |arguments| checks(Command::new(node()).arg(&script).args(arguments)).await).await;
}
