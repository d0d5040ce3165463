//! The socket that a child behind the egress guard gets when it asks for a UDP socket. It can be used only for DNS.
//!
//! A real UDP socket could send anywhere, because `sendmsg` takes its address from memory, where the filter cannot see
//! it. So the child gets one end of a Unix socket pair, and the gateway answers DNS queries at the other end.

use std::{
    mem::offset_of,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
};

use libc::msghdr;
use rustix::{
    io::{Errno, Result},
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{
    destinations::Destinations,
    dns,
    notify::{Reply, Syscall},
    sockaddr::{self, Address},
};

const DNS_PORT: u16 = 53;

pub(super) struct DnsSocket {
    /// The address that `getsockname` reports to the child.
    own_address: IpAddr,
    /// The name server that the child addressed last. Answers have to appear to come from it.
    server: Option<SocketAddr>,
    /// The task that answers queries. It ends when the child closes the socket.
    task: AbortOnDropHandle<()>,
}

impl DnsSocket {
    /// Creates the socket pair, and returns the child's end too.
    pub(super) fn open(
        own_address: IpAddr,
        destinations: Arc<Destinations>,
        runtime: &Handle,
    ) -> Result<(Self, OwnedFd)> {
        // `SOCK_SEQPACKET` keeps message boundaries as UDP does, but ignores the address that a message is sent to.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (gateway_end, child_end) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let task = AbortOnDropHandle::new(runtime.spawn(dns::serve(gateway_end, destinations)));
        Ok((Self { own_address, server: None, task }, child_end))
    }

    pub(super) fn is_open(&self) -> bool {
        !self.task.is_finished()
    }

    /// Emulates a system call on the socket. The sandbox does not depend on any check here, because whatever the child
    /// sends can only arrive at the gateway's end.
    pub(super) fn handle(&mut self, syscall: &Syscall, destinations: &Destinations) -> Result<Reply> {
        let [_, second, third, _, fifth, sixth] = syscall.arguments;
        match syscall.number {
            libc::SYS_connect => self.set_server(Address::read(syscall, 1)?).map(|()| Reply::Return(0)),
            libc::SYS_sendto => {
                let address = Address::read(syscall, 4)?;
                if let Address::Internet(address) = address
                    && address.port() != DNS_PORT
                {
                    destinations.log_refusal(&format!("{address} (UDP)"));
                }
                self.set_server(address).map(|()| Reply::Continue)
            }
            libc::SYS_getsockname => {
                let length = sockaddr::write(syscall, (self.own_address, 0).into(), second, third)?;
                syscall.write(third, &length.to_ne_bytes())?;
                Ok(Reply::Return(0))
            }
            libc::SYS_recvfrom => self.fill_in_sender(syscall, fifth, sixth),
            libc::SYS_recvmsg => {
                let field = |offset: usize| second.wrapping_add(offset as u64);
                let buffer = u64::from_ne_bytes(syscall.read_array(field(offset_of!(msghdr, msg_name)))?);
                self.fill_in_sender(syscall, buffer, field(offset_of!(msghdr, msg_namelen)))
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn set_server(&mut self, address: Address) -> Result<()> {
        match address {
            Address::Internet(address) if address.port() == DNS_PORT => {
                self.server = Some(address);
                Ok(())
            }
            _ => Err(Errno::ACCESS),
        }
    }

    /// Writes the name server's address into the child's buffer for the sender, because musl and c-ares drop an answer
    /// from anywhere else. The gateway's end has no address, so the kernel does not overwrite that buffer.
    fn fill_in_sender(&self, syscall: &Syscall, buffer: u64, length: u64) -> Result<Reply> {
        if let Some(server) = self.server
            && buffer != 0
        {
            sockaddr::write(syscall, server, buffer, length)?;
        }
        Ok(Reply::Continue)
    }
}
