//! Runs each template's `install` once on this node, and again after a failure.
//!
//! Every attempt fills a new folder. Children are told of it only after the attempt has succeeded and all of its
//! processes have ended, so a half-finished install is never used.

use std::{
    collections::HashMap,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    process::Command,
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;
use toolway_egress::{Backoff, EgressPolicy};
use toolway_mcp::StderrTail;

use super::{Child, Children, folder, usage};
use crate::{
    base::{Code, Error, Result},
    sandbox::{Mark, Owner},
    settings::{TemplateSpec, Templates},
    telemetry::Gauges,
};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300)).with_jitter(0.25);
const MAX_CONCURRENT: usize = 4;
/// How much of a failed install's output its error shows.
const SHOWN_BYTES: usize = 1500;
/// How long to keep reading the output of an install that has exited.
const EXIT_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Installs {
    by_template: HashMap<String, Arc<Install>>,
    turns: Semaphore,
}

struct Install {
    template: Arc<TemplateSpec>,
    owner: Owner,
    state: watch::Sender<State>,
}

#[derive(Clone, PartialEq)]
enum State {
    Running,
    Ready(PathBuf),
    Failed { cause: String, retry_at: Instant },
}

impl Installs {
    pub(super) fn new(templates: &Templates, egress: Arc<EgressPolicy>) -> Self {
        let installs = templates.with_install().map(|(name, template)| {
            let owner = Owner { tenant: String::new(), template: name.to_string(), egress: egress.clone() };
            let install = Install { template: template.clone(), owner, state: watch::Sender::new(State::Running) };
            (name.to_string(), Arc::new(install))
        });
        Self { by_template: installs.collect(), turns: Semaphore::new(MAX_CONCURRENT) }
    }

    /// The folder of a template's install, if it has one. It waits for an attempt that is under way.
    pub(super) async fn folder_of(&self, template: &str, deadline: Instant) -> Result<Option<PathBuf>> {
        let Some(install) = self.by_template.get(template) else { return Ok(None) };
        let unavailable = |detail| Error::new(Code::UpstreamUnavailable, format!("template `{template}`: {detail}"));
        let mut states = install.state.subscribe();
        loop {
            let settled = states.wait_for(|state| *state != State::Running);
            let state = timeout_at(deadline, settled).await.ok().and_then(|state| Some(state.ok()?.clone()));
            match state.unwrap_or(State::Running) {
                State::Running => return Err(unavailable("its install is still running; try again".to_owned())),
                State::Failed { cause, retry_at } => {
                    let wait = retry_at.saturating_duration_since(Instant::now());
                    return Err(unavailable(format!("its install failed: {cause}")).with_retry_after(wait));
                }
                State::Ready(folder) if tokio::fs::try_exists(&folder).await.unwrap_or(true) => {
                    return Ok(Some(folder));
                }
                State::Ready(folder) => install.start_again_without(folder),
            }
        }
    }

    pub(super) fn set_gauges(&self, gauges: &mut Gauges) {
        let states: Vec<_> = self.by_template.values().map(|install| install.state.borrow().label()).collect();
        for label in ["running", "ready", "failed"] {
            let count = states.iter().filter(|state| **state == label).count();
            gauges.set_labelled("toolway_installs", "Templates' installs on this node.", &[("state", label)], count);
        }
    }
}

impl State {
    fn label(&self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Ready(_) => "ready",
            Self::Failed { .. } => "failed",
        }
    }
}

impl Children {
    pub(super) fn start_installs(self: &Arc<Self>) {
        for install in self.installs.by_template.values() {
            let work = install.clone().keep_installed(self.clone());
            self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(work));
        }
    }
}

impl Install {
    /// For a folder that has disappeared, as it does when a cleaner of temporary files takes it.
    fn start_again_without(&self, folder: PathBuf) {
        let lost = State::Ready(folder);
        self.state.send_if_modified(|state| {
            let is_current = *state == lost;
            if is_current {
                *state = State::Running;
            }
            is_current
        });
    }

