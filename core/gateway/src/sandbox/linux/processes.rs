//! Tracks the processes of a sandbox, so that the child can affect only those, and none of them outlives it.
//!
//! The child starts in its own process group, and every system call that creates or joins a group is checked here. So a
//! process belongs to the sandbox if and only if its group does.

use std::{collections::HashMap, fs};

use libc::c_int;
use rustix::{
    io::{Errno, Result},
    process::{Pid, Signal, kill_process_group, test_kill_process_group},
};

use super::notify::{Reply, Syscall};

const MAX_GROUPS: usize = 1024;

pub(super) struct Processes {
    /// The sandbox's process groups, each with the start time of its leader. The time tells a group from a later one
    /// that reuses its id.
    groups: HashMap<Pid, Option<u64>>,
}

impl Processes {
    pub(super) fn new(child: Pid) -> Self {
        Self { groups: HashMap::from([(child, start_time(child))]) }
    }

    /// Allows a system call only if the processes that it affects belong to the sandbox. The kernel can safely run it
    /// afterwards, because the ids are in registers, which the child cannot change after the check.
    pub(super) fn check(&mut self, syscall: &Syscall) -> Result<Reply> {
        match syscall.number {
            libc::SYS_setsid => self.add_group(calling_process(syscall)?),
            libc::SYS_setpgid => self.check_setpgid(syscall),
            libc::SYS_kill => self.require_own_recipient(syscall.int_arg(0)),
            libc::SYS_fcntl => self.require_own_recipient(syscall.int_arg(2)),
            libc::SYS_setpriority | libc::SYS_ioprio_set => self.require_own_process(pid(syscall.int_arg(1))?),
            libc::SYS_tkill
            | libc::SYS_tgkill
            | libc::SYS_rt_sigqueueinfo
            | libc::SYS_rt_tgsigqueueinfo
            | libc::SYS_sched_setaffinity
            | libc::SYS_sched_setattr
            | libc::SYS_sched_setparam
            | libc::SYS_sched_setscheduler => self.require_own_process(pid(syscall.int_arg(0))?),
            _ => Err(Errno::NOSYS),
        }?;
        Ok(Reply::Continue)
    }

    pub(super) fn kill_all(&self) {
        for group in self.groups.keys().filter(|group| self.require_own_group(**group).is_ok()) {
            let _ = kill_process_group(*group, Signal::KILL);
        }
    }

    fn check_setpgid(&mut self, syscall: &Syscall) -> Result<()> {
        let process = if syscall.int_arg(0) == 0 { calling_process(syscall)? } else { pid(syscall.int_arg(0))? };
        let group = if syscall.int_arg(1) == 0 { process } else { pid(syscall.int_arg(1))? };
        self.require_own_process(process)?;
        if group == process { self.add_group(group) } else { self.require_own_group(group) }
    }

    fn add_group(&mut self, leader: Pid) -> Result<()> {
        // Forget the groups that have ended, or whose id has been reused.
        self.groups.retain(|group, started| match start_time(*group) {
            Some(time) => *started == Some(time),
            None => test_kill_process_group(*group).is_ok(),
        });
        if self.groups.len() >= MAX_GROUPS {
            return Err(Errno::PERM);
        }
        self.groups.insert(leader, start_time(leader));
        Ok(())
    }

    /// Checks a recipient in the form that `kill` takes: a process id, 0 for the caller's group, -1 for every process,
    /// or a negated group id.
    fn require_own_recipient(&self, recipient: c_int) -> Result<()> {
        match recipient {
            0 => Ok(()),
            -1 => Err(Errno::PERM),
            1.. => self.require_own_process(pid(recipient)?),
            _ => {
                let group = pid(recipient.saturating_neg())?;
                test_kill_process_group(group)?;
                self.require_own_group(group)
            }
        }
    }

    fn require_own_process(&self, process: Pid) -> Result<()> {
        let group = stat_field(process, GROUP_FIELD).ok_or(Errno::SRCH)?;
        // A group outside the gateway's PID namespace is shown as 0.
        self.require_own_group(Pid::from_raw(group as c_int).ok_or(Errno::PERM)?)
    }

    fn require_own_group(&self, group: Pid) -> Result<()> {
        let started = self.groups.get(&group).ok_or(Errno::PERM)?;
        match start_time(group) {
            Some(time) if *started != Some(time) => Err(Errno::PERM),
            _ => Ok(()),
        }
    }
}

fn pid(id: c_int) -> Result<Pid> {
    Pid::from_raw(id.max(0)).ok_or(Errno::INVAL)
}

fn calling_process(syscall: &Syscall) -> Result<Pid> {
    let status = fs::read(format!("/proc/{}/status", syscall.thread)).map_err(|_| Errno::SRCH)?;
    let status = String::from_utf8_lossy(&status);
    let id = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
    pid(id.ok_or(Errno::SRCH)?)
}

// Fields of `/proc/PID/stat`, as `proc_pid_stat(5)` numbers them.
const GROUP_FIELD: usize = 5;
const START_TIME_FIELD: usize = 22;

fn start_time(process: Pid) -> Option<u64> {
    stat_field(process, START_TIME_FIELD)
}

fn stat_field(process: Pid, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{}/stat", process.as_raw_pid())).ok()?;
    // The second field is the program's name in parentheses. It can hold any byte, so fields are counted from the last
    // `)`.
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
}
