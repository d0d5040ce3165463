//! The credentials that a server was sent are masked in whatever comes back from it. Nothing else is masked.

use base64::{Engine, engine::general_purpose::STANDARD};
use toolway_tests::fixture::model::{self, Model};

use crate::support::*;

const SECRET: &str = "the/operators+secret";

/// A shared server with the operator's secret, and a browser's token.
async fn shared_server(app: &App, script: Value) -> (Fixture, Api) {
    let server = Fixture::start(script).await;
    let auth = json!({"type": "bearer", "token": SECRET});
    let settings = json!({"url": server.url(), "auth": auth, "client_features": ["elicitation"]});
    app.node.operator().put("/v1/shared/servers/s", settings).await.expect(201);
    (server, app.new_token(json!({"user": "alice"})).await)
}

/// Has every call answered with an `isError` text that quotes its `Authorization` header.
fn quote_the_header(server: &Fixture) {
    use axum::response::IntoResponse;
    server.intercept(|seen| {
        let quoted = format!("refused {}", seen.headers.get("authorization")?.to_str().unwrap());
        let result = json!({"content": [{"type": "text", "text": quoted}], "isError": true});
        let reply = json!({"jsonrpc": "2.0", "id": seen.json["id"], "result": result});
        seen.is_call().then(|| axum::Json(reply).into_response())
    });
}

