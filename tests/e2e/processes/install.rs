//! A template's `install`. Each install is a shell script, and its registry is a server of the test's own.

use std::path::Path;

use axum::{Router, routing::get};
use tempfile::NamedTempFile;

use super::*;

/// A template `t` whose install runs `script`, and then puts the server into its folder.
fn template(script: &str, more: &str) -> NamedTempFile {
    let fixture = sibling("fixture");
    let install = json!(["sh", "-ec", format!("{script}\nln -s \"$0\" server"), fixture]);
    file_with(&format!(
        "[templates.t]\ninstall = {install}\ncommand = '{{dir}}/server'\nargs = ['scripted', '{{}}']\nread = [{}]\n\
         env = {{ DIR = '{{dir}}', SERVER_SECRET = 'of-the-operator' }}\nvariables = {{ TOKEN = {{}} }}\n{more}",
        json!(fixture)
    ))
}

async fn start(templates: &NamedTempFile) -> App {
    let app = App::with(&[("TOOLWAY_TEMPLATES", path_of(templates))]).await;
    app.add_server("s", json!({"template": "t", "variables": {"TOKEN": "of-the-tenant"}})).await;
    app
}

async fn output(app: &App, script: &str) -> String {
    text(&run_script(app, "s", script).await.ok()["run"]).to_owned()
}

/// A script that waits until a file exists. The sandbox lets a process see that.
fn wait_for(file: &Path) -> String {
    format!("until [ -e {} ]; do sleep 0.05; done", file.display())
}

#[tokio::test]
async fn an_install_runs_once_from_the_start_and_does_not_delay_readiness() {
    let registry = Served::start(Router::new().route("/package", get("contents"))).await;
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let templates = template(&format!("curl -sSo package {}\n{}", registry.url("/package"), wait_for(&go)), "");
    let app = start(&templates).await;
    until("the install has begun", async || registry.connections() == 1).await;
    app.get("/readyz").await.expect(200);

    let users: Vec<_> = (0..4).map(|user| app.user(&user.to_string())).collect();
    let calls = join_all(users.iter().map(|user| run_script(user, "s", "cat $DIR/package")));
    let finish_install = async {
        until("all wait", async || app.node.metric("toolway_sessions").await == Some(4.0)).await;
        std::fs::write(&go, "").unwrap();
    };
    let (replies, ()) = tokio::join!(calls, finish_install);
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.ok()["run"].take())), ["contents"; 4]);
    assert_eq!(registry.connections(), 1);
    assert_eq!(app.node.metric(r#"toolway_installs{state="ready"}"#).await, Some(1.0));

    // The install had the network, and the children still have none.
    assert_eq!(app.call("s.inspect", json!({"connect": registry.address.port()})).await.ok()["connect"], false);
}

#[tokio::test]
async fn an_install_gets_no_secret_but_its_own() {
    let templates = template("env >environment", "install_env = { REGISTRY = 'private' }");
    let app = start(&templates).await;
    let names = output(&app, "cut -d= -f1 $DIR/environment | grep -vxE '_|PWD|SHLVL' | sort | xargs").await;
    assert_eq!(names, "HOME LANG PATH REGISTRY RES_OPTIONS TMPDIR\n");
    assert_eq!(output(&app, "echo $REGISTRY").await, "\n");
}

#[tokio::test]
async fn an_install_is_sandboxed_and_behind_the_egress_guard() {
    let private = file_with("x");
    let closed = tokio::net::TcpListener::bind("127.0.0.2:0").await.unwrap();
    let script = format!(
        "cat {} 2>/dev/null || echo refused >log\n\"$0\" attempt tcp {} >>log",
        path_of(&private),
        closed.local_addr().unwrap()
    );
    let templates = template(&script, "");
    assert_eq!(output(&start(&templates).await, "cat $DIR/log").await, "refused\nPermissionDenied");
}

#[tokio::test]
async fn a_child_cannot_change_the_install() {
    let templates = template("echo original >file", "");
    let app = start(&templates).await;
    let changes = "cd $DIR; for change in 'touch new' 'rm file' 'chmod 777 file' 'tee file' 'ln file $HOME/link'; do \
        eval $change </dev/null 2>/dev/null && echo $change; done; cat file";
    assert_eq!(output(&app, changes).await, "original\n");
}

#[tokio::test]
async fn an_install_without_a_sandbox_is_made_read_only() {
    let templates = template("mkdir lib; echo original >lib/file", "sandbox = false");
    let app = start(&templates).await;
    assert_eq!(output(&app, "find $DIR ! -type l -perm /222; cat $DIR/lib/file").await, "original\n");
}

#[tokio::test]
async fn a_failed_install_shows_its_output_and_is_retried_in_a_new_folder() {
    let folder = tempfile::tempdir().unwrap();
    let repaired = folder.path().join("repaired");
    let script = format!(
        "[ -e {} ] || {{ ln -s \"$0\" server; seq 5000 >&2; echo \"401 for $NPM_TOKEN\" >&2; exit 7; }}",
        repaired.display()
    );
    let templates = template(&script, "install_env = { NPM_TOKEN = 'npm_0123456789abcdef' }");
    let app = start(&templates).await;
    let problem = app.call("s.count", "").await.problem(502, "upstream_unavailable", "install failed: it ended");
    assert!(text(&problem["detail"]).ends_with("5000\n401 for [redacted]"), "{problem}");
    assert_eq!(problem["dispatched"], false);
    assert_eq!(app.node.logged("a template's install failed").await["template"], "t");
    assert!(!app.node.log().contains("npm_0123456789abcdef"));

    // In the folder of an earlier attempt, the link would exist and `ln` would fail.
    std::fs::write(&repaired, "").unwrap();
    until("the server answers", async || app.call("s.count", "").await.status == 200).await;
}

#[tokio::test]
async fn an_install_that_takes_too_long_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let pids = folder.path().join("pids");
    let script = format!("setsid sleep 100 & echo $! >>{}; wait", pids.display());
    let templates = template(&script, "install_seconds = 1\nsandbox = false");
    let app = start(&templates).await;
    app.call("s.count", "").await.problem(502, "upstream_unavailable", "more than 1 s (`install_seconds`)");

    let first = || std::fs::read_to_string(&pids).ok()?.lines().next()?.parse().ok();
    until("its daemon has ended", async || first().is_some_and(|pid| !is_running(pid))).await;
}

#[tokio::test]
async fn a_call_that_cannot_wait_for_the_install_is_told_so() {
    let templates = template("sleep 100", "");
    let app = start(&templates).await;
    let problem = with_enough_seconds(async |seconds| {
        app.patch("/v1/servers/s", json!({"timeout_seconds": seconds})).await.ok();
        let reply = app.call("s.count", "").await;
        (reply.status != 504).then(|| reply.problem(502, "upstream_unavailable", "install is still running"))
    })
    .await;
    assert_eq!(pick(&problem, "dispatched retryable"), json!([false, true]));
}

#[tokio::test]
async fn an_install_whose_folder_has_been_removed_runs_again() {
    let templates = template("", "");
    let app = start(&templates).await;
    let installed = app.call("s.inspect", "").await.ok()["env"]["DIR"].take();
    std::fs::remove_dir_all(Path::new(text(&installed)).parent().unwrap()).unwrap();
    assert_ne!(app.user("next").call("s.inspect", "").await.ok()["env"]["DIR"], installed);
}
