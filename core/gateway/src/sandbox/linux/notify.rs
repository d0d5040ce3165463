//! Receives a child's system calls and answers them, through seccomp user notification. See `seccomp_unotify(2)`.

#![expect(unsafe_code, reason = "neither the standard library nor rustix has these calls")]

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::Arc,
};

use libc::{c_int, c_long, c_ulong, seccomp_notif, seccomp_notif_addfd, seccomp_notif_resp, sock_filter, sock_fprog};
use rustix::io::{Errno, Result};

/// Installs a filter on the calling thread, and returns the listener on which its supervised system calls arrive.
pub(super) fn install(filter: &[sock_filter], flags: c_ulong) -> io::Result<OwnedFd> {
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: `program` describes a live slice, which the kernel only reads.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    if listener < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: with `NEW_LISTENER`, the call returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as c_int) })
}

/// The supervisor's answer to a system call that it does not refuse.
pub(super) enum Reply {
    /// The supervisor has done the work, and the call returns this value.
    Return(c_int),
    /// The kernel runs the call. Before it does, another thread of the child can rewrite what the arguments point to,
    /// or put another file under a descriptor. So this answer is safe only if no such change can do harm.
    Continue,
}

/// A child's system call, whose thread is blocked until the supervisor answers.
#[derive(Clone)]
pub(super) struct Syscall {
    listener: Arc<OwnedFd>,
    id: u64,
    /// The id of the calling thread.
    pub(super) thread: u32,
    pub(super) number: c_long,
    pub(super) arguments: [u64; 6],
}

impl Syscall {
    pub(super) fn receive(listener: &Arc<OwnedFd>) -> Result<Self> {
        // SAFETY: the structure holds only integers, and the kernel wants it zeroed.
        let mut received: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request takes a `seccomp_notif`.
        unsafe { ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut received) }?;
        let seccomp_notif { id, pid, data, .. } = received;
        Ok(Self { listener: listener.clone(), id, thread: pid, number: data.nr.into(), arguments: data.args })
    }

    pub(super) fn answer(&self, outcome: Result<Reply>) {
        let mut response = seccomp_notif_resp { id: self.id, val: 0, error: 0, flags: 0 };
        match outcome {
            Ok(Reply::Return(value)) => response.val = value.into(),
            Ok(Reply::Continue) => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Err(error) => response.error = -error.raw_os_error(),
        }
        // SAFETY: this request takes a `seccomp_notif_resp`. It fails only if the caller has stopped waiting.
        let _ = unsafe { ioctl(&self.listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Installs a copy of a descriptor in the calling process, and returns the number that it has there.
    pub(super) fn add_descriptor(&self, descriptor: BorrowedFd<'_>, close_on_exec: bool) -> Result<c_int> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 };
        let srcfd = descriptor.as_raw_fd().cast_unsigned();
        let mut request = seccomp_notif_addfd { id: self.id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: this request takes a `seccomp_notif_addfd`.
        unsafe { ioctl(&self.listener, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// The argument at `index`, read as an `int`.
    pub(super) fn int_arg(&self, index: usize) -> c_int {
        self.arguments[index] as c_int
    }

    /// The path at which the gateway can reach one of the calling process's descriptors.
    pub(super) fn path_of_descriptor(&self, descriptor: c_int) -> String {
        format!("/proc/{}/fd/{descriptor}", self.thread)
    }

    /// Copies bytes from the calling process's memory.
    pub(super) fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        self.memory()?.read_exact_at(buffer, address).map_err(|_| Errno::FAULT)
    }

    pub(super) fn read_array<const N: usize>(&self, address: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes)?;
        Ok(bytes)
    }

    /// Copies a path from the calling process's memory, without its terminating NUL.
    pub(super) fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        let mut path = vec![0; libc::PATH_MAX as usize];
        // The read is cut short where the process's mapped memory ends.
        let length = self.memory()?.read_at(&mut path, address).map_err(|_| Errno::FAULT)?;
        let end = path[..length].iter().position(|byte| *byte == 0).ok_or(Errno::NAMETOOLONG)?;
        path.truncate(end);
        Ok(path)
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.memory()?.write_all_at(bytes, address).map_err(|_| Errno::FAULT)
    }

    /// Opens the calling process's memory through `/proc`. A container's seccomp profile may refuse the alternatives,
    /// `process_vm_readv` and `pidfd_getfd`.
    fn memory(&self) -> Result<File> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", self.thread));
        // Check that the call is still waiting. If so, the thread's id had not been reused when the file was opened.
        let mut id = self.id;
        // SAFETY: this request takes a `u64`.
        unsafe { ioctl(&self.listener, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }?;
        memory.map_err(errno)
    }
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// # Safety
/// `T` has to be the type that `request` takes.
unsafe fn ioctl<T>(listener: &OwnedFd, request: libc::Ioctl, argument: &mut T) -> Result<c_int> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument's type.
    let result = unsafe { libc::ioctl(listener.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    if result < 0 { Err(errno(io::Error::last_os_error())) } else { Ok(result) }
}
