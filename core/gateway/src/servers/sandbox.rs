//! Confines a template's process with Landlock: it sees the system's programs and libraries, what its template lists
//! and its own scratch folder, and cannot look into any other process.

use std::{error::Error, path::Path, process::Command};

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
    use std::{io, os::unix::process::CommandExt};

    use landlock::{
        ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
        path_beneath_rules,
    };

    // Files need Linux 5.13 and the network 6.7. What later kernels add is used where it is there.
    const NEWEST: ABI = ABI::V9;
    let mut ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset = ruleset.handle_access(AccessFs::from_all(ABI::V1))?;
    if !network {
        ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V4))?;
    }
    let ruleset = (ruleset.set_compatibility(CompatLevel::BestEffort))
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(SYSTEM_PATHS.split(' ').map(Path::new).chain(read), AccessFs::from_read(NEWEST)))?
        .add_rules(path_beneath_rules(write.chain([Path::new("/dev/null")]), AccessFs::from_all(NEWEST)))?;

    let mut ruleset = Some(ruleset);
    let restrict = move || match ruleset.take().map(landlock::RulesetCreated::restrict_self) {
        Some(Ok(_)) => Ok(()),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    };
    #[expect(unsafe_code, reason = "only the child may be restricted, which is between fork and exec")]
    // SAFETY: the closure makes the `prctl`, `landlock_restrict_self` and `close` system calls. It neither allocates
    // nor takes a lock.
    unsafe {
        command.pre_exec(restrict);
    }
    Ok(())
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
