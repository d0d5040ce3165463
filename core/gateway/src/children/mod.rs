//! The child processes of this node's stdio servers: their memory, their folders and their templates' installs.
//!
//! - A child starts only if the memory that it is expected to take is free.
//! - A child that exceeds a limit is killed with its descendants, and nothing else is.
//! - No process or folder outlives its child. If the node is killed, a watchdog process removes them.
//! - Whatever reads `/proc` or touches a file runs on a thread that may block.

mod child;
mod folder;
mod free_memory;
mod install;
mod ledger;
mod monitor;
mod usage;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{Arc, atomic::AtomicUsize},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OnceCell},
    task::spawn_blocking,
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_egress::EgressPolicy;

pub(crate) use self::{
    child::Child,
    ledger::{Availability, Demand, EvictionCandidate},
};
use self::{folder::NodeFolder, install::Installs, ledger::Ledger};
use crate::{
    base::{Error, Result, SessionId},
    settings::{Config, endpoint::Program},
    telemetry::{Gauges, Metrics},
};

pub(crate) struct Children {
    metrics: Arc<Metrics>,
    ledger: Mutex<Ledger>,
    folder: NodeFolder,
    installs: Installs,
    /// Set once the monitor's threads run. A node that never has a child does not start them.
    monitor: OnceCell<()>,
    /// Notified whenever the monitor has measured the memory.
    measured: Notify,
    /// The installs, and the removal of children that have ended.
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Children {
    /// `egress` is the node's own guard, which installs are behind.
    pub(crate) fn new(config: &Config, metrics: Arc<Metrics>, egress: Arc<EgressPolicy>) -> Arc<Self> {
        Arc::new(Self {
            metrics,
            ledger: Mutex::new(Ledger::new(config.max_children_memory_bytes, config.max_children_disk_bytes)),
            folder: NodeFolder::new(),
            installs: Installs::new(&config.templates, egress),
            monitor: OnceCell::new(),
            measured: Notify::new(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        })
    }

    /// Begins, in the background, to remove what dead nodes have left and to run the templates' installs.
    pub(crate) fn start(self: &Arc<Self>) {
        spawn_blocking(folder::remove_abandoned);
        self.start_installs();
    }

    /// Ends the installs and all processes that are left, and removes the node's folder.
    pub(crate) async fn stop(self: &Arc<Self>) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        let children = self.clone();
        let _ = spawn_blocking(move || children.folder.close()).await;
    }

    /// Waits until the program's install has finished, at most until `deadline`. The child that it returns still has to
    /// be [admitted](Child::try_admit). `in_flight` counts the session's requests and listeners.
    pub(crate) async fn prepare(
        self: &Arc<Self>,
        demand: Demand,
        session: SessionId,
        in_flight: Arc<AtomicUsize>,
        program: &Program,
        deadline: Instant,
    ) -> Result<Arc<Child>> {
        let installed: Option<PathBuf> = match &program.template {
            Some(template) => self.installs.folder_of(template, deadline).await?,
            None => None,
        };
        self.ensure_monitor().await?;
        Ok(Child::for_session(self, demand, session, in_flight, program.limits, installed))
    }

    /// Whether there is memory for a child that is about to be asked for. If so, that memory is not promised again for
    /// a moment, so that a burst of new sessions spreads over the workers.
    pub(crate) fn promise(&self, demand: &Demand) -> Availability {
        self.ledger.lock().promise(demand)
    }

    /// The sessions whose children may be closed to make room for `demand`. Those with the largest holding go first.
    pub(crate) fn evictable_for(&self, demand: &Demand) -> HashMap<SessionId, EvictionCandidate> {
        self.ledger.lock().evictable_for(demand)
    }

    /// Whether closing the children of these sessions could make room for `demand`.
    pub(crate) fn is_worth_closing(&self, sessions: &HashSet<&SessionId>, demand: &Demand) -> bool {
        self.ledger.lock().is_worth_closing(sessions, demand)
    }

    /// Whether a child may start although its expected memory is not free, because that expectation is only a guess.
    pub(crate) fn may_try(&self, demand: &Demand) -> bool {
        self.ledger.lock().trial_size(demand).is_some()
    }

    /// Resolves when the memory has been measured again.
    pub(crate) async fn next_measurement(&self) {
        self.measured.notified().await;
    }

    async fn ensure_monitor(self: &Arc<Self>) -> Result<()> {
        let start = || async {
            let children = self.clone();
            let started = spawn_blocking(move || monitor::start(&children)).await.map_err(Error::internal)?;
            started.map_err(|error| Error::internal(format!("cannot watch child processes: {error}")))
        };
        self.monitor.get_or_try_init(start).await.copied()
    }

    /// Adds the latest measurements to a scrape.
    pub(crate) fn set_gauges(&self, gauges: &mut Gauges) {
        let summary = self.ledger.lock().summary();
        let mut set = |name, help, value: u64| gauges.set(name, help, usize::try_from(value).unwrap_or(usize::MAX));
        set("toolway_children", "Stdio servers and installs that run on this node.", summary.children);
        set("toolway_children_processes", "Their processes, with all descendants.", summary.processes);
        set("toolway_children_memory_bytes", "The memory that they use.", summary.memory);
        set("toolway_children_disk_bytes", "The size of their scratch folders, and of installs.", summary.disk);
        if let Some(spare) = summary.spare_memory {
            set("toolway_children_spare_memory_bytes", "The memory that further children may take.", spare);
        }
        self.installs.set_gauges(gauges);
    }
}
