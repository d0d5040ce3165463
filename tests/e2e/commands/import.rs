//! `toolway import`. The gateway's own tests cover each client's file format.

use toolway_tests::fixture::authority::bearer;

use super::*;

const CLEAN: &str = r#"{
  "mcpServers": {
    "My Server": {
      "url": "${URL}",
      "headers": {"Authorization": "Bearer ${env:TOKEN}"}
    }
  }
}
"#;

async fn setup() -> (App, Fixture, Shell) {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let shell = Shell::at(&app).with("URL", &server.url()).with("TOKEN", "t0\"ken");
    (app, server, shell)
}

#[tokio::test]
async fn variables_are_the_users_own_and_each_way_to_save_a_file_gives_the_same_server() {
    let (app, server, shell) = setup().await;
    let remote = json!({"command": "npx", "args": ["mcp-remote", "${URL}", "--header", "Authorization:${AUTH}"],
        "env": {"AUTH": "Bearer ${TOKEN}"}});
    for file in [
        CLEAN.to_owned(),
        format!("\u{feff}// mine\r\n{}", CLEAN.replace('\n', "\r\n").replace(r#""}"#, r#"",}"#)),
        json!({"editor.fontSize": 12, "mcp": {"servers": {"My Server": remote}}}).to_string(),
        json!({"name": "My Server", "server": {"url": "$URL"}, "auth": {"type": "bearer", "token": "${TOKEN}"}})
            .to_string(),
    ] {
        shell.write("mcp.json", file);
        // Importing again reports a conflict unless the file describes exactly the stored server.
        assert!(shell.run("toolway import mcp.json").await.ended(0, "").rows()[1].starts_with("My-Server imported"));
    }
    app.call("My-Server.echo", "").await.ok();
    assert_eq!(bearer(&server.seen("tools/call")[0]), "t0\"ken");

    let changed = shell.with("TOKEN", "another");
    assert!(changed.run("toolway import mcp.json").await.ended(1, "skipped: 1 of 1").stdout.contains("--replace"));
    assert_eq!(
        changed.run("toolway import - --replace --json <mcp.json").await.json()["data"][0]["status"],
        "imported"
    );
}

#[tokio::test]
async fn an_unset_variable_is_named_with_its_place_and_skips_only_its_own_server() {
    let (app, _server, shell) = setup().await;
    shell.write(
        "mcp.json",
        CLEAN.replace("env:TOKEN", "UNSET").replace("    }\n", "    },\n\"b\": {\"url\": \"${URL}\"}"),
    );
    let rows = shell
        .run("toolway import mcp.json")
        .await
        .ended(1, "skipped: 1 of 2. The first is `My-Server`: mcp.json")
        .rows();
    assert_eq!(rows[1], "My-Server skipped - mcp.json: line 5, column 36: the variable UNSET is not set");
    assert_eq!(app.column("/v1/servers", "name").await, ["b"]);
}

#[tokio::test]
async fn a_file_with_a_mistake_imports_nothing() {
    let (app, _server, shell) = setup().await;
    for (file, cause) in [
        (CLEAN.replace(r#""url":"#, r#""url""#), "mcp.json: line 4, column 13"),
        (CLEAN.replacen('{', "{\"mcpServers\": {", 1), "mcp.json: line 1, column 1"),
        (r#"{"theme": "dark"}"#.into(), "`mcpServers`"),
        (String::new(), "no server was found"),
    ] {
        shell.write("mcp.json", file);
        shell.run("toolway import mcp.json").await.ended(5, cause);
    }
    assert_eq!(app.column("/v1/servers", "name").await, [""; 0]);
}

#[tokio::test]
async fn each_clients_way_to_name_a_variable_sends_its_value() {
    let (app, server, shell) = setup().await;
    // Text in the token that looks like a variable must not be expanded.
    let token = "a${HOME}$PATH";
    let shell = shell.with("TOKEN", token).with("INPUT_THE_KEY", token);
    let header = |value: &str| json!({"url": server.url(), "headers": {"Authorization": format!("Bearer {value}")}});
    let remote = json!({"url": server.url(), "headers": [{"name": "Authorization", "value": "Bearer {the_key}"}]});
    for (name, file) in [
        ("gemini", json!({"mcpServers": {"gemini": header("$TOKEN")}}).to_string()),
        ("opencode", json!({"mcp": {"opencode": header("{env:TOKEN}")}}).to_string()),
        ("code", json!({"servers": {"code": header("${input:the-key}")}}).to_string()),
        ("plugin", json!({"plugin": header("${TOKEN}")}).to_string()),
        ("registry", json!({"name": "io.example/registry", "remotes": [remote]}).to_string()),
        ("codex", format!("[mcp_servers.codex]\nurl = '{}'\nbearer_token_env_var = 'TOKEN'", server.url())),
    ] {
        shell.write("file", file);
        shell.run("toolway import file").await.ok();
        app.call(&format!("{name}.echo"), "").await.ok();
        assert_eq!(bearer(&server.seen("tools/call").pop().unwrap()), token, "{name}");
    }
}

#[tokio::test]
async fn oauth_settings_reach_the_gateway_whole() {
    let (app, _server, shell) = setup().await;
    let login = "https://id.example.com/login";
    let token = "https://id.example.com/token";
    let oauth = json!({"clientId": "c", "clientSecret": "$TOKEN", "authorizationUrl": login, "tokenUrl": token});
    let remote = ["mcp-remote", "https://mcp.example.com/", "--disable-resource-parameter"];
    let servers = json!({"a": {"url": remote[1], "oauth": oauth}, "b": {"command": "npx", "args": remote}});
    shell.write("settings.json", json!({"mcpServers": servers}).to_string());
    shell.run("toolway import settings.json").await.ok();
    let expected = [
        json!({"type": "oauth", "client_id": "c", "authorization_endpoint": login, "token_endpoint": token}),
        json!({"type": "oauth", "authorization_params": {"resource": null}}),
    ];
    assert_eq!(app.column("/v1/servers", "auth").await, expected);
    assert_eq!(app.column("/v1/servers", "secrets").await[0], json!(["auth.client_secret"]));
}

#[tokio::test]
async fn an_empty_variable_is_no_credential() {
    let (_app, _server, shell) = setup().await;
    shell.write("mcp.json", CLEAN);
    shell.with("TOKEN", "").run("toolway import mcp.json").await.ended(1, "the variable TOKEN is empty");
}

#[tokio::test]
async fn literal_keeps_a_token_that_looks_like_a_variable() {
    let (app, server, shell) = setup().await;
    shell.write("mcp.json", CLEAN.replace("${URL}", &server.url()).replace("${env:TOKEN}", "$ECRET"));
    shell.run("toolway import mcp.json").await.ended(1, "use --literal");
    shell.run("toolway import --literal mcp.json").await.ok();
    app.call("My-Server.echo", "").await.ok();
    assert_eq!(bearer(&server.seen("tools/call")[0]), "$ECRET");
}
