//! Servers that are child processes.

#[cfg(target_os = "linux")]
mod install;
#[cfg(target_os = "linux")]
mod leftovers;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod memory;

use toolway_tests::fixture::sibling;

use crate::support::*;

/// Has the server's process run a shell script, and returns the reply.
#[cfg(target_os = "linux")]
async fn run_script(api: &Api, server: &str, script: &str) -> Reply {
    api.call(&format!("{server}.inspect"), json!({"run": ["sh", "-c", script, sibling("fixture")]})).await
}

/// A wrapper whose two grandchildren ignore TERM, one of them in a process group of its own. They write their ids to
/// `pids`.
fn stubborn(pids: &str) -> Value {
    let script = r#"trap '' TERM; sleep 300 & echo $! >"$1"; set -m; sleep 300 & echo $! >>"$1"; set +m; "$0" scripted {}; sleep 300"#;
    json!({"command": "bash", "args": ["-c", script, sibling("fixture"), pids]})
}

/// Gives the ids of the tree's processes, or nothing if one of them has ended already.
async fn start_tree(app: &App, pids: &str) -> Option<Vec<u64>> {
    let server = app.call("s.inspect", "").await.ok()["pid"].as_u64().unwrap();
    let tree: Vec<_> =
        std::fs::read_to_string(pids).unwrap().lines().map(|pid| pid.parse().unwrap()).chain([server]).collect();
    assert_eq!(tree.len(), 3);
    tree.iter().all(|pid| is_running(*pid)).then_some(tree)
}

#[tokio::test]
async fn a_whole_process_tree_ends_when_its_session_idles_out_or_the_gateway_stops() {
    let mut app = App::start().await;
    let pids = file_with("");
    app.operator().add_server("s", stubborn(path_of(&pids))).await;
    let tree = with_enough_seconds(async |seconds| {
        app.operator().patch("/v1/servers/s", json!({"idle_seconds": seconds})).await.ok();
        start_tree(&app, path_of(&pids)).await
    })
    .await;
    until("the tree has ended", async || !tree.iter().any(|pid| is_running(*pid))).await;
    assert_eq!(app.column("/v1/sessions", "id").await, [""; 0]);

    app.operator().patch("/v1/servers/s", json!({"idle_seconds": null})).await.ok();
    let tree = start_tree(&app, path_of(&pids)).await.unwrap();
    assert!(app.node.end(Signal::TERM).await.success());
    assert!(!tree.iter().any(|pid| is_running(*pid)));
}

#[tokio::test]
async fn a_flood_on_stderr_stops_nothing_and_its_tail_is_kept() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({}))).await;
    app.call("s.inspect", json!({"stderr": 9_000_000, "say": "last words"})).await.ok();
    let tail = async || text(&app.post("/v1/servers/s/check", "").await.ok()["stderr"]).to_owned();
    until("the tail is read", async || tail().await.ends_with("last words\n")).await;
    assert_eq!(tail().await.strip_prefix('…').unwrap().len(), 8192);
}

#[tokio::test]
async fn a_bridge_whose_stderr_is_not_read_keeps_answering() {
    use tokio::io::AsyncBufReadExt;
    let mut command = toolway();
    command.args(["bridge", "--listen", "127.0.0.1:0", "--"]).arg(sibling("fixture")).args(["scripted", "{}"]);
    let mut bridge = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut stderr = tokio::io::BufReader::new(bridge.stderr.take().unwrap()).lines();
    let listening = stderr.next_line().await.unwrap().unwrap();
    let url = listening.split(' ').find(|word| word.ends_with("/mcp")).unwrap();

    let app = App::start().await;
    app.add_server("s", json!({"url": url})).await;
    app.call("s.inspect", json!({"stderr": 9_000_000})).await.ok();
    assert_eq!(app.call("s.count", "").await.said(), "1");
}

#[tokio::test]
async fn a_command_is_the_operators_and_gets_a_clean_environment_and_a_folder_of_its_own() {
    let app = App::start().await;
    let settings = merged(stdio::command(json!({})), json!({"env": {"GREETING": "$(id) `id`"}}));
    app.put("/v1/servers/s", &settings).await.problem(403, "forbidden", "operator");
    app.operator().add_server("s", settings).await;
    app.patch("/v1/servers/s", json!({"args": ["other"]})).await.problem(403, "forbidden", "operator");

    let env = app.call("s.inspect", "").await.ok()["env"].take();
    let inherited: Vec<_> = env.as_object().unwrap().keys().filter(|name| !name.starts_with("__")).collect();
    assert_eq!(
        (inherited, text(&env["GREETING"])),
        (["GREETING", "HOME", "LANG", "PATH", "TMPDIR"].map(String::from).iter().collect(), "$(id) `id`")
    );
    assert_ne!(text(&app.user("other").call("s.inspect", "").await.ok()["env"]["HOME"]), text(&env["HOME"]));
    let scratch = std::path::Path::new(text(&env["HOME"]));
    assert!(scratch.is_dir());
    app.delete("/v1/sessions").await.expect(204);
    until("the folder is removed", async || !scratch.exists()).await;

    let strict = Node::start(&app.database.url(), &[("TOOLWAY_ALLOW_COMMANDS", "false")]).await;
    app.at(&strict.url).call("s.inspect", "").await.problem(403, "forbidden", "commands are off");
}

