//! A real FastAPI service, whose users each sign in with OAuth.

use toolway_tests::fixture::model::{Model, call, say};

use super::*;

async fn setup() -> (App, Program) {
    let app = App::start().await;
    let peer = Program::start(&[&installed("python/bin/python"), path_of(&in_peers("notes_api.py")), "PORT"]).await;
    let auth =
        json!({"type": "oauth", "per_user": true, "client_id": "gateway", "client_secret": "the-clients-secret"});
    app.add_server("notes", json!({"openapi": peer.url("/openapi.json"), "auth": auth})).await;
    (app, peer)
}

async fn signed_in(app: &App, user: &str) -> Api {
    let api = app.user(user);
    api.connect("notes", &format!("{user}@notes")).await;
    api
}

async fn answer(api: &Api, tool: &str, arguments: Value) -> Value {
    let mut result = api.call(&format!("notes.{tool}"), arguments).await.ok();
    assert_eq!(result["isError"], false, "{result}");
    result["structuredContent"].take()
}

#[tokio::test]
#[ignore = "needs FastAPI; run tests/outside.sh"]
async fn each_user_calls_fastapi_through_rest_with_their_own_login() {
    let (app, _peer) = setup().await;
    let refused = app.user("ann").call("notes.whoami", "").await.problem(424, "authorization_required", "");
    assert!(refused["authorization_url"].is_string());
    let (ann, bob) = (signed_in(&app, "ann").await, signed_in(&app, "bob").await);

    let note = json!({"title": "Tea", "stars": null, "replies": [{"title": "Yes", "stars": 5, "replies": []}]});
    let name = json!({"name": "a b?c=d#é%2F"});
    answer(&ann, "put_note", merged(name.clone(), note.clone())).await;
    assert_eq!(answer(&ann, "get_note", name.clone()).await, note);
    let missing = json!({"status": 404, "body": {"detail": "bob@notes has no such note"}});
    assert_eq!(bob.call("notes.get_note", &name).await.ok()["structuredContent"], missing);

    answer(&ann, "expire_tokens", json!({})).await;
    let expected = json!({"user": "bob@notes", "tag": ["a&b", "c,d"], "trace": "t"});
    assert_eq!(answer(&bob, "whoami", json!({"tag": ["a&b", "c,d"], "x-trace": "t"})).await, expected);
}

#[tokio::test]
#[ignore = "needs FastAPI; run tests/outside.sh"]
async fn fastapi_gets_forms_and_files_as_they_were_given() {
    let (app, _peer) = setup().await;
    let ann = signed_in(&app, "ann").await;
    let form = json!({"text": "a=b&c + é\r\n", "topics": ["x", "y,z"]});
    assert_eq!(answer(&ann, "give_feedback", form.clone()).await, pick(&form, "text topics"));

    let upload =
        json!({"caption": "--\r\n\"é", "files": ["data:image/png;name=caf%C3%A9.png;base64,AP8NCg==", "aGk="]});
    let files = json!([["café.png", "image/png", "00ff0d0a"], ["files", "application/octet-stream", "6869"]]);
    assert_eq!(answer(&ann, "attach", upload.clone()).await, json!({"caption": upload["caption"], "files": files}));

    let thumbnail = ann.call("notes.get_thumbnail", json!({"name": "a"})).await.ok();
    assert_eq!(pick(&thumbnail["content"][0], "type mimeType"), json!(["image", "image/png"]));
    // FastAPI decodes a path before it routes it, so this would get the thumbnail too.
    ann.call("notes.get_note", json!({"name": "a/thumbnail"})).await.problem(
        422,
        "invalid_arguments",
        "another operation",
    );
}

#[tokio::test]
#[ignore = "needs FastAPI; run tests/outside.sh"]
async fn a_run_waits_for_its_users_login_and_then_calls_fastapi() {
    let (app, _peer) = setup().await;
    let model = Model::scripted([call(&[("notes__whoami", "{}")]), say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let ann = app.user("ann");
    let run = ann.post("/v1/runs", json!({"model": "p/m", "input": "Who am I?"})).await.ok();
    assert_eq!(run["actions"][0]["kind"], "authorization");

    let returned = Browser::signed_in_as("ann@notes").open(text(&run["actions"][0]["authorization_url"])).await;
    ann.complete("notes", &returned.code()).await.ok();
    ann.run_reaching(&run, "completed").await;
    assert_eq!(model.results(), [r#"{"user":"ann@notes","tag":null,"trace":null}"#]);
}

#[tokio::test]
#[ignore = "needs FastAPI; run tests/outside.sh"]
async fn mcp_clients_call_fastapi_as_their_own_user() {
    let (app, _peer) = setup().await;
    let ann = signed_in(&app, "ann").await;
    for client in Mcp::both(&ann, "/mcp", json!({})).await {
        assert!(client.call("notes__whoami", json!({})).await.said().contains("ann@notes"));
    }
    for client in Mcp::both(&app.user("bob"), "/mcp/notes", json!({})).await {
        client.call("whoami", json!({})).await.failure("authorization_required", "http");
    }

    let key = app.new_key(json!({"scopes": ["call"], "user": "ann"})).await;
    let url = format!("{}/mcp/notes?tools=search", app.node.url);
    let words =
        [&*url, key.token(), "save a note", "put_note", r#"{"name": "n", "title": "From an IDE"}"#, "From an IDE"];
    checks(Command::new(node()).arg(installed("node/search_tools.js")).args(words)).await;
}
