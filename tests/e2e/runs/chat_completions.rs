//! The quirks of servers that speak Chat Completions.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use toolway_tests::fixture::model::{self, delta, events, say, turn_of};

use super::*;

/// Runs a model that streams `deltas` as its first turn. Returns the run, and that turn as it was sent back to the
/// model.
async fn first_turn(app: &App, deltas: Vec<Value>) -> (Value, Value) {
    let model = Model::start(move |request, _| match turn_of(request) {
        0 => events(deltas.iter().cloned().map(delta).chain(model::ending("stop"))),
        _ => say("Done.").response(request),
    })
    .await;
    app.put("/v1/providers/p", model.provider()).await;
    let run = run(app, json!({})).await;
    assert_eq!(ending(&run), ("completed", "answered"), "{run}");
    (run, model.requests().remove(1)["messages"][1].take())
}

fn piece(index: Option<u32>, id: Option<&str>, name: Option<&str>, arguments: Value) -> Value {
    json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})
}

#[tokio::test]
async fn calls_are_put_together_however_their_pieces_are_numbered() {
    let (app, _server, _model) = setup([say("")]).await;
    let echo = Some("s__echo");
    let open = json!(r#"{"n":"#);
    let close = |n| json!(format!("{n}}}"));
    for deltas in [
        [None, Some(0)]
            .map(|at| {
                vec![
                    piece(at, Some("a"), echo, open.clone()),
                    piece(at, None, None, close(1)),
                    piece(at, Some("b"), echo, open.clone()),
                    piece(at, Some(""), None, close(2)),
                ]
            })
            .to_vec(),
        vec![vec![
            piece(Some(0), Some("a"), echo, open.clone()),
            piece(Some(1), Some("b"), echo, open.clone()),
            piece(Some(0), Some("a"), echo, close(1)),
            piece(Some(1), None, None, close(2)),
        ]],
        vec![vec![
            piece(Some(0), Some("a"), echo, json!("")),
            piece(Some(0), Some("x"), None, open.clone()),
            piece(Some(0), Some("y"), echo, close(1)),
            piece(Some(1), Some("b"), echo, json!({"n": 2})),
            piece(Some(2), Some("b"), echo, json!({"n": 2})),
        ]],
        [None, Some(""), Some("same")]
            .map(|id| vec![piece(Some(0), id, echo, json!({"n": 1})), piece(Some(0), id, echo, json!(r#"{"n":2}"#))])
            .to_vec(),
    ]
    .concat()
    {
        let (run, turn) = first_turn(&app, deltas.clone()).await;
        let arguments: Vec<_> = run["tool_calls"]
            .as_array()
            .unwrap()
            .iter()
            .map(|call| &call["result"]["structuredContent"]["n"])
            .collect();
        assert_eq!(arguments, [1, 2], "{deltas:?}");
        let id = text(&turn["tool_calls"][1]["id"]);
        assert!(id == "b" || (id.len() == 9 && id.chars().all(|it| it.is_ascii_alphanumeric())), "{id}");
    }
}

#[tokio::test]
async fn reasoning_and_signatures_go_back_unchanged() {
    let (app, _server, _model) = setup([say("")]).await;
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let signed = json!({"tool_calls": [{"id": "a", "function": {"name": "s__echo", "arguments": ""}, "extra_content": signature}]});
    let (_, turn) = first_turn(
        &app,
        vec![json!({"reasoning_content": "Let me "}), json!({"reasoning_content": "think.", "content": null}), signed],
    )
    .await;
    assert_eq!(
        (&turn["reasoning_content"], &turn["tool_calls"][0]["extra_content"]),
        (&json!("Let me think."), &signature)
    );
    assert_eq!(turn["tool_calls"][0]["function"]["arguments"], "{}");
}

#[tokio::test]
async fn fragments_of_reasoning_go_back_joined() {
    let (app, _server, _model) = setup([say("")]).await;
    let fragment = |more| json!({"reasoning_details": [merged(json!({"type": "reasoning.text", "index": 0}), more)]});
    let mut deltas =
        [json!({"text": "Let me "}), json!({"text": "see."}), json!({"signature": "c2ln"})].map(fragment).to_vec();
    deltas.push(piece(Some(0), Some("a"), Some("s__echo"), json!("{}")));
    let whole = fragment(json!({"text": "Let me see.", "signature": "c2ln"}));
    assert_eq!(first_turn(&app, deltas).await.1["reasoning_details"], whole["reasoning_details"]);
}

#[tokio::test]
async fn a_turn_that_breaks_off_is_discarded_and_repeated_a_bounded_number_of_times() {
    let broken = |after: Option<Value>| {
        events([delta(json!({"content": "Half"}))].into_iter().chain(after.map(|it| it.to_string())))
    };
    let model = Model::start(move |request, earlier| match earlier {
        0 => broken(Some(json!({"error": {"message": "overloaded"}}))),
        2 => say("Whole.").response(request),
        _ => broken(None),
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let mended = run(&app, json!({})).await;
    assert_eq!((text(&mended["output_text"]), &mended["rounds"]), ("Whole.", &json!(1)));
    assert_eq!(
        names(&journal(&app, &mended).await)[2..5],
        ["message.discarded", "message.discarded", "message.completed"]
    );
    assert_eq!((ending(&run(&app, json!({})).await), model.requests().len()), (("failed", "upstream_error"), 3 + 4));
}

#[tokio::test]
async fn a_providers_hints_decide_whether_it_is_asked_again() {
    fn refusal(status: u16, header: (&'static str, &'static str), error: Value) -> Response {
        (StatusCode::from_u16(status).unwrap(), [header], Json(error)).into_response()
    }
    let (app, _server, _model) = setup([say("")]).await;
    let plain = json!({"error": {"message": "busy"}});
    let none = ("x-nothing", "");
    let gemini = |delay| json!([{"error": {"message": "busy", "details": [{"retryDelay": delay}]}}]);
    // A run does not retry if it is told to wait more than a minute, so the long delays show that each kind of hint is
    // parsed.
    for (status, header, error, is_retried) in [
        (429, ("retry-after-ms", "10"), plain.clone(), true),
        (429, ("retry-after-ms", "90000"), plain.clone(), false),
        (429, ("retry-after", "90"), plain.clone(), false),
        (429, ("retry-after", "Thu, 01 Jan 2099 00:00:00 GMT"), plain.clone(), false),
        (429, none, json!({"error": {"message": "busy", "code": "billing_not_active"}}), false),
        (429, none, gemini("0.01s"), true),
        (429, none, gemini("90s"), false),
        (529, none, plain.clone(), true),
        (401, none, plain, false),
        (429, none, json!({"error": {"message": "busy", "code": "insufficient_quota"}}), false),
    ] {
        let model = Model::start(move |request, earlier| {
            if earlier == 0 { refusal(status, header, error.clone()) } else { say("Now.").response(request) }
        })
        .await;
        app.put("/v1/providers/p", model.provider()).await.ok();
        let run = run(&app, json!({})).await;
        assert_eq!(
            (run["status"] == "completed", model.requests().len()),
            (is_retried, 1 + usize::from(is_retried)),
            "{status} {header:?}"
        );
        assert!(is_retried || text(&run["error"]["detail"]).ends_with(&format!("HTTP {status}: busy")), "{run}");
    }
}

#[tokio::test]
async fn a_schema_is_adapted_for_the_model_and_still_enforced() {
    let (app, server, model) = setup([model::call(&[("s__either", r#"{"a": [], "b": {}}"#)]), say("Oh.")]).await;
    let branch = |name: &str, kind: &str| json!({"properties": {name: {"type": kind}}, "required": [name]});
    server.script.lock().unwrap().tools =
        vec![json!({"name": "either", "inputSchema": {"oneOf": [branch("a", "array"), branch("b", "object")]}})];
    assert_eq!(ending(&run(&app, json!({})).await), ("completed", "answered"));
    assert!(model.results()[0].contains("invalid_arguments"));
}

#[tokio::test]
async fn the_providers_reason_to_stop_is_the_runs() {
    let (app, _server, _model) = setup([say("")]).await;
    for (finish_reason, stop_reason) in [("length", "max_tokens"), ("content_filter", "refused")] {
        let model = Model::start(move |_, _| events(model::ending(finish_reason))).await;
        app.put("/v1/providers/p", model.provider()).await.ok();
        assert_eq!(ending(&run(&app, json!({})).await), ("completed", stop_reason));
    }
}

#[tokio::test]
async fn a_server_that_refuses_stream_options_and_writes_content_in_chunks_works() {
    let thought = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    let chunks = json!([thought, {"type": "text", "text": "Yes."}]);
    let written = chunks.clone();
    let model = Model::start(move |request, _| match request.get("stream_options") {
        Some(_) => (StatusCode::UNPROCESSABLE_ENTITY, Json(json!({"detail": [{"loc": ["body", "stream_options"]}]})))
            .into_response(),
        None => events([delta(json!({"content": written}))].into_iter().chain(model::ending("stop"))),
    })
    .await;
    let (app, _server) = with_model(App::start().await, &model).await;
    let first = run(&app, json!({})).await;
    run(&app, json!({"previous_run": first["id"]})).await;
    assert_eq!(
        (text(&first["output_text"]), &model.requests().pop().unwrap()["messages"][1]["content"]),
        ("Yes.", &chunks)
    );
}

#[tokio::test]
async fn another_name_without_an_id_is_another_call() {
    let (app, _server, _model) = setup([say("")]).await;
    let deltas = [("s__count", ""), ("s__echo", "{}")]
        .map(|(name, arguments)| piece(Some(0), Some(""), Some(name), json!(arguments)));
    assert_eq!(statuses(&first_turn(&app, deltas.into()).await.0), ["succeeded"; 2]);
}

#[tokio::test]
async fn a_call_without_arguments_or_a_reason_to_stop_is_not_run() {
    let model = Model::start(|request, _| match turn_of(request) {
        0 => events([delta(piece(Some(0), Some("a"), Some("s__count"), json!(""))), "[DONE]".into()]),
        _ => events([delta(json!({"content": "Oh."})), "[DONE]".into()]),
    })
    .await;
    let (app, server) = with_model(App::start().await, &model).await;
    let run = run(&app, json!({})).await;
    assert_eq!((ending(&run), statuses(&run), server.executions()), (("completed", "answered"), vec!["failed"], 0));
}

#[tokio::test]
async fn half_an_emoji_does_not_spoil_a_turn() {
    let pieces = [r"a\ud83d", r"\ude00 \ud83d b"].map(|text| delta(json!({"content": "TEXT"})).replace("TEXT", text));
    let model = Model::start(move |_, _| events(pieces.clone().into_iter().chain(model::ending("stop")))).await;
    let (app, _server) = with_model(App::start().await, &model).await;
    assert_eq!(run(&app, json!({})).await["output_text"], "a😀 \u{fffd} b");
}
