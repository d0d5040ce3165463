//! Resources, prompts and completions, beyond what `sdks` covers.

use crate::support::*;

#[tokio::test]
async fn a_download_is_nothing_that_a_browser_would_run() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let download = async |contents: Value| {
        server.script.lock().unwrap().results.insert("resources/read".into(), json!({"contents": contents}));
        app.get("/v1/servers/s/resources/content?uri=a://b").await
    };
    for active in ["text/html", "IMAGE/SVG+XML", "text/javascript", "text/plain\r\nSet-Cookie: a=b"] {
        let reply = download(json!([{"mimeType": active, "text": "<script>é"}])).await;
        let headers =
            ["content-type", "content-disposition", "x-content-type-options"].map(|name| reply.header(name).unwrap());
        assert_eq!(
            (reply.text().as_str(), headers),
            ("<script>é", ["application/octet-stream", "attachment", "nosniff"])
        );
    }
    assert_eq!(
        download(json!([{"uri": "a://c", "text": "other"}, {"uri": "a://b", "blob": "aG\r\nk"}])).await.text(),
        "hi"
    );
    download(json!([{"blob": "???"}])).await.problem(502, "upstream_error", "base64");
    download(json!([{"text": "1"}, {"text": "2"}])).await.problem(409, "conflict", "resources/read");
}

#[tokio::test]
async fn a_read_that_meets_a_lost_session_is_made_again() {
    let app = App::start().await;
    let completion = json!({"completion": {"values": ["rust"]}, "later": 1});
    let server = app.fixture("s", json!({"results": {"completion/complete": completion}}), json!({})).await;
    let request = json!({"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "language", "value": "r"}});
    for _ in 0..2 {
        assert_eq!(app.post("/v1/servers/s/completions", &request).await.ok(), completion);
        server.forget_sessions();
    }
    assert_eq!(server.seen("completion/complete")[2].json["params"]["argument"], request["argument"]);
}
