//! `toolway run`.

use futures_util::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use toolway_tests::fixture::{
    http::event_stream,
    model::{Model, call, say},
};

use super::*;

async fn setup(model: &Model) -> (App, Fixture, Shell) {
    let app = App::start().await;
    app.put("/v1/providers/p", model.provider()).await.expect(201);
    let server = app.fixture("s", json!({}), json!({})).await;
    let shell = Shell::at(&app).with("TOOLWAY_MODEL", "p/m");
    (app, server, shell)
}

#[tokio::test]
async fn the_answer_goes_to_stdout_and_the_tool_calls_to_stderr() {
    let model = Model::scripted([call(&[("s__count", r#"{"n": 1.10}"#)]), say("It is one.\x1b[2J"), say("Yes.")]).await;
    let (_app, _server, shell) = setup(&model).await;
    let plain = shell.run("toolway run --model p/other --instructions 'Be brief.' 'Count.'").await;
    assert_eq!(plain.ok(), "It is one.\\u001b[2J\n");
    assert_eq!(plain.stderr, "→ s.count {\"n\":1.10}\n← s.count succeeded: 1\n");
    let asked = &model.requests()[0];
    assert_eq!(
        [&asked["model"], &asked["messages"][0]["content"], &asked["messages"][1]["content"]],
        ["other", "Be brief.", "Count."]
    );

    let line = r#"echo Again. | toolway run - --json --allow-tool s.count --settings '{"metadata": {"k": 1}}'"#;
    let run = shell.run(line).await.json();
    assert_eq!(pick(&run, "status output_text"), json!(["completed", "It is one.\x1b[2J"]));
    assert_eq!(pick(&run["request"], "input allowed_tools metadata"), json!(["Again.", ["s.count"], {"k": 1}]));
    assert_eq!(shell.run(&format!("toolway run --continue {} Sure?", text(&run["id"]))).await.ok(), "Yes.\n");
}

#[tokio::test]
async fn the_answer_is_shown_while_the_model_is_still_writing() {
    let seen = CancellationToken::new();
    let gate = seen.clone();
    let model = Model::start(move |request, _| {
        let events = say("First, then the rest.").data(request).into_iter().map(|data| (data, gate.clone()));
        event_stream(stream::iter(events.collect::<Vec<_>>()).then(async |(data, gate)| {
            if data.contains("rest") {
                gate.cancelled().await;
            }
            format!("data: {data}\n\n")
        }))
    });
    let model = model.await;
    let (_app, _server, shell) = setup(&model).await;
    let mut terminal = shell.on_terminal("toolway run Go.");
    terminal.sees("First, then the").await;
    seen.cancel();
    assert!(terminal.ends(0).await.contains("First, then the rest.\n(15 tokens; go on with --continue run_"));
}

#[tokio::test]
async fn each_approval_is_asked_for_at_the_terminal_and_the_model_is_told_of_a_denial() {
    let model = Model::scripted([call(&[("s__count", "{}"), ("s__echo", "{}")]), say("Done.")]).await;
    let (_app, server, shell) = setup(&model).await;
    let mut terminal = shell.on_terminal("toolway run --require-approval '*' Go.");
    for _ in 0..2 {
        let screen = terminal.sees("\nApprove this call?").await.screen();
        let is_count = screen.rsplit_once("\nApprove").unwrap().0.ends_with("s.count {}");
        terminal.answers("[y/N]", if is_count { "y" } else { "n" }).await;
    }
    let screen = terminal.ends(0).await;
    assert!(["← s.count succeeded: 1", "← s.echo denied", "Done."].iter().all(|it| screen.contains(it)), "{screen}");
    assert_eq!(model.results(), ["1", "Error (denied): the call was denied"]);
    assert_eq!(server.seen("tools/call").len(), 1);
}

#[tokio::test]
async fn with_no_terminal_a_run_that_needs_an_approval_is_left_to_be_followed_later() {
    let model = Model::scripted([call(&[("s__count", "{}")]), say("Done.")]).await;
    let (app, server, shell) = setup(&model).await;
    let left = shell.run("toolway run --require-approval s.count Go.").await;
    left.ended(1, "waits for");
    assert_eq!(server.executions(), 0);
    let quoted: Vec<_> = left.stderr.split('`').filter(|part| part.starts_with("toolway ")).collect();
    shell.run(quoted[0]).await.shows(&["approved"]);
    assert_eq!(shell.run(quoted[1]).await.ended(0, "← s.count succeeded").stdout, "Done.\n");
    assert_eq!(app.column("/v1/runs", "status").await, ["completed"]);
}

#[tokio::test]
async fn ctrl_c_cancels_a_run_and_a_broken_connection_does_not() {
    let model = Model::scripted([call(&[("s__held", "{}")]), say("Done.")]).await;
    let (app, server, shell) = setup(&model).await;
    let mut terminal = shell.on_terminal("toolway run Go.");
    terminal.sees("Calling s.held").await.interrupt();
    terminal.ends(130).await;
    assert_eq!(app.column("/v1/runs", "status").await, ["cancelled"]);

    let relay = Relay::start(app.node.url.trim_start_matches("http://").parse().unwrap(), None).await;
    let mut terminal = shell.with("TOOLWAY_URL", &format!("http://{}", relay.address)).on_terminal("toolway run Go.");
    terminal.sees("Calling s.held").await;
    relay.set_cut(true);
    terminal.sees("resuming").await;
    server.release.send_replace(true);
    relay.set_cut(false);
    let screen = terminal.ends(0).await;
    assert_eq!(["→ s.held", "← s.held", "Done."].map(|it| screen.matches(it).count()), [1; 3], "{screen}");
}

#[tokio::test]
async fn a_run_that_cannot_start_or_that_fails_says_why() {
    let model = Model::scripted([say("Done.")]).await;
    let (app, _server, shell) = setup(&model).await;
    shell.run("toolway run --model absent/m Go.").await.ended(2, "absent");
    shell.run(r#"toolway run --settings '{"modle": 1}' Go."#).await.ended(2, "modle");
    app.put("/v1/providers/p", merged(model.provider(), json!({"api_key": "wrong"}))).await.ok();
    assert_eq!(shell.run("toolway run Go.").await.ended(3, "Incorrect API key").stdout, "");
}

#[tokio::test]
async fn a_key_for_an_agent_runs_it_on_its_own_model_whatever_the_default_is() {
    let model = Model::scripted([say("Hi.")]).await;
    let (app, _server, shell) = setup(&model).await;
    app.put("/v1/agents/support", json!({"model": "p/own"})).await.expect(201);
    let key = shell.run("toolway keys add chat --allow-agent support --json").await.json();
    assert_eq!(pick(&key, "allowed_agents scopes"), json!([["support"], ["run"]]));

    assert_eq!(shell.run("toolway run --agent support Hello").await.ok(), "Hi.\n");
    assert_eq!(model.requests()[0]["model"], "own");
}
