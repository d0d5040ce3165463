//! Answers the supervised calls of one child and its descendants. Each child has a thread of its own for this, so a
//! child that floods or stalls its supervisor holds up nobody else.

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
    files::{Folders, METADATA_CALLS},
    notify::Call,
    processes::Processes,
    sockets::{SOCKET_CALLS, Sockets},
};

/// How long descendants may outlive the child. In that time the session sends TERM and KILL to those that it knows of.
const GRACE: Duration = Duration::from_secs(2);

/// The child's end of a channel to its supervisor.
pub(super) struct Channel(UnixStream);

impl Channel {
    /// Sends the listener and the caller's identity. It runs between fork and exec, so it must not allocate.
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

/// Starts a supervisor that waits for its child. It ends at once if the channel is dropped unused.
pub(super) fn start(policy: Policy) -> Result<Channel, Box<dyn Error>> {
    let (ours, childs) = UnixStream::pair()?;
    let folders = Folders::new(&policy.write);
    let sockets = match policy.network {
        Network::Guarded(hosts) => Some(Sockets::new(Destinations::new(policy.owner, hosts), Handle::try_current()?)),
        Network::Off | Network::Unguarded => None,
    };
    thread::Builder::new().name("sandbox".into()).spawn(move || {
        if let Some(child) = Child::receive(ours) {
            Supervisor { folders, sockets, processes: Processes::new(child.pid) }.run(&child);
        }
    })?;
    Ok(Channel(childs))
}

struct Child {
    pid: Pid,
    listener: Arc<OwnedFd>,
    /// Becomes readable when the child exits.
    pidfd: OwnedFd,
}

impl Child {
    fn receive(channel: UnixStream) -> Option<Self> {
        let mut pid = [0; 4];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| recvmsg(&channel, &mut [IoSliceMut::new(&mut pid)], &mut control, RecvFlags::CMSG_CLOEXEC))
            .ok()?;
        let RecvAncillaryMessage::ScmRights(mut descriptors) = control.drain().next()? else { return None };
        let (listener, pidfd) = (descriptors.next()?, descriptors.next()?);
        Some(Self { pid: Pid::from_raw(i32::from_ne_bytes(pid))?, listener: Arc::new(listener), pidfd })
    }
}

struct Supervisor {
    folders: Folders,
    processes: Processes,
    /// Only a child behind the egress guard has its sockets supervised.
    sockets: Option<Sockets>,
}

impl Supervisor {
    /// Once this returns, the listener closes and every supervised call fails.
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
                // No process is left under the filter, but its last bytes may still be on their way to the proxy.
                if self.sockets.as_ref().is_some_and(Sockets::is_relaying) {
                    thread::sleep(GRACE);
                }
                return;
            }
            if !exit.is_empty() {
                deadline = Some(Instant::now() + GRACE);
            }
            // Receiving fails if the caller was interrupted meanwhile.
            if listener.contains(PollFlags::IN)
                && let Ok(call) = Call::receive(&child.listener)
            {
                self.handle(&call);
            }
        }
        self.processes.kill_all();
    }

    fn handle(&mut self, call: &Call) {
        if let Some(sockets) = &mut self.sockets
            && SOCKET_CALLS.contains(&call.number)
        {
            sockets.handle(call, &self.folders);
        } else if METADATA_CALLS.contains(&call.number) || call.number == libc::SYS_truncate {
            call.answer(self.folders.change_file(call));
        } else {
            call.answer(self.processes.check(call));
        }
    }
}
