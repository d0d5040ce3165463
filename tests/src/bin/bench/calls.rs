//! The CPU that a warm call costs, beside nginx as a plain proxy of the same server.

use std::{fs, path::Path, time::Duration};

use serde_json::json;
use tokio::process::{Child, Command};
use toolway_tests::harness::{Database, Node, memory, refusing_port, until};

use crate::{MIB, at_most, cpu, median, upstream};

const ROUNDS: usize = 5;
const SECONDS: &str = "4s";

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

struct Round {
    calls: f64,
    per_second: f64,
    cpu_us: f64,
    p99_ms: f64,
}

/// Runs wrk at 32 connections. Every reply has to hold `expected`.
async fn load(script: &Path, pid: u32, url: &str, token: &str, body: &str, expected: &str) -> Round {
    let (before, mut wrk) = (cpu(pid), Command::new("wrk"));
    wrk.args(["-t1", "-c32", "-d", SECONDS, "-H", &format!("Authorization: Bearer {token}"), "-s"]).arg(script);
    let output = String::from_utf8(wrk.args([url, "--", body, expected]).output().await.unwrap().stdout).unwrap();
    let counted = output.split_once("counted").unwrap().1.split_whitespace().map(|number| number.parse().unwrap());
    let [calls, failed, micros, p99] = counted.collect::<Vec<f64>>()[..] else { panic!("{output}") };
    assert_eq!(failed, 0.0, "{url} gave wrong replies:\n{output}");
    // What a call leaves to be done later, such as writing its log, is part of its cost.
    tokio::time::sleep(Duration::from_secs(1)).await;
    Round {
        calls,
        per_second: calls / micros * 1e6,
        cpu_us: (cpu(pid) - before).as_secs_f64() * 1e6 / calls,
        p99_ms: p99 / 1e3,
    }
}

async fn postgres_cpu(database: &Database) -> Duration {
    let pids = sqlx::query_scalar::<_, i32>("SELECT pid FROM pg_stat_activity");
    pids.fetch_all(&mut database.superuser().await).await.unwrap().into_iter().map(|pid| cpu(pid.cast_unsigned())).sum()
}

pub(crate) async fn measure(database: &Database) -> bool {
    let (server, folder) = (upstream::start().await, tempfile::tempdir().unwrap());
    let (script, port) = (folder.path().join("check.lua"), refusing_port().1.port());
    fs::write(&script, include_str!("check.lua")).unwrap();
    let nginx = start_nginx(folder.path(), port, server.address).await;
    let node = Node::start(&database.url(), &[]).await;
    let (tenant, text) = (node.tenant("bench").await, "x".repeat(100));
    tenant.add_server("up", json!({"url": server.url("/1")})).await;
    let (arguments, expected) = (json!({"text": text}), format!(r#""content":[{{"type":"text","text":"{text}"}}]"#));
    tenant.call("up.echo0", &arguments).await.ok();
    tokio::time::sleep(Duration::from_secs(2)).await;
    let idle = memory(node.pid(), "VmRSS") as f64 / MIB;

    let message =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo0", "arguments": arguments}});
    let targets = [
        ("nginx", nginx.id().unwrap(), format!("http://127.0.0.1:{port}/1"), message.to_string()),
        ("Toolway", node.pid(), format!("{}/v1/servers/up/tools/echo0", node.url), arguments.to_string()),
    ];
    let (mut rounds, postgres_before) = ([Vec::new(), Vec::new()], postgres_cpu(database).await);
    for _ in 0..ROUNDS {
        for ((_, pid, url, body), rounds) in targets.iter().zip(&mut rounds) {
            rounds.push(load(&script, *pid, url, tenant.token(), body, &expected).await);
        }
    }
    let postgres = postgres_cpu(database).await.saturating_sub(postgres_before);
    for ((name, ..), rounds) in targets.iter().zip(&rounds) {
        let of = |figure: fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
        println!(
            "{name}: {:.0} calls/s, {:.1} µs CPU a call, p99 {:.1} ms",
            of(|it| it.per_second),
            of(|it| it.cpu_us),
            of(|it| it.p99_ms)
        );
    }
    let (calls, logged) =
        (rounds[1].iter().map(|round| round.calls).sum::<f64>(), database.number("SELECT count(*) FROM calls").await);
    println!(
        "call log: {logged} rows for {calls} answered calls, at {:.1} µs of Postgres's CPU each",
        postgres.as_secs_f64() * 1e6 / calls
    );
    println!("MiB resident after the load: {:.1}", memory(node.pid(), "VmRSS") as f64 / MIB);
    let ratios = rounds[1].iter().zip(&rounds[0]).map(|(toolway, nginx)| toolway.cpu_us / nginx.cpu_us).collect();
    at_most("CPU a call, as a multiple of nginx's", median(ratios), 4.0) & at_most("MiB resident when idle", idle, 40.0)
}
