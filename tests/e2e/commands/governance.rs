//! Toolsets, attributes and rules, from the command line.

use super::*;

#[tokio::test]
async fn a_toolset_is_made_checked_and_called() {
    let app = App::start().await;
    let _server = app.fixture("s", json!({}), json!({})).await;
    let shell = Shell::at(&app);
    shell.run("toolway servers add set --tool s.echo --tool 's.c*'").await.shows(&["s.echo,s.c*"]);
    shell.run("toolway servers check set").await.ended(0, "3 tools.");

    let fixed = json!({"tools": [{"tool": "s.echo", "arguments": {"id": {"from": "attributes.id"}}}]});
    shell.run(&format!("toolway servers update set '{fixed}'")).await.ok();
    let as_c3 = r#"toolway call --user Zoë --attributes '{"id": "ç3"}' set echo --json '{}'"#;
    assert_eq!(shell.run(as_c3).await.echoed(), r#"{"id":"ç3"}"#);
    let key = shell.run("toolway keys add --allow-tool 'set.*' --attribute id=c1 --json").await.json();
    let customer = shell.with("TOOLWAY_KEY", text(&key["secret"]));
    let call = r#"toolway call set echo --json '{"id": "c2"}'"#;
    assert_eq!(customer.run(call).await.echoed(), r#"{"id":"c1"}"#);

    shell.run(&format!(r#"toolway keys update {} '{{"attributes": {{"id": 3}}}}'"#, text(&key["id"]))).await.ok();
    assert_eq!(customer.run(call).await.echoed(), r#"{"id":3}"#);
}

#[tokio::test]
async fn rules_hold_for_the_command_line() {
    let app = App::start().await;
    let server = app.fixture("s", json!({}), json!({})).await;
    let shell = Shell::at(&app);
    let rule = |when, effect| json!({"tools": ["s.echo"], "when": when, "effect": effect, "message": "Too much."});
    app.put("/v1/rules/never", rule("args.n > 1000", "deny")).await.expect(201);
    app.put("/v1/rules/large", rule("args.n > 100", "require_approval")).await.expect(201);
    shell.run(r#"toolway call s echo --json '{"n": 5000}'"#).await.ended(1, "denied by the rule `never`: Too much.");

    let mut terminal = shell.on_terminal(r#"toolway call s echo --json '{"n": 500}'"#);
    terminal.sees("Too much.").await.answers("[y/N]", "n").await;
    terminal.ends(1).await;

    let action = app.call("s.echo", json!({"n": 500})).await.expect(409)["actions"][0].take();
    shell.run(&format!(r#"toolway actions approve {} --arguments '{{"n": 1.10}}'"#, text(&action["id"]))).await.ok();
    app.ended(&action["call_id"]).await;
    let [sent] = &server.seen("tools/call")[..] else { panic!("only one call may be sent") };
    assert!(sent.text.contains(r#"{"n": 1.10}"#), "{}", sent.text);
}
