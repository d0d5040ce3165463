//! Nothing of a child is left after its session or its node has ended.

use std::{fs, path::Path};

use rustix::process::{Pid, kill_process};
use tempfile::TempDir;

use super::*;
use crate::template_network::Sandboxes;

/// A node with its own temporary folder, a sandboxed server and one without a sandbox.
async fn start() -> (Sandboxes, TempDir) {
    let temporary = tempfile::tempdir().unwrap();
    let templates = [("boxed", ""), ("open", "sandbox = false")];
    (Sandboxes::start(&templates, &[("TMPDIR", path_of(&temporary))]).await, temporary)
}

/// Has each server leave a fork, a daemon with no environment and a read-only folder. Returns the processes' ids.
async fn litter(api: &Api) -> Vec<u64> {
    let script = "mkdir -p a/b; echo data >a/b/file; chmod -R a-w a
        sleep 100 >/dev/null 2>&1 & echo $!
        setsid --fork env -i /bin/sh -c 'trap \"\" TERM HUP; echo $$; exec /bin/sleep 100 >/dev/null 2>&1'";
    let mut pids = Vec::new();
    for server in ["boxed", "open"] {
        let output = run_script(api, server, script).await.ok()["run"].take();
        pids.extend(text(&output).lines().map(|pid| pid.parse::<u64>().unwrap()));
    }
    assert_eq!(pids.iter().filter(|pid| is_running(**pid)).count(), 4);
    pids
}

fn entries(folder: &Path) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

async fn until_gone(pids: &[u64]) {
    until("the processes have ended", async || !pids.iter().any(|pid| is_running(*pid))).await;
}

/// The node's only child that is a shell.
fn watchdog_of(node: &Node) -> Pid {
    let threads = entries(Path::new(&format!("/proc/{}/task", node.pid())));
    let children: String = threads.iter().filter_map(|it| fs::read_to_string(it.join("children")).ok()).collect();
    let is_shell = |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sh\n");
    Pid::from_raw(children.split_whitespace().find(is_shell).unwrap().parse().unwrap()).unwrap()
}

#[tokio::test]
async fn a_closed_session_leaves_no_process_or_file() {
    let (sandboxes, temporary) = start().await;
    let pids = litter(&sandboxes.app).await;
    sandboxes.app.delete("/v1/sessions").await.expect(204);
    until_gone(&pids).await;
    until("the folders are gone", async || entries(&entries(temporary.path())[0]).is_empty()).await;
}

#[tokio::test]
async fn a_stopped_node_leaves_no_process_or_file() {
    let (mut sandboxes, temporary) = start().await;
    let pids = litter(&sandboxes.app).await;
    sandboxes.app.node.end(Signal::TERM).await;
    until_gone(&pids).await;
    until("the folder is gone", async || entries(temporary.path()).is_empty()).await;
}

#[tokio::test]
async fn a_killed_node_leaves_no_process_or_file_even_without_a_restart() {
    let (mut sandboxes, temporary) = start().await;
    let pids = litter(&sandboxes.app).await;
    sandboxes.app.node.end(Signal::KILL).await;
    until_gone(&pids).await;
    until("the folder is gone", async || entries(temporary.path()).is_empty()).await;
}

#[tokio::test]
async fn a_restart_cleans_up_after_a_node_whose_watchdog_was_killed_too_and_spares_its_neighbour() {
    let (mut sandboxes, temporary) = start().await;
    let neighbour = sandboxes.app.another_node().await;
    let neighbours_user = sandboxes.app.user("other").at(&neighbour.url);
    let spared = litter(&neighbours_user).await;
    let neighbours_folder = entries(temporary.path());
    let pids = litter(&sandboxes.app).await;
    assert_eq!(entries(temporary.path()).len(), 2);

    kill_process(watchdog_of(&sandboxes.app.node), Signal::KILL).unwrap();
    sandboxes.app.restart(Signal::KILL).await;
    sandboxes.app.node.logged("removed the processes and files that a dead node had left").await;
    until_gone(&pids).await;
    assert_eq!(entries(temporary.path()), neighbours_folder);
    assert!(spared.iter().all(|pid| is_running(*pid)));
    assert_eq!(run_script(&neighbours_user, "boxed", "cat a/b/file").await.ok()["run"], "data\n");
}

#[tokio::test]
async fn a_killed_nodes_watchdog_spares_its_neighbour() {
    let (mut sandboxes, temporary) = start().await;
    let neighbour = sandboxes.app.another_node().await;
    let spared = litter(&sandboxes.app.user("other").at(&neighbour.url)).await;
    let neighbours_folder = entries(temporary.path());
    litter(&sandboxes.app).await;
    sandboxes.app.node.end(Signal::KILL).await;
    until("one folder is left", async || entries(temporary.path()) == neighbours_folder).await;
    assert!(spared.iter().all(|pid| is_running(*pid)));
}

#[tokio::test]
async fn a_sandboxed_process_can_read_its_mark_but_not_change_it() {
    let (sandboxes, _temporary) = start().await;
    let script = "bash -c 'ulimit -x >/dev/null && echo read; ulimit -x 5 2>/dev/null || echo refused'";
    assert_eq!(run_script(&sandboxes.app, "boxed", script).await.ok()["run"], "read\nrefused\n");
}
