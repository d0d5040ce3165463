//! Config files as people have them. Saving a server does not connect to it, so `example.com` is never dialled.

use crate::support::*;

const CLEAN: &str =
    r#"{"mcpServers": {"web": {"url": "https://mcp.example.com/mcp", "headers": {"Authorization": "Bearer t0ken"}}}}"#;

async fn import(api: &Api, file: &str) -> Vec<Value> {
    api.post("/v1/import", file).await.ok()["data"].as_array().unwrap().clone()
}

#[tokio::test]
async fn every_clients_spelling_gives_the_same_server_as_a_clean_file() {
    let app = App::start().await;
    import(&app, CLEAN).await;
    let clean = app.get("/v1/servers").await.ok();
    assert_eq!(
        (&clean["data"][0]["auth"], &clean["data"][0]["secrets"]),
        (&json!({"type": "bearer"}), &json!(["auth.token"]))
    );
    let typed = |kind| CLEAN.replace(r#""url""#, &format!(r#""type": "{kind}", "url""#));
    let remote = |args: &str| {
        format!(
            r#"{{"mcpServers": {{"web": {{"command": "npx", "args": [{args}], "env": {{"AUTH": "Bearer t0ken"}}}}}}}}"#
        )
    };
    for file in [
        CLEAN.replace("mcpServers", "servers").replacen('{', r#"{"inputs": [], "#, 1),
        format!(r#"{{"editor.fontSize": 12, "mcp": {}}}"#, CLEAN.replace("mcpServers", "servers")),
        CLEAN.replace(r#""url""#, r#""serverUrl""#),
        typed("http"),
        typed("streamable-http"),
        typed("streamableHttp"),
        typed("sse"),
        CLEAN.replace(r#""url""#, r#""disabled": false, "autoApprove": [], "timeout": 60, "env": {}, "url""#),
        format!(
            "\u{feff}// mine\r\n{}\r\n",
            CLEAN.replace('}', ",\r\n} /* end */").replace(": {", ": { // 伺服器\r\n")
        ),
        remote(r#""-y", "mcp-remote@latest", "https://mcp.example.com/mcp", "--header", "Authorization:${AUTH}""#),
        remote(
            r#""mcp-remote", "--header", "Authorization: Bearer t0ken", "https://mcp.example.com/mcp", "--transport", "http-only""#,
        ),
        r#"{"name": "web", "server": {"url": "https://mcp.example.com/mcp", "transport": "streamable_http"},
            "auth": {"type": "bearer", "token": "t0ken"}, "cli": {"pretty_json": true}}"#
            .into(),
    ] {
        // Importing again reports a conflict unless the file describes exactly the stored server, including its secret.
        assert_eq!(import(&app, &file).await[0]["status"], "imported", "{file}");
        assert_eq!(app.get("/v1/servers").await.ok(), clean, "{file}");
    }
}

#[tokio::test]
async fn each_server_is_imported_or_says_why_not() {
    let app = App::with(&[("SECRET", "of the gateway")]).await;
    let url = "https://mcp.example.com/mcp";
    let file = json!({"mcpServers": {
        "My Server/v2": {"url": url, "disabled": true, "autoApprove": ["x"]},
        "My Server v2": {"url": url},
        "天気": {"url": url},
        "local": {"command": "node", "args": ["s.js", 8080], "env": {"PORT": 8080}},
        "needs-var": {"url": url, "headers": {"X-Key": "${SECRET}"}},
        "var-in-host": {"url": "https://${input:host}/mcp"},
        "socket": {"type": "websocket", "url": url},
        "empty": {},
        "wrong": {"command": "node", "args": "s.js"},
    }});
    let reports = import(&app, &file.to_string()).await;
    let causes = [
        "",
        "`My Server/v2` has this name",
        "",
        "operator",
        "${SECRET}",
        "${input:host}",
        "websocket",
        "neither",
        "`args`",
    ];
    for (report, cause) in reports.iter().zip(causes) {
        assert_eq!(report["status"], if cause.is_empty() { "imported" } else { "skipped" }, "{report}");
        assert!(report["detail"].as_str().unwrap_or_default().contains(cause), "{report}");
    }
    assert_eq!(
        (reports.len(), &reports[0]["name"], &reports[0]["ignored"]),
        (9, &json!("My-Server-v2"), &json!(["autoApprove"]))
    );
    assert_eq!(app.column("/v1/servers", "disabled").await, [true, false]);

    assert_eq!(import(&app.operator(), &file.to_string()).await[3]["status"], "imported");
    let local = app.get("/v1/servers/local").await.ok();
    assert_eq!((&local["args"], &local["secrets"]), (&json!(["s.js", "8080"]), &json!(["env.PORT"])));
}

#[tokio::test]
async fn a_different_server_is_replaced_only_on_request_and_keeps_its_approvals() {
    let app = App::start().await;
    app.add_server("web", json!({"builtin": "demo", "require_approval": ["*"]})).await;
    assert_eq!(import(&app, CLEAN).await[0]["code"], "conflict");
    assert_eq!(app.post("/v1/import?replace=true", CLEAN).await.ok()["data"][0]["status"], "imported");
    let replaced = app.get("/v1/servers/web").await.ok();
    assert_eq!(
        (&replaced["url"], &replaced["require_approval"]),
        (&json!("https://mcp.example.com/mcp"), &json!(["*"]))
    );
}

#[tokio::test]
async fn a_file_that_cannot_be_read_gets_a_message_with_the_place() {
    let app = App::start().await;
    let unbalanced = "{\n  \"mcpServers\": {\n  \"mcpServers\": {\n    \"a\": { // one brace too many above\n      \"command\": \"node\"\n    }\n  }\n}\n";
    app.post("/v1/import", unbalanced).await.problem(400, "invalid_request", "line 1 column 1");
    app.post("/v1/import", "{\"mcpServers\": {\n\"a\": {\"url\" \"x\"}}}").await.problem(
        400,
        "invalid_request",
        "line 2 column 13",
    );
    for nothing in ["", "[]", r#"{"theme": "dark"}"#, r#"{"mcpServers": {}}"#] {
        app.post("/v1/import", nothing).await.problem(400, "invalid_request", "`mcpServers`");
    }
    app.post("/v1/import", "[".repeat(100_000)).await.problem(400, "invalid_request", "nesting");
    let utf16: Vec<u8> = "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    Reply::read(app.request("POST", "/v1/import").body(utf16).send().await.unwrap()).await.problem(
        400,
        "invalid_request",
        "UTF-8",
    );
}

#[tokio::test]
async fn numbers_keep_their_digits_and_an_allow_list_is_kept() {
    let app = App::start().await;
    import(
        &app.operator(),
        r#"{"mcpServers": {"s": {"command": "x", "args": [1.10], "includeTools": ["a", "b"], "excludeTools": ["b"]}}}"#,
    )
    .await;
    let server = app.get("/v1/servers/s").await.ok();
    assert_eq!((&server["args"], &server["disabled_tools"]), (&json!(["1.10"]), &json!(["*", "!a"])));
}

#[tokio::test]
async fn a_variable_in_any_spelling_skips_its_server() {
    let app = App::with(&[("PAT", "of the gateway")]).await;
    let codex = "[mcp_servers.web]\nurl = 'https://mcp.example.com/mcp'\nbearer_token_env_var = 'PAT'".to_owned();
    let spelled = ["$PAT", "${PAT:-hunter2}", "{env:PAT}", "%PAT%"].map(|variable| CLEAN.replace("t0ken", variable));
    for file in spelled.into_iter().chain([codex]) {
        let report = import(&app, &file).await.remove(0);
        let detail = text(&report["detail"]);
        assert!(report["status"] == "skipped" && detail.contains("PAT") && !detail.contains("hunter2"), "{report}");
    }
    assert_eq!(app.column("/v1/servers", "name").await, [""; 0]);
}

#[tokio::test]
async fn a_literal_import_keeps_a_token_that_looks_like_a_variable() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let file = CLEAN.replace("https://mcp.example.com/mcp", &server.url()).replace("t0ken", "$ECRET_WORD");
    assert_eq!(app.post("/v1/import?literal=true", &file).await.ok()["data"][0]["status"], "imported");
    app.call("web.count", "").await.ok();
    assert_eq!(server.seen("tools/call")[0].headers["authorization"], "Bearer $ECRET_WORD");
}

#[tokio::test]
async fn claude_codes_oauth_client_in_a_project_is_imported() {
    let app = App::start().await;
    let web =
        json!({"type": "http", "url": "https://mcp.example.com/mcp", "oauth": {"clientId": "c", "callbackPort": 80}});
    let report = import(&app, &json!({"projects": {"/src": {"mcpServers": {"web": web}}}}).to_string()).await.remove(0);
    assert_eq!(pick(&report, "status ignored"), json!(["imported", ["oauth.callbackPort"]]));
    assert_eq!(app.get("/v1/servers/web").await.ok()["auth"], json!({"type": "oauth", "client_id": "c"}));
}
