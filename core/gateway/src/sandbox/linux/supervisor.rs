//! The supervisor answers the system calls that the seccomp filter forwards from one child and its descendants. Each
//! child has its own supervisor thread, so a child that floods or stalls it delays no other child.

use std::{
    error::Error,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    cmsg_space,
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
    process::{Pid, PidfdFlags, getpid, pidfd_open},
};
use tokio::runtime::Handle;

use super::{
    Network, Policy,
    destinations::Destinations,
    files::{METADATA_CALLS, WritablePaths},
    notify::Syscall,
    processes::Processes,
    sockets::{SOCKET_CALLS, Sockets},
};

/// How long descendants may outlive the child before the supervisor kills them. During that time the session sends
/// `SIGTERM` and `SIGKILL` to the ones that it knows of.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The child's end of a channel to its supervisor.
pub(super) struct Channel(UnixStream);

impl Channel {
    /// Sends the seccomp listener, and the calling process's id and pidfd, to the supervisor. It runs between fork and
    /// exec, so it must not allocate.
    pub(super) fn hand_over(&self, listener: OwnedFd) -> io::Result<()> {
        let process = pidfd_open(getpid(), PidfdFlags::empty())?;
        let descriptors = [listener.as_fd(), process.as_fd()];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let pid = getpid().as_raw_pid().to_ne_bytes();
        sendmsg(&self.0, &[IoSlice::new(&pid)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }
}

/// Starts a supervisor thread, which waits for its child's handover. It ends at once if the channel is dropped unused.
pub(super) fn start(policy: Policy) -> Result<Channel, Box<dyn Error>> {
    let (gateway_end, child_end) = UnixStream::pair()?;
    let writable = WritablePaths::new(&policy.write);
    let sockets = match policy.network {
        Network::Guarded(hosts) => Some(Sockets::new(Destinations::new(policy.owner, hosts), Handle::try_current()?)),
        Network::Off | Network::Unguarded => None,
    };

    thread::Builder::new().name("sandbox".into()).spawn(move || {
        if let Some(child) = Child::receive(gateway_end) {
            Supervisor { writable, sockets, processes: Processes::new(child.pid) }.run(&child);
        }
    })?;
    Ok(Channel(child_end))
}

struct Child {
    pid: Pid,
    /// The seccomp listener, on which the supervised system calls arrive.
    listener: Arc<OwnedFd>,
    /// Becomes readable when the child exits.
    pidfd: OwnedFd,
}

impl Child {
    /// Waits for what [`Channel::hand_over`] sends.
    fn receive(channel: UnixStream) -> Option<Self> {
        let mut pid = [0; 4];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| recvmsg(&channel, &mut [IoSliceMut::new(&mut pid)], &mut control, RecvFlags::CMSG_CLOEXEC))
            .ok()?;

        let RecvAncillaryMessage::ScmRights(mut descriptors) = control.drain().next()? else { return None };
        let listener = descriptors.next()?;
        let pidfd = descriptors.next()?;
        Some(Self { pid: Pid::from_raw(i32::from_ne_bytes(pid))?, listener: Arc::new(listener), pidfd })
    }
}

struct Supervisor {
    writable: WritablePaths,
    processes: Processes,
    /// Only a child behind the egress guard has its sockets supervised.
    sockets: Option<Sockets>,
}

impl Supervisor {
    /// Answers system calls until no sandboxed process is left, or until the grace period after the child's exit is
    /// over. The listener then closes, and every supervised call fails.
    fn run(mut self, child: &Child) {
        let mut deadline: Option<Instant> = None;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let mut events = [PollFd::new(&child.listener, PollFlags::IN), PollFd::new(&child.pidfd, PollFlags::IN)];
            let watched = if deadline.is_some() { &mut events[..1] } else { &mut events[..] };
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match poll(watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(_) => break,
            }

            let [listener, exit] = events.map(|event| event.revents());
            if listener.contains(PollFlags::HUP) {
                // No process is left under the filter, but a relay may still be sending their last bytes to the proxy.
                if self.sockets.as_ref().is_some_and(Sockets::is_relaying) {
                    thread::sleep(GRACE_PERIOD);
                }
                return;
            }
            if !exit.is_empty() {
                deadline = Some(Instant::now() + GRACE_PERIOD);
            }
            // Receiving fails if the calling thread has been interrupted in the meantime.
            if listener.contains(PollFlags::IN)
                && let Ok(syscall) = Syscall::receive(&child.listener)
            {
                self.handle(&syscall);
            }
        }
        self.processes.kill_all();
    }

    fn handle(&mut self, syscall: &Syscall) {
        if let Some(sockets) = &mut self.sockets
            && SOCKET_CALLS.contains(&syscall.number)
        {
            sockets.handle(syscall, &self.writable);
        } else if METADATA_CALLS.contains(&syscall.number) || syscall.number == libc::SYS_truncate {
            syscall.answer(self.writable.change_file(syscall));
        } else {
            syscall.answer(self.processes.check(syscall));
        }
    }
}