    async fn keep_installed(self: Arc<Self>, children: Arc<Children>) {
        let template = &self.owner.template;
        let mut failures = 0;
        loop {
            let started = Instant::now();
            match self.attempt(&children).await {
                Ok(folder) => {
                    tracing::info!(template, seconds = started.elapsed().as_secs(), "installed a template");
                    failures = 0;
                    self.state.send_replace(State::Ready(folder));
                    let _ = self.state.subscribe().wait_for(|state| *state == State::Running).await;
                }
                Err(cause) => {
                    let pause = RETRY_BACKOFF.delay(failures);
                    failures = failures.saturating_add(1);
                    tracing::warn!(template, cause, retry_seconds = pause.as_secs(), "a template's install failed");
                    self.state.send_replace(State::Failed { cause, retry_at: Instant::now() + pause });
                    sleep(pause).await;
                    self.state.send_replace(State::Running);
                }
            }
        }
    }

    /// Returns the filled folder, or the cause of the failure without the install's secrets.
    async fn attempt(self: &Arc<Self>, children: &Arc<Children>) -> Result<PathBuf, String> {
        let _turn = children.installs.turns.acquire().await;
        children.ensure_monitor().await.map_err(|error| error.to_string())?;
        let child = Child::for_install(children, &self.owner.template, self.template.install_totals());
        let output = StderrTail::default();

        let outcome = match self.run(&child, &output).await {
            Ok(()) => self.blocking(&child, Self::finish).await,
            Err(error) => Err(error),
        };
        outcome.map_err(|error| {
            let scrubber = self.template.install_scrubber();
            let cause = child.why_killed().unwrap_or_else(|| scrubber.scrub(&error.to_string()));
            let output = scrubber.scrub(output.text().trim());
            match &output[output.ceil_char_boundary(output.len().saturating_sub(SHOWN_BYTES))..] {
                "" => cause,
                end => format!("{cause}; its output ends with: {end}"),
            }
        })
    }

    async fn run(self: &Arc<Self>, child: &Arc<Child>, output: &StderrTail) -> io::Result<()> {
        let (mut process, mut pipe) = self.blocking(child, Self::spawn).await?;
        let output = output.clone();
        let reader = AbortOnDropHandle::new(tokio::spawn(async move {
            let mut buffer = vec![0; 8 * 1024];
            while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
                output.push(&buffer[..length]);
            }
        }));

        let limit = self.template.install_timeout();
        let Ok(status) = timeout(limit, process.wait()).await else {
            return Err(io::Error::other(format!("it took more than {} s (`install_seconds`)", limit.as_secs())));
        };
        let status = status?;
        if status.success() {
            return Ok(());
        }
        let _ = timeout(EXIT_OUTPUT_TIMEOUT, reader).await;
        Err(io::Error::other(format!("it ended ({status})")))
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        child: &Arc<Child>,
        step: fn(&Self, &Child) -> io::Result<T>,
    ) -> io::Result<T> {
        let install = self.clone();
        let child = child.clone();
        spawn_blocking(move || step(&install, &child)).await?
    }

    /// Returns the process, and the pipe that has both its stdout and its stderr.
    fn spawn(&self, child: &Child) -> io::Result<(tokio::process::Child, pipe::Receiver)> {
        child.create_folders()?;
        let mut command = self.template.install_command(&child.workspace, &self.owner)?;
        let program = command.get_program().display().to_string();
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);

        let spawned = Command::from(command).kill_on_drop(true).spawn();
        let process = spawned.map_err(|error| io::Error::other(format!("cannot start `{program}`: {error}")))?;
        Ok((process, pipe::Receiver::from_owned_fd(reader.into())?))
    }

    /// Makes sure that nothing changes the folder any more, and keeps it.
    fn finish(&self, child: &Child) -> io::Result<PathBuf> {
        Mark::kill_where(|mark| mark == child.workspace.mark);
        let installed: &Path = child.workspace.installed.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let limit = self.template.install_totals().disk_bytes;
        let bytes = usage::of_disk(&[installed.to_owned()], &[], limit)?;
        if bytes > limit {
            return Err(io::Error::other(format!("its files took more than {} MiB (`limits.disk_mib`)", limit >> 20)));
        }
        // The monitor may have killed a part of the install without which it still exited with success.
        if let Some(why) = child.why_killed() {
            return Err(io::Error::other(why));
        }
        if !self.template.is_sandboxed() {
            folder::make_read_only(installed)?;
        }
        child.keep_installed(bytes);
        Ok(installed.to_owned())
    }
}
