//! The resource limits of a template's processes.

use std::{io, num::NonZeroU64, os::unix::process::CommandExt, process::Command};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;

const MEMORY_MIB: u64 = 2048;
const CPU_SECONDS: u64 = 3600;
const OPEN_FILES: u64 = 4096;
const FILE_MIB: u64 = 1024;
const PROCESSES: u64 = 256;
const THREADS: u64 = 4096;
const TOTAL_MEMORY_MIB: u64 = 4096;
const DISK_MIB: u64 = 4096;

/// A template's `limits`. The kernel applies the first four to every process separately. The others are [`Totals`].
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Resources {
    memory_mib: Option<NonZeroU64>,
    cpu_seconds: Option<NonZeroU64>,
    open_files: Option<NonZeroU64>,
    file_mib: Option<NonZeroU64>,
    processes: Option<NonZeroU64>,
    threads: Option<NonZeroU64>,
    total_memory_mib: Option<NonZeroU64>,
    disk_mib: Option<NonZeroU64>,
}

/// The limits on a child together with its descendants. The kernel has no such limits for a process without privileges,
/// so the gateway measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Totals {
    pub(crate) processes: u64,
    pub(crate) threads: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) disk_bytes: u64,
}

impl Totals {
    pub(crate) const UNLIMITED: Self =
        Self { processes: u64::MAX, threads: u64::MAX, memory_bytes: u64::MAX, disk_bytes: u64::MAX };
}

fn or_default(given: Option<NonZeroU64>, default: u64) -> u64 {
    given.map_or(default, NonZeroU64::get)
}

impl Resources {
    /// A total that is not given leaves room for two processes, or two files, of the largest size.
    pub(crate) fn totals(&self) -> Totals {
        let memory_mib = or_default(self.memory_mib, MEMORY_MIB).saturating_mul(2).max(TOTAL_MEMORY_MIB);
        let disk_mib = or_default(self.file_mib, FILE_MIB).saturating_mul(2).max(DISK_MIB);
        Totals {
            processes: or_default(self.processes, PROCESSES),
            threads: or_default(self.threads, THREADS),
            memory_bytes: or_default(self.total_memory_mib, memory_mib).saturating_mul(1 << 20),
            disk_bytes: or_default(self.disk_mib, disk_mib).saturating_mul(1 << 20),
        }
    }

    /// These limits, without those that are below their defaults. A package manager needs more than a small server.
    pub(crate) fn for_install(&self) -> Self {
        let if_above = |given: Option<NonZeroU64>, default| given.filter(|given| given.get() > default);
        Self {
            memory_mib: if_above(self.memory_mib, MEMORY_MIB),
            cpu_seconds: if_above(self.cpu_seconds, CPU_SECONDS),
            open_files: if_above(self.open_files, OPEN_FILES),
            file_mib: if_above(self.file_mib, FILE_MIB),
            processes: if_above(self.processes, PROCESSES),
            threads: if_above(self.threads, THREADS),
            total_memory_mib: if_above(self.total_memory_mib, TOTAL_MEMORY_MIB),
            disk_mib: if_above(self.disk_mib, DISK_MIB),
        }
    }

    /// Makes `command` start its process under the limits that the kernel applies.
    pub(crate) fn apply_to(&self, command: &mut Command) {
        let wanted = [
            // The data segment is limited instead of the address space, of which V8 and Go reserve far more than they
            // use.
            (Resource::Data, or_default(self.memory_mib, MEMORY_MIB).saturating_mul(1 << 20)),
            (Resource::Cpu, or_default(self.cpu_seconds, CPU_SECONDS)),
            (Resource::Nofile, or_default(self.open_files, OPEN_FILES)),
            (Resource::Fsize, or_default(self.file_mib, FILE_MIB).saturating_mul(1 << 20)),
            // A core dump would hold the child's secrets.
            (Resource::Core, 0),
        ];

        // No limit can be above the gateway's own hard limit.
        let limits = wanted.map(|(resource, wanted)| {
            let limit = getrlimit(resource).maximum.map_or(wanted, |hard_limit| hard_limit.min(wanted));
            (resource, Rlimit { current: Some(limit), maximum: Some(limit) })
        });
        let set_limits = move || limits.iter().try_for_each(|&(resource, limit)| setrlimit(resource, limit));

        #[expect(unsafe_code, reason = "only the child may be limited, which is between fork and exec")]
        // SAFETY: the closure makes only the `prlimit` system call. It neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || set_limits().map_err(io::Error::from));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_that_is_not_given_follows_a_raised_limit() {
        let totals = toml::from_str::<Resources>("memory_mib = 8192\nfile_mib = 2").unwrap().totals();
        assert_eq!((totals.memory_bytes >> 20, totals.disk_bytes >> 20), (16_384, 4096));
    }

    #[test]
    fn an_install_gets_the_raised_limits_and_not_the_lowered_ones() {
        let totals = toml::from_str::<Resources>("processes = 2\ndisk_mib = 9000").unwrap().for_install().totals();
        assert_eq!((totals.processes, totals.disk_bytes >> 20), (256, 9000));
    }
}
