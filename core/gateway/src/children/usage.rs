//! Measures the memory, threads and disk space of one child. All of it blocks.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::process::Pid;

use super::free_memory::{field, read};

/// Even an empty file counts as this much, so a limit on disk space also limits the number of files.
const MIN_FILE_BYTES: u64 = 4096;
/// The flag in `/proc/PID/stat` of a process that has not called `exec` since its `fork`.
const PF_FORKNOEXEC: u64 = 0x40;

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) processes: u64,
    pub(super) threads: u64,
    /// Private, shared and swapped memory. Pages of files are left out, since the kernel can drop them.
    pub(super) memory: u64,
}

fn proc_path(process: Pid, file: &str) -> PathBuf {
    format!("/proc/{}/{file}", process.as_raw_pid()).into()
}

/// Adds up a child's processes. A page that forks share is counted for each of them, unless the sum is then above
/// `exact_above`, because finding shared pages takes a walk of the page tables.
pub(super) fn of_processes(processes: &[Pid], exact_above: u64) -> Usage {
    let running = processes.iter().filter(|process| !is_copy_of_gateway(**process));
    let statuses: Vec<_> = running.map(|process| (*process, read(&proc_path(*process, "status")))).collect();
    let kib = |text: &str, names: [&str; 3]| names.iter().map(|name| field(text, name)).sum::<Option<u64>>();
    let resident = |status: &str| kib(status, ["RssAnon:", "RssShmem:", "VmSwap:"]).unwrap_or(0) << 10;

    let mut memory = statuses.iter().map(|(_, status)| resident(status)).sum();
    if memory > exact_above {
        let proportional = |(process, status): &(Pid, String)| {
            let rollup = read(&proc_path(*process, "smaps_rollup"));
            kib(&rollup, ["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]).map_or_else(|| resident(status), |kib| kib << 10)
        };
        memory = statuses.iter().map(proportional).sum();
    }
    let threads = statuses.iter().filter_map(|(_, status)| field(status, "Threads:")).sum();
    Usage { processes: processes.len() as u64, threads, memory }
}

/// Between `fork` and `exec`, a child shows all of the gateway's memory as its own.
fn is_copy_of_gateway(process: Pid) -> bool {
    let stat = read(&proc_path(process, "stat"));
    // The program's name can hold any byte, so fields are counted from its closing parenthesis.
    let number = |index| stat.rsplit_once(')')?.1.split_whitespace().nth(index)?.parse::<u64>().ok();
    let parent = number(1);
    let flags = number(6).unwrap_or(0);
    parent == Some(std::process::id().into()) && flags & PF_FORKNOEXEC != 0
}

/// The disk space of a child's folders, and of the deleted files that its processes hold open. It stops counting once
/// that is above `limit`.
///
/// # Errors
/// A folder cannot be read or is nested too deeply, so that it could hide any amount.
pub(super) fn of_disk(folders: &[PathBuf], processes: &[Pid], limit: u64) -> io::Result<u64> {
    let mut counted = HashSet::new();
    let mut size_of = |file: &Metadata| {
        let is_seen_again = !file.is_dir() && file.nlink() != 1 && !counted.insert((file.dev(), file.ino()));
        if is_seen_again { MIN_FILE_BYTES } else { (file.blocks() * 512).max(MIN_FILE_BYTES) }
    };

    let descriptors = processes.iter().flat_map(|process| fs::read_dir(proc_path(*process, "fd"))).flatten().flatten();
    let open_files = descriptors.filter_map(|descriptor| fs::metadata(descriptor.path()).ok());
    let mut total = open_files.filter(|file| file.is_file() && file.nlink() == 0).map(|file| size_of(&file)).sum();

    let mut unvisited = folders.to_vec();
    while let Some(folder) = unvisited.pop() {
        for entry in entries_of(&folder)? {
            let Some(file) = unless_changed(entry.metadata())? else { continue };
            total += size_of(&file);
            if total > limit {
                return Ok(total);
            }
            if file.is_dir() {
                unvisited.push(entry.path());
            }
        }
    }
    Ok(total)
}

fn entries_of(folder: &Path) -> io::Result<impl Iterator<Item = fs::DirEntry> + use<>> {
    Ok(unless_changed(fs::read_dir(folder))?.into_iter().flatten().map_while(Result::ok))
}

/// Fails only if the child has put a file out of reach. It may remove or replace one at any moment.
fn unless_changed<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidFilename) => {
            Err(error)
        }
        outcome => Ok(outcome.ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_once_however_it_is_linked() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, Vec::from_iter((0..1 << 20).map(|_| rand::random::<u8>()))).unwrap();
        fs::hard_link(&file, folder.path().join("hard")).unwrap();
        std::os::unix::fs::symlink(folder.path(), folder.path().join("loop")).unwrap();
        assert_eq!(of_disk(&[folder.path().into()], &[], u64::MAX).unwrap() >> 20, 1);
    }

    #[test]
    fn empty_files_count_until_the_limit_is_passed() {
        let folder = tempfile::tempdir().unwrap();
        (0..10).for_each(|name| fs::write(folder.path().join(name.to_string()), "").unwrap());
        assert_eq!(of_disk(&[folder.path().into()], &[], 3 * 4096).unwrap(), 4 * 4096);
    }
}
