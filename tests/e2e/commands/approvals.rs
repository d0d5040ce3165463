//! Calls that wait for a person.

use super::*;

async fn setup() -> (App, Fixture, Shell) {
    let app = App::start().await;
    let settings = json!({"require_approval": ["count"], "client_features": ["elicitation"]});
    let server = app.fixture("s", json!({}), settings).await;
    let shell = Shell::at(&app);
    (app, server, shell)
}

#[tokio::test]
async fn a_terminal_shows_all_arguments_and_only_a_yes_approves() {
    let (app, server, shell) = setup().await;
    let call = format!(r#"toolway call s count --json '{{"first": "{}", "last": 1.10}}'"#, "x".repeat(500));
    for (answer, code, end, executions) in [("", 1, "denied", 0), ("no", 1, "denied", 0), ("y", 0, r#""text":"1""#, 1)]
    {
        let mut terminal = shell.on_terminal(&call);
        terminal.sees("s.count {").await.sees(r#""last": 1.10"#).await.answers("[y/N]", answer).await;
        terminal.sees(end).await;
        terminal.ends(code).await;
        assert_eq!(server.executions(), executions);
    }
    let mut terminal = shell.on_terminal(&call);
    terminal.sees("[y/N]").await.interrupt();
    assert!(terminal.ends(130).await.contains("is cancelled"));
    assert_eq!(app.column("/v1/actions?status=pending", "id").await, [""; 0]);
}

#[tokio::test]
async fn with_no_terminal_a_call_says_how_to_approve_it_or_waits_for_that() {
    let (app, server, shell) = setup().await;
    let unattended = shell.run("yes | toolway call s count").await;
    let id = app.column("/v1/actions", "id").await.remove(0);
    unattended.ended(1, &format!("`toolway actions approve {}`", text(&id)));
    assert_eq!(shell.run("toolway actions").await.rows()[1], format!("{} approval pending - s count {{}}", text(&id)));
    shell.run(&format!("toolway actions deny {} --reason no", text(&id))).await.shows(&["denied"]);
    assert_eq!(server.executions(), 0);

    let approve = async {
        let pending = async || app.column("/v1/actions?status=pending", "id").await;
        until("the call waits", async || !pending().await.is_empty()).await;
        shell.run(&format!("toolway actions approve {}", text(&pending().await[0]))).await.shows(&["approved"]);
    };
    assert_eq!(tokio::join!(shell.run("toolway call --wait s count"), approve).0.said(), "1");
}

#[tokio::test]
async fn a_key_that_may_not_approve_waits_for_one_that_may() {
    let (app, server, shell) = setup().await;
    let key = app.new_key(json!({"scopes": ["call"]})).await;
    let mut terminal = shell.with("TOOLWAY_KEY", key.token()).on_terminal("toolway call s count");
    terminal.answers("[y/N]", "y").await;
    terminal.sees("waits for `toolway actions approve").await;
    assert_eq!(server.executions(), 0);
    app.answer(&app.get("/v1/actions").await.ok()["data"][0], json!({"approve": true})).await.ok();
    terminal.ends(0).await;
}

#[tokio::test]
async fn a_servers_form_is_filled_in_at_the_terminal() {
    let (_app, _server, shell) = setup().await;
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}});
    let form = json!({"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": schema}});
    let mut terminal = shell.on_terminal(&format!("toolway call s ask --json '{}'", json!({"requests": {"q": form}})));
    terminal.sees("s.ask asks: Who?").await;
    for (question, answer) in
        [("[y/N]", "y"), ("name <TEXT>:", "Ada"), ("age <NUMBER>:", "old"), ("age <NUMBER>:", "36")]
    {
        terminal.answers(question, answer).await;
    }
    assert!(terminal.ends(0).await.contains(r#"{"action":"accept","content":{"name":"Ada","age":36}}"#));
}
