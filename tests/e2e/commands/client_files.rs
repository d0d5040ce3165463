//! Other MCP clients' config files, with no gateway.

use super::*;

const CODEX: &str = r#"
[mcp_servers.weather]
url = "${URL}"
http_headers = { X-Team = "pa$word" }
env_http_headers = { X-Api-Key = "WEATHER_KEY" }

[mcp_servers.local]
command = "uvx"
"#;
const KEY: &str = "a-key-from-the-environment";

async fn setup() -> (Fixture, Shell) {
    let server = Fixture::start(json!({})).await;
    let shell = Shell::new().with("URL", &server.url()).with("WEATHER_KEY", KEY);
    shell.write("config.toml", CODEX);
    (server, shell)
}

#[track_caller]
fn assert_has_headers(server: &Fixture) {
    let headers = server.seen("tools/call").pop().unwrap().headers;
    assert_eq!([&headers["x-team"], &headers["x-api-key"]], ["pa$word", KEY]);
}

#[tokio::test]
async fn a_named_server_gets_its_headers() {
    let (server, shell) = setup().await;
    shell.run("toolway -c config.toml#weather count").await.ok();
    assert_has_headers(&server);
}

#[tokio::test]
async fn the_only_server_needs_no_name() {
    let (server, shell) = setup().await;
    let headers = json!({"X-Team": "pa$word", "X-Api-Key": "$WEATHER_KEY", "X-Optional-Key": "${UNSET:-}"});
    shell.write(".mcp.json", json!({"weather": {"type": "http", "url": "${URL}", "headers": headers}}).to_string());
    shell.run("toolway -c .mcp.json count").await.ok();
    assert_has_headers(&server);
}

#[tokio::test]
async fn install_copies_one_server_without_its_secret() {
    let (server, shell) = setup().await;
    shell.run("toolway install weather --from-config config.toml && rm config.toml && weather count").await.ok();
    assert_has_headers(&server);
    let stored = shell.read(".toolway/configs/weather.json");
    assert!(stored.contains("${WEATHER_KEY}") && !stored.contains(KEY) && !stored.contains("uvx"), "{stored}");
    assert_eq!(shell.run("toolway list").await.rows()[1], "weather yes headers - ${URL}");
}

#[tokio::test]
async fn an_oauth_client_keeps_its_port() {
    let shell = Shell::new();
    let web = json!({"url": "https://example.com/mcp", "oauth": {"clientId": "c", "callbackPort": 8123}});
    shell.write("claude.json", json!({"projects": {"/src": {"mcpServers": {"web": web}}}}).to_string());
    shell.run("toolway install other --from-config claude.json").await.ok();
    let stored: Value = serde_json::from_str(&shell.read(".toolway/configs/other.json")).unwrap();
    assert_eq!(stored["auth"], json!({"type": "oauth", "client_id": "c", "callback_port": 8123}));
}

#[tokio::test]
async fn a_server_that_cannot_be_used_gets_the_cause() {
    let (server, shell) = setup().await;
    shell.write("empty.json", r#"{"mcpServers": {}}"#);
    for (line, cause) in [
        ("toolway -c config.toml tools", "FILE#NAME: weather, local"),
        ("toolway -c config.toml#absent tools", "FILE#NAME: weather, local"),
        ("toolway -c config.toml#local tools", "`local`: it is a command"),
        ("toolway -c empty.json tools", "no server was found"),
        ("unset WEATHER_KEY; toolway -c config.toml#weather tools", "`weather`: the variable WEATHER_KEY is not set"),
        ("WEATHER_KEY= toolway -c config.toml#weather tools", "X-Api-Key` is empty"),
    ] {
        shell.run(line).await.ended(5, cause);
    }
    assert!(server.seen("tools/list").is_empty());
}
