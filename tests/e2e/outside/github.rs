//! GitHub's REST API, from its published description. Calls go to a stand-in on loopback.

use toolway_tests::fixture::rest::Rest;

use super::{large_servers::assert_all_accept, *};

async fn setup() -> (App, Rest, usize) {
    let path = installed("large-servers/node_modules/@octokit/openapi/generated/api.github.com.json");
    let description = std::fs::read_to_string(path).unwrap();
    let parsed: Value = serde_json::from_str(&description).unwrap();
    let path_items = parsed["paths"].as_object().unwrap().values().map(|item| item.as_object().unwrap());
    let operations = path_items.flatten().filter(|(_, member)| member.get("responses").is_some()).count();
    let rest = Rest::start(description).await;
    let app = App::start().await;
    let settings = json!({"url": rest.served.url(""), "auth": {"type": "bearer", "token": "not-a-real-credential"}});
    app.add_server("github", merged(rest.settings(), settings)).await;
    (app, rest, operations)
}

#[tokio::test]
#[ignore = "needs GitHub's description; run tests/outside.sh"]
async fn nearly_all_of_githubs_operations_are_tools_that_every_model_and_the_typescript_client_accept() {
    let (app, _rest, operations) = setup().await;
    let report = app.post("/v1/servers/github/check", "").await.ok();
    let listed = app.column("/v1/servers/github/tools?limit=10000", "alias").await;
    eprintln!("{} of {operations} operations are tools; skipped: {}", listed.len(), report["skipped"]);
    assert_eq!(listed.len() + report["skipped"].as_array().unwrap().len(), operations);
    assert!(operations > 1000 && listed.len() * 100 >= operations * 98);

    let aliases: Vec<_> = listed.iter().map(|alias| text(alias).to_owned()).collect();
    assert_all_accept(&app, &aliases).await;
}

#[tokio::test]
#[ignore = "needs GitHub's description; run tests/outside.sh"]
async fn the_typescript_client_finds_and_calls_one_of_githubs_operations() {
    let (app, rest, _) = setup().await;
    let arguments = json!({"owner": "acme", "repo": "shop", "issue_number": 7, "body": "Fixed."}).to_string();
    let url = format!("{}/mcp?tools=search", app.node.url);
    let words = [
        &*url,
        app.token(),
        "create an issue comment",
        "github__issues_create-comment",
        &arguments,
        "/repos/acme/shop/issues/7/comments",
    ];
    checks(Command::new(node()).arg(installed("node/search_tools.js")).args(words)).await;
    assert_eq!(rest.calls()[0].json, json!({"body": "Fixed."}));
}
