//! One child, from its wait for memory to the removal of all that it has left.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, atomic::AtomicUsize},
};

use tokio::runtime::Handle;
use toolway_mcp::Endpoint;

use super::{
    Availability, Children, Demand, folder,
    ledger::{Entry, Phase},
};
use crate::{
    base::SessionId,
    sandbox::{Mark, Totals},
    settings::endpoint::{Program, Workspace},
};

/// Dropping it kills the child's processes and removes its folders, in the background.
pub(crate) struct Child {
    children: Arc<Children>,
    serial: u64,
    pub(super) workspace: Workspace,
}

impl Child {
    pub(super) fn for_session(
        children: &Arc<Children>,
        demand: Demand,
        session: SessionId,
        in_flight: Arc<AtomicUsize>,
        limits: Totals,
        installed: Option<PathBuf>,
    ) -> Arc<Self> {
        let mut ledger = children.ledger.lock();
        let serial = ledger.next_serial();
        let scratch = children.folder.path_of("scratch", serial);
        let workspace = Workspace { scratch: scratch.clone(), installed, mark: children.folder.mark_of(serial) };
        let mut entry = Entry::new(demand, Some(session), limits, vec![scratch], Phase::Waiting);
        entry.in_flight = Some(in_flight);
        ledger.insert(serial, entry);
        Arc::new(Self { children: children.clone(), serial, workspace })
    }

    /// An install does not wait for memory, since it runs when the node is new and every child of its template needs it.
    pub(super) fn for_install(children: &Arc<Children>, template: &str, limits: Totals) -> Arc<Self> {
        let mut ledger = children.ledger.lock();
        let serial = ledger.next_serial();
        let [scratch, installed] = ["scratch", "install"].map(|kind| children.folder.path_of(kind, serial));
        let demand = Demand { tenant: None, user: None, program: template.to_owned() };
        ledger
            .insert(serial, Entry::new(demand, None, limits, vec![scratch.clone(), installed.clone()], Phase::Running));
        let workspace = Workspace { scratch, installed: Some(installed), mark: children.folder.mark_of(serial) };
        Arc::new(Self { children: children.clone(), serial, workspace })
    }

    /// Reserves the child's memory, if the answer is [`Availability::Enough`].
    pub(crate) fn try_admit(&self) -> Availability {
        self.children.ledger.lock().try_admit(self.serial)
    }

    /// Admits the child on trial, if [`Children::may_try`] allows that. Returns whether it has.
    pub(crate) fn admit_on_trial(&self) -> bool {
        self.children.ledger.lock().admit_on_trial(self.serial)
    }

    /// Notes that another session has been closed for this child, which gets the first claim to its memory.
    pub(crate) fn note_eviction(&self, evicted: &SessionId) {
        self.children.ledger.lock().note_eviction(self.serial, evicted);
        self.children.metrics.children_stopped.with_label_values(&["evicted"]).inc();
    }

    pub(crate) fn endpoint(self: &Arc<Self>, program: Program) -> Endpoint {
        let starting = self.clone();
        let make_command = move || {
            starting.create_folders()?;
            (program.make_command)(&starting.workspace)
        };
        let ending = Arc::downgrade(self);
        let explain_exit =
            move || Some(format!("the server's process was killed: {}", ending.upgrade()?.why_killed()?));
        Endpoint::command(make_command).exit_explained_by(explain_exit)
    }

    /// Notes that the server has answered the handshake, so that its memory can stand for what its program needs.
    pub(crate) fn set_started(&self) {
        self.children.ledger.lock().advance(self.serial, Phase::Started);
    }

    /// Notes that the child's memory will soon be free.
    pub(crate) fn set_closing(&self) {
        self.children.ledger.lock().advance(self.serial, Phase::Closing);
    }

    /// The limit that the monitor has killed the child for, in words.
    pub(super) fn why_killed(&self) -> Option<String> {
        self.children.ledger.lock().get(self.serial)?.why_killed.clone()
    }

    /// It blocks.
    pub(super) fn create_folders(&self) -> io::Result<()> {
        let folders = self.children.ledger.lock().get(self.serial).map(|entry| entry.folders.clone());
        let created = folders.iter().flatten().try_for_each(|path| self.children.folder.create(path));
        created.map_err(|error| io::Error::other(format!("no scratch folder: {error}")))
    }

    /// Lets the install's folder outlive this child.
    pub(super) fn keep_installed(&self, bytes: u64) {
        if let Some(folder) = &self.workspace.installed {
            self.children.ledger.lock().keep_install(self.serial, folder, bytes);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let Some(folders) = self.children.ledger.lock().release(self.serial) else { return };
        // Without a runtime the program is ending, and the watchdog cleans up.
        let Ok(runtime) = Handle::try_current() else { return };

        let children = self.children.clone();
        let serial = self.serial;
        let mark = self.workspace.mark;
        let clean_up = move || {
            Mark::kill_where(|found| found == mark);
            folders.iter().for_each(|path| folder::remove(path));
            children.ledger.lock().advance(serial, Phase::Ended);
        };
        self.children.tasks.spawn_blocking_on(clean_up, &runtime);
    }
}
