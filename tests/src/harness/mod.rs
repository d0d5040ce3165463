//! Runs `toolway` as its users do.

mod api;
mod balancer;
mod bridge;
mod browser;
mod cluster;
mod database;
mod log_pipe;
mod mcp;
mod node;
mod pacing;
mod postgres;
mod postgres_relay;
mod redis;
mod relay;
mod standby;
mod time;
mod traffic;

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

pub use self::{
    api::{Api, Event, Events, Reply},
    balancer::balance,
    bridge::Bridge,
    browser::{APPLICATION, Browser, Visit},
    cluster::Cluster,
    database::Database,
    mcp::{Exchange, LEGACY, Mcp, Talk},
    node::{ADMIN_TOKEN, MASTER_KEY, Node, UNUSED_CA, toolway},
    postgres::Postgres,
    postgres_relay::PostgresRelay,
    redis::Redis,
    relay::{Certificate, Relay},
    standby::Standby,
    time::with_enough_seconds,
    traffic::Traffic,
};

/// How long anything may take before a test fails. No test asserts on speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Whether to save CPU time in ways that would falsify the benchmark, which is a release build of this harness.
const TAKES_SHORTCUTS: bool = cfg!(debug_assertions);

/// Waits for a condition. The longer that takes, the less often it checks, to leave the CPU to other tests.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let since = Instant::now();
    while !holds().await {
        assert!(since.elapsed() < PATIENCE, "gave up waiting until {what}");
        let pause = (since.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(100));
        tokio::time::sleep(pause).await;
    }
}

/// Whether a process is running. A zombie does not count.
pub fn is_running(pid: u64) -> bool {
    let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap().stdout;
    !matches!(state.trim_ascii_start().first(), None | Some(b'Z'))
}

/// A field of a process's status on Linux, such as `VmRSS`, in bytes.
pub fn memory(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
}

/// Holds a loopback port on which nothing listens.
pub fn refusing_port() -> (tokio::net::TcpSocket, std::net::SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// Serves routes on loopback until it is dropped.
pub struct Served {
    pub address: std::net::SocketAddr,
    connections: Arc<AtomicUsize>,
    _task: tokio_util::task::AbortOnDropHandle<()>,
}

impl Served {
    pub async fn start(routes: axum::Router) -> Self {
        use axum::serve::ListenerExt;
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let connections = Arc::<AtomicUsize>::default();
        let counter = connections.clone();
        let listener = listener.tap_io(move |stream| {
            counter.fetch_add(1, SeqCst);
            stream.set_nodelay(true).unwrap();
        });
        let routes = routes.layer(axum::extract::DefaultBodyLimit::disable());
        let task = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { address, connections, _task: tokio_util::task::AbortOnDropHandle::new(task) }
    }

    /// How many connections the server has accepted.
    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}
