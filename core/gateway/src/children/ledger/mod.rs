//! The account of what each child uses. It decides whether another child fits, and which one has to go. It does no I/O.

mod holdings;
mod room;
#[cfg(test)]
mod tests;
mod victims;

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::time::Instant;

pub(crate) use self::{room::Availability, victims::EvictionCandidate};
use super::{free_memory::FreeMemory, usage::Usage};
use crate::{
    base::{Name, SessionId},
    sandbox::Totals,
};

/// Who wants a child, and of which program.
#[derive(Clone, PartialEq)]
pub(crate) struct Demand {
    /// An install has no tenant.
    pub(crate) tenant: Option<Name>,
    pub(crate) user: Option<Arc<str>>,
    /// Children with the same value are expected to need the same memory.
    pub(crate) program: String,
}

/// A child only moves forward through these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// It has not been admitted.
    Waiting,
    /// Its expected memory is reserved.
    Starting,
    /// It has answered the handshake, but has not been measured since.
    Started,
    Running,
    Closing,
    /// It is gone, but the free memory has not been measured since.
    Ended,
}

pub(super) struct Entry {
    demand: Demand,
    session: Option<SessionId>,
    limits: Totals,
    /// The folders that count as the child's, and are removed with it.
    pub(super) folders: Vec<PathBuf>,
    phase: Phase,
    /// Whether another child has been closed to make room for this one.
    has_evicted: bool,
    /// How many requests and listeners its session has. An install has no session.
    pub(super) in_flight: Option<Arc<AtomicUsize>>,
    /// The memory that it was admitted with, or that it took to start. Anything more counts as growth.
    granted: u64,
    usage: Usage,
    peak_memory: u64,
    disk: u64,
    pub(super) why_killed: Option<String>,
}

impl Entry {
    pub(super) fn new(
        demand: Demand,
        session: Option<SessionId>,
        limits: Totals,
        folders: Vec<PathBuf>,
        phase: Phase,
    ) -> Self {
        let usage = Usage::default();
        Self {
            demand,
            session,
            limits,
            folders,
            phase,
            has_evicted: false,
            in_flight: None,
            granted: 0,
            usage,
            peak_memory: 0,
            disk: 0,
            why_killed: None,
        }
    }

    fn is_idle(&self) -> bool {
        self.in_flight.as_ref().is_some_and(|count| count.load(SeqCst) == 0)
    }

    fn growth(&self) -> u64 {
        self.usage.memory.saturating_sub(self.granted)
    }

    fn is_starting(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Started)
    }

    /// Whether it has been admitted, and is not on its way out.
    fn is_live(&self) -> bool {
        self.is_starting() || self.phase == Phase::Running
    }
}

/// What the monitor needs to know of a child.
pub(super) struct Watched {
    pub(super) serial: u64,
    pub(super) phase: Phase,
    pub(super) limits: Totals,
    pub(super) folders: Vec<PathBuf>,
}

pub(super) struct Measurement {
    pub(super) serial: u64,
    /// The child's phase before it was measured.
    pub(super) phase: Phase,
    pub(super) usage: Usage,
}

pub(super) struct Summary {
    pub(super) children: u64,
    pub(super) processes: u64,
    pub(super) memory: u64,
    pub(super) disk: u64,
    pub(super) spare_memory: Option<u64>,
}

#[derive(Default)]
pub(super) struct Ledger {
    max_memory: Option<u64>,
    pub(super) max_disk: Option<u64>,
    last_serial: u64,
    /// By serial number, and so in the order of their arrival.
    entries: BTreeMap<u64, Entry>,
    /// For each program that has started here, the memory that its next child is expected to take.
    estimates: HashMap<String, u64>,
    /// The children that are about to be asked for, each with the time at which it no longer counts.
    promises: Vec<(Demand, Instant)>,
    free: Option<FreeMemory>,
    /// The size of each template's finished install.
    installs: HashMap<String, u64>,
}

