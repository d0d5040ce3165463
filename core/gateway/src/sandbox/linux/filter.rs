//! The rules of the seccomp filter: which system calls are allowed, which are refused, and which go to the supervisor.

use landlock::ABI;
use libc::*;

use super::{
    Network,
    bpf::{
        Action::{Allow, Fail, FakeSuccess, Supervise},
        Rule,
    },
    files,
};

// The `libc` crate does not define these on every architecture.
const SYS_FCHMODAT2: c_long = 452;
const F_SETOWN_EX: c_int = 15;
const FIOSETOWN: c_int = 0x8901;
const SIOCSPGRP: c_int = 0x8902;
const IOPRIO_WHO_PROCESS: c_int = 1;
/// `FS_IOC_SETFLAGS`, `FS_IOC_SETVERSION` and its ext4 alias, `FS_IOC_FSSETXATTR`, `FS_IOC_ENABLE_VERITY` and
/// `FS_IOC_SET_ENCRYPTION_POLICY`. Each can change a file that was opened only for reading.
const FILE_ATTRIBUTE_IOCTLS: [u32; 6] = [0x4008_6602, 0x4008_7602, 0x4008_6604, 0x401c_5820, 0x4080_6685, 0x800c_6613];

/// The bits of a socket's type that are not flags.
pub(super) const SOCKET_TYPE_MASK: c_int = 0xf;

pub(super) fn rules(landlock: ABI, network: &Network) -> Vec<Rule> {
    let mut rules = Vec::new();
    deny_bypasses(&mut rules);
    protect_metadata(&mut rules);
    protect_mark(&mut rules);
    protect_processes(&mut rules);
    if landlock < ABI::V3 {
        protect_from_truncation(&mut rules);
    }
    if landlock < ABI::V6 {
        protect_from_signals(&mut rules);
    }
    match network {
        Network::Off => deny_network(&mut rules),
        Network::Guarded(_) => guard_network(&mut rules),
        Network::Unguarded => {}
    }
    rules
}

/// Refuses the kernel features with which a child could bypass the filter or Landlock.
fn deny_bypasses(rules: &mut Vec<Rule>) {
    // Operations that are submitted through io_uring do not pass the filter.
    rules.push(Rule::new(SYS_io_uring_setup, Fail(EACCES)));

    // Once the supervisor has gone, a child with a seccomp listener of its own could answer its own calls.
    let new_listener = SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int;
    rules.push(Rule::new(SYS_seccomp, Fail(EACCES)).when_masked(1, new_listener, new_listener));

    // System V IPC, message queues and keyrings are shared by all processes of a user, and Landlock does not cover
    // them.
    let shared = [
        &[SYS_shmget, SYS_shmat, SYS_shmctl][..],
        &[SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl],
        &[SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl],
        &[SYS_mq_open, SYS_mq_unlink],
        &[SYS_add_key, SYS_request_key, SYS_keyctl],
    ];
    rules.extend(shared.concat().into_iter().map(|syscall| Rule::new(syscall, Fail(EACCES))));
}

/// Restricts changes to a file's mode, owner, times and attributes, which Landlock does not cover.
fn protect_metadata(rules: &mut Vec<Rule>) {
    rules.extend(files::METADATA_CALLS.iter().map(|syscall| Rule::new(*syscall, Supervise)));
    // Programs fall back to `fchmodat`.
    rules.push(Rule::new(SYS_FCHMODAT2, Fail(ENOSYS)));
    // Programs tolerate this error, since not every file system has extended attributes.
    let attributes = [SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr];
    rules.extend(attributes.map(|syscall| Rule::new(syscall, Fail(EOPNOTSUPP))));
    rules.extend(FILE_ATTRIBUTE_IOCTLS.map(|code| Rule::new(SYS_ioctl, Fail(EOPNOTSUPP)).when(1, code.cast_signed())));
}

/// Keeps a process from changing its `RLIMIT_LOCKS`, by whose value the gateway finds a child's descendants.
fn protect_mark(rules: &mut Vec<Rule>) {
    let mark = RLIMIT_LOCKS as c_int;
    rules.push(Rule::new(SYS_setrlimit, Fail(EPERM)).when(0, mark));
    rules.push(Rule::new(SYS_prlimit64, Allow).when(0, 0).when(1, mark).when_null(2));
    rules.push(Rule::new(SYS_prlimit64, Fail(EPERM)).when(1, mark));
}

/// Keeps a child from changing the groups, limits and scheduling of processes outside the sandbox. A process id of 0
/// means the caller, and is allowed at once for limits and scheduling.
fn protect_processes(rules: &mut Vec<Rule>) {
    rules.extend([Rule::new(SYS_setsid, Supervise), Rule::new(SYS_setpgid, Supervise)]);
    rules.extend([Rule::new(SYS_prlimit64, Allow).when(0, 0), Rule::new(SYS_prlimit64, Fail(EACCES))]);
    for syscall in [SYS_sched_setaffinity, SYS_sched_setattr, SYS_sched_setparam, SYS_sched_setscheduler] {
        rules.extend([Rule::new(syscall, Allow).when(0, 0), Rule::new(syscall, Supervise)]);
    }
    for (syscall, one_process) in [(SYS_setpriority, PRIO_PROCESS as c_int), (SYS_ioprio_set, IOPRIO_WHO_PROCESS)] {
        rules.push(Rule::new(syscall, Allow).when(0, one_process).when(1, 0));
        rules.push(Rule::new(syscall, Supervise).when(0, one_process));
        rules.push(Rule::new(syscall, Fail(EPERM)));
    }
}

