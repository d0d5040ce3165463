//! The sandbox on Linux, which has three parts:
//!
//! - Landlock decides which files the child can open.
//! - A seccomp filter ([`filter`]) refuses the system calls that would get around Landlock.
//! - A [`supervisor`], which is a thread of the gateway, handles the system calls that the filter cannot judge from
//!   their registers alone.

mod bpf;
mod destinations;
mod dns;
mod dns_socket;
mod files;
mod filter;
mod kernel;
mod notify;
mod processes;
mod relay;
mod sockaddr;
mod sockets;
mod supervisor;

use std::{
    error::Error,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use self::kernel::Kernel;
use super::{Network, Policy};

/// The paths that every child may read. Only parts of `/etc` and `/proc` are listed, because secrets are mounted as
/// files in `/etc`, and show in `/proc` as other processes' environments.
const SYSTEM_PATHS: &str = "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ca-certificates /etc/gai.conf \
    /etc/group /etc/host.conf /etc/hosts /etc/ld.so.cache /etc/localtime /etc/mime.types /etc/nsswitch.conf \
    /etc/os-release /etc/passwd /etc/pki/ca-trust /etc/pki/tls/certs /etc/resolv.conf /etc/ssl/cert.pem /etc/ssl/certs \
    /etc/ssl/openssl.cnf /etc/timezone /dev/random /dev/urandom /dev/zero /proc/cpuinfo /proc/meminfo /proc/stat \
    /sys/devices/system/cpu /sys/fs/cgroup";

/// Makes `command` start its process in the sandbox. The command can be spawned only once.
pub(crate) fn confine(command: &mut Command, policy: Policy) -> Result<(), Box<dyn Error>> {
    confine_on(Kernel::detect()?, command, policy)
}

fn confine_on(kernel: Kernel, command: &mut Command, policy: Policy) -> Result<(), Box<dyn Error>> {
    let mut ruleset = Some(ruleset(kernel.landlock, &policy)?);
    let filter = bpf::compile(&filter::rules(kernel.landlock, &policy.network));
    if matches!(policy.network, Network::Guarded(_)) {
        // The gateway applies the search domains when it resolves a name, so the child should ask for the name itself.
        command.env("RES_OPTIONS", "ndots:0");
    }

    let supervisor = supervisor::start(policy)?;
    let restrict = move || {
        drop_capabilities()?;
        let Some(Ok(_)) = ruleset.take().map(RulesetCreated::restrict_self) else {
            return Err(io::ErrorKind::PermissionDenied.into());
        };
        supervisor.hand_over(notify::install(&filter, kernel.seccomp_flags)?)
    };

    command.process_group(0);
    #[expect(unsafe_code, reason = "only the child may be restricted, which is between fork and exec")]
    // SAFETY: the closure only makes system calls. It neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(restrict);
    }
    Ok(())
}

fn ruleset(abi: ABI, policy: &Policy) -> Result<RulesetCreated, RulesetError> {
    let mut ruleset =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::from_all(abi))?;
    if abi >= ABI::V4 && policy.network != Network::Unguarded {
        // Deny all TCP binds and connects. Where the child may connect, the supervisor connects for it.
        ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V4))?;
    }
    if abi >= ABI::V6 {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }

    let read = SYSTEM_PATHS.split(' ').map(Path::new).chain(policy.read.iter().map(PathBuf::as_path));
    let write = policy.write.iter().map(PathBuf::as_path).chain([Path::new("/dev/null")]);
    ruleset
        .create()?
        .set_compatibility(CompatLevel::BestEffort)
        .add_rules(path_beneath_rules(read, AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(write, AccessFs::from_all(abi)))
}

/// Drops the capabilities that a child would inherit from a gateway that runs as root. It keeps only the right to
/// ignore file modes, which Landlock still bounds. Landlock sets `no_new_privs`, so `exec` cannot restore the others.
fn drop_capabilities() -> io::Result<()> {
    let kept = capabilities(None)?.permitted & CapabilitySet::DAC_OVERRIDE;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(set_capabilities(None, sets)?)
}

/// These tests use the oldest Landlock version to simulate an old kernel. They show what the filter and the supervisor
/// enforce without Landlock's newer features.
#[cfg(test)]
mod tests {
    use std::{fs, path::Path, process::Command};

    use super::{ABI, Kernel, Network, Policy, confine_on};
    use crate::sandbox::Owner;

    fn succeeds_on_an_old_kernel(script: &str, scratch: &Path, readable: &Path) -> bool {
        let mut options = toolway_egress::Options::default();
        options.trust_no_ca = true;
        let egress = toolway_egress::Client::new(&options).unwrap().policy().clone();
        let owner = Owner { tenant: "acme".into(), template: "t".into(), egress };
        let policy = Policy { read: vec![readable.into()], write: vec![scratch.into()], network: Network::Off, owner };
        let mut command = Command::new("perl");
        command.args(["-MFcntl", "-e", &format!("exit !do {{ {script} }}")]).arg(readable).current_dir(scratch);
        confine_on(Kernel { landlock: ABI::V1, ..Kernel::detect().unwrap() }, &mut command, policy).unwrap();
        let status = command.status().unwrap();
        assert!(matches!(status.code(), Some(0 | 1)), "{script}: {status}");
        status.success()
    }

    #[test]
    fn a_child_signals_only_its_own_processes_without_landlocks_help() {
        let scratch = tempfile::tempdir().unwrap();
        let succeeds = |script| succeeds_on_an_old_kernel(script, scratch.path(), scratch.path());
        assert!(succeeds("kill 0, $$"));
        assert!(succeeds("my $child = fork || exit sleep 9; setpgrp $child, $child; kill 'KILL', -$child"));
        assert!(!succeeds("kill 0, getppid"));
        assert!(!succeeds("kill 0, -getpgrp(getppid)"));
        assert!(!succeeds("setpgrp 0, getpgrp(getppid)"));
        assert!(!succeeds("pipe my $in, my $out; fcntl $in, F_SETOWN, 0 + getppid"));
    }

    #[test]
    fn a_child_truncates_only_its_own_files_without_landlocks_help() {
        let scratch = tempfile::tempdir().unwrap();
        let readable = tempfile::NamedTempFile::new().unwrap();
        let own = scratch.path().join("own");
        fs::write(&own, "data").unwrap();
        fs::write(&readable, "data").unwrap();
        let succeeds = |script| succeeds_on_an_old_kernel(script, scratch.path(), readable.path());
        assert!(succeeds("truncate 'own', 2"));
        assert!(!succeeds("truncate $ARGV[0], 0"));
        assert!(!succeeds("sysopen my $file, $ARGV[0], O_RDONLY | O_TRUNC"));
        assert_eq!([own.as_path(), readable.path()].map(|file| fs::read_to_string(file).unwrap()), ["da", "data"]);
    }
}
