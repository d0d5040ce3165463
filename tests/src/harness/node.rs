//! One `toolway serve` process.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{Api, TAKES_SHORTCUTS, log_pipe::LogPipe, until};

pub const ADMIN_TOKEN: &str = "the-operators-test-token";
pub const MASTER_KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

/// The program under test: `TOOLWAY_BIN`, or the one that was built with this package.
pub(super) fn program() -> PathBuf {
    env::var_os("TOOLWAY_BIN").map_or_else(|| crate::fixture::sibling("toolway-under-test"), PathBuf::from)
}

/// A command that takes none of Toolway's settings from this process's environment.
pub(super) fn without_settings(program: &OsStr) -> std::process::Command {
    let mut command = std::process::Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let is_setting =
            ["DATABASE_URL", "REDIS_URL", "OTEL_", "PG", "TOOLWAY_"].iter().any(|start| text.starts_with(start));
        if is_setting && text != "TOOLWAY_POSTGRES_BIN" {
            command.env_remove(name);
        }
    }
    command
}

/// A certificate whose private key was discarded. It stands in for the system's root certificates, which no test needs
/// and which a debug build is slow to parse. The program refuses to start with no root certificate at all.
pub const UNUSED_CA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/harness/unused-ca.pem");

/// A command that runs the program under test.
pub fn toolway() -> Command {
    command_for(&program())
}

fn command_for(program: &Path) -> Command {
    let mut command = Command::from(without_settings(program.as_os_str()));
    command.stdin(Stdio::null()).kill_on_drop(true);
    if TAKES_SHORTCUTS {
        command.env("SSL_CERT_FILE", UNUSED_CA).env_remove("SSL_CERT_DIR");
    }
    command
}

pub struct Node {
    child: Child,
    log: NamedTempFile,
    log_pipe: Option<LogPipe>,
    pub url: String,
    pub internal_url: String,
}

impl Node {
    /// Starts a node, and waits until it listens. It may reach loopback and run commands, unless `settings` say
    /// otherwise.
    pub async fn start(database_url: &str, settings: &[(&str, &str)]) -> Self {
        Self::start_program(&program(), database_url, settings).await
    }

    /// Like [`Self::start`], with another build of the program.
    pub async fn start_program(program: &Path, database_url: &str, settings: &[(&str, &str)]) -> Self {
        Self::launch(program, database_url, settings, false).await
    }

    /// Like [`Self::start`], with a pipe as its stderr. See [`Self::set_log_is_read`].
    pub async fn start_with_log_pipe(database_url: &str, settings: &[(&str, &str)]) -> Self {
        Self::launch(&program(), database_url, settings, true).await
    }

    async fn launch(program: &Path, database_url: &str, settings: &[(&str, &str)], has_log_pipe: bool) -> Self {
        let defaults = [
            ("DATABASE_URL", database_url),
            ("TOOLWAY_ADMIN_TOKEN", ADMIN_TOKEN),
            ("TOOLWAY_MASTER_KEY", MASTER_KEY),
            ("TOOLWAY_LISTEN", "127.0.0.1:0"),
            ("TOOLWAY_INTERNAL_LISTEN", "127.0.0.1:0"),
            ("TOOLWAY_EGRESS_ALLOW", "127.0.0.1"),
            ("TOOLWAY_ALLOW_COMMANDS", "true"),
            ("TOOLWAY_DATABASE_CONNECTIONS", "6"),
        ];
        let log = NamedTempFile::new().unwrap();
        let (log_pipe, stderr) = if has_log_pipe {
            let (pipe, writer) = LogPipe::to(log.reopen().unwrap());
            (Some(pipe), Stdio::from(writer))
        } else {
            (None, log.reopen().unwrap().into())
        };
        let child =
            command_for(program).arg("serve").envs(defaults).envs(settings.iter().copied()).stderr(stderr).spawn();
        let mut node = Self { child: child.unwrap(), log, log_pipe, url: String::new(), internal_url: String::new() };
        until("the node listens", async || {
            assert!(node.child.try_wait().unwrap().is_none(), "the node ended: {}", node.log());
            let listening = node.log_lines().into_iter().find(|line| line["message"] == "listening");
            let Some(line) = listening else { return false };
            [node.url, node.internal_url] =
                ["address", "internal_address"].map(|field| format!("http://{}", line[field].as_str().unwrap()));
            true
        })
        .await;
        node
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn set_log_is_read(&self, is_read: bool) {
        self.log_pipe.as_ref().expect("the node was started with a log pipe").set_reading(is_read);
    }

    pub fn log_lines(&self) -> Vec<Value> {
        self.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Waits for a log line whose message starts with this text, and returns it.
    pub async fn logged(&self, message: &str) -> Value {
        let find = || self.log_lines().into_iter().find(|line| line["message"].as_str().unwrap().starts_with(message));
        until(&format!("the log says `{message}`"), async || find().is_some()).await;
        find().unwrap()
    }

    pub async fn metrics(&self) -> String {
        Api::new(&self.internal_url).get("/metrics").await.text()
    }

    /// The value of one series, which is given with its labels as the text format writes them.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        self.metrics().await.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// How often the node has refused work at this limit.
    pub async fn refusals(&self, limit: &str) -> f64 {
        self.metric(&format!("toolway_refusals_total{{limit=\"{limit}\"}}")).await.expect("the limit has a series")
    }

    pub fn operator(&self) -> Api {
        Api::new(&self.url).with_token(ADMIN_TOKEN)
    }

    /// Creates a tenant, and returns a client with a new key of that tenant.
    pub async fn tenant(&self, name: &str) -> Api {
        self.operator().put(&format!("/v1/tenants/{name}"), json!({})).await.expect(201);
        self.operator().with("Toolway-Tenant", name).new_key(json!({})).await
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.pid().cast_signed()).unwrap();
        kill_process(pid, signal).unwrap();
        // One thread receives STOP, and the others keep answering until it has been scheduled. So wait for the whole
        // process to stop.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT).unwrap();
        }
    }

    pub async fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.exited().await
    }

    pub async fn exited(&mut self) -> ExitStatus {
        tokio::time::timeout(super::PATIENCE, self.child.wait()).await.expect("the node does not end").unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.log()
                .lines()
                .filter(|line| !line.contains(r#""level":"INFO""#))
                .take(20)
                .for_each(|line| eprintln!("{line}"));
        }
        // A second signal ends the grace period, and the node still removes its children and their folders.
        for signal in [Signal::TERM, Signal::INT, Signal::CONT] {
            self.child.id().inspect(|_| self.signal(signal));
        }
        let since = std::time::Instant::now();
        while self.child.try_wait().is_ok_and(|status| status.is_none()) && since.elapsed().as_secs() < 5 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }
}
