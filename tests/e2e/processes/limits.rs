//! The limits on a child together with its descendants. Each script takes a fixed, small amount against a low limit.

use super::*;
use crate::template_network::Sandboxes;

/// Checks that `within` runs, and that `beyond` ends its own session and no other, with the limit's name.
async fn check_limit(limit: &str, value: u32, within: &str, beyond: &str) {
    let limits = format!("limits = {{ {limit} = {value} }}");
    let sandboxes = Sandboxes::start(&[("boxed", &limits), ("open", &format!("{limits}\nsandbox = false"))], &[]).await;
    let app = &sandboxes.app;
    let neighbour = app.user("neighbour");
    for server in ["boxed", "open"] {
        let before = run_script(&neighbour, server, within).await.ok();
        assert_eq!(before["run"], "");
        let reply = run_script(app, server, &format!("{beyond}\nsleep 100")).await;
        reply.problem(502, "outcome_unknown", &format!("`limits.{limit}`"));
        assert_eq!(run_script(&neighbour, server, "").await.ok()["pid"], before["pid"]);
        app.call(&format!("{server}.count"), "").await.ok();
    }
    let line = app.node.logged("killed a child at a limit").await;
    assert_eq!(pick(&line, "tenant program limit"), json!(["acme", "boxed", limit]));
    let series = format!(r#"toolway_children_stopped_total{{reason="{limit}"}}"#);
    until("both are counted", async || app.node.metric(&series).await == Some(2.0)).await;
}

#[tokio::test]
async fn too_many_processes_end_only_their_own_session() {
    let daemons = |count| format!("for _ in $(seq {count}); do setsid --fork sleep 100 >/dev/null 2>&1; done");
    check_limit("processes", 10, &daemons(3), &daemons(14)).await;
}

#[tokio::test]
async fn too_many_threads_end_only_their_own_session() {
    let threads = |count| format!("$0 hold 0 {count} >/dev/null 2>&1 &");
    check_limit("threads", 30, &threads(5), &threads(40)).await;
}

#[tokio::test]
async fn the_memory_of_all_descendants_counts() {
    let holder = "$0 hold 25 0 >/dev/null 2>&1 &\n";
    check_limit("total_memory_mib", 64, holder, &holder.repeat(3)).await;
}

#[tokio::test]
async fn all_files_in_the_scratch_folder_count() {
    let files = |names| format!("mkdir -p a/b; for name in {names}; do head -c 1M /dev/urandom >a/b/$name; done");
    check_limit("disk_mib", 3, &files("1 2"), &files("1 2 3 4")).await;
}

#[tokio::test]
async fn a_deleted_file_counts_while_it_is_open() {
    let deleted = |size| format!("exec 3>file; rm file; head -c {size} /dev/urandom >&3; sleep 100 >/dev/null 2>&1 &");
    check_limit("disk_mib", 3, &deleted("2M"), &deleted("4M")).await;
}

#[tokio::test]
async fn a_full_node_ends_the_child_with_the_most_files() {
    let sandboxes = Sandboxes::start(&[("s", "")], &[("TOOLWAY_MAX_CHILDREN_DISK_BYTES", "6291456")]).await;
    let app = &sandboxes.app;
    let small = run_script(&app.user("small"), "s", "head -c 2M /dev/urandom >file").await.ok();
    let reply = run_script(app, "s", "head -c 5M /dev/urandom >file; sleep 100").await;
    reply.problem(502, "outcome_unknown", "TOOLWAY_MAX_CHILDREN_DISK_BYTES");
    assert_eq!(run_script(&app.user("small"), "s", "").await.ok()["pid"], small["pid"]);
}
