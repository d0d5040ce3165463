//! Two threads that measure the children, and kill those that exceed a limit. Disk space has a thread of its own,
//! because a walk of large folders must not delay the counting of processes.

use std::{
    collections::HashMap,
    io,
    path::Path,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::process::Pid;

use super::{
    Children,
    free_memory::{MemorySources, read},
    ledger::{Measurement, Phase, Watched},
    usage,
};
use crate::sandbox::Mark;

/// How often to check whether the system has created many processes. That takes one small read.
const FORK_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// After this many new processes or threads, the children's are counted at once.
const FORK_BURST: u64 = 32;
const MEMORY_INTERVAL: Duration = Duration::from_millis(200);
const DISK_INTERVAL: Duration = Duration::from_millis(500);
/// A pause is ten times as long as the measurement before it, up to this.
const MAX_INTERVAL: Duration = Duration::from_secs(5);

/// Takes a first measurement, and starts the threads. They end when the node stops. It blocks.
pub(super) fn start(children: &Arc<Children>) -> io::Result<()> {
    if cfg!(target_os = "linux") && !Mark::is_supported() {
        tracing::warn!("this node has a hard RLIMIT_LOCKS, so it cannot find or limit its children's descendants");
    }
    let sources = MemorySources::find(Path::new("/proc"));
    children.measure_memory(&sources);

    let weak = Arc::downgrade(children);
    thread::Builder::new().name("children".into()).spawn(move || watch_processes(&weak, &sources))?;
    let weak = Arc::downgrade(children);
    thread::Builder::new().name("children-disk".into()).spawn(move || watch_disk(&weak))?;
    Ok(())
}

fn while_running(children: &Weak<Children>) -> Option<Arc<Children>> {
    children.upgrade().filter(|children| !children.stopping.is_cancelled())
}

/// Runs a measurement, and returns the pause before the next one.
fn paced(shortest: Duration, measure: impl FnOnce()) -> Duration {
    let started = Instant::now();
    measure();
    (started.elapsed() * 10).clamp(shortest, MAX_INTERVAL)
}

fn watch_processes(children: &Weak<Children>, sources: &MemorySources) {
    let mut memory_due = Instant::now();
    let mut counted_at_pid = 0;
    while let Some(children) = while_running(children) {
        let newest_pid = newest_pid();
        if Instant::now() >= memory_due {
            let pause = paced(MEMORY_INTERVAL, || children.measure_memory(sources));
            memory_due = Instant::now() + pause;
            counted_at_pid = newest_pid;
        } else if newest_pid.abs_diff(counted_at_pid) >= FORK_BURST {
            children.count_processes();
            counted_at_pid = newest_pid;
        }

        let is_idle = children.ledger.lock().is_empty();
        drop(children);
        thread::sleep(if is_idle { MEMORY_INTERVAL } else { FORK_CHECK_INTERVAL });
    }
}

fn watch_disk(children: &Weak<Children>) {
    while let Some(children) = while_running(children) {
        let pause = paced(DISK_INTERVAL, move || children.measure_disk());
        thread::sleep(pause);
    }
}

/// The id that the kernel has handed out last.
fn newest_pid() -> u64 {
    read(Path::new("/proc/loadavg")).split_whitespace().nth(4).and_then(|pid| pid.parse().ok()).unwrap_or(0)
}

impl Children {
    /// The children in the ledger, each with its processes.
    fn list_processes(&self) -> Vec<(Watched, Vec<Pid>)> {
        let watched = self.ledger.lock().watched();
        if watched.is_empty() {
            return Vec::new();
        }
        let mut by_mark: HashMap<Mark, Vec<Pid>> = HashMap::new();
        Mark::processes().for_each(|(pid, mark)| by_mark.entry(mark).or_default().push(pid));
        let with_processes = |child: Watched| {
            let processes = by_mark.remove(&self.folder.mark_of(child.serial)).unwrap_or_default();
            (child, processes)
        };
        watched.into_iter().map(with_processes).collect()
    }

    fn count_processes(&self) -> Vec<(Watched, Vec<Pid>)> {
        let listed = self.list_processes();
        for (child, processes) in &listed {
            let limit = child.limits.processes;
            if processes.len() as u64 > limit {
                self.kill(
                    child.serial,
                    "processes",
                    format!("it had more than {limit} processes (`limits.processes`)"),
                );
            }
        }
        listed
    }

    fn measure_memory(&self, sources: &MemorySources) {
        let mut measurements = Vec::new();
        for (Watched { serial, phase, limits, .. }, processes) in self.count_processes() {
            let usage = usage::of_processes(&processes, limits.memory_bytes);
            if usage.threads > limits.threads {
                self.kill(serial, "threads", format!("it had more than {} threads (`limits.threads`)", limits.threads));
            }
            if usage.memory > limits.memory_bytes {
                let why = format!("it used more than {} MiB (`limits.total_memory_mib`)", limits.memory_bytes >> 20);
                self.kill(serial, "total_memory_mib", why);
            }
            measurements.push(Measurement { serial, phase, usage });
        }

        // The free memory is read last. What a starting child takes in between is then counted twice, and never missed.
        let free = sources.read();
        let victim = {
            let mut ledger = self.ledger.lock();
            ledger.record_memory(&measurements, free);
            ledger.victim_for_memory()
        };
        if let Some(serial) = victim {
            self.kill(serial, "node_memory", "the worker ran out of memory".into());
        }
        self.measured.notify_waiters();
    }

    fn measure_disk(&self) {
        let max_of_node = self.ledger.lock().max_disk.unwrap_or(u64::MAX);
        for (child, processes) in self.list_processes() {
            let Watched { serial, phase, limits, folders } = child;
            if phase == Phase::Waiting || limits.disk_bytes.min(max_of_node) == u64::MAX {
                continue;
            }
            match usage::of_disk(&folders, &processes, limits.disk_bytes) {
                Ok(bytes) if bytes > limits.disk_bytes => {
                    let why = format!("its files took more than {} MiB (`limits.disk_mib`)", limits.disk_bytes >> 20);
                    self.kill(serial, "disk_mib", why);
                }
                Ok(bytes) => self.ledger.lock().record_disk(serial, bytes),
                Err(error) => {
                    self.kill(
                        serial,
                        "disk_mib",
                        format!("its files cannot be measured for `limits.disk_mib`: {error}"),
                    );
                }
            }
        }

        let victim = self.ledger.lock().victim_for_disk();
        if let Some(serial) = victim {
            let why = "the worker exceeded TOOLWAY_MAX_CHILDREN_DISK_BYTES, and its tenant used the most";
            self.kill(serial, "node_disk", why.into());
        }
    }

    /// Kills a child with its descendants. `limit` is the label of the metric.
    fn kill(&self, serial: u64, limit: &str, why: String) {
        let first_time = self.ledger.lock().condemn(serial, &why);
        let mark = self.folder.mark_of(serial);
        Mark::kill_where(|found| found == mark);

        if let Some((demand, session)) = first_time {
            self.metrics.children_stopped.with_label_values(&[limit]).inc();
            let tenant = demand.tenant.as_deref();
            let session = session.as_deref();
            tracing::warn!(tenant, program = demand.program, session, limit, cause = why, "killed a child at a limit");
        }
    }
}
