//! The server's process, which is started again whenever it ends.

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
use toolway_mcp::{Client, Endpoint, Error, ErrorKind, Feature, List, Notice, Options, StderrTail, Tool};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// `npx` may have to download the server.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long to wait is for each client to say, by cancelling.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
enum State {
    Starting,
    Running(Arc<Running>),
    /// The last start has failed, for this reason.
    Down(String),
}

/// One life of the process.
pub(super) struct Running {
    pub(super) client: Client,
    /// Its tools, with the count of changes at the time that they were listed.
    tools: Mutex<Option<(u64, Vec<Arc<Tool>>)>>,
}

pub(super) struct Child {
    state: watch::Sender<State>,
    pub(super) notices: broadcast::Sender<Notice>,
    restarts: AtomicU64,
    tool_changes: Arc<AtomicU64>,
}

/// Anyone may read it, so it says nothing about the server.
#[derive(Serialize)]
pub(super) struct Health {
    pub(super) status: &'static str,
    restarts: u64,
}

impl Default for Child {
    fn default() -> Self {
        let (state, notices) = (watch::Sender::new(State::Starting), broadcast::Sender::new(256));
        Self { state, notices, restarts: AtomicU64::new(0), tool_changes: Arc::default() }
    }
}

impl Child {
    /// Ends only if the program cannot be run the first time, which waiting would not cure.
    pub(super) async fn keep_running(&self, endpoint: &Endpoint) -> Error {
        let (mut options, mut pause) = (self.options(), FIRST_PAUSE);
        loop {
            let (started, is_first) = (Instant::now(), self.restarts.load(SeqCst) == 0);
            match Client::connect(endpoint, &options).await {
                Ok(client) => {
                    options.last_dialect = Some(client.info().dialect);
                    let running = Running { client: client.clone(), tools: Mutex::default() };
                    self.state.send_replace(State::Running(Arc::new(running)));
                    for list in [List::Tools, List::Resources, List::Prompts].into_iter().filter(|_| !is_first) {
                        let _ = self.notices.send(list.change());
                    }
                    client.closed().await;
                    self.state.send_replace(State::Starting);
                    client.close().await;
                    eprintln!("toolway: the server has ended; starting it again");
                }
                Err(error) if is_first && matches!(error.kind(), ErrorKind::Spawn(_)) => return error,
                Err(error) => {
                    eprintln!("toolway: the server did not start: {error}");
                    self.state.send_replace(State::Down(error.to_string()));
                }
            }
            pause = if started.elapsed() > MAX_PAUSE { FIRST_PAUSE } else { MAX_PAUSE.min(2 * pause) };
            sleep(pause).await;
            self.restarts.fetch_add(1, SeqCst);
        }
    }

    fn options(&self) -> Options {
        let (mut options, notices, changes) = (Options::default(), self.notices.clone(), self.tool_changes.clone());
        // Not roots: the clients share the process, so none of them may choose its folders.
        options.features = vec![Feature::Elicitation, Feature::Sampling];
        (options.connect_timeout, options.timeout) = (START_TIMEOUT, REQUEST_TIMEOUT);
        options.stderr = StderrTail::echoing();
        options.on_notice = Some(Arc::new(move |notice| {
            changes.fetch_add(List::Tools.is_changed_by(&notice.method).into(), SeqCst);
            let _ = notices.send(notice);
        }));
        options
    }

    /// Waits while it starts. The error says why it did not.
    pub(super) async fn running(&self) -> Result<Arc<Running>, String> {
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

    /// `None` leaves it to the server to say that it has no such tool.
    pub(super) async fn tool(&self, running: &Running, name: &str) -> Option<Arc<Tool>> {
        let (changes, mut known) = (self.tool_changes.load(SeqCst), running.tools.lock().await);
        let find = |tools: &[Arc<Tool>]| tools.iter().find(|tool| tool.name() == name).cloned();
        if let Some(tool) = known.as_ref().filter(|(listed_at, _)| *listed_at >= changes).and_then(|it| find(&it.1)) {
            return Some(tool);
        }
        let listed = running.client.tools().await.map(|tools| tools.items).unwrap_or_default();
        find(&known.insert((changes, listed.into_iter().map(Arc::new).collect())).1)
    }

    pub(super) fn health(&self) -> Health {
        let status = match &*self.state.borrow() {
            State::Running(running) if !running.client.is_closed() => "ok",
            State::Down(_) => "down",
            _ => "starting",
        };
        Health { status, restarts: self.restarts.load(SeqCst) }
    }

    /// Returns once its processes are gone.
    pub(super) async fn stop(&self) {
        if let State::Running(running) = self.state.send_replace(State::Down("the bridge is stopping".into())) {
            running.client.close().await;
        }
    }
}
