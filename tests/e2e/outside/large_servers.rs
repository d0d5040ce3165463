//! The tool lists of large published servers. They are started with made-up credentials, and no tool is called.

use toolway_tests::fixture::model::{KINDS, Model, definitions, say, vendors};

use super::*;

/// OpenAI's limit for one request.
const BATCH: usize = 128;

/// Each server's name, its settings, and the number of its tools.
fn servers() -> [(&'static str, Value, usize); 9] {
    let npm = |program: &str, arguments: &[&str], env: Value| {
        let program = installed(&format!("large-servers/node_modules/.bin/{program}"));
        json!({"command": node(), "args": ([&[&*program], arguments].concat()), "env": env})
    };
    let none = json!({});
    let unused = "not-a-real-credential";
    let account = format!("AC{zeros}/SK{zeros}:{unused}", zeros = "0".repeat(32));
    let atlassian = json!({"JIRA_URL": "http://127.0.0.1:9", "JIRA_PERSONAL_TOKEN": unused, "TOOLSETS": "all",
        "CONFLUENCE_URL": "http://127.0.0.1:9", "CONFLUENCE_PERSONAL_TOKEN": unused});
    let gitlab = json!({"GITLAB_PERSONAL_ACCESS_TOKEN": unused, "GITLAB_TOOLSETS": "all"});
    let no_updates = json!({"CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1"});
    [
        ("twilio", npm("twilio-mcp-server", &[&account], none.clone()), 197),
        ("notion", npm("notion-mcp-server", &[], none.clone()), 24),
        ("atlassian", json!({"command": installed("python-old/bin/mcp-atlassian"), "env": atlassian}), 98),
        (
            "playwright",
            npm("playwright-mcp", &["--caps", "vision,pdf,devtools,network,storage,testing"], none.clone()),
            71,
        ),
        ("chrome", npm("chrome-devtools-mcp", &["--no-usage-statistics"], no_updates), 33),
        ("gitlab", npm("mcp-gitlab", &[], gitlab), 292),
        ("github", npm("mcp-server-github", &[], none), 26),
        ("hubspot", npm("mcp-hubspot", &[], json!({"PRIVATE_APP_ACCESS_TOKEN": unused})), 21),
        ("firecrawl", npm("firecrawl-mcp", &[], json!({"FIRECRAWL_API_KEY": unused})), 29),
    ]
}

/// Runs the model with all of these tools, as many at a time as it takes, and checks that it gets each.
async fn offer(app: &App, model: &Model, aliases: &[String]) {
    for batch in aliases.chunks(BATCH) {
        let run = app.post("/v1/runs", json!({"model": "p/m", "input": "Go.", "allowed_tools": batch})).await.ok();
        assert_eq!(
            pick(&run, "stop_reason tool_errors server_errors"),
            json!(["answered", [], []]),
            "{}",
            run["error"]
        );
        let request = model.requests().pop().unwrap();
        assert_eq!(definitions(&request).iter().map(|(name, ..)| *name).collect::<Vec<_>>(), batch);
    }
}

/// Checks that the strict stand-ins for every provider, and the TypeScript SDK, accept all of the app's tools.
pub(super) async fn assert_all_accept(app: &App, aliases: &[String]) {
    let model = Model::scripted([say("Done.")]).await;
    for kind in KINDS {
        app.put("/v1/providers/p", model.provider_of(kind)).await;
        offer(app, &model, aliases).await;
    }
    assert_eq!(model.refusals(), Vec::<String>::new());
    let schemas: Vec<_> =
        model.requests().iter().flat_map(|it| definitions(it).into_iter().map(|it| it.2.clone())).collect();
    python("valid_schemas.py", &[path_of(&file_with(&json!(schemas[..aliases.len()]).to_string()))]).await;

    app.put("/v1/providers/p", model.provider()).await.ok();
    for vendor in [vendors::azure, vendors::gemini] {
        model.enforce(vendor);
        offer(app, &model, aliases).await;
        assert!(!model.refusals().is_empty());
    }

    let expected = file_with(&json!(aliases).to_string());
    let arguments =
        [&installed("node/list_tools.js"), &format!("{}/mcp", app.node.url), app.token(), path_of(&expected)];
    checks(Command::new(node()).args(arguments)).await;
}

#[tokio::test]
#[ignore = "needs the published servers; run tests/outside.sh"]
async fn every_tool_of_nine_large_servers_reaches_each_model_and_the_typescript_client() {
    let app = App::start().await;
    let mut aliases = Vec::new();
    let mut servers = servers();
    servers.sort_by_key(|(name, ..)| *name);
    for (name, settings, count) in servers {
        app.operator().add_server(name, merged(settings, json!({"timeout_seconds": 120}))).await;
        let listed = app.column(&format!("/v1/servers/{name}/tools?limit=1000"), "alias").await;
        assert_eq!(listed.len(), count, "{name}");
        aliases.extend(listed.iter().map(|alias| text(alias).to_owned()));
    }

    assert_all_accept(&app, &aliases).await;
}