impl Ledger {
    pub(super) fn new(max_memory: Option<u64>, max_disk: Option<u64>) -> Self {
        Self { max_memory, max_disk, ..Self::default() }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn insert(&mut self, serial: u64, entry: Entry) {
        if let Some(index) = self.promises.iter().position(|(demand, _)| *demand == entry.demand) {
            self.promises.remove(index);
        }
        self.entries.insert(serial, entry);
    }

    pub(super) fn get(&self, serial: u64) -> Option<&Entry> {
        self.entries.get(&serial)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn advance(&mut self, serial: u64, phase: Phase) {
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.phase = entry.phase.max(phase);
        }
    }

    /// Notes that a child is no longer wanted. Returns its folders, unless it was never admitted.
    pub(super) fn release(&mut self, serial: u64) -> Option<Vec<PathBuf>> {
        if self.get(serial)?.phase == Phase::Waiting {
            self.entries.remove(&serial);
            return None;
        }
        self.advance(serial, Phase::Closing);
        Some(std::mem::take(&mut self.entries.get_mut(&serial)?.folders))
    }

    /// Notes why a child is being killed. Returns whose it is, unless a reason has been noted before.
    pub(super) fn condemn(&mut self, serial: u64, why: &str) -> Option<(Demand, Option<SessionId>)> {
        self.advance(serial, Phase::Closing);
        let entry = self.entries.get_mut(&serial).filter(|entry| entry.why_killed.is_none())?;
        entry.why_killed = Some(why.to_owned());
        Some((entry.demand.clone(), entry.session.clone()))
    }

    pub(super) fn keep_install(&mut self, serial: u64, folder: &Path, bytes: u64) {
        self.advance(serial, Phase::Closing);
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.folders.retain(|own| own != folder);
            self.installs.insert(entry.demand.program.clone(), bytes);
        }
    }

    pub(super) fn watched(&self) -> Vec<Watched> {
        let watch = |(serial, entry): (&u64, &Entry)| Watched {
            serial: *serial,
            phase: entry.phase,
            limits: entry.limits,
            folders: entry.folders.clone(),
        };
        self.entries.iter().map(watch).collect()
    }

    pub(super) fn record_memory(&mut self, measurements: &[Measurement], free: Option<FreeMemory>) {
        self.free = free;
        for Measurement { serial, phase, usage } in measurements {
            let Some(entry) = self.entries.get_mut(serial) else { continue };
            // A closing child keeps its last figure, which says how much memory is about to be free.
            if entry.phase < Phase::Closing {
                entry.usage = *usage;
                entry.peak_memory = entry.peak_memory.max(usage.memory);
            }

            if *phase == Phase::Started && entry.phase == Phase::Started {
                entry.phase = Phase::Running;
                // A server grows a little with its first requests. One small child lowers the estimate only in part.
                let seen = entry.peak_memory + entry.peak_memory / 4;
                entry.granted = seen;
                let estimate = self.estimates.entry(entry.demand.program.clone()).or_default();
                *estimate = seen.max(*estimate - *estimate / 4);
            } else if *phase == Phase::Ended {
                self.entries.remove(serial);
            }
        }
    }

    pub(super) fn record_disk(&mut self, serial: u64, bytes: u64) {
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.disk = bytes;
        }
    }

    pub(super) fn summary(&self) -> Summary {
        Summary {
            children: self.live().count() as u64,
            processes: self.live().map(|entry| entry.usage.processes).sum(),
            memory: self.live().map(|entry| entry.usage.memory).sum(),
            disk: self.disk_in_use(),
            spare_memory: self.spare().map(|spare| spare.max(0).cast_unsigned()),
        }
    }

    fn live(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(|entry| entry.is_live())
    }

    fn disk_in_use(&self) -> u64 {
        self.live().map(|entry| entry.disk).chain(self.installs.values().copied()).sum()
    }
}
