//! The resource limits of a template's processes.

use std::{io, num::NonZeroU64, os::unix::process::CommandExt, process::Command};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;

/// A template's `limits`. Each applies to every process separately.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Resources {
    memory_mib: Option<NonZeroU64>,
    cpu_seconds: Option<NonZeroU64>,
    open_files: Option<NonZeroU64>,
    file_mib: Option<NonZeroU64>,
}

impl Resources {
    /// Makes `command` start its process under these limits.
    pub(crate) fn apply_to(&self, command: &mut Command) {
        let or_default = |given: Option<NonZeroU64>, default: u64| given.map_or(default, NonZeroU64::get);
        let wanted = [
            // The data segment is limited instead of the address space, of which V8 and Go reserve far more than they
            // use.
            (Resource::Data, or_default(self.memory_mib, 2048).saturating_mul(1 << 20)),
            (Resource::Cpu, or_default(self.cpu_seconds, 3600)),
            (Resource::Nofile, or_default(self.open_files, 4096)),
            (Resource::Fsize, or_default(self.file_mib, 1024).saturating_mul(1 << 20)),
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
