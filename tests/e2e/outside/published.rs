//! The published reference servers.

use super::*;

async fn everything(transport: &str) -> Program {
    Program::start(&[&node(), &npm_package("server-everything"), transport]).await
}

#[tokio::test]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn two_tenants_use_the_published_servers_and_neither_sees_the_others() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let web = everything("streamableHttp").await;
    let template = |tenant: &str, folder: &str| {
        let command = json!(node());
        let args = json!([npm_package("server-filesystem"), folder]);
        let read = json!([installed("")]);
        format!(
            "[templates.{tenant}-files]\ncommand = {command}\nargs = {args}\nread = {read}\nwrite = ['{folder}']\ntenants = ['{tenant}']\n"
        )
    };
    let templates = file_with(&(template("acme", path_of(&folders[0])) + &template("rival", path_of(&folders[1]))));
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let tenants = [("acme", app.api.clone()), ("rival", app.node.tenant("rival").await)];

    for ((name, tenant), folder) in tenants.iter().zip(&folders) {
        tenant.add_server("files", json!({"template": format!("{name}-files")})).await;
        tenant.add_server(&format!("{name}-everything"), json!({"url": web.url("/mcp")})).await;
        let time = json!({"command": installed("python/bin/mcp-server-time")});
        app.node.operator().with("Toolway-Tenant", name).add_server("time", time).await;

        let note = folder.path().join("note.txt");
        tenant.call("files.write_file", json!({"path": note, "content": name})).await.ok();
        assert_eq!(tenant.call("files.read_text_file", json!({"path": note})).await.said(), *name);
        assert!(
            tenant.call(&format!("{name}-everything.get-sum"), json!({"a": 2, "b": 40})).await.said().contains("42")
        );
        let convert = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});
        assert!(tenant.call("time.convert_time", convert).await.said().contains("T21:00:00+09:00"));
        let aliases = tenant.column("/v1/tools", "alias").await;
        assert!(
            ["files__list_directory", "time__get_current_time", &format!("{name}-everything__echo")]
                .iter()
                .all(|it| aliases.contains(&json!(it)))
        );
        let uri = tenant.column("/v1/resources", "uri").await.remove(0);
        let read = tenant.get(&format!("/v1/servers/{name}-everything/resources/read?uri={}", text(&uri))).await.ok();
        assert!(read["contents"][0]["uri"] == uri && !text(&read["contents"][0]["text"]).is_empty());
    }

    for ((_, tenant), ((other, _), folder)) in tenants.iter().zip(tenants.iter().zip(&folders).rev()) {
        for list in ["servers", "templates", "tools", "resources", "calls", "sessions"] {
            assert!(
                !tenant.get(&format!("/v1/{list}")).await.ok().to_string().contains(&format!("{other}-")),
                "{list}"
            );
        }
        tenant.call(&format!("{other}-everything.echo"), json!({"message": "hi"})).await.problem(
            404,
            "not_found",
            "server",
        );
        tenant.put("/v1/servers/theirs", json!({"template": format!("{other}-files")})).await.problem(
            400,
            "invalid_request",
            "no template",
        );
        assert_eq!(
            tenant.call("files.read_text_file", json!({"path": folder.path().join("note.txt")})).await.ok()["isError"],
            true
        );
    }
}

#[tokio::test]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn all_of_server_everything_works_on_each_transport() {
    let app = App::start().await;
    let web = everything("streamableHttp").await;
    let sse = everything("sse").await;
    let child = json!({"command": node(), "args": [npm_package("server-everything"), "stdio"]});
    for place in [json!({"url": web.url("/mcp")}), json!({"url": sse.url("/sse")}), child] {
        app.operator()
            .put("/v1/servers/s", merged(place.clone(), json!({"client_features": ["elicitation", "sampling"]})))
            .await;
        let mut steps = app
            .stream_call("s.trigger-long-running-operation", json!({"duration": 0.3, "steps": 3}))
            .await
            .rest()
            .await;
        steps.retain(|event| event.name != "session.reset");
        assert_eq!(names(&steps), ["progress", "progress", "progress", "result"], "{place}");

        let sampled = json!({"role": "assistant", "model": "m", "content": {"type": "text", "text": "Ada"}});
        for (tool, arguments, response) in [
            ("s.trigger-elicitation-request", json!({}), json!({"action": "accept", "content": {"name": "Ada"}})),
            ("s.trigger-sampling-request", json!({"prompt": "Who?"}), sampled),
        ] {
            let waiting = app.call(tool, arguments).await.problem(409, "action_required", "");
            app.answer(&waiting["actions"][0], json!({"response": response})).await.ok();
            assert!(app.ended(&waiting["call_id"]).await["result"].to_string().contains("Ada"), "{tool} on {place}");
        }
        assert!(app.call("s.simulate-research-query", json!({"topic": "otters"})).await.said().contains("otters"));

        let prompt = app.post("/v1/servers/s/prompts/args-prompt", json!({"city": "Oslo"})).await.ok();
        assert!(text(&prompt["messages"][0]["content"]["text"]).contains("Oslo"));
        let typed = json!({"ref": {"type": "ref/prompt", "name": "completable-prompt"}, "argument": {"name": "department", "value": "Eng"}});
        assert_eq!(
            app.post("/v1/servers/s/completions", typed).await.ok()["completion"]["values"],
            json!(["Engineering"])
        );

        let uri = "demo://resource/dynamic/text/1";
        let mut events = app.stream("GET", &format!("/v1/events?server=s&resource={uri}"), "").await;
        app.call("s.toggle-subscriber-updates", "").await.ok();
        while events.find("notification").await["params"]["uri"] != uri {}
        app.call("s.toggle-subscriber-updates", "").await.ok();
    }
}

#[tokio::test]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn server_filesystem_takes_its_folders_from_roots() {
    let app = App::start().await;
    let folder = tempfile::tempdir().unwrap();
    let roots = [format!("file://{}", path_of(&folder))];
    app.operator()
        .add_server("s", json!({"command": node(), "args": [npm_package("server-filesystem")], "roots": roots}))
        .await;
    until("it has read them", async || {
        app.call("s.list_allowed_directories", "").await.said().contains(path_of(&folder))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn a_restart_of_server_everything_costs_no_call() {
    let app = App::start().await;
    let mut server = everything("streamableHttp").await;
    app.add_server("s", json!({"url": server.url("/mcp")})).await;
    app.call("s.echo", json!({"message": "before"})).await.ok();
    server.child.kill().await.unwrap();
    let _restarted =
        Program::start_on(server.port, &[&node(), &npm_package("server-everything"), "streamableHttp"]).await;
    let after = app.call("s.echo", json!({"message": "after"})).await;
    assert_eq!((after.said().as_str(), after.header("toolway-session-reset")), ("Echo: after", Some("true")));
}
