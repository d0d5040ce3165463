//! Creates and connects the sockets of a child that is behind the egress guard.
//!
//! The supervisor creates each socket and keeps a copy until it is connected. It copies the address out of the child's
//! memory, checks it, and connects its own copy of the socket to its own copy of the address. The child's `connect`
//! never runs, so another thread cannot change the address after the check.

use std::{
    collections::{HashMap, VecDeque},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    thread,
};

use libc::{AF_INET, AF_INET6, AF_UNIX, IPPROTO_TCP, IPPROTO_UDP, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM, c_long};
use parking_lot::Mutex;
use rustix::{
    fs::{OFlags, fcntl_getfl, fstat, stat},
    io::{Errno, Result, ioctl_fionbio},
    net::{
        AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, connect, getsockname, listen,
        socket_with,
    },
};
use tokio::{runtime::Handle, sync::Semaphore};
use tokio_util::task::AbortOnDropHandle;

use super::{
    destinations::{Destinations, Route},
    dns_socket::DnsSocket,
    files::{WritablePaths, path_of},
    filter::SOCKET_TYPE_MASK,
    notify::{Reply, Syscall, errno},
    relay,
    sockaddr::Address,
};

pub(super) const SOCKET_CALLS: [c_long; 8] = [
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_sendto,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_getsockname,
];

/// How many unconnected sockets the supervisor keeps. It does not see a socket being closed, so beyond this number it
/// forgets the oldest.
const MAX_UNCONNECTED: usize = 256;
const MAX_DNS_SOCKETS: usize = 256;
const MAX_RELAYS: usize = 256;
/// How many blocking `connect` calls may be in progress. Each takes a thread.
const MAX_BLOCKING_CONNECTS: usize = 64;

/// Identifies a socket in every process that holds it.
type Inode = u64;
/// The supervisor's copy of a socket.
type Socket = Arc<OwnedFd>;

pub(super) struct Sockets {
    destinations: Arc<Destinations>,
    runtime: Handle,
    unconnected: UnconnectedSockets,
    dns: HashMap<Inode, DnsSocket>,
    relays: Vec<AbortOnDropHandle<()>>,
    blocking_connects: Arc<Semaphore>,
}

/// The TCP and Unix sockets that are neither connected nor listening, oldest first.
#[derive(Clone, Default)]
struct UnconnectedSockets(Arc<Mutex<VecDeque<(Inode, Socket)>>>);

/// A `connect` that has passed every check, and has yet to be carried out.
struct CheckedConnect {
    inode: Inode,
    socket: Socket,
    address: SocketAddrAny,
    /// Keeps a Unix socket's file open, because `address` refers to it by its descriptor.
    _file: Option<OwnedFd>,
}

impl Sockets {
    pub(super) fn new(destinations: Destinations, runtime: Handle) -> Self {
        Self {
            destinations: Arc::new(destinations),
            runtime,
            unconnected: UnconnectedSockets::default(),
            dns: HashMap::new(),
            relays: Vec::new(),
            blocking_connects: Arc::new(Semaphore::new(MAX_BLOCKING_CONNECTS)),
        }
    }

