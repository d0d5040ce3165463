//! Images and PDFs in a run's input.

use base64::{Engine, engine::general_purpose::STANDARD};
use toolway_tests::fixture::model::{KINDS, PDF, images, png, require, say, vendors};

use super::*;

fn with_blocks(blocks: Value) -> Value {
    json!({"input": [{"role": "user", "content": blocks}]})
}

fn pdf(data: &str) -> Value {
    json!({"type": "input_file", "filename": "bill.pdf", "file_data": format!("data:application/pdf;base64,{data}")})
}

#[tokio::test]
async fn a_pdf_reaches_each_provider_in_its_own_form() {
    let (app, _server, model) = setup([say("Read.")]).await;
    let url = format!("data:application/pdf;base64,{PDF}");
    let forms = [
        json!({"type": "file", "file": {"filename": "bill.pdf", "file_data": url}}),
        json!({"type": "input_file", "filename": "bill.pdf", "file_data": url}),
        json!({"type": "document", "title": "bill.pdf", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}),
    ];
    for (kind, form) in KINDS.into_iter().zip(&forms) {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        run(&app, with_blocks(json!(forms))).await;
        let asked = model.requests().pop().unwrap();
        assert_eq!(asked.get("input").unwrap_or(&asked["messages"])[0]["content"], json!([form, form, form]), "{kind}");
    }
}

#[tokio::test]
async fn an_image_in_any_spelling_reaches_each_provider_with_its_real_type() {
    let (app, _server, model) = setup([say("Seen.")]).await;
    let data = png(1, 1);
    let url = format!("data:image/jpeg;base64,{data}");
    let blocks = json!([
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"type": "image", "mimeType": "image/png", "data": data},
    ]);
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        run(&app, with_blocks(blocks.clone())).await;
        assert_eq!(images(&model.requests().pop().unwrap()), [("image/png", data.as_str()); 4], "{kind}");
    }
}

#[tokio::test]
async fn a_pdf_of_ten_megabytes_is_taken() {
    let (app, _server, model) = setup([say("Read.")]).await;
    let data = STANDARD.encode([b"%PDF-1.7\n".as_slice(), &vec![7; 10 << 20]].concat());
    assert_eq!(run(&app, with_blocks(json!([pdf(&data)]))).await["output_text"], "Read.");
    assert!(model.requests()[0].to_string().contains(&data));
}

#[tokio::test]
async fn a_block_that_cannot_be_read_is_refused_by_its_place() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    let blocks = json!([{"type": "text", "text": "See:"}, {"type": "input_audio", "input_audio": {"data": "AAAA"}}]);
    let refusal = app.post("/v1/runs", request(with_blocks(blocks))).await;
    refusal.problem(400, "invalid_request", "message 1 of the input: block 2");
    assert_eq!(model.request_count(), 0);
}

#[tokio::test]
async fn the_caller_is_told_if_the_provider_cannot_take_an_attachment_and_the_conversation_goes_on() {
    let (app, _server, model) = setup([say("Hi.")]).await;
    model.enforce(|request| {
        vendors::local_model(request)?;
        require(!request.to_string().contains("file_data"), "unsupported content part")
    });
    for block in [pdf(PDF), json!({"type": "image", "data": png(1, 1)})] {
        let failed = run(&app, with_blocks(json!([block, {"type": "text", "text": "What is this?"}]))).await;
        assert!(text(&failed["error"]["detail"]).contains("cannot take the attachments"), "{failed}");
        assert_eq!(run(&app, json!({"conversation": failed["conversation"]})).await["output_text"], "Hi.");

        let body = json!({"model": "p/m", "messages": with_blocks(json!([block]))["input"]});
        app.post("/v1/chat/completions", body).await.problem(400, "invalid_request", "cannot take the attachments");
    }
    assert!(!model.refusals().is_empty());
}

#[tokio::test]
async fn an_attachment_in_a_functions_result_reaches_the_model_or_is_refused() {
    let (app, _server, model) = setup([say("Read.")]).await;
    let input = json!([{"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "name": "lookup", "arguments": "{}"}]},
        {"role": "tool", "tool_call_id": "a", "content": [pdf(PDF)]}]);
    for (kind, mode, is_taken) in [
        ("anthropic", "function", true),
        ("openai_responses", "function", true),
        ("openai_chat", "function", false),
        ("anthropic", "text", false),
    ] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let reply = app.post("/v1/runs", request(json!({"input": input, "mode": mode}))).await;
        if is_taken {
            assert!(reply.status == 200 && model.requests().pop().unwrap().to_string().contains(PDF), "{kind}");
        } else {
            reply.problem(400, "invalid_request", "only text as a function's result");
        }
    }
}
