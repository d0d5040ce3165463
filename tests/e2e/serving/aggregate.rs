//! `/mcp`, which has all of a caller's servers.

use toolway_tests::fixture::real;

use super::*;

#[tokio::test]
async fn tools_and_prompts_go_by_their_aliases_and_a_broken_server_costs_only_its_own() {
    let app = App::start().await;
    let upstream = real::serve_http().await;
    let (_port, nowhere) = refusing_port();
    let tools = ["a.b", "a_b"].map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
    let server = app.fixture("s", json!({"tools": tools}), json!({})).await;
    app.add_server("1st", json!({"url": upstream.url("/mcp")})).await;
    app.add_server("down", json!({"url": format!("http://{nowhere}/mcp")})).await;
    let aliases = app.column("/v1/tools", "alias").await;
    for client in Mcp::both(&app, "/mcp", json!({})).await {
        assert_eq!(aliases, client.list("tools", "name").await);
        let listed = client.request("tools/list", json!({})).await;
        assert_eq!(
            pick(&listed.result()["_meta"]["toolway/errors"][0], "server code"),
            json!(["down", "upstream_unavailable"])
        );
        for (alias, name) in aliases[aliases.len() - 2..].iter().zip(["a.b", "a_b"]) {
            client.call(text(alias), json!({})).await.result();
            assert_eq!(server.seen("tools/call").pop().unwrap().json["params"]["name"], name);
        }
        client.call("down__any", json!({})).await.failure("upstream_unavailable", "down");

        let [review] = &client.list("prompts", "name").await[..] else { panic!("not one prompt") };
        let prompt = client.request("prompts/get", json!({"name": review, "arguments": {"code": "this"}})).await;
        assert_eq!(prompt.result()["messages"][0]["content"]["text"], "Review this");
    }
    let reply = Mcp::new(&app, "/mcp/down", LEGACY, json!({})).greet().await;
    assert!(reply.header("mcp-session-id").is_none() && text(&reply.ok()["error"]["message"]).contains("`down`"));
}

#[tokio::test]
async fn a_uri_finds_its_server_and_one_that_two_servers_have_is_qualified() {
    let app = App::start().await;
    let notes = real::serve_http().await;
    let upstream = showcase::serve().await;
    app.add_server("notes", json!({"url": notes.url("/mcp")})).await;
    app.add_server("a", json!({"url": upstream.url("/mcp")})).await;
    let client = Mcp::connect(&app, "/mcp", MODERN, json!({})).await;
    let read = async |uri: &str| client.request("resources/read", json!({"uri": uri})).await;
    for (uri, content) in [("test://static-text", "static-text"), ("greeting://Ada", "Hello, Ada!")] {
        assert_eq!(pick(&read(uri).await.result()["contents"][0], "uri text"), json!([uri, content]));
    }
    read("test://unlisted").await.error(-32602, "no such resource");
    read("other://thing").await.error(-32602, "there is no resource");

    app.add_server("down", json!({"url": format!("http://{}/mcp", refusing_port().1)})).await;
    read("greeting://Ada").await.error(-32603, "server `down`");
    for uri in ["test://static-text", "toolway://notes/greeting://Ada"] {
        read(uri).await.result();
    }
    app.delete("/v1/servers/down").await.expect(204);

    app.add_server("b", json!({"url": upstream.url("/mcp")})).await;
    let uris = client.list("resources", "uri").await;
    assert_eq!(
        [&uris[0], &uris[3], &uris[6]],
        ["toolway://a/test://static-text", "toolway://b/test://static-text", "note://pixel"]
    );
    assert_eq!(read(&uris[3]).await.result()["contents"][0]["uri"], uris[3]);
    read("test://static-text").await.error(-32602, "`a` and `b` may both have");
    for (reference, sent) in [
        (json!({"type": "ref/prompt", "name": "b__test_simple_prompt"}), r#""name":"test_simple_prompt""#),
        (json!({"type": "ref/resource", "uri": "toolway://a/test://template/{id}/data"}), r#""uri":"test://template"#),
    ] {
        let completed = client.request("completion/complete", json!({"ref": reference, "argument": {}})).await;
        assert!(text(&completed.result()["completion"]["values"][0]).contains(sent), "{completed:?}");
    }
}
