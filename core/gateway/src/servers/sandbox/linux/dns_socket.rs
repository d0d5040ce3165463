//! What a guarded child gets in place of a UDP socket.
//!
//! A real one could send anywhere, since `sendmsg` takes its address from memory, where the filter cannot see it. So the
//! child gets one end of a Unix socket pair, and the gateway answers DNS queries at the other.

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
    notify::{Call, Reply},
    sockaddr::{self, Address},
};

const DNS_PORT: u16 = 53;

pub(super) struct DnsSocket {
    own_address: IpAddr,
    /// The name server that the child has addressed last. Answers have to seem to come from it.
    server: Option<SocketAddr>,
    /// Ends when the child closes the socket.
    task: AbortOnDropHandle<()>,
}

impl DnsSocket {
    /// Also returns the child's end.
    pub(super) fn open(
        own_address: IpAddr,
        destinations: Arc<Destinations>,
        runtime: &Handle,
    ) -> Result<(Self, OwnedFd)> {
        // This type keeps messages apart as UDP does, but ignores the address that a message is sent to.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, childs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let task = AbortOnDropHandle::new(runtime.spawn(dns::serve(ours, destinations)));
        Ok((Self { own_address, server: None, task }, childs))
    }

    pub(super) fn is_open(&self) -> bool {
        !self.task.is_finished()
    }

    /// Nothing here is a check that the sandbox depends on: whatever the child sends arrives at the gateway's end.
    pub(super) fn handle(&mut self, call: &Call, destinations: &Destinations) -> Result<Reply> {
        let [_, second, third, _, fifth, sixth] = call.arguments;
        match call.number {
            libc::SYS_connect => self.set_server(Address::read(call, 1)?).map(|()| Reply::Return(0)),
            libc::SYS_sendto => {
                let address = Address::read(call, 4)?;
                if let Address::Internet(address) = address
                    && address.port() != DNS_PORT
                {
                    destinations.log_refusal(&format!("{address} (UDP)"));
                }
                self.set_server(address).map(|()| Reply::Proceed)
            }
            libc::SYS_getsockname => {
                let length = sockaddr::write(call, (self.own_address, 0).into(), second, third)?;
                call.write(third, &length.to_ne_bytes())?;
                Ok(Reply::Return(0))
            }
            libc::SYS_recvfrom => self.fill_in_sender(call, fifth, sixth),
            libc::SYS_recvmsg => {
                let field = |offset: usize| second.wrapping_add(offset as u64);
                let buffer = u64::from_ne_bytes(call.read_array(field(offset_of!(msghdr, msg_name)))?);
                self.fill_in_sender(call, buffer, field(offset_of!(msghdr, msg_namelen)))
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

    /// musl and c-ares drop an answer that is not from their name server. The gateway's end has no address, so the
    /// kernel leaves in the buffer what is written here.
    fn fill_in_sender(&self, call: &Call, buffer: u64, length: u64) -> Result<Reply> {
        if let Some(server) = self.server
            && buffer != 0
        {
            sockaddr::write(call, server, buffer, length)?;
        }
        Ok(Reply::Proceed)
    }
}
