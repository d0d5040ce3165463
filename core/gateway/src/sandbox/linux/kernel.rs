//! Detects which of the sandbox's features this kernel has, or why it cannot run a sandbox.

use std::{fs, io, sync::OnceLock, thread};

use landlock::{ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use libc::{SECCOMP_FILTER_FLAG_NEW_LISTENER, SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, c_ulong};
use rustix::thread::{CapabilitySet, capabilities, set_no_new_privs};

use super::{bpf, notify};

#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// The newest version of Landlock that both the kernel and this code know.
    pub(super) landlock: ABI,
    pub(super) seccomp_flags: c_ulong,
}

impl Kernel {
    pub(super) fn detect() -> Result<Self, String> {
        static DETECTED: OnceLock<Kernel> = OnceLock::new();
        if let Some(kernel) = DETECTED.get() {
            return Ok(*kernel);
        }

        if bpf::ARCHITECTURE.is_none() {
            return Err(format!("the sandbox does not support {}", std::env::consts::ARCH));
        }
        let landlock = landlock_version().ok_or("it needs Linux 5.13 or later with Landlock switched on")?;
        let seccomp_flags = seccomp_flags()
            .map_err(|error| format!("the kernel or the container refuses seccomp user notification: {error}"))?;
        check_yama()?;
        Ok(*DETECTED.get_or_init(|| Self { landlock, seccomp_flags }))
    }
}

fn landlock_version() -> Option<ABI> {
    let required = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    // Versions 4, 7 and 8 add nothing that this probe can request, so each is detected as an earlier version.
    [ABI::V9, ABI::V6, ABI::V5, ABI::V3, ABI::V2, ABI::V1].into_iter().find(|abi| {
        required().handle_access(AccessFs::from_all(*abi)).is_ok()
            && (*abi < ABI::V6 || required().scope(Scope::from_all(*abi)).is_ok())
    })
}

/// Finds the seccomp flags that work, by installing a filter that allows everything. A filter cannot be removed, so the
/// probe runs on a thread that ends afterwards.
fn seccomp_flags() -> io::Result<c_ulong> {
    let probe = thread::Builder::new().spawn(|| {
        set_no_new_privs(true)?;
        let filter = bpf::compile(&[]);
        // From Linux 5.19, `WAIT_KILLABLE_RECV` keeps a signal from interrupting a call that the supervisor has begun
        // to carry out.
        let preferred = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let install = |flags| notify::install(&filter, flags).map(|_| flags);
        install(preferred).or_else(|_| install(SECCOMP_FILTER_FLAG_NEW_LISTENER))
    })?;
    probe.join().map_err(|_| io::Error::other("the probe panicked"))?
}

/// Fails if the Yama security module forbids even a parent to open `/proc/PID/mem`, from which the supervisor reads a
/// system call's arguments.
fn check_yama() -> Result<(), String> {
    let setting = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let scope: u8 = setting.trim().parse().unwrap_or(0);
    let is_privileged = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    if scope > 2 || (scope == 2 && !is_privileged) {
        return Err(format!("kernel.yama.ptrace_scope is {scope}, and has to be 0 or 1"));
    }
    Ok(())
}
