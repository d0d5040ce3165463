//! Conversations that outgrow their model's context.

use std::sync::Mutex;

use axum::{http::StatusCode, response::IntoResponse};
use toolway_tests::fixture::model::{KINDS, call, definitions, require, say};

use super::*;

const RESULT: &str = r#"{"bytes": 8000}"#;
/// About ten of those results.
const CONTEXT_BYTES: usize = 90_000;

fn is_summary(request: &Value) -> bool {
    request.to_string().contains("Summarize the conversation")
}

fn last_item(request: &Value) -> &Value {
    request.get("input").unwrap_or(&request["messages"]).as_array().unwrap().last().unwrap()
}

/// A model with a small context, which calls a tool with a long result for each message, and then answers.
async fn small_model() -> Model {
    let model = Model::start(|request, earlier| {
        let mut data = match last_item(request).to_string() {
            _ if is_summary(request) => say("The password is swordfish."),
            last if last.contains("Look.") => call(&[("s__big", RESULT)]),
            _ => say("Seen."),
        }
        .data(request);
        // The stand-in numbers its calls by turn, which compaction would make it repeat.
        data.iter_mut().for_each(|event| *event = event.replace("\"toolu_", &format!("\"toolu_{earlier}_")));
        toolway_tests::fixture::model::events(data)
    })
    .await;
    model.enforce(|request| require(request.to_string().len() <= CONTEXT_BYTES, "prompt is too long"));
    model
}

/// Has a conversation of these messages, and returns its last run and the methods of its compactions.
async fn converse(app: &App, inputs: impl IntoIterator<Item = String>) -> (Value, Vec<String>) {
    let (mut last, mut methods) = (Value::Null, Vec::new());
    for input in inputs {
        last =
            run(app, json!({"conversation": last["conversation"], "input": input, "allowed_tools": ["s.big"]})).await;
        assert_eq!(ending(&last), ("completed", "answered"), "{}", last["error"]);
        let events = events_named(app, &last, "context.compacted").await;
        methods.extend(events.iter().map(|event| text(&event["method"]).to_owned()));
    }
    (last, methods)
}

#[tokio::test]
async fn old_results_are_cleared_in_bulk_without_knowing_the_models_size() {
    for kind in KINDS {
        let model = small_model().await;
        let (app, server) = with_model(App::start().await, &model).await;
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let (_, methods) = converse(&app, vec!["Look.".to_owned(); 22]).await;

        assert!((2..=3).contains(&methods.len()) && methods.iter().all(|it| it == "cleared"), "{kind}: {methods:?}");
        assert_eq!(model.refusals(), vec!["prompt is too long"; methods.len()], "{kind}");
        assert_eq!((model.results().len(), server.seen("tools/call").len()), (22, 22));
    }
}

#[tokio::test]
async fn a_known_size_is_never_exceeded_and_the_calls_stay_whole() {
    let model = small_model().await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let facts = json!({"models": {"some/*": {"context_tokens": CONTEXT_BYTES / 4}}});
    app.put("/v1/providers/p", merged(model.provider(), facts)).await.ok();
    let (last, methods) = converse(&app, vec!["Look.".to_owned(); 12]).await;

    assert_eq!(methods, ["cleared"]);
    let runs = app.get(&format!("/v1/runs?conversation={}", text(&last["conversation"]))).await.ok();
    assert!(runs["data"][11]["tool_calls"][0]["result"].to_string().len() >= 8000);
}

#[tokio::test]
async fn long_messages_are_summarized_and_the_summary_is_paid_for() {
    let model = small_model().await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let inputs = (0..12).map(|number| format!("Message {number}: {}", "word ".repeat(2000)));
    let (_, methods) = converse(&app, inputs).await;

    assert_eq!((methods, model.refusals().len()), (vec!["summarized".to_owned()], 1));
    let summarized = model.requests().into_iter().find(is_summary).unwrap().to_string();
    let latest = model.requests().pop().unwrap().to_string();
    assert!(summarized.contains("Message 0:") && !latest.contains("Message 0:"));
    assert!(latest.contains("swordfish") && latest.contains("Message 11:"));
    assert_eq!(app.get("/v1/usage?group_by=").await.ok()["data"][0]["total_tokens"], 13 * 15);
}

#[tokio::test]
async fn an_input_of_many_contexts_is_summarized_piece_by_piece() {
    let model = small_model().await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let message = |number: usize| json!({"role": if number.is_multiple_of(2) { "user" } else { "assistant" }, "content": "word ".repeat(1000)});
    let run = run(&app, json!({"input": (0..101).map(message).collect::<Value>()})).await;

    assert_eq!((ending(&run), text(&run["output_text"])), (("completed", "answered"), "Seen."));
    assert!(model.refusals().len() < 30);
}

