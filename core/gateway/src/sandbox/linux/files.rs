//! Changes a file's mode, owner, times or length on the child's behalf, if the child may write to that file's path.
//!
//! The supervisor opens the file, checks where the open file is, and changes it through the descriptor. So the child
//! gains nothing by swapping a path or a symbolic link after the check.

use std::{
    ffi::OsStr,
    fs,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_int, c_long};
use rustix::{
    fs::{
        AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid, chmod, chownat, fstat, ftruncate,
        open, utimensat,
    },
    io::{Errno, Result},
};

use super::notify::{Reply, Syscall, errno};

pub(super) const METADATA_CALLS: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

/// The paths that a child may write to, with symbolic links resolved.
pub(super) struct WritablePaths(Vec<PathBuf>);

impl WritablePaths {
    pub(super) fn new(paths: &[PathBuf]) -> Self {
        Self(paths.iter().filter_map(|path| path.canonicalize().ok()).collect())
    }

    /// Carries out one of [`METADATA_CALLS`], or `truncate`.
    pub(super) fn change_file(&self, syscall: &Syscall) -> Result<Reply> {
        let [first, second, third, ..] = syscall.arguments;
        let by_descriptor = || self.open(syscall, syscall.int_arg(0), b"", AT_EMPTY_PATH);
        let by_path = |flags| self.open(syscall, AT_FDCWD, &syscall.read_path(first)?, flags);
        let by_folder_and_path = |flags| self.open(syscall, syscall.int_arg(0), &syscall.read_path(second)?, flags);

        match syscall.number {
            libc::SYS_fchmod => set_mode(&by_descriptor()?, syscall.int_arg(1)),
            libc::SYS_fchmodat => set_mode(&by_folder_and_path(0)?, syscall.int_arg(2)),
            libc::SYS_fchown => set_owner(&by_descriptor()?, syscall.int_arg(1), syscall.int_arg(2)),
            libc::SYS_fchownat => {
                set_owner(&by_folder_and_path(syscall.int_arg(4))?, syscall.int_arg(2), syscall.int_arg(3))
            }
            libc::SYS_utimensat => {
                let file = if second == 0 { by_descriptor()? } else { by_folder_and_path(syscall.int_arg(3))? };
                set_times(&file, syscall, third, Precision::Nanoseconds)
            }
            libc::SYS_truncate => set_length(&by_path(0)?, second),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => set_mode(&by_path(0)?, syscall.int_arg(1)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => set_owner(&by_path(0)?, syscall.int_arg(1), syscall.int_arg(2)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => set_owner(&by_path(AT_SYMLINK_NOFOLLOW)?, syscall.int_arg(1), syscall.int_arg(2)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utime => set_times(&by_path(0)?, syscall, second, Precision::Seconds),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utimes => set_times(&by_path(0)?, syscall, second, Precision::Microseconds),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_futimesat => {
                let file = if second == 0 { by_descriptor()? } else { by_folder_and_path(0)? };
                set_times(&file, syscall, third, Precision::Microseconds)
            }
            _ => Err(Errno::NOSYS),
        }?;
        Ok(Reply::Return(0))
    }

    /// Opens the file that a system call of the `*at` family would find for the child. Fails if the file is outside the
    /// writable paths.
    pub(super) fn open(&self, syscall: &Syscall, folder: c_int, path: &[u8], flags: c_int) -> Result<OwnedFd> {
        let process = PathBuf::from(format!("/proc/{}", syscall.thread));
        let start = if folder == AT_FDCWD { process.join("cwd") } else { syscall.path_of_descriptor(folder).into() };
        let path = Path::new(OsStr::from_bytes(path));
        let mut open_flags = OFlags::PATH | OFlags::CLOEXEC;
        let full_path = if path.as_os_str().is_empty() {
            if flags & AT_EMPTY_PATH == 0 {
                return Err(Errno::NOENT);
            }
            start
        } else {
            open_flags.set(OFlags::NOFOLLOW, flags & AT_SYMLINK_NOFOLLOW != 0);
            // C libraries refer to an open file as `/proc/self/fd/N`. Here `self` would mean the gateway, so it is
            // replaced with the child.
            path.strip_prefix("/proc/self").map_or_else(|_| start.join(path), |rest| process.join(rest))
        };

        let file = open(full_path, open_flags, Mode::empty())?;
        let real_path = fs::read_link(path_of(&file)).map_err(errno)?;
        if self.0.iter().any(|folder| real_path.starts_with(folder)) { Ok(file) } else { Err(Errno::ACCESS) }
    }
}

/// A path that refers to exactly this open file.
pub(super) fn path_of(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn file_type(file: &OwnedFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode))
}

fn set_mode(file: &OwnedFd, mode: c_int) -> Result<()> {
    if file_type(file)? == FileType::Symlink {
        return Err(Errno::OPNOTSUPP);
    }
    chmod(path_of(file), Mode::from_raw_mode(mode.cast_unsigned()))
}

/// An id of -1 leaves the user or group unchanged.
fn set_owner(file: &OwnedFd, user: c_int, group: c_int) -> Result<()> {
    let user = (user != -1).then(|| Uid::from_raw(user.cast_unsigned()));
    let group = (group != -1).then(|| Gid::from_raw(group.cast_unsigned()));
    chownat(file, "", user, group, AtFlags::EMPTY_PATH)
}

fn set_length(file: &OwnedFd, length: u64) -> Result<()> {
    if file_type(file)? != FileType::RegularFile {
        return Err(Errno::INVAL);
    }
    ftruncate(open(path_of(file), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, length)
}

/// Whether a system call takes its two times as `time_t`, `timeval` or `timespec`.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has the older calls"))]
enum Precision {
    Seconds,
    Microseconds,
    Nanoseconds,
}

/// `address` points to the access and modification times in the child's memory. A null pointer means the current time.
fn set_times(file: &OwnedFd, syscall: &Syscall, address: u64, precision: Precision) -> Result<()> {
    let word = |index: u64| syscall.read_array(address.wrapping_add(8 * index)).map(i64::from_ne_bytes);
    let time = |index: u64| -> Result<Timespec> {
        let (tv_sec, tv_nsec) = match precision {
            _ if address == 0 => (0, UTIME_NOW),
            Precision::Seconds => (word(index)?, 0),
            Precision::Microseconds => (word(2 * index)?, word(2 * index + 1)?.saturating_mul(1000)),
            Precision::Nanoseconds => (word(2 * index)?, word(2 * index + 1)?),
        };
        Ok(Timespec { tv_sec, tv_nsec })
    };
    utimensat(file, "", &Timestamps { last_access: time(0)?, last_modification: time(1)? }, AtFlags::EMPTY_PATH)
}
