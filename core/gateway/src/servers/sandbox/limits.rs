//! The resource limits of a template's processes.

use std::{io, num::NonZeroU64, os::unix::process::CommandExt, process::Command};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;

/// What each process of a template may use.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(in crate::servers) struct Resources {
    memory_mib: Option<NonZeroU64>,
    cpu_seconds: Option<NonZeroU64>,
    open_files: Option<NonZeroU64>,
    file_mib: Option<NonZeroU64>,
}

impl Resources {
    pub(in crate::servers) fn impose(&self, command: &mut Command) {
        let or = |given: Option<NonZeroU64>, default: u64| given.map_or(default, NonZeroU64::get);
        let limits = [
            // Not the address space, of which V8 and Go reserve far more than they use.
            (Resource::Data, or(self.memory_mib, 2048).saturating_mul(1 << 20)),
            (Resource::Cpu, or(self.cpu_seconds, 3600)),
            (Resource::Nofile, or(self.open_files, 4096)),
            (Resource::Fsize, or(self.file_mib, 1024).saturating_mul(1 << 20)),
            // A core dump would hold the child's secrets.
            (Resource::Core, 0),
        ]
        .map(|(resource, most)| (resource, Some(getrlimit(resource).maximum.map_or(most, |own| own.min(most)))));
        let limit =
            move || limits.iter().try_for_each(|&(it, most)| setrlimit(it, Rlimit { current: most, maximum: most }));
        #[expect(unsafe_code, reason = "only the child may be limited, which is between fork and exec")]
        // SAFETY: the closure makes only the `prlimit` system call. It neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || limit().map_err(io::Error::from));
        }
    }
}
