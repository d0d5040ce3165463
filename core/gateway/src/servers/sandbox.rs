//! Confines a template's process. Under Landlock it sees the system's programs and libraries, what its template lists
//! and its own scratch folder, and cannot look into any other process. A seccomp filter covers what Landlock leaves.

use std::{error::Error, io, num::NonZeroU64, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;

/// What each process of a template may use.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Resources {
    memory_mib: Option<NonZeroU64>,
    cpu_seconds: Option<NonZeroU64>,
    open_files: Option<NonZeroU64>,
    file_mib: Option<NonZeroU64>,
}

impl Resources {
    pub(super) fn impose(&self, command: &mut Command) {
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

/// `/etc` and `/proc` are opened only in part, since secrets are mounted in one and passed in the other.
#[cfg(target_os = "linux")]
const SYSTEM_PATHS: &str = "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ca-certificates /etc/gai.conf \
    /etc/group /etc/host.conf /etc/hosts /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/nsswitch.conf \
    /etc/os-release /etc/passwd /etc/pki/ca-trust /etc/pki/tls/certs /etc/resolv.conf /etc/ssl/cert.pem /etc/ssl/certs \
    /etc/ssl/openssl.cnf /etc/timezone /dev/random /dev/urandom /dev/zero /proc/cpuinfo /proc/meminfo /proc/stat \
    /sys/devices/system/cpu /sys/fs/cgroup";

#[cfg(target_os = "linux")]
pub(super) fn confine<'a>(
    command: &mut Command,
    read: impl Iterator<Item = &'a Path>,
    write: impl Iterator<Item = &'a Path>,
    network: bool,
) -> Result<(), Box<dyn Error>> {
    use landlock::{
        ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
        path_beneath_rules,
    };

    // Files need Linux 5.13. What later kernels add is used where it is there.
    const NEWEST: ABI = ABI::V9;
    let ruleset = (Ruleset::default().set_compatibility(CompatLevel::HardRequirement))
        .handle_access(AccessFs::from_all(ABI::V1))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(SYSTEM_PATHS.split(' ').map(Path::new).chain(read), AccessFs::from_read(NEWEST)))?
        .add_rules(path_beneath_rules(write.chain([Path::new("/dev/null")]), AccessFs::from_all(NEWEST)))?;

    let (mut ruleset, filter) = (Some(ruleset), filter(network)?);
    let restrict = move || match ruleset.take().map(landlock::RulesetCreated::restrict_self) {
        Some(Ok(_)) if seccompiler::apply_filter(&filter).is_ok() => Ok(()),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    };
    #[expect(unsafe_code, reason = "only the child may be restricted, which is between fork and exec")]
    // SAFETY: the closure makes the `prctl`, `landlock_restrict_self`, `close` and `seccomp` system calls. It
    // neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(restrict);
    }
    Ok(())
}

/// Refuses to change another process's limits and, without `network`, to make a socket of any kind.
#[cfg(target_os = "linux")]
fn filter(network: bool) -> Result<seccompiler::BpfProgram, Box<dyn Error>> {
    use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule};

    /// On x86-64 each of these calls has a second number, with this bit set.
    const X32: i64 = 0x4000_0000;
    let of_another = SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, 0)?])?;
    let mut rules = vec![(libc::SYS_prlimit64, vec![of_another])];
    if !network {
        // A ring can make sockets too.
        rules.extend([libc::SYS_socket, libc::SYS_io_uring_setup].map(|call| (call, Vec::new())));
    }
    let rules = rules.into_iter().flat_map(|(call, when)| [(call | X32, when.clone()), (call, when)]).collect();
    let refusal = SeccompAction::Errno(libc::EACCES.cast_unsigned());
    Ok(SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn confine<'a>(
    _: &mut Command,
    _: impl Iterator<Item = &'a Path>,
    _: impl Iterator<Item = &'a Path>,
    _: bool,
) -> Result<(), Box<dyn Error>> {
    Err("the sandbox needs Linux".into())
}
