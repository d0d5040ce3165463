//! Subscriptions, and changes to lists.

use super::*;

#[tokio::test]
async fn changes_and_updates_reach_a_client_of_either_era_from_a_server_of_either() {
    let app = App::start().await;
    for (name, revision) in [("old", LEGACY), ("new", MODERN)] {
        let _server = app.fixture(name, json!({"revision": revision}), json!({})).await;
        let qualified = format!("toolway://{name}/note://1");
        for (path, uri) in [(&*format!("/mcp/{name}"), "note://1"), ("/mcp", &qualified)] {
            for client in Mcp::both(&app, path, json!({})).await {
                let notify = async |notice: Value| drop(app.call(&format!("{name}.notify"), notice).await.ok());
                let mut stream = client.listen(&[uri]).await;
                notify(notice("resources/updated", json!({"uri": "note://2"}))).await;
                notify(notice("resources/updated", json!({"uri": "note://1"}))).await;
                let updated = stream.find("resources/updated").await;
                let is_marked = updated["_meta"]["io.modelcontextprotocol/subscriptionId"].is_number();
                assert_eq!((text(&updated["uri"]), is_marked), (uri, client.is_modern()));
                hear(&mut stream, "tools/list_changed", async || notify(notice("tools/list_changed", json!({}))).await)
                    .await;
            }
        }
        app.delete(&format!("/v1/servers/{name}")).await.expect(204);
    }
}

#[tokio::test]
async fn the_stream_follows_the_tenants_servers_and_ends_with_its_key() {
    let app = App::start().await;
    let key = app.post("/v1/keys", "").await.expect(201);
    let client = Mcp::connect(&app.with_token(text(&key["secret"])), "/mcp", MODERN, json!({})).await;
    let mut stream = client.listen(&[]).await;
    app.add_server("demo", json!({"builtin": "demo"})).await;
    stream.find("tools/list_changed").await;
    app.patch("/v1/servers/demo", json!({"disabled_tools": ["now"]})).await.ok();
    stream.find("tools/list_changed").await;
    assert_eq!(client.list("tools", "name").await, ["demo__calculate"]);
    app.delete("/v1/servers/demo").await.expect(204);
    stream.find("tools/list_changed").await;

    let nothing = json!({"notifications": {"resourceSubscriptions": ["note://nobodys"]}});
    assert_eq!(
        client.request("subscriptions/listen", nothing).await.notifications[0]["params"]["notifications"],
        json!({})
    );

    app.delete(&format!("/v1/keys/{}", text(&key["id"]))).await.expect(204);
    while stream.next().await.is_some() {}
    assert_refused(&client.greet().await);
}

#[tokio::test]
async fn a_legacy_client_gets_a_log_line_once_at_its_level_and_can_unsubscribe() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let client = Mcp::connect(&app, "/mcp/s", LEGACY, json!({})).await;
    let mut stream = client.listen(&["note://1"]).await;
    let log = async |level, data| {
        drop(server.shared.send(
            merged(notice("message", json!({"level": level, "data": data})), json!({"jsonrpc": "2.0"})).to_string(),
        ))
    };
    hear(&mut stream, "message", async || log("info", "first").await).await;
    assert_eq!(client.call("slow", json!({"steps": 1})).await.notifications.len(), 1);
    client.request("logging/setLevel", json!({"level": "error"})).await.result();
    assert!(client.call("slow", json!({"steps": 1})).await.notifications.is_empty());
    log("warning", "too quiet").await;
    log("error", "last").await;
    while let Some(data) = Some(stream.find("message").await["data"].take()).filter(|data| data != "last") {
        assert_eq!(data, "first");
    }
    client.request("resources/unsubscribe", json!({"uri": "note://1"})).await.result();
    until("the server is told", async || server.seen("resources/unsubscribe").len() == 1).await;
}
