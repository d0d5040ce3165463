//! Clients, servers and models that are out to do harm.

mod requests;
mod text;
mod upstreams;

use std::time::Duration;

use tokio::time::sleep;

use crate::support::*;

const MIB: usize = 1024 * 1024;

/// Does `harm` while another tenant keeps calling, and checks that the node's peak memory grows by less than `cap` MiB.
async fn spares_others(app: &App, cap: usize, harm: impl Future<Output = ()>) {
    let bystander = app.node.tenant("bystander").await;
    let server = Fixture::start(json!({})).await;
    bystander.add_server("own", json!({"url": server.url()})).await;
    let call = async || assert_eq!(bystander.call("own.echo", json!({"a": 1})).await.ok()["structuredContent"]["a"], 1);
    call().await;
    let before = memory(app.node.pid(), "VmRSS");
    let mut calls = 0;
    let keep_calling = async {
        loop {
            call().await;
            calls += 1;
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        () = harm => {}
        () = keep_calling => {}
    }
    call().await;
    let growth = (memory(app.node.pid(), "VmHWM") - before) as usize / MIB;
    println!("The peak grew by {growth} MiB, and the other tenant made {calls} calls");
    assert!(growth < cap, "the peak grew by {growth} MiB");
    assert_eq!(app.node.log_lines().into_iter().find(|line| line["level"] == "ERROR"), None);
}
