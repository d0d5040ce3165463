//! Every spelling of a tool that Toolway shows names it in a pattern.

use toolway_tests::fixture::{
    identity::IdentityProvider,
    model::{Model, call, say},
};

use crate::support::*;

const CRM_DELETE: [&str; 6] = ["crm.delete", "crm__delete", "*.crm__delete", "crm__del*", "*__delete", " crm.delete,"];

/// An app with the servers `crm` and `git`, whose tools echo.
async fn setup() -> (App, Fixture, Fixture) {
    let app = App::start().await;
    let tools = |names: &[&str]| names.iter().map(|it| json!({"name": it})).collect::<Value>();
    let crm = app.fixture("crm", json!({"tools": tools(&["delete", "read"])}), json!({})).await;
    let git = app.fixture("git", json!({"tools": tools(&["write", "drop", "read", "log.short"])}), json!({})).await;
    (app, crm, git)
}

async fn run(api: &Api, options: Value) -> Value {
    api.post("/v1/runs", merged(json!({"model": "p/m", "input": "Go."}), options)).await.ok()
}

async fn add_model(app: &App, tool: &str) -> Model {
    let model = Model::scripted([call(&[(tool, "{}")]), say("Done.")]).await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    model
}

#[tokio::test]
async fn a_server_requires_approval_for_a_tool_in_any_spelling() {
    let (app, crm, _git) = setup().await;
    for spelling in CRM_DELETE {
        app.patch("/v1/servers/crm", json!({"require_approval": [spelling]})).await.ok();
        app.call("crm.delete", "").await.problem(409, "action_required", "");
        assert!(crm.seen("tools/call").is_empty(), "{spelling}");
    }
    app.call("crm.read", "").await.ok();
}

#[tokio::test]
async fn a_server_disables_a_tool_by_its_hashed_alias() {
    let (app, _crm, _git) = setup().await;
    let alias = app.get("/v1/servers/git/tools/log.short").await.ok()["alias"].take();
    app.patch("/v1/servers/git", json!({"disabled_tools": [alias]})).await.ok();
    app.post("/v1/servers/git/tools/log.short", "").await.problem(404, "not_found", "log.short");
}

#[tokio::test]
async fn a_run_requires_approval_for_a_tool_in_any_spelling() {
    let (app, crm, _git) = setup().await;
    let _model = add_model(&app, "crm__delete").await;
    for spelling in CRM_DELETE {
        let run = run(&app, json!({"require_approval": [spelling]})).await;
        assert_eq!(pick(&run, "status unmatched_patterns"), json!(["requires_action", []]), "{spelling}");
    }
    assert!(crm.seen("tools/call").is_empty());
}

#[tokio::test]
async fn a_run_disables_a_tool_in_any_spelling() {
    let (app, crm, _git) = setup().await;
    let model = add_model(&app, "crm__delete").await;
    for spelling in CRM_DELETE {
        assert_eq!(run(&app, json!({"disabled_tools": [spelling]})).await["tool_calls"][0]["status"], "failed");
    }
    for request in non_empty(model.requests()) {
        assert!(!present(&request["tools"]).to_string().contains("crm__delete"));
    }
    assert!(crm.seen("tools/call").is_empty());
}

#[tokio::test]
async fn an_exception_of_a_key_token_or_group_holds_however_it_was_typed() {
    let (app, _crm, git) = setup().await;
    let provider = IdentityProvider::start().await;
    for exception in ["!git.write ", "!git.write, !git.drop", "! git.write", "\u{200b}!git.write", "!git__write"] {
        let rights = json!({"allowed_tools": ["git.*", exception]});
        let jwt = merged(provider.trusted_for("acme"), json!({"group_rights": {"*": rights}}));
        app.change_tenant(json!({"jwt": jwt})).await;
        let member = app.with_token(&provider.key.sign(json!({})));
        let token = app.new_token(merged(rights.clone(), json!({"user": "alice"}))).await;
        for caller in [app.new_key(rights.clone()).await, token, member] {
            caller.call("git.write", "").await.problem(404, "not_found", "write");
            caller.call("git.read", "").await.ok();
        }
        assert!(app.column("/v1/keys", "allowed_tools").await.contains(&rights["allowed_tools"]), "{exception:?}");
    }
    assert!(non_empty(git.seen("tools/call")).all(|seen| seen.json["params"]["name"] == "read"));
}

#[tokio::test]
async fn an_alias_allows_only_the_tool_of_its_own_server() {
    let (app, _crm, _git) = setup().await;
    let lookalikes = json!({"tools": [{"name": "git.write"}, {"name": "git__write"}, {"name": "write"}]});
    let _others = join_all(["evil", "git__x"].map(|name| app.fixture(name, lookalikes.clone(), json!({})))).await;
    for pattern in ["git.write", "git__write", "git__*"] {
        let mut servers = app.new_key(json!({"allowed_tools": [pattern]})).await.column("/v1/tools", "server").await;
        servers.dedup();
        assert_eq!(servers, ["git"], "{pattern}");
    }
}

#[tokio::test]
async fn an_excepted_model_is_refused_in_any_spelling() {
    let (app, _crm, _git) = setup().await;
    let _model = add_model(&app, "crm__read").await;
    let key = app.new_key(json!({"allowed_models": ["p/*", "!p/huge, ! p/big "]})).await;
    for model in ["p/big", "p/BIG", "p/big:latest", "p/big "] {
        key.post("/v1/runs", json!({"model": model, "input": "Go."})).await.problem(403, "forbidden", "allowed_models");
    }
    assert_eq!(run(&key, json!({})).await["status"], "completed");
}

#[tokio::test]
async fn a_check_names_the_patterns_that_match_nothing() {
    let (app, _crm, _git) = setup().await;
    let lists = json!({"disabled_tools": ["crm__read", "raed"], "require_approval": ["git.delete"], "retry_safe": ["*", "!x*"]});
    app.patch("/v1/servers/crm", lists).await.ok();
    let check = app.post("/v1/servers/crm/check", "").await.ok();
    assert_eq!(check["unmatched_patterns"], json!(["raed", "git.delete", "!x*"]));
}

#[tokio::test]
async fn a_run_names_the_patterns_that_match_nothing() {
    let (app, _crm, _git) = setup().await;
    let _model = add_model(&app, "crm__read").await;
    let lists = json!({
        "allowed_tools": ["*", "!git.*", "cmr.*"],
        "disabled_tools": ["crm.delete", "*.dorp"],
        "require_approval": ["crm__delte"],
    });
    assert_eq!(run(&app, lists).await["unmatched_patterns"], json!(["cmr.*", "*.dorp", "crm__delte"]));
}

#[tokio::test]
async fn a_check_and_a_run_name_the_patterns_of_their_key_that_match_nothing() {
    let (app, _crm, _git) = setup().await;
    let _model = add_model(&app, "git__read").await;
    let patterns = ["git.*", "crm.read", "!git.write ", "!git.dorp", "!gti.drop", "!*.delete", "!*.purge"];
    let key = app.new_key(json!({"allowed_tools": patterns})).await;
    // A check sees one server, so it cannot tell that no other has a tool `purge`.
    assert_eq!(
        key.post("/v1/servers/git/check", "").await.ok()["unmatched_patterns"],
        json!(["!git.dorp", "!gti.drop"])
    );
    assert_eq!(run(&key, json!({})).await["unmatched_patterns"], json!(["!git.dorp", "!gti.drop", "!*.purge"]));
}
