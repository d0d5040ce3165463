//! Runs a child process, and stops it together with all of its descendants.

use std::{
    collections::HashSet,
    fs, io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process_group, test_kill_process_group};
use tokio::{
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use toolway_egress::Backoff;

/// How long to wait for the processes to exit after each step of stopping: closing stdin, TERM and KILL.
const GRACE: Duration = Duration::from_secs(1);
/// The intervals at which a running child's descendants are looked up.
const WATCH_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

pub(crate) struct Process {
    child: Child,
    /// The child's own process group, and those that its descendants have made.
    groups: HashSet<Pid>,
}

impl Process {
    /// Blocks until the program has started.
    pub(crate) fn spawn(command: std::process::Command) -> io::Result<(Self, ChildStdin, ChildStdout, ChildStderr)> {
        let mut command = Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn()?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped");
        };
        let groups = pid_of(&child).into_iter().collect();
        Ok((Self { child, groups }, stdin, stdout, stderr))
    }

    pub(crate) async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// Resolves when the child exits, and records the process groups of its descendants until then. A descendant can be
    /// found only while its parent lives, so this polls, most often just after the start.
    pub(crate) async fn watch(&mut self) {
        let mut polls: u32 = 0;
        while timeout(WATCH_BACKOFF.delay(polls), self.child.wait()).await.is_err() {
            self.record_groups().await;
            polls = polls.saturating_add(1);
        }
    }

    async fn record_groups(&mut self) {
        // Forget groups that have ended, because the system may reuse their ids for unrelated processes.
        self.groups.retain(|group| test_kill_process_group(*group).is_ok());
        let Some(root) = pid_of(&self.child) else { return };
        let groups = spawn_blocking(move || -> Vec<Pid> {
            let groups = descendants(root).into_iter().filter_map(|pid| getpgid(Some(pid)).ok());
            groups.filter(|group| *group != getpgrp()).collect()
        });
        self.groups.extend(groups.await.unwrap_or_default());
    }

    pub(crate) fn exit_description(&mut self) -> String {
        match self.child.try_wait() {
            Ok(Some(status)) => format!("the server's process ended ({status})"),
            _ => "the server's process closed its standard streams".into(),
        }
    }

    /// Closes stdin, then sends TERM, then KILL, until no process is left.
    pub(crate) async fn stop(mut self, stdin: ChildStdin) {
        self.record_groups().await;
        drop(stdin);
        let _ = timeout(GRACE, self.child.wait()).await;
        for signal in [Signal::TERM, Signal::KILL] {
            self.signal(signal);
            let _ = timeout(GRACE, self.all_gone()).await;
        }
        self.groups.clear();
    }

    async fn all_gone(&mut self) {
        let _ = self.child.wait().await;
        loop {
            self.groups.retain(|group| test_kill_process_group(*group).is_ok());
            if self.groups.is_empty() {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    fn signal(&self, signal: Signal) {
        for group in &self.groups {
            let _ = kill_process_group(*group, signal);
        }
    }
}

/// Kills the processes if the runtime shuts down before `stop` has run.
impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

/// Lists `root` and its descendants. On a system without `/proc`, it finds only `root`.
fn descendants(root: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    let mut unvisited = vec![root];
    while let Some(pid) = unvisited.pop() {
        found.push(pid);
        for thread in fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            unvisited.extend(children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
        }
    }
    found
}
