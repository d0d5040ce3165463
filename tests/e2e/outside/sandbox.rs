//! Real Node and Python servers under a template's sandbox. All that they try is on this test's own things.

use super::*;

/// Each language as the servers `NAME` and, as the proof that an attempt can succeed, `NAME-open` with no sandbox.
async fn confined(limits: &str) -> (App, tempfile::NamedTempFile) {
    let python = installed("python/bin/python");
    let home = std::fs::canonicalize(&python).unwrap().ancestors().nth(2).unwrap().to_owned();
    let read = json!([installed(""), in_peers(""), home]);
    let programs =
        [("node", node(), installed("node/confined.js").into()), ("python", python, in_peers("confined.py"))];
    let mut templates = String::new();
    for (name, command, script) in programs {
        for (suffix, more) in [("", limits), ("-open", "sandbox = false")] {
            let (command, args) = (json!(command), json!([script]));
            templates += &format!(
                "[templates.{name}{suffix}]\ncommand = {command}\nargs = {args}\nread = {read}\n{more}\n\
                 variables = {{ TOKEN = {{}} }}\nenv = {{ FASTMCP_CHECK_FOR_UPDATES = 'off' }}\n"
            );
        }
    }
    let templates = file_with(&templates);
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    for name in ["node", "node-open", "python", "python-open"] {
        app.add_server(name, json!({"template": name, "variables": {"TOKEN": format!("secret-of-{name}")}})).await;
    }
    (app, templates)
}

async fn attempt(api: &Api, server: &str, tool: &str, target: impl ToString) -> String {
    api.call(&format!("{server}.{tool}"), json!({"target": target.to_string()})).await.said()
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn a_child_reaches_nothing_of_the_gateways_or_of_another_childs() {
    let ((app, templates), folder) = (confined("").await, tempfile::tempdir().unwrap());
    let (socket, tcp) = (folder.path().join("socket"), Fixture::start(json!({})).await);
    let _unix = tokio::net::UnixListener::bind(&socket).unwrap();
    for server in ["node", "python"] {
        // The same template, for another user.
        let sibling: Value = serde_json::from_str(&attempt(&app.user("other"), server, "describe", "").await).unwrap();
        let (gateway, other, file) =
            (app.node.pid(), &sibling["pid"], format!("{}/own", text(&sibling["env"]["HOME"])));
        assert_eq!(attempt(&app.user("other"), server, "write", "own").await, "done");
        assert_eq!(sibling["env"]["TOKEN"], format!("secret-of-{server}"));
        assert!(!sibling.to_string().contains(MASTER_KEY) && !sibling.to_string().contains("postgres://"));
        let mut forbidden = vec![
            ("read", format!("/proc/{gateway}/environ"), "EACCES"),
            ("read", format!("/proc/{gateway}/cmdline"), "EACCES"),
            ("read", path_of(&templates).to_owned(), "EACCES"),
            ("read", format!("/proc/{other}/environ"), "EACCES"),
            ("read", format!("/proc/{other}/cwd/own"), "EACCES"),
            ("read", file.clone(), "EACCES"),
            ("write", file, "EACCES"),
            ("tcp", tcp.served.address.port().to_string(), "EACCES"),
            ("udp", String::new(), "EACCES"),
            ("unix", path_of(&socket).to_owned(), "EACCES"),
            // This one needs Linux 6.12.
            ("signal", gateway.to_string(), "EPERM"),
        ];
        forbidden.extend((server == "python").then(|| ("limits", gateway.to_string(), "EACCES")));
        for (tool, target, refusal) in forbidden {
            assert_eq!(attempt(&app, server, tool, &target).await, refusal, "{server} {tool} {target}");
            assert_eq!(
                attempt(&app, &format!("{server}-open"), tool, &target).await,
                "done",
                "{server} {tool} {target}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs the SDKs; run tests/outside.sh"]
async fn a_child_gets_only_its_templates_memory_files_and_time() {
    let (app, _templates) =
        confined("limits = { memory_mib = 600, cpu_seconds = 12, open_files = 100, file_mib = 2 }").await;
    for (server, no_memory) in [("node", "RangeError"), ("python", "ENOMEM")] {
        for (tool, within, beyond, refusal) in
            [("allocate", 50, 700, no_memory), ("fill", 1, 3, "EFBIG"), ("open", 10, 200, "EMFILE")]
        {
            assert_eq!(attempt(&app, server, tool, within).await, "done", "{server} {tool}");
            assert_eq!(attempt(&app, server, tool, beyond).await, refusal, "{server} {tool}");
        }
    }
    app.call("python.spin", json!({"target": ""})).await.problem(502, "outcome_unknown", "SIGKILL");
}