#[tokio::test]
async fn a_filter_that_refuses_the_summary_does_not_end_the_conversation() {
    let model = small_model().await;
    model.enforce(|request| {
        require(!is_summary(request), "flagged by the content_filter")?;
        require(request.to_string().len() <= CONTEXT_BYTES, "prompt is too long")
    });
    let (app, _server) = with_model(App::start().await, &model).await;
    let (_, methods) = converse(&app, vec!["word ".repeat(2000); 10]).await;
    assert_eq!((methods, model.refusals().is_empty()), (vec!["summarized".to_owned()], false));
}

#[tokio::test]
async fn without_compaction_a_full_context_fails_the_run() {
    let model = small_model().await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let input = json!([{"role": "user", "content": "word ".repeat(20_000)}, {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "So?"}]);
    let run = run(&app, json!({"input": input, "compaction": false})).await;
    assert_eq!((ending(&run), model.refusals().len(), model.request_count()), (("failed", "upstream_error"), 1, 0));
}

/// The arguments with which the note or the page at the end of `text` says to read on.
fn next_page(text: &str, id: &mut String) -> Option<String> {
    if let Some((_, arguments)) = text.rsplit_once("read_stored_result with ") {
        let arguments = arguments.trim_end_matches(".]");
        *id = serde_json::from_str::<Value>(arguments).unwrap()["id"].as_str().unwrap().to_owned();
        return Some(arguments.to_owned());
    }
    let offset = text.rsplit_once("has the offset ")?.1.trim_end_matches(".]");
    Some(format!(r#"{{"id": "{id}", "offset": {offset}}}"#))
}

#[tokio::test]
async fn a_model_reads_a_cut_result_to_its_end_in_pages() {
    let (model, whole) = read_in_pages(json!({})).await;
    let pages: String = model.results().iter().map(|page| page.rsplit_once('\n').unwrap().0).collect();
    assert!(pages == whole, "{} bytes in place of {}", pages.len(), whole.len());
    assert_eq!([0, 1].map(|at| definitions(&model.requests()[at]).len()), [1, 2]);
}

#[tokio::test]
async fn a_page_that_is_cut_in_turn_leads_on_through_the_whole_result() {
    let (model, whole) = read_in_pages(json!({"*": {"context_tokens": 4096}})).await;
    let requests = model.requests();
    let latest_results = requests.iter().map(last_item).filter(|item| item["role"] == "tool");
    let pages: String = latest_results.map(|result| text(&result["content"]).rsplit_once('\n').unwrap().0).collect();
    assert!(pages == whole, "{} bytes in place of {}", pages.len(), whole.len());
}

/// Has a model follow every note through one long result. Returns the model and that result.
async fn read_in_pages(facts: Value) -> (Model, String) {
    let whole: String = (0..12_000).map(|number| format!("é{number:06} ")).collect();
    let first = returning(&[json!({"content": [{"type": "text", "text": whole}]})]);
    let id = Mutex::new(String::new());
    let model = Model::start(move |request, earlier| {
        if is_summary(request) {
            return say("It reads.").response(request);
        }
        let last = last_item(request)["content"].as_str().unwrap();
        let next = next_page(last, &mut id.lock().unwrap());
        match next {
            _ if earlier == 0 => first.clone(),
            Some(arguments) => call(&[("read_stored_result", &arguments)]),
            None => say("Read."),
        }
        .response(request)
    });
    let model = model.await;
    let (app, server) = with_model(App::start().await, &model).await;
    app.put("/v1/providers/p", merged(model.provider(), json!({"models": facts}))).await.ok();
    let run = run(&app, json!({"allowed_tools": ["s.raw"], "max_rounds": 100})).await;
    assert_eq!((ending(&run), server.seen("tools/call").len()), (("completed", "answered"), 1));
    (model, whole)
}

#[tokio::test]
async fn a_model_cannot_read_another_conversations_result() {
    let (app, _server, _model) = setup([call(&[("s__big", r#"{"bytes": 70000}"#)]), say("Done.")]).await;
    let other = run(&app, json!({})).await;
    let ids = [text(&other["tool_calls"][0]["id"]).to_owned(), format!("{}.0", text(&other["id"]))];
    let reads = ids.map(|id| ("read_stored_result".to_owned(), json!({"id": id}).to_string()));
    let turns =
        [call(&[("s__big", r#"{"bytes": 70000}"#)]), Say { text: String::new(), calls: reads.into() }, say("Oh.")];
    let model = Model::scripted(turns).await;
    app.put("/v1/providers/p", model.provider()).await.ok();

    assert_eq!(statuses(&run(&app, json!({})).await), ["succeeded", "failed", "failed"]);
    assert!(model.results()[1..].iter().all(|result| result.contains("there is no result")));
}

#[tokio::test]
async fn a_request_that_is_too_large_in_bytes_is_compacted_too() {
    let model = Model::start(|request, _| {
        if request.to_string().len() > CONTEXT_BYTES {
            return (StatusCode::PAYLOAD_TOO_LARGE, "length limit exceeded").into_response();
        }
        say("Seen.").response(request)
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let (_, methods) = converse(&app, vec!["x".repeat(CONTEXT_BYTES / 4); 10]).await;
    assert!(!methods.is_empty());
}
