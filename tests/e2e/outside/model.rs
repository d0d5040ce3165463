//! A small real model on llama.cpp. It proves the wire format with a fixed prompt; the scripted one tests the logic.

use super::*;

async fn start_llama() -> Program {
    let weights = installed("model.gguf");
    let template = in_peers("model/tools.jinja");
    let llama =
        [&*installed("conda/bin/llama-server"), "--model", &weights, "--chat-template-file", path_of(&template)]
            .map(str::to_owned);
    let options = "--host 127.0.0.1 --port PORT --offline --no-ui --jinja --ctx-size 2048 --parallel 1".split(' ');
    let llama = Program::start(&llama.iter().map(String::as_str).chain(options).collect::<Vec<_>>()).await;
    until("the model is loaded", async || Api::new(&llama.url("")).get("/health").await.status == 200).await;
    llama
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model; run tests/outside.sh"]
async fn a_real_model_gives_a_structured_answer() {
    let llama = start_llama().await;
    let app = App::start().await;
    app.put("/v1/providers/local", json!({"kind": "openai_chat", "base_url": llama.url("/v1")})).await.expect(201);
    let properties = json!({"name": {"type": "string"}, "age": {"type": "integer"}});
    let request = json!({
        "model": "local/smollm2",
        "input": "The cat Tom is 7 years old. Give its name and its age.",
        "output_schema": {"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": false},
        "params": {"temperature": 0, "max_tokens": 100},
    });
    let run = app.post("/v1/runs", request).await.ok();
    assert_eq!(run["output"], json!({"name": "Tom", "age": 7}), "{run}");
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model; run tests/outside.sh"]
async fn a_real_model_calls_a_real_tool_and_answers_from_its_result() {
    let llama = start_llama().await;
    let app = App::start().await;
    app.operator()
        .add_server("math", json!({"command": node(), "args": [npm_package("server-everything"), "stdio"]}))
        .await;
    for (kind, path) in [("openai_chat", "/v1"), ("anthropic", "")] {
        app.put("/v1/providers/local", json!({"kind": kind, "base_url": llama.url(path)})).await;
        let request = json!({
            "model": "local/smollm2",
            "input": "What is the sum of 4817 and 3596?",
            "allowed_tools": ["math.get-sum"],
            "params": {"temperature": 0, "max_tokens": 100},
        });
        let events = app.stream("POST", "/v1/runs", request).await.rest().await;
        let run = &events.last().unwrap().data;
        assert_eq!(
            (&run["stop_reason"], &run["tool_calls"][0]["arguments"]),
            (&json!("answered"), &json!({"a": 4817, "b": 3596})),
            "{run}"
        );
        assert!(text(&run["output_text"]).contains("8413"), "{run}");
        assert!(names(&events).contains(&"text.delta") && run["usage"]["output_tokens"].as_u64().unwrap() > 0);
    }

    // llama.cpp cannot make a grammar of this schema, and its error names no tool.
    let schema = json!({"type": "object", "properties": {"text": {"type": "string", "pattern": r"\S"}}});
    let _server = app.fixture("s", json!({"tools": [{"name": "odd", "inputSchema": schema}]}), json!({})).await;
    app.put("/v1/providers/local", json!({"kind": "openai_chat", "base_url": llama.url("/v1")})).await.ok();
    let request = json!({"model": "local/m", "input": "Hi", "allowed_tools": ["s.odd"], "params": {"max_tokens": 1}});
    let events = app.stream("POST", "/v1/runs", request).await.rest().await;
    assert!(names(&events).contains(&"request.repaired"));
    assert_eq!(pick(&events.last().unwrap().data, "status tool_errors"), json!(["completed", []]));
}