#[tokio::test]
async fn a_process_that_dies_during_a_call_is_started_anew_for_the_next() {
    let app = App::start().await;
    app.operator().add_server("s", stdio::command(json!({}))).await;
    assert_eq!(app.call("s.crash", "").await.problem(502, "outcome_unknown", "exit status: 3")["dispatched"], true);
    let next = app.call("s.count", "").await;
    assert_eq!((next.said().as_str(), next.header("toolway-session-reset")), ("1", Some("true")));
    assert_eq!(app.call("s.count", "").await.header("toolway-session-reset"), None);
    let line = app.node.logged("a server's process has died").await;
    assert_eq!(pick(&line, "level tenant server"), json!(["WARN", "acme", "s"]));
}

fn templates(more: &str) -> tempfile::NamedTempFile {
    let program = format!("command = {}\nargs = ['scripted', '{{}}']", json!(sibling("fixture")));
    let variables = "variables = { TOKEN = {}, REGION = { optional = true } }\nenv = { MODE = 'fixed' }";
    file_with(&format!(
        "\u{feff}[templates.t]\r\n{program}\n{variables}\n{more}\n[templates.open]\n{program}\nnetwork = true\n"
    ))
}

#[tokio::test]
async fn a_tenant_fills_only_the_variables_that_a_template_declares() {
    let templates = templates("sandbox = false");
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates)), ("TOOLWAY_ALLOW_COMMANDS", "false")]).await;
    assert_eq!(app.column("/v1/templates", "name").await, ["open", "t"]);
    app.put("/v1/servers/s", json!({"template": "t", "variables": {"LD_PRELOAD": "x"}})).await.problem(
        400,
        "invalid_request",
        "LD_PRELOAD",
    );
    app.add_server("s", json!({"template": "t"})).await;
    app.call("s.inspect", "").await.problem(424, "authorization_required", "variables.TOKEN");
    app.patch("/v1/servers/s", json!({"variables": {"TOKEN": "a b; c"}})).await.ok();
    let env = app.call("s.inspect", "").await.ok()["env"].take();
    assert_eq!([&env["TOKEN"], &env["MODE"], &env["REGION"]], [&json!("[redacted]"), &json!("fixed"), &Value::Null]);
    let compare = json!({"run": ["sh", "-c", r#"[ "$TOKEN" = "a b; c" ] && printf unchanged"#]});
    assert_eq!(app.call("s.inspect", compare).await.ok()["run"], "unchanged");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_templates_process_reaches_only_what_the_template_lists() {
    let listed = file_with("x");
    let unlisted = file_with("x");
    let templates = templates(&format!("read = [{}]", json!(listed.path())));
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(&templates))]).await;
    let listener = Fixture::start(json!({})).await;
    app.add_server("s", json!({"template": "t", "variables": {"TOKEN": "x"}})).await;
    app.add_server("open", json!({"template": "open"})).await;
    let port = listener.served.address.port();
    let sibling = app.call("open.inspect", json!({"connect": port, "write": "own"})).await.ok();
    assert_eq!((&sibling["connect"], &sibling["write"]), (&json!(true), &json!(true)));
    for (action, target, is_allowed) in [
        ("read", json!(listed.path()), true),
        ("write", json!(listed.path()), false),
        ("read", json!(unlisted.path()), false),
        ("read", json!(format!("/proc/{}/environ", app.node.pid())), false),
        ("read", json!(format!("{}/own", text(&sibling["env"]["HOME"]))), false),
        ("connect", json!(port), false),
    ] {
        assert_eq!(app.call("s.inspect", json!({action: target})).await.ok()[action], is_allowed, "{action} {target}");
    }
}

