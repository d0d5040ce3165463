//! The model gets all the readable data of a result, and is told what it cannot be shown.

use base64::{Engine, engine::general_purpose::STANDARD};
use toolway_tests::fixture::model::{KINDS, images, png, say};

use super::*;

fn blob(media_type: &str, bytes: &[u8]) -> Value {
    let resource = json!({"uri": "file:///a", "mimeType": media_type, "blob": STANDARD.encode(bytes)});
    json!({"content": [{"type": "resource", "resource": resource}]})
}

#[tokio::test]
async fn structured_content_reaches_the_model_once() {
    let data = json!({"projects": ["Apollo", "Gemini"]});
    let with_text = |text: String| json!({"content": [{"type": "text", "text": text}], "structuredContent": data});
    let results = [with_text("Found 2 projects.".into()), with_text(format!("{data:#}"))];
    let (app, _server, model) = setup([returning(&results), say("Done.")]).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        run(&app, json!({})).await;
        assert_eq!(model.results(), [format!("Found 2 projects.\n{data}"), format!("{data:#}")], "{kind}");
    }
}

#[tokio::test]
async fn a_blob_of_text_is_shown_as_text() {
    let blobs = [
        blob("text/plain", "Grüße".as_bytes()),
        blob("application/octet-stream", "Grüße".as_bytes()),
        blob("image/svg+xml", "Grüße".as_bytes()),
        blob("text/csv; charset=ISO-8859-1", b"Gr\xfc\xdfe"),
        blob("text/plain", b"\xff\xfeG\0r\0\xfc\0\xdf\0e\0"),
    ];
    let (app, _server, model) = setup([returning(&blobs), say("Done.")]).await;
    run(&app, json!({})).await;
    assert_eq!(model.results(), ["[resource file:///a]\nGrüße"; 5]);
}

#[tokio::test]
async fn a_credential_in_a_blob_is_not_decoded_for_the_model() {
    const TOKEN: &str = "tok_4Yh7Qp2Lm9Xc1Vb8Nz3K";
    let model = Model::scripted([returning(&[blob("text/plain", format!("token: {TOKEN}").as_bytes())]), say("Done.")]);
    let app = App::start().await;
    let model = model.await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let _server = app.fixture("s", json!({}), json!({"auth": {"type": "bearer", "token": TOKEN}})).await;
    assert_eq!(statuses(&run(&app, json!({})).await), ["succeeded"]);
    let result = &model.results()[0];
    assert!(result.contains("token: [redacted]") && !result.contains(&TOKEN[4..16]), "{result}");
}

#[tokio::test]
async fn the_model_is_told_what_it_cannot_be_shown() {
    let cases = [
        (blob("application/pdf", b"%PDF-1.7\n"), "application/pdf"),
        (json!({"content": [{"type": "audio", "mimeType": "audio/wav", "data": "UklGRgAAAABXQVZF"}]}), "audio/wav"),
        (image("image/png", &png(100, 9000)), "100x9000 pixels"),
        (image("image/png", "not base64!"), "not base64"),
        (image("image/bmp", "Qk0AAAAAAAAAAAAAAAA="), "image/bmp"),
    ];
    let (app, _server, model) = setup([returning(&cases.clone().map(|(result, _)| result)), say("Done.")]).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_eq!(ending(&run(&app, json!({})).await), ("completed", "answered"));
        for (place, (_, cause)) in cases.iter().enumerate() {
            let told = &model.results()[place];
            assert!(told.contains("cannot be shown") && told.contains(cause), "{kind}: {told}");
        }
    }
}

#[tokio::test]
async fn an_images_type_comes_from_its_bytes() {
    let png = png(1, 1);
    let results = [
        image("image/jpeg", &png),
        image("", png.trim_end_matches('=')),
        image("image/png", &format!("data:image/png;base64,{}\r\n{}", &png[..16], &png[16..])),
        blob("application/octet-stream", &STANDARD.decode(&png).unwrap()),
    ];
    let (app, _server, model) = setup([returning(&results), say("Done.")]).await;
    for kind in ["openai_responses", "anthropic"] {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        let input = json!([{"role": "user", "content": image("image/webp", &png)["content"]}]);
        run(&app, json!({"input": input})).await;
        assert_eq!(images(&model.requests().pop().unwrap()), [("image/png", png.as_str()); 5], "{kind}");
    }
}

#[tokio::test]
async fn a_failure_reads_as_one_on_each_api() {
    let failed = |result: Value| merged(result, json!({"isError": true}));
    let results = [failed(json!({"content": []})), failed(image("image/png", &png(1, 1)))];
    let (app, _server, model) = setup([returning(&results), say("Done.")]).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await.ok();
        assert_eq!(ending(&run(&app, json!({})).await), ("completed", "answered"));
        let empty = if kind == "anthropic" { "[no content]" } else { "Error:\n[no content]" };
        assert!(model.results()[0] == empty && model.results()[1].starts_with("Error:"), "{:?}", model.results());
    }
}

#[tokio::test]
async fn the_data_of_a_json_rpc_error_reaches_the_model() {
    let (app, _server, model) = setup([toolway_tests::fixture::model::call(&[("s__refuse", "")]), say("Oh.")]).await;
    run(&app, json!({})).await;
    assert!(model.results()[0].ends_with(r#"{"hint":1}"#), "{:?}", model.results());
}
