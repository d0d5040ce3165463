//! Marks a child, so that all of its descendants can be found, whatever their parent, group or session has become.
//!
//! The mark is the hard limit `RLIMIT_LOCKS`, which Linux has not enforced since 2.4. It is inherited across `fork` and
//! `exec`, needs no privilege, and shows in `/proc/PID/limits` even after the gateway has died. The sandbox refuses to
//! change it. Other systems have no marks.

use std::{collections::HashSet, fs, process::Command};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// The node's number and the child's each take nine decimal digits.
const NINE_DIGITS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mark(u64);

impl Mark {
    /// The numbers that a node can have.
    pub(crate) const NODES: std::ops::Range<u64> = NINE_DIGITS / 10..NINE_DIGITS;

    pub(crate) fn new(node: u64, child: u64) -> Self {
        Self(node * NINE_DIGITS + child % NINE_DIGITS)
    }

    pub(crate) fn node(self) -> u64 {
        self.0 / NINE_DIGITS
    }

    /// Lists the processes that have a mark, zombies included. It blocks.
    pub(crate) fn processes() -> impl Iterator<Item = (Pid, Self)> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        pids.filter_map(|pid| Some((pid, Self::of(pid)?)))
    }

    /// Kills the processes whose mark matches, and looks again until it finds no new one. It blocks.
    pub(crate) fn kill_where(is_doomed: impl Fn(Self) -> bool) {
        let mut killed = HashSet::new();
        loop {
            let killed_before = killed.len();
            for (pid, _) in Self::processes().filter(|(_, mark)| is_doomed(*mark)) {
                // If the process leads a group, this kills all members at once, however fast they fork.
                let _ = kill_process_group(pid, Signal::KILL);
                let _ = kill_process(pid, Signal::KILL);
                killed.insert(pid);
            }
            if killed.len() == killed_before {
                return;
            }
        }
    }
}

#[cfg(target_os = "linux")]
impl Mark {
    /// Whether marks can be set. They cannot if the gateway itself has a hard limit, since a mark would raise it.
    pub(crate) fn is_supported() -> bool {
        rustix::process::getrlimit(rustix::process::Resource::Locks).maximum.is_none()
    }

    /// Makes `command` start its process with this mark. The process also becomes the kernel's first choice when memory
    /// runs out, so that the gateway survives.
    pub(crate) fn apply_to(self, command: &mut Command) {
        use std::os::unix::process::CommandExt;

        use rustix::{
            fs::{Mode, OFlags, open},
            process::{Resource, Rlimit, setrlimit},
        };

        let is_supported = Self::is_supported();
        let set_mark = move || {
            if let Ok(score) = open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) {
                let _ = rustix::io::write(score, b"1000");
            }
            if is_supported {
                setrlimit(Resource::Locks, Rlimit { current: Some(self.0), maximum: Some(self.0) })?;
            }
            Ok(())
        };
        #[expect(unsafe_code, reason = "only the child may be marked, which is between fork and exec")]
        // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(set_mark);
        }
    }

    fn of(process: Pid) -> Option<Self> {
        let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        #[expect(unsafe_code, reason = "rustix cannot read another process's limit without setting it")]
        // SAFETY: the kernel only writes to `limit`, which is live.
        let result =
            unsafe { libc::prlimit64(process.as_raw_pid(), libc::RLIMIT_LOCKS, std::ptr::null(), &raw mut limit) };
        let mark = Self(limit.rlim_max);
        (result == 0 && Self::NODES.contains(&mark.node())).then_some(mark)
    }
}

#[cfg(not(target_os = "linux"))]
impl Mark {
    pub(crate) fn is_supported() -> bool {
        false
    }

    pub(crate) fn apply_to(self, _: &mut Command) {}

    fn of(_: Pid) -> Option<Self> {
        None
    }
}