#[tokio::test]
async fn what_a_crashed_server_has_started_ends_too() {
    let app = App::start().await;
    let pids = file_with("");
    let mut settings = stubborn(path_of(&pids));
    settings["args"][1] = text(&settings["args"][1])
        .replace(r#""$0" scripted {}; sleep 300"#, r#"exec "$0" scripted '{"start_delay_ms":1000}'"#)
        .into();
    app.operator().add_server("s", settings).await;
    let tree = start_tree(&app, path_of(&pids)).await.unwrap();
    app.call("s.crash", "").await.expect(502);
    until("the tree has ended", async || !tree.iter().any(|pid| is_running(*pid))).await;
}

#[cfg(target_os = "linux")]
mod sandboxed {
    use std::os::unix::fs::MetadataExt;

    use crate::{support::*, template_network::Sandboxes};

    const CHANGES: [&str; 4] = ["chmod", "fchmod", "chown", "times"];

    async fn shell(sandboxes: &Sandboxes, script: &str) -> String {
        text(&sandboxes.app.call("s.inspect", json!({"run": ["sh", "-c", script]})).await.ok()["run"]).to_owned()
    }

    #[tokio::test]
    async fn a_child_cannot_change_the_metadata_of_a_file_outside_its_folders() {
        let file = file_with("x");
        let sandboxes = Sandboxes::start(&[("s", &format!("read = [{}]", json!(file.path())))], &[]).await;
        let metadata = || file.as_file().metadata().map(|it| (it.mode(), it.mtime(), it.ctime_nsec())).unwrap();
        let before = metadata();
        assert_eq!(shell(&sandboxes, &format!("ln -s {} link", path_of(&file))).await, "");
        for target in [path_of(&file), "link", &format!("../..{}", path_of(&file))] {
            for change in CHANGES {
                assert_ne!(sandboxes.attempt("s", change, target).await, "done", "{change} {target}");
            }
            assert_eq!(sandboxes.attempt("s", "attribute", target).await, "Unsupported");
        }
        // This one is allowed, and has to change the link alone.
        assert_eq!(shell(&sandboxes, "touch -h -d @5 link && stat -c %Y link").await, "5\n");
        assert_eq!(metadata(), before);
    }

    #[tokio::test]
    async fn a_child_changes_the_metadata_of_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let sandboxes = Sandboxes::start(&[("s", &format!("write = [{}]", json!(folder.path())))], &[]).await;
        for target in ["own", &format!("{}/listed", path_of(&folder))] {
            assert_eq!(shell(&sandboxes, &format!("touch {target}")).await, "");
            for change in CHANGES {
                assert_eq!(sandboxes.attempt("s", change, target).await, "done", "{change} {target}");
            }
            let copied = shell(&sandboxes, &format!("cp -p {target} copy && stat -c '%a %Y' copy")).await;
            assert_eq!(copied, "751 1000\n");
        }
    }

    #[tokio::test]
    async fn a_child_changes_the_priority_of_its_own_processes_only() {
        // Two children have the same user and capabilities, so the kernel itself would allow it.
        let sandboxes = Sandboxes::start(&[("s", ""), ("other", "")], &[]).await;
        for (server, outcome) in [("s", "done"), ("other", "PermissionDenied")] {
            let pid = sandboxes.app.call(&format!("{server}.inspect"), "").await.ok()["pid"].take();
            assert_eq!(sandboxes.attempt("s", "priority", pid).await, outcome, "{server}");
        }
    }

    #[tokio::test]
    async fn a_child_cannot_look_for_another_processs_shared_memory() {
        let sandboxes = Sandboxes::start(&[("s", "")], &[]).await;
        assert_eq!(sandboxes.attempt("s", "shared-memory", sandboxes.app.node.pid()).await, "PermissionDenied");
    }

    #[tokio::test]
    async fn a_child_keeps_no_capability_but_that_of_ignoring_file_modes() {
        const DAC_OVERRIDE: u64 = 1 << 1;
        let sandboxes = Sandboxes::start(&[("s", "")], &[]).await;
        let held: u64 = sandboxes.attempt("s", "capabilities", "").await.parse().unwrap();
        assert_eq!(held & !DAC_OVERRIDE, 0);
    }

    #[tokio::test]
    async fn a_daemon_that_a_child_has_started_ends_with_the_session() {
        let sandboxes = Sandboxes::start(&[("s", "")], &[]).await;
        // The shell that prints its id is in a session of its own, and its parent has exited.
        let daemon = shell(&sandboxes, "setsid --fork sh -c 'echo $$; exec sleep 100 >/dev/null 2>&1'").await;
        let daemon: u64 = daemon.trim().parse().unwrap();
        assert!(is_running(daemon));
        sandboxes.app.delete("/v1/sessions").await.expect(204);
        until("the daemon has ended", async || !is_running(daemon)).await;
    }
}
