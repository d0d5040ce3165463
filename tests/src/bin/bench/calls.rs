//! The CPU that a warm call costs, beside nginx as a plain proxy of the same server.

use std::{fs, path::Path, time::Duration};

use serde_json::json;
use tokio::process::{Child, Command};
use toolway_tests::harness::{Database, Node, Served, memory, refusing_port, until};

use crate::{
    MIB, at_most, cpu,
    load::{Target, bearer, cpu_ratio, interleave},
    upstream,
};

/// One process, with keep-alive to the upstream and no log.
async fn start_nginx(folder: &Path, port: u16, upstream: std::net::SocketAddr) -> Child {
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{
             access_log off; keepalive_requests 100000000;
             client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
             upstream mcp {{ server {upstream}; keepalive 64; keepalive_requests 100000000; }}
             server {{
                 listen 127.0.0.1:{port};
                 location / {{ proxy_pass http://mcp; proxy_http_version 1.1; proxy_set_header Connection ''; }}
             }}
         }}"
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let nginx =
        Command::new("nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).kill_on_drop(true).spawn();
    until("nginx listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
    nginx.unwrap()
}

async fn postgres_cpu(database: &Database) -> Duration {
    let pids = sqlx::query_scalar::<_, i32>("SELECT pid FROM pg_stat_activity");
    pids.fetch_all(&mut database.superuser().await).await.unwrap().into_iter().map(|pid| cpu(pid.cast_unsigned())).sum()
}

pub(crate) async fn measure(database: &Database) -> bool {
    let (server, folder) = (Served::start(upstream::routes()).await, tempfile::tempdir().unwrap());
    let port = refusing_port().1.port();
    let nginx = start_nginx(folder.path(), port, server.address).await;
    let node = Node::start(&database.url(), &[]).await;
    let (tenant, (arguments, expected)) = (node.tenant("bench").await, upstream::exchange());
    tenant.add_server("up", json!({"url": server.url("/1")})).await;
    tenant.call("up.echo0", &arguments).await.ok();
    tokio::time::sleep(Duration::from_secs(2)).await;
    let idle = memory(node.pid(), "VmRSS") as f64 / MIB;

    let message =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo0", "arguments": arguments}});
    let target = |name, pid, url, body: &serde_json::Value| Target {
        name,
        pids: vec![pid],
        url,
        headers: bearer(tenant.token()),
        body: body.to_string(),
    };
    let targets = [
        target("nginx", nginx.id().unwrap(), format!("http://127.0.0.1:{port}/1"), &message),
        target("Toolway", node.pid(), format!("{}/v1/servers/up/tools/echo0", node.url), &arguments),
    ];
    let postgres_before = postgres_cpu(database).await;
    let [proxied, ours] = interleave(targets, &expected).await;
    let postgres_us = postgres_cpu(database).await.saturating_sub(postgres_before).as_secs_f64() * 1e6;
    let (calls, logged) =
        (ours.iter().map(|round| round.calls).sum::<f64>(), database.number("SELECT count(*) FROM calls").await);
    println!(
        "call log: {logged} rows for {calls} answered calls, at {:.1} µs of Postgres's CPU each",
        postgres_us / calls
    );
    println!("MiB resident after the load: {:.1}", memory(node.pid(), "VmRSS") as f64 / MIB);
    at_most("CPU a call, as a multiple of nginx's", cpu_ratio(&ours, &proxied), 4.0)
        & at_most("MiB resident when idle", idle, 40.0)
}