/// Restricts truncation. Before Linux 6.2, Landlock lets a process truncate a file that it may not write to.
fn protect_from_truncation(rules: &mut Vec<Rule>) {
    rules.push(Rule::new(SYS_truncate, Supervise));
    // `openat2` takes its flags from memory, where the filter cannot see them.
    rules.push(Rule::new(SYS_openat2, Fail(ENOSYS)));
    let calls_and_flags = [
        (SYS_openat, 2),
        #[cfg(target_arch = "x86_64")]
        (SYS_open, 1),
    ];
    for (syscall, flags) in calls_and_flags {
        for not_for_writing in [O_RDONLY, O_WRONLY | O_RDWR] {
            let mask = O_TRUNC | O_WRONLY | O_RDWR;
            rules.push(Rule::new(syscall, Fail(EACCES)).when_masked(flags, mask, O_TRUNC | not_for_writing));
        }
    }
}

/// Restricts signals. Before Linux 6.12, Landlock lets a process signal every other process of its user.
fn protect_from_signals(rules: &mut Vec<Rule>) {
    let by_id = [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo];
    rules.extend(by_id.map(|syscall| Rule::new(syscall, Supervise)));
    // Programs fall back to `kill`.
    rules.push(Rule::new(SYS_pidfd_send_signal, Fail(ENOSYS)));
    // A descriptor's owner gets a signal when the descriptor is ready, so setting the owner is a way to send one.
    rules.push(Rule::new(SYS_fcntl, Supervise).when(1, F_SETOWN));
    rules.push(Rule::new(SYS_fcntl, Fail(EPERM)).when(1, F_SETOWN_EX));
    rules.extend([FIOSETOWN, SIOCSPGRP].map(|code| Rule::new(SYS_ioctl, Fail(EPERM)).when(1, code)));
}

fn deny_network(rules: &mut Vec<Rule>) {
    allow_connected_pairs(rules);
    rules.extend([SYS_socket, SYS_connect, SYS_bind, SYS_listen].map(|syscall| Rule::new(syscall, Fail(EACCES))));
}

fn guard_network(rules: &mut Vec<Rule>) {
    allow_connected_pairs(rules);
    rules.extend([SYS_socket, SYS_connect, SYS_bind, SYS_listen].map(|syscall| Rule::new(syscall, Supervise)));

    // TCP Fast Open connects without `connect`.
    for (syscall, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        rules.push(Rule::new(syscall, Fail(EOPNOTSUPP)).when_masked(flags, MSG_FASTOPEN, MSG_FASTOPEN));
    }
    // These defer the connection, change its protocol, or route its packets through a host of the child's choice.
    for (level, option) in [
        (IPPROTO_TCP, TCP_FASTOPEN_CONNECT),
        (IPPROTO_TCP, TCP_ULP),
        (IPPROTO_IP, IP_OPTIONS),
        (IPPROTO_IPV6, IPV6_RTHDR),
        (IPPROTO_IPV6, IPV6_2292RTHDR),
        (IPPROTO_IPV6, IPV6_2292PKTOPTIONS),
        (IPPROTO_IPV6, IPV6_FLOWLABEL_MGR),
    ] {
        rules.push(Rule::new(SYS_setsockopt, Fail(ENOPROTOOPT)).when(1, level).when(2, option));
    }

    // The remaining rules make `DnsSocket` look like a UDP socket to resolvers. glibc's resolver gives up if it cannot
    // set these options.
    for (level, option) in [(IPPROTO_IP, IP_RECVERR), (IPPROTO_IPV6, IPV6_RECVERR)] {
        rules.push(Rule::new(SYS_setsockopt, FakeSuccess).when(1, level).when(2, option));
    }
    // Without an address, these calls are `send` and `recv`, which need no supervision.
    for syscall in [SYS_sendto, SYS_recvfrom] {
        rules.extend([Rule::new(syscall, Allow).when(4, 0), Rule::new(syscall, Supervise)]);
    }
    rules.extend([SYS_recvmsg, SYS_getsockname].map(|syscall| Rule::new(syscall, Supervise)));
}

/// Allows `socketpair` only for sockets that stay connected to each other. Either socket of a datagram pair could send
/// to any other Unix socket.
fn allow_connected_pairs(rules: &mut Vec<Rule>) {
    for kind in [SOCK_STREAM, SOCK_SEQPACKET] {
        rules.push(Rule::new(SYS_socketpair, Allow).when(0, AF_UNIX).when_masked(1, SOCKET_TYPE_MASK, kind));
    }
    rules.push(Rule::new(SYS_socketpair, Fail(EACCES)));
}
