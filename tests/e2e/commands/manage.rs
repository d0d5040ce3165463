//! `tenants`, `keys`, `servers` and `providers`.

use toolway_tests::fixture::model::{KEY, Model, say};

use super::*;

#[tokio::test]
async fn an_operator_adds_a_tenant_and_a_key_and_erases_a_tenant_only_when_sure() {
    let app = App::start().await;
    Shell::at(&app).run("toolway tenants").await.ended(1, "operator");
    let shell = Shell::at(&app).with("TOOLWAY_KEY", ADMIN_TOKEN);
    shell.run("toolway tenants add beta").await.shows(&["beta"]);
    shell.run(r#"toolway tenants update beta '{"retention_days": 7}'"#).await.ok();
    shell.run("toolway tenants add beta").await.ended(1, "--replace");
    assert_eq!(shell.run("toolway tenants get beta").await.json()["retention_days"], 7);
    let rows = shell.run("toolway tenants").await.rows();
    assert!(rows.len() == 3 && rows[0] == "NAME DISABLED CREATED LIMITS", "{rows:?}");

    let made = shell.run("toolway keys add ci --tenant beta --scope call,run --allow-tool 'demo.*'").await;
    let key = app.with_token(made.ok().trim_end());
    key.get("/v1/tools").await.ok();
    let listed = shell.run("toolway keys list --tenant beta --json").await.json()["data"][0].take();
    assert_eq!(pick(&listed, "name scopes allowed_tools"), json!(["ci", ["call", "run"], ["demo.*"]]));
    let id = text(&listed["id"]);
    let row = shell.run("toolway keys --tenant beta").await.rows().remove(1);
    assert!(row.starts_with(&format!("{id} ci - call,run demo.* - 20")), "{row}");
    let rotated = shell.run(&format!("toolway keys rotate {id} --tenant beta --overlap-seconds 0")).await;
    key.get("/v1/tools").await.expect(401);
    let key = app.with_token(rotated.ok().trim_end());
    key.get("/v1/tools").await.ok();
    shell.run(&format!("TOOLWAY_TENANT=beta toolway keys remove {id}")).await.ok();
    key.get("/v1/tools").await.expect(401);

    shell.run("yes | toolway tenants remove beta").await.ended(1, "--yes");
    let mut terminal = shell.on_terminal("toolway tenants remove beta");
    terminal.answers("[y/N]", "y").await;
    terminal.ends(0).await;
    assert_eq!(app.node.operator().column("/v1/tenants", "name").await, ["acme"]);
    shell.run("toolway tenants remove acme --yes").await.ended(0, "Removed acme");
}

#[tokio::test]
async fn a_server_is_added_checked_changed_and_removed() {
    let app = App::start().await;
    let server = Fixture::start(json!({})).await;
    let shell = Shell::at(&app).with("URL", &server.url());
    shell.run("toolway servers add s --url $URL --header 'X-Key: a:b' --disable-tool crash").await.ok();
    shell.run("toolway servers add s --url $URL").await.ended(1, "exists already");
    shell.run(r#"toolway servers add t --oauth --settings '{"auth": {}}'"#).await.ended(2, "a flag gives `auth` too");
    app.call("s.echo", "").await.ok();
    assert_eq!(server.seen("tools/call")[0].headers["x-key"], "a:b");
    assert_eq!(shell.run("toolway servers").await.rows()[1], format!("s headers no no {}", server.url()));
    let servers = app.get("/v1/servers").await.ok();
    assert_eq!(&shell.run("toolway servers --json").await.json()["data"], present(&servers["data"]));
    shell.run("toolway servers check s").await.ended(0, "on MCP 2025-11-25").shows(&["handshake"]);

    shell
        .run(r#"toolway servers add s --replace --url $URL --token - --settings '{"timeout_seconds": 5}' <<<t0ken"#)
        .await
        .ok();
    app.call("s.echo", "").await.ok();
    assert_eq!(server.seen("tools/call")[1].headers["authorization"], "Bearer t0ken");
    assert_eq!(shell.run("toolway servers get s").await.json()["timeout_seconds"], 5);
    shell.run(r#"toolway servers update s '{"timeout": 5}'"#).await.ended(2, "timeout");
    shell.run(r#"toolway servers update s "{\"url\": \"$URL/absent\"}""#).await.ok();
    shell.run("toolway servers check s").await.ended(3, "`s` does not work");
    shell.run("toolway servers remove s").await.ok();
    shell.run("toolway servers get s").await.ended(2, "`s`");
}

#[tokio::test]
async fn only_the_operator_adds_a_command() {
    let app = App::start().await;
    let child = stdio::command(json!({}));
    let words = [&child["command"]].into_iter().chain(child["args"].as_array().unwrap());
    let words: String = words.map(|word| format!(" '{}'", text(word))).collect();
    let shell = Shell::at(&app);
    let line = format!("toolway servers add child --env A=b=c --{words}");
    shell.run(&line).await.ended(1, "operator");
    shell.with("TOOLWAY_KEY", ADMIN_TOKEN).with("TOOLWAY_TENANT", "acme").run(&line).await.ok();
    assert_eq!(shell.run("toolway call child inspect").await.json()["env"]["A"], "b=c");
}

#[tokio::test]
async fn a_provider_is_added_with_its_key_from_stdin() {
    let app = App::start().await;
    let model = Model::scripted([say("Hello.")]).await;
    let shell = Shell::at(&app);
    let url = model.served.url("/v1");
    shell.run(&format!("toolway providers add p --kind openai_chat --base-url {url} --api-key - <<<{KEY}")).await.ok();
    assert_eq!(shell.run("toolway providers").await.rows()[1], format!("p openai_chat no {url}"));
    assert_eq!(shell.run("toolway run --model p/m Hi").await.ok(), "Hello.\n");
    shell.run("toolway providers remove p").await.ok();
    assert_eq!(shell.run("toolway providers --json").await.json(), json!({"data": []}));
}
