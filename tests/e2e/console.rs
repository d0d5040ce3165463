//! How the console is served. `outside::console` uses it in a browser.

use crate::support::*;

#[tokio::test]
async fn its_files_are_open_to_all_under_a_policy_that_allows_nothing_foreign() {
    let app = App::start().await;
    let nobody = Api::new(&app.node.url);
    for (path, kind) in [("", "text/html"), ("/main.js", "text/javascript"), ("/styles/theme.css", "text/css")] {
        let reply = nobody.get(&format!("/console{path}")).await;
        assert_eq!((reply.status, reply.header("content-type")), (200, Some(kind)));
        let policy = reply.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe") && !policy.contains("http"));
    }
    assert_eq!(Browser::default().open(&format!("{}/console/", app.node.url)).await.url.path(), "/console");
    for path in ["missing.js", "..%2FCargo.toml", "ui", "%00"] {
        nobody.get(&format!("/console/{path}")).await.problem(404, "not_found", "no route");
    }
}

#[tokio::test]
async fn every_kind_of_caller_is_told_who_it_is() {
    let app = App::start().await;
    let all = json!(["call", "run", "approve", "manage"]);
    for (api, expected) in [
        (app.node.operator(), json!([true, null, null, all])),
        (app.operator().user("alice"), json!([true, "acme", "alice", all])),
        (app.new_key(json!({"scopes": ["approve"]})).await, json!([false, "acme", null, ["approve"]])),
        (app.new_token(json!({"user": "bob"})).await, json!([false, "acme", "bob", ["call", "run"]])),
    ] {
        assert_eq!(pick(&api.get("/v1/me").await.ok(), "operator tenant user scopes"), expected);
    }
}