    pub(super) fn handle(&mut self, syscall: &Syscall, writable: &WritablePaths) {
        if syscall.number == libc::SYS_socket {
            return syscall.answer(self.create(syscall));
        }

        let inode = stat(syscall.path_of_descriptor(syscall.int_arg(0))).map(|file| file.st_ino);
        if syscall.number != libc::SYS_bind
            && let Some(socket) = inode.ok().and_then(|inode| self.dns.get_mut(&inode))
        {
            return syscall.answer(socket.handle(syscall, &self.destinations));
        }

        let inode = inode.map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error });
        match syscall.number {
            libc::SYS_connect => match inode.and_then(|inode| self.check_connect(syscall, inode, writable)) {
                Ok(checked) => self.connect(syscall, checked),
                Err(error) => syscall.answer(Err(error)),
            },
            libc::SYS_bind => syscall.answer(bind(syscall)),
            libc::SYS_listen => syscall.answer(inode.and_then(|inode| self.listen(syscall, inode))),
            // This is safe because every socket that the child can hold sends only to its peer, whatever address the
            // call names.
            _ => syscall.answer(Ok(Reply::Continue)),
        }
    }

    pub(super) fn is_relaying(&self) -> bool {
        self.relays.iter().any(|relay| !relay.is_finished())
    }

    fn create(&mut self, syscall: &Syscall) -> Result<Reply> {
        let family = syscall.int_arg(0);
        let kind = syscall.int_arg(1) & SOCKET_TYPE_MASK;
        let protocol = syscall.int_arg(2);
        let is_nonblocking = syscall.int_arg(1) & libc::SOCK_NONBLOCK != 0;
        let send_to_child = |socket: &OwnedFd| {
            ioctl_fionbio(socket, is_nonblocking)?;
            syscall.add_descriptor(socket.as_fd(), syscall.int_arg(1) & libc::SOCK_CLOEXEC != 0).map(Reply::Return)
        };

        match (family, kind, protocol) {
            (AF_INET | AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP) | (AF_UNIX, SOCK_STREAM | SOCK_SEQPACKET, 0) => {
                let family = AddressFamily::from_raw(family as u16);
                let kind = SocketType::from_raw(kind as u32);
                let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
                let reply = send_to_child(&socket)?;
                self.unconnected.add(fstat(&socket)?.st_ino, socket);
                Ok(reply)
            }
            (AF_INET, SOCK_DGRAM, 0 | IPPROTO_UDP) => {
                send_to_child(&self.create_dns_socket(Ipv4Addr::LOCALHOST.into())?)
            }
            (AF_INET6, SOCK_DGRAM, 0 | IPPROTO_UDP) => {
                send_to_child(&self.create_dns_socket(Ipv6Addr::LOCALHOST.into())?)
            }
            _ => Err(Errno::ACCESS),
        }
    }

    fn create_dns_socket(&mut self, own_address: IpAddr) -> Result<OwnedFd> {
        self.dns.retain(|_, socket| socket.is_open());
        if self.dns.len() >= MAX_DNS_SOCKETS {
            return Err(Errno::NOBUFS);
        }
        let (socket, child_end) = DnsSocket::open(own_address, self.destinations.clone(), &self.runtime)?;
        self.dns.insert(fstat(&child_end)?.st_ino, socket);
        Ok(child_end)
    }

    fn check_connect(&mut self, syscall: &Syscall, inode: Inode, writable: &WritablePaths) -> Result<CheckedConnect> {
        // Some programs call `connect` again to learn whether the first call has finished, and expect `EISCONN`.
        let socket = self.unconnected.get(inode).ok_or(Errno::ISCONN)?;
        let (address, file) = match Address::read(syscall, 1)? {
            Address::Unix(path) if path.is_empty() => return Err(Errno::ACCESS),
            Address::Unix(path) => {
                let file = writable.open(syscall, libc::AT_FDCWD, &path, 0)?;
                (SocketAddrUnix::new(path_of(&file))?.into(), Some(file))
            }
            Address::Internet(address) => match self.runtime.block_on(self.destinations.check(address)) {
                Some(Route::Direct) => (address.into(), None),
                Some(Route::Proxied(host)) => (self.start_relay(&socket, address, host)?.into(), None),
                None => return Err(Errno::ACCESS),
            },
        };
        Ok(CheckedConnect { inode, socket, address, _file: file })
    }

    /// Starts a relay through the proxy, and returns the address to connect the socket to in place of `destination`.
    fn start_relay(&mut self, socket: &OwnedFd, destination: SocketAddr, host: url::Host) -> Result<SocketAddr> {
        self.relays.retain(|relay| !relay.is_finished());
        if self.relays.len() >= MAX_RELAYS {
            return Err(Errno::NOBUFS);
        }
        let _context = self.runtime.enter();
        let (address, task) = relay::start(socket, destination, host, self.destinations.clone()).map_err(errno)?;
        self.relays.push(AbortOnDropHandle::new(task));
        Ok(address)
    }

    fn connect(&self, syscall: &Syscall, checked: CheckedConnect) {
        if fcntl_getfl(&checked.socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
            return syscall.answer(checked.run(&self.unconnected));
        }

        // A blocking `connect` gets its own thread, so that the child's other threads do not wait for its peer.
        let Ok(permit) = self.blocking_connects.clone().try_acquire_owned() else {
            return syscall.answer(Err(Errno::NOBUFS));
        };
        let waiting = syscall.clone();
        let unconnected = self.unconnected.clone();
        let spawned = thread::Builder::new().name("sandbox-connect".into()).spawn(move || {
            let outcome = checked.run(&unconnected);
            drop(permit);
            waiting.answer(outcome);
        });
        if spawned.is_err() {
            syscall.answer(Err(Errno::NOBUFS));
        }
    }

    /// Lets only a Unix socket with a path listen. Landlock checked that path when the socket was bound.
    fn listen(&mut self, syscall: &Syscall, inode: Inode) -> Result<Reply> {
        let socket = self.unconnected.get(inode).ok_or(Errno::ACCESS)?;
        let address = SocketAddrUnix::try_from(getsockname(&socket)?);
        if !address.is_ok_and(|address| address.path_bytes().is_some_and(|path| !path.is_empty())) {
            return Err(Errno::ACCESS);
        }
        listen(socket, syscall.int_arg(1))?;
        self.unconnected.release(inode);
        Ok(Reply::Return(0))
    }
}

impl UnconnectedSockets {
    fn add(&self, inode: Inode, socket: OwnedFd) {
        let mut sockets = self.0.lock();
        if sockets.len() == MAX_UNCONNECTED {
            sockets.pop_front();
        }
        sockets.push_back((inode, Arc::new(socket)));
    }

    fn get(&self, inode: Inode) -> Option<Socket> {
        self.0.lock().iter().rfind(|(known, _)| *known == inode).map(|(_, socket)| socket.clone())
    }

    /// Drops the supervisor's copy, so that the socket closes when the child closes it.
    fn release(&self, inode: Inode) {
        self.0.lock().retain(|(known, _)| *known != inode);
    }
}

impl CheckedConnect {
    /// Connects the socket. After a failure the supervisor keeps its copy, since the child may try again with that
    /// socket.
    fn run(self, unconnected: &UnconnectedSockets) -> Result<Reply> {
        let outcome = connect(&self.socket, &self.address);
        if matches!(outcome, Ok(()) | Err(Errno::INPROGRESS)) {
            unconnected.release(self.inode);
        }
        outcome.map(|()| Reply::Return(0))
    }
}

fn bind(syscall: &Syscall) -> Result<Reply> {
    match Address::read(syscall, 1)? {
        // A child that swaps the address after this check gets a bound socket, but `listen` still refuses that socket.
        Address::Unix(path) if !path.is_empty() => Ok(Reply::Continue),
        // Some clients bind to any free port before they connect. That can be skipped, since connecting picks a port
        // anyway.
        Address::Internet(address) if address.port() == 0 => Ok(Reply::Return(0)),
        _ => Err(Errno::ACCESS),
    }
}