#[tokio::test]
async fn a_quoted_header_reaches_neither_the_browser_nor_the_model_nor_the_log() {
    let app = App::start().await;
    let (server, browser) = shared_server(&app, json!({})).await;
    quote_the_header(&server);
    for caller in [browser.clone(), browser.with("Idempotency-Key", "k")] {
        assert_eq!(caller.call("s.echo", "").await.said(), "refused Bearer [redacted]");
    }
    let model = Model::scripted([model::call(&[("s__echo", "{}")]), model::say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let run = browser.post("/v1/runs", json!({"model": "p/m", "input": "Go."})).await;
    assert!(model.results()[0].contains("refused Bearer [redacted]"));
    for seen in [run.text(), json!(model.requests()).to_string(), app.get("/v1/calls").await.text()] {
        assert!(seen.contains("Bearer [redacted]") && !seen.contains(SECRET), "{seen}");
    }
}

#[tokio::test]
async fn an_escaped_or_encoded_credential_is_masked_and_the_rest_keeps_its_bytes() {
    let app = App::start().await;
    let (_server, browser) = shared_server(&app, json!({})).await;
    let result = |spelled: &str| format!(r#"{{"content": [], "n": 1.50, "é": "\u00e9", "found": "{spelled}"}}"#);
    for (spelled, masked) in [
        (r"the\/operators\u002Bsecret", "[redacted]"),
        (r#"{\"token\":\"the\\/operators+secret\"}"#, r#"{\"token\":\"[redacted]\"}"#),
        ("https://example.com/?t=the%2Foperators%2Bsecret&a=1", "https://example.com/?t=[redacted]&a=1"),
        (&STANDARD.encode(format!("TOKEN={SECRET}\n")), &*STANDARD.encode("TOKEN=[redacted]\n")),
        ("the/operators+other", "the/operators+other"),
    ] {
        assert_eq!(browser.call("s.raw", json!({"result": result(spelled)})).await.text(), result(masked));
    }
}

#[tokio::test]
async fn lists_resources_prompts_and_the_servers_description_are_masked() {
    let app = App::start().await;
    let quoting = format!("use {SECRET}");
    let capabilities = json!({"tools": {}, "resources": {}, "prompts": {}, "completions": {}});
    let results = json!({
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": capabilities, "instructions": quoting,
            "serverInfo": {"name": "s", "version": "1"}},
        "resources/list": {"resources": [{"uri": "a://b", "name": quoting}]},
        "resources/read": {"contents": [{"uri": "a://b", "blob": STANDARD.encode(&quoting)}]},
        "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": quoting}}]},
        "completion/complete": {"completion": {"values": [quoting]}},
    });
    let tools = json!([{"name": "t", "description": quoting, "inputSchema": {"type": "object"}}]);
    let (_server, browser) = shared_server(&app, json!({"results": results, "tools": tools})).await;
    let completion = json!({"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "a", "value": ""}});
    for reply in [
        browser.get("/v1/tools").await,
        browser.get("/v1/resources").await,
        browser.get("/v1/servers/s/resources/content?uri=a://b").await,
        browser.post("/v1/servers/s/prompts/p", "").await,
        browser.post("/v1/servers/s/completions", completion).await,
        app.post("/v1/servers/s/check", "").await,
    ] {
        assert!(reply.text().contains("use [redacted]") && !reply.text().contains(SECRET), "{}", reply.text());
    }
}

#[tokio::test]
async fn progress_log_lines_and_questions_are_masked() {
    let app = App::start().await;
    let (_server, browser) = shared_server(&app, json!({})).await;
    for (event, method) in [("progress", "notifications/progress"), ("log", "notifications/message")] {
        let params = format!(r#"{{"progressToken": ID, "progress": 1, "level": "info", "message": "{SECRET}"}}"#);
        let before = format!(r#"{{"jsonrpc": "2.0", "method": "{method}", "params": {params}}}"#);
        let mut events = browser.stream_call("s.raw", json!({"before": before, "result": "{}"})).await;
        assert_eq!(events.find(event).await["message"], "[redacted]");
    }
    let question = json!({"method": "elicitation/create", "params": {"message": SECRET, "requestedSchema": {}}});
    let asked = browser.call("s.ask", json!({"requests": {"q": question}})).await.expect(409);
    assert_eq!(asked["actions"][0]["request"]["params"]["message"], "[redacted]");
}

#[tokio::test]
async fn a_users_own_token_and_an_oauth_token_are_masked() {
    let app = App::start().await;
    let authority = Authority::start().await;
    let own = app.fixture("own", json!({}), json!({"auth": {"type": "bearer", "per_user": true}})).await;
    let oauth = app.oauth_server("oauth", &authority).await;
    let alice = app.user("alice");
    alice.put("/v1/servers/own/credential", json!({"token": "alices-token"})).await.expect(201);
    alice.connect("oauth", "alices-account").await;
    for (name, server) in [("own.echo", &own), ("oauth.echo", &oauth)] {
        quote_the_header(server);
        assert_eq!(alice.call(name, "").await.said(), "refused Bearer [redacted]");
    }
}

#[tokio::test]
async fn a_childs_credentials_are_masked_while_its_paths_and_regions_pass() {
    let app = App::start().await;
    let env = json!({"API_KEY": "letmein", "DATABASE_URL": "postgres://app:s3cr3t-pw@db/shop",
        "DATA_DIR": "/srv/reports", "AWS_REGION": "eu-west-1", "GREETING": "hello-world"});
    app.operator().add_server("child", merged(stdio::command(json!({})), json!({"env": env}))).await;
    let masked = json!({"API_KEY": "[redacted]", "DATABASE_URL": "postgres://app:[redacted]@db/shop"});
    assert_eq!(app.call("child.echo", &env).await.ok()["structuredContent"], merged(env, masked));
}

#[tokio::test]
async fn a_credential_among_a_commands_arguments_is_shown_only_to_the_operator() {
    let app = App::start().await;
    let args = json!(["--region", "eu-west-1", "--token", "the-operators"]);
    app.operator().add_server("child", json!({"command": "server", "args": args})).await;
    assert_eq!(
        app.get("/v1/servers/child").await.ok()["args"],
        json!(["--region", "eu-west-1", "--token", "[redacted]"])
    );
    assert_eq!(app.operator().get("/v1/servers/child").await.ok()["args"], args);
}
