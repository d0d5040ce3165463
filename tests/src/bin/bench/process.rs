//! A process's resource usage, as Linux reports it.

use std::{fs, time::Duration};

use toolway_tests::harness::Database;

/// The numeric fields of `/proc/<pid>/stat`, starting with the parent's id. The list is empty if the process has ended.
fn stat(pid: u32) -> Vec<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(')').next().unwrap().split_whitespace().skip(1).map(|field| field.parse().unwrap_or(0)).collect()
}

/// A process and its descendants.
pub(crate) fn family(pid: u32) -> Vec<u32> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let all: Vec<(u32, _)> = pids.map(|pid| (pid, stat(pid))).collect();
    let mut family = Vec::new();
    let mut unvisited = vec![pid];
    while let Some(member) = unvisited.pop() {
        unvisited.extend(all.iter().filter(|(_, stat)| stat.first() == Some(&member.into())).map(|(pid, _)| pid));
        family.push(member);
    }
    family
}

/// The CPU time, in user and kernel mode, of a process and all of its descendants, living or ended.
pub(crate) fn cpu(pid: u32) -> Duration {
    let ticks: u64 = family(pid).into_iter().flat_map(|member| stat(member).into_iter().skip(10).take(4)).sum();
    // Linux counts hundredths of a second on every architecture in use.
    Duration::from_millis(10 * ticks)
}

/// The id of Postgres's main process, from which all its other processes descend.
pub(crate) async fn postmaster(database: &Database) -> u32 {
    let writer = database.number("SELECT pid::bigint FROM pg_stat_activity WHERE backend_type = 'walwriter'").await;
    stat(writer as u32)[0] as u32
}
