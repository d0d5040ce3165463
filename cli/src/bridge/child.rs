//! Supervises the MCP server's child process, and restarts it whenever it exits.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use serde::Serialize;
use tokio::{
    sync::{Mutex, broadcast, watch},
    time::{Instant, sleep},
};
use toolway_egress::Backoff;
use toolway_mcp::{Client, Endpoint, Error, ErrorKind, Feature, List, Notice, Options, StderrTail, Tool};

const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// A process that has run for this long is restarted without much delay, however often earlier ones have failed.
const STABLE_AFTER: Duration = Duration::from_secs(10);
/// The start timeout is long because `npx` may have to download the server first.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// The request timeout is long because each client decides how long to wait, and cancels its own request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
enum State {
    Starting,
    Running(Arc<Process>),
    /// The last start has failed, for this reason.
    Down(String),
}

/// One run of the child process, from its start to its exit.
pub(super) struct Process {
    pub(super) client: Client,
    /// The cached tool list, if it has been fetched.
    tools: Mutex<Option<ToolCache>>,
}

struct ToolCache {
    /// The value of `Child::tool_changes` just before the tools were listed.
    version: u64,
    tools: Vec<Arc<Tool>>,
}

pub(super) struct Child {
    state: watch::Sender<State>,
    pub(super) notices: broadcast::Sender<Notice>,
    restarts: AtomicU64,
    /// How many times the server has announced a change to its tools.
    tool_changes: Arc<AtomicU64>,
}

/// The body of `/health`. That route needs no token, so this reveals nothing about the server.
#[derive(Serialize)]
pub(super) struct Health {
    pub(super) status: &'static str,
    restarts: u64,
}

impl Default for Child {
    fn default() -> Self {
        let state = watch::Sender::new(State::Starting);
        let notices = broadcast::Sender::new(256);
        Self { state, notices, restarts: AtomicU64::new(0), tool_changes: Arc::default() }
    }
}

impl Child {
    /// Starts the process, and restarts it whenever it exits. Returns only if the program cannot be spawned on the
    /// first attempt, because retrying would not fix that.
    pub(super) async fn keep_running(&self, endpoint: &Endpoint) -> Error {
        let mut options = self.options();
        let mut quick_exits = 0;
        loop {
            let started = Instant::now();
            let is_first = self.restarts.load(SeqCst) == 0;
            match Client::connect(endpoint, &options).await {
                Ok(client) => {
                    options.last_dialect = Some(client.info().dialect);
                    let running = Process { client: client.clone(), tools: Mutex::default() };
                    self.state.send_replace(State::Running(Arc::new(running)));
                    if !is_first {
                        // The new process may offer something different, so clients are told to list everything again.
                        for list in [List::Tools, List::Resources, List::Prompts] {
                            let _ = self.notices.send(list.change());
                        }
                    }

                    client.closed().await;
                    self.state.send_replace(State::Starting);
                    client.close().await;
                    options.stderr.push(b"toolway: the server has ended; starting it again\n");
                }
                Err(error) if is_first && matches!(error.kind(), ErrorKind::Spawn(_)) => return error,
                Err(error) => {
                    options.stderr.push(format!("toolway: the server did not start: {error}\n").as_bytes());
                    self.state.send_replace(State::Down(error.to_string()));
                }
            }
            quick_exits = if started.elapsed() > STABLE_AFTER { 0 } else { quick_exits + 1 };
            sleep(RESTART_BACKOFF.delay(quick_exits)).await;
            self.restarts.fetch_add(1, SeqCst);
        }
    }

    fn options(&self) -> Options {
        let notices = self.notices.clone();
        let changes = self.tool_changes.clone();

        let mut options = Options::default();
        // Roots are not offered: all clients share the process, so none of them may choose its directories.
        options.features = vec![Feature::Elicitation, Feature::Sampling];
        options.connect_timeout = START_TIMEOUT;
        options.timeout = REQUEST_TIMEOUT;
        options.stderr = StderrTail::echoing();
        options.on_notice = Some(Arc::new(move |notice| {
            changes.fetch_add(List::Tools.is_changed_by(&notice.method).into(), SeqCst);
            let _ = notices.send(notice);
        }));
        options
    }

    /// Returns the running process, and waits for it if it is starting. The error says why it failed to start.
    pub(super) async fn running(&self) -> Result<Arc<Process>, String> {
        let mut state = self.state.subscribe();
        loop {
            match state.borrow_and_update().clone() {
                State::Running(running) if !running.client.is_closed() => return Ok(running),
                State::Down(reason) => return Err(reason),
                _ => {}
            }
            let _ = state.changed().await;
        }
    }

    /// Looks up a tool, and lists the tools again if the cache is stale or lacks it. If this returns `None`, the
    /// request is forwarded anyway, so that the server reports the unknown tool itself.
    pub(super) async fn tool(&self, running: &Process, name: &str) -> Option<Arc<Tool>> {
        let version = self.tool_changes.load(SeqCst);
        let mut cache = running.tools.lock().await;
        let find = |tools: &[Arc<Tool>]| tools.iter().find(|tool| tool.name() == name).cloned();
        if let Some(cached) = &*cache
            && cached.version >= version
            && let Some(tool) = find(&cached.tools)
        {
            return Some(tool);
        }

        let listed = running.client.tools().await.map(|tools| tools.items).unwrap_or_default();
        let tools = listed.into_iter().map(Arc::new).collect();
        find(&cache.insert(ToolCache { version, tools }).tools)
    }

    pub(super) fn health(&self) -> Health {
        let status = match &*self.state.borrow() {
            State::Running(running) if !running.client.is_closed() => "ok",
            State::Down(_) => "down",
            _ => "starting",
        };
        Health { status, restarts: self.restarts.load(SeqCst) }
    }

    /// Stops the server, and returns once its processes have exited.
    pub(super) async fn stop(&self) {
        if let State::Running(running) = self.state.send_replace(State::Down("the bridge is stopping".into())) {
            running.client.close().await;
        }
    }
}
