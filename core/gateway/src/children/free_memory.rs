//! Reads how much memory is free for this node: on its machine, in its cgroup, and in each cgroup above that.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Children leave a tenth of each limit to the gateway and to their own growth, within these bounds.
const MIN_RESERVE: u64 = 32 << 20;
const MAX_RESERVE: u64 = 512 << 20;

/// The memory under the tightest limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FreeMemory {
    pub(super) total: u64,
    /// Includes the caches that the kernel can drop.
    pub(super) free: u64,
}

impl FreeMemory {
    fn reserve(self) -> u64 {
        (self.total / 10).clamp(MIN_RESERVE, MAX_RESERVE)
    }

    /// What children may take. It is negative once the reserve is in use.
    pub(super) fn spare(self) -> i64 {
        self.free.cast_signed() - self.reserve().cast_signed()
    }

    /// Whether the kernel is about to kill a process. In a pod it then kills the whole container.
    pub(super) fn is_critical(self) -> bool {
        self.free < self.reserve() / 4
    }
}

pub(super) struct MemorySources {
    meminfo: PathBuf,
    cgroups: Vec<PathBuf>,
}

impl MemorySources {
    /// Finds the folders of this process's cgroups. `proc` is where procfs is mounted.
    pub(super) fn find(proc: &Path) -> Self {
        let memberships = read(&proc.join("self/cgroup"));
        let mounts = read(&proc.join("self/mountinfo"));
        let cgroups = mounts.lines().filter_map(|mount| cgroups_under(mount, &memberships)).flatten().collect();
        Self { meminfo: proc.join("meminfo"), cgroups }
    }

    /// Returns `None` on a system that has none of these files. It blocks.
    pub(super) fn read(&self) -> Option<FreeMemory> {
        let cgroups = self.cgroups.iter().filter_map(|folder| cgroup_v2(folder).or_else(|| cgroup_v1(folder)));
        cgroups.chain(machine(&self.meminfo)).min_by_key(|memory| memory.spare())
    }
}

/// For a line of `mountinfo` that mounts the memory controller: this process's cgroup, and its visible ancestors.
fn cgroups_under(mount: &str, memberships: &str) -> Option<Vec<PathBuf>> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let (location, file_system) = mount.split_once(" - ")?;
    let is_v2 = match file_system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => true,
        ["cgroup", _, options] if has_memory(options) => false,
        _ => return None,
    };
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_match = if is_v2 { controllers.is_empty() } else { has_memory(controllers) };
        is_match.then_some(Path::new(path))
    })?;

    // A container mounts only its own part of the hierarchy, whose path is the mount's root.
    let mut fields = location.split(' ').skip(3).map(|field| field.replace("\\040", " ").replace("\\134", "\\"));
    let root = fields.next()?;
    let mount_point = PathBuf::from(fields.next()?);
    Some(own.strip_prefix(root).ok()?.ancestors().map(|cgroup| mount_point.join(cgroup)).collect())
}

fn cgroup_v2(folder: &Path) -> Option<FreeMemory> {
    // Above `memory.high` the kernel throttles the whole cgroup. A file without a limit holds `max`.
    let total = ["memory.max", "memory.high"].iter().filter_map(|file| number_in(&folder.join(file))).min()?;
    let stat = read(&folder.join("memory.stat"));
    let caches = ["active_file", "inactive_file", "slab_reclaimable"].iter().filter_map(|name| field(&stat, name));
    Some(under_limit(total, number_in(&folder.join("memory.current"))?, caches.sum()))
}

fn cgroup_v1(folder: &Path) -> Option<FreeMemory> {
    // Without a limit, the file holds a number near `i64::MAX`.
    let total = number_in(&folder.join("memory.limit_in_bytes")).filter(|limit| *limit < 1 << 60)?;
    let stat = read(&folder.join("memory.stat"));
    let files = ["total_active_file", "total_inactive_file"].iter().filter_map(|name| field(&stat, name));
    // Version 1 does not say how much of the kernel's memory is cache. Where that memory is large, nearly all is.
    let caches = files.chain(number_in(&folder.join("memory.kmem.usage_in_bytes")));
    Some(under_limit(total, number_in(&folder.join("memory.usage_in_bytes"))?, caches.sum()))
}

fn under_limit(total: u64, usage: u64, caches: u64) -> FreeMemory {
    FreeMemory { total, free: total.saturating_sub(usage.saturating_sub(caches)) }
}

fn machine(meminfo: &Path) -> Option<FreeMemory> {
    let text = read(meminfo);
    Some(FreeMemory { total: field(&text, "MemTotal:")? << 10, free: field(&text, "MemAvailable:")? << 10 })
}

/// A file's text, which is empty if it cannot be read. A process's name in it need not be UTF-8.
pub(super) fn read(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

fn number_in(file: &Path) -> Option<u64> {
    read(file).trim().parse().ok()
}

/// The number that follows `name` on the line that starts with that word.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name { words.next()?.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Reads a made-up system with 64 GiB, of which 32 are available. Returns the total and free MiB.
    fn free_with(membership: &str, mount_root: &str, file_system: &str, files: &[(&str, String)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let mount = format!("30 20 0:26 {mount_root} {}/cg rw shared:4 - {file_system}\n", root.path().display());
        let system = [
            ("meminfo", "MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable: 33554432 kB\n".to_owned()),
            ("self/cgroup", membership.to_owned()),
            ("self/mountinfo", format!("20 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}")),
        ];
        for (name, text) in system.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory = MemorySources::find(root.path()).read().unwrap();
        (memory.total / MIB, memory.free / MIB)
    }

    fn mib(count: u64) -> String {
        format!("{}\n", count * MIB)
    }

    #[test]
    fn a_containers_cache_counts_as_free_and_its_shared_memory_does_not() {
        let stat = format!("file {}shmem {}inactive_file {}active_file {}", mib(1500), mib(500), mib(700), mib(300));
        let files = [
            ("cg/memory.max", mib(4096)),
            ("cg/memory.high", "max\n".into()),
            ("cg/memory.current", mib(4000)),
            ("cg/memory.stat", stat),
        ];
        assert_eq!(free_with("0::/\n", "/", "cgroup2 cgroup2 rw", &files), (4096, 1096));
    }

    #[test]
    fn the_limit_of_a_cgroup_above_applies() {
        let files = [
            ("cg/pod/memory.max", mib(2048)),
            ("cg/pod/memory.current", mib(2000)),
            ("cg/pod/node/memory.max", mib(1024)),
            ("cg/pod/node/memory.current", mib(100)),
        ];
        assert_eq!(free_with("0::/pod/node\n", "/", "cgroup2 cgroup2 rw", &files), (2048, 48));
    }

    #[test]
    fn a_version_1_cgroup_is_found_at_the_root_of_its_mount() {
        let files = [
            ("cg/memory.limit_in_bytes", mib(1024)),
            ("cg/memory.usage_in_bytes", mib(1000)),
            ("cg/memory.stat", format!("inactive_file 1\ntotal_inactive_file {}", mib(400))),
        ];
        let memberships = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n";
        assert_eq!(free_with(memberships, "/docker/abc", "cgroup cgroup rw,memory", &files), (1024, 424));
    }

    #[test]
    fn without_a_limit_the_machines_available_memory_applies() {
        let files =
            [("cg/memory.limit_in_bytes", "9223372036854771712\n".into()), ("cg/memory.usage_in_bytes", mib(9))];
        assert_eq!(free_with("4:memory:/\n", "/", "cgroup cgroup rw,memory", &files), (65_536, 32_768));
    }
}
