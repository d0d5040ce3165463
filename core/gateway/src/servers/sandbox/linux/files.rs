//! Changes the mode, owner, times or length of a file for the child, if the file lies in a folder that it may write to.
//!
//! The supervisor opens the file, checks where that open file is, and changes it through the descriptor. So the child
//! gains nothing by swapping a path or a link after the check.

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

use super::notify::{Call, Reply, errno};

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

/// The paths that a child may write to, with their links resolved.
pub(super) struct Folders(Vec<PathBuf>);

impl Folders {
    pub(super) fn new(paths: &[PathBuf]) -> Self {
        Self(paths.iter().filter_map(|path| path.canonicalize().ok()).collect())
    }

    pub(super) fn change_file(&self, call: &Call) -> Result<Reply> {
        let [first, second, third, ..] = call.arguments;
        let by_descriptor = || self.open(call, call.int(0), b"", AT_EMPTY_PATH);
        let by_path = |flags| self.open(call, AT_FDCWD, &call.read_path(first)?, flags);
        let by_folder_and_path = |flags| self.open(call, call.int(0), &call.read_path(second)?, flags);
        match call.number {
            libc::SYS_fchmod => set_mode(&by_descriptor()?, call.int(1)),
            libc::SYS_fchmodat => set_mode(&by_folder_and_path(0)?, call.int(2)),
            libc::SYS_fchown => set_owner(&by_descriptor()?, call.int(1), call.int(2)),
            libc::SYS_fchownat => set_owner(&by_folder_and_path(call.int(4))?, call.int(2), call.int(3)),
            libc::SYS_utimensat => {
                let file = if second == 0 { by_descriptor()? } else { by_folder_and_path(call.int(3))? };
                set_times(&file, call, third, Precision::Nanoseconds)
            }
            libc::SYS_truncate => set_length(&by_path(0)?, second),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => set_mode(&by_path(0)?, call.int(1)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => set_owner(&by_path(0)?, call.int(1), call.int(2)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => set_owner(&by_path(AT_SYMLINK_NOFOLLOW)?, call.int(1), call.int(2)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utime => set_times(&by_path(0)?, call, second, Precision::Seconds),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utimes => set_times(&by_path(0)?, call, second, Precision::Microseconds),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_futimesat => {
                let file = if second == 0 { by_descriptor()? } else { by_folder_and_path(0)? };
                set_times(&file, call, third, Precision::Microseconds)
            }
            _ => Err(Errno::NOSYS),
        }?;
        Ok(Reply::Return(0))
    }

    /// Finds a file as a call of the `*at` family would for the caller, and refuses one that is outside the folders.
    pub(super) fn open(&self, call: &Call, folder: c_int, path: &[u8], flags: c_int) -> Result<OwnedFd> {
        let process = PathBuf::from(format!("/proc/{}", call.thread));
        let start = if folder == AT_FDCWD { process.join("cwd") } else { call.path_of_descriptor(folder).into() };
        let path = Path::new(OsStr::from_bytes(path));
        let mut open_flags = OFlags::PATH | OFlags::CLOEXEC;
        let whole = if path.as_os_str().is_empty() {
            if flags & AT_EMPTY_PATH == 0 {
                return Err(Errno::NOENT);
            }
            start
        } else {
            open_flags.set(OFlags::NOFOLLOW, flags & AT_SYMLINK_NOFOLLOW != 0);
            // C libraries name an open file as `/proc/self/fd/N`. Here `self` would be the gateway.
            path.strip_prefix("/proc/self").map_or_else(|_| start.join(path), |rest| process.join(rest))
        };
        let file = open(whole, open_flags, Mode::empty())?;
        let place = fs::read_link(path_of(&file)).map_err(errno)?;
        if self.0.iter().any(|folder| place.starts_with(folder)) { Ok(file) } else { Err(Errno::ACCESS) }
    }
}

/// A path that leads to exactly this open file.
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

/// An id of -1 stays as it is.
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

/// Whether a call takes its two times as `time_t`, `timeval` or `timespec`.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 has the older calls"))]
enum Precision {
    Seconds,
    Microseconds,
    Nanoseconds,
}

/// `address` points to the times of access and modification. A null pointer means the present.
fn set_times(file: &OwnedFd, call: &Call, address: u64, precision: Precision) -> Result<()> {
    let word = |index: u64| call.read_array(address.wrapping_add(8 * index)).map(i64::from_ne_bytes);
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
