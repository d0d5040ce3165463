//! Tool loops, on a scripted model.

mod agents;
mod app_tools;
mod attachments;
mod caching;
mod chat_completions;
mod compaction;
mod conversation_costs;
mod conversations;
mod crashes;
mod durability;
mod fallbacks;
mod functions;
mod instructions;
mod loops;
mod memory;
mod money;
mod odd_tools;
mod openai_front;
mod openai_functions;
mod openai_params;
mod outcomes;
mod plans;
mod poison;
mod provider_errors;
mod provider_settings;
pub mod providers;
mod results;
mod structured;
mod text_mode;
mod tokens;
mod tool_search;
mod waiting;

use toolway_tests::fixture::model::{Model, Say};

use crate::support::*;

/// An app with the scripted server as `s`, and this model as the provider `p`.
async fn with_model(app: App, model: &Model) -> (App, Fixture) {
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let server = app.fixture("s", json!({}), json!({})).await;
    (app, server)
}

async fn setup(turns: impl Into<Vec<Say>>) -> (App, Fixture, Model) {
    let model = Model::scripted(turns).await;
    let (app, server) = with_model(App::start().await, &model).await;
    (app, server, model)
}

/// A model turn whose calls make the scripted server return these results.
fn returning(results: &[Value]) -> Say {
    let call = |result: &Value| ("s__raw".to_owned(), json!({"result": result.to_string()}).to_string());
    Say { text: String::new(), calls: results.iter().map(call).collect() }
}

fn image(media_type: &str, data: &str) -> Value {
    json!({"content": [{"type": "image", "mimeType": media_type, "data": data}]})
}

fn request(options: Value) -> Value {
    merged(json!({"model": "p/some/model", "input": "Go."}), options)
}

async fn run(api: &Api, options: Value) -> Value {
    api.post("/v1/runs", request(options)).await.ok()
}

/// The run's stored events, once it has ended.
async fn journal(api: &Api, run: &Value) -> Vec<Event> {
    let mut events = api.stream("GET", &format!("/v1/runs/{}/events", text(&run["id"])), "").await.rest().await;
    events.retain(|event| event.id.is_some());
    assert!(events.iter().map(|event| event.id.unwrap()).eq(1..=events.len() as u64));
    events
}

fn statuses(run: &Value) -> Vec<&str> {
    run["tool_calls"].as_array().unwrap().iter().map(|call| text(&call["status"])).collect()
}

fn ending(run: &Value) -> (&str, &str) {
    (text(&run["status"]), run["stop_reason"].as_str().or(run["error"]["code"].as_str()).unwrap_or_default())
}

/// The data of the run's stored events of one kind.
async fn events_named(api: &Api, run: &Value, name: &str) -> Vec<Value> {
    journal(api, run).await.into_iter().filter(|event| event.name == name).map(|event| event.data).collect()
}

/// The run, once it has ended or needs an action.
async fn at_rest(api: &Api, run: &Value) -> Value {
    api.get(&format!("/v1/runs/{}?wait=60", text(&run["id"]))).await.ok()
}

/// A function of the caller's own.
fn lookup() -> Value {
    let schema = json!({"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]});
    json!({"name": "lookup", "description": "Finds an order.", "input_schema": schema})
}
