//! Reads and writes the `sockaddr` structures in a child's memory.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{AF_INET, AF_INET6, AF_UNIX, c_int, sockaddr_storage};
use rustix::io::{Errno, Result};

use super::notify::Syscall;

pub(super) enum Address {
    Internet(SocketAddr),
    /// The path of a Unix socket. It is empty for a socket in the abstract namespace.
    Unix(Vec<u8>),
}

impl Address {
    /// Copies an address from the child's memory. The argument at `index` points to it, and the next argument is its
    /// length.
    pub(super) fn read(syscall: &Syscall, index: usize) -> Result<Self> {
        let mut buffer = [0; size_of::<sockaddr_storage>()];
        let length = usize::try_from(syscall.int_arg(index + 1)).map_err(|_| Errno::INVAL)?;
        let bytes = buffer.get_mut(..length).ok_or(Errno::INVAL)?;
        syscall.read(syscall.arguments[index], bytes)?;

        let port = || field(bytes, 2).map(u16::from_be_bytes);
        match c_int::from(u16::from_ne_bytes(field(bytes, 0)?)) {
            AF_INET => Ok(Self::Internet((Ipv4Addr::from(field::<4>(bytes, 4)?), port()?).into())),
            AF_INET6 => {
                let scope = field(bytes, 24).map_or(0, u32::from_ne_bytes);
                Ok(Self::Internet(SocketAddrV6::new(Ipv6Addr::from(field::<16>(bytes, 8)?), port()?, 0, scope).into()))
            }
            AF_UNIX => Ok(Self::Unix(bytes[2..].iter().copied().take_while(|byte| *byte != 0).collect())),
            _ => Err(Errno::AFNOSUPPORT),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::INVAL)
}

/// Writes an address to `buffer` in the child's memory, cut to the buffer's size, to which `length` points. Returns the
/// address's full size.
pub(super) fn write(syscall: &Syscall, address: SocketAddr, buffer: u64, length: u64) -> Result<u32> {
    let port = address.port().to_be_bytes();
    let bytes = match address {
        SocketAddr::V4(v4) => [&(AF_INET as u16).to_ne_bytes()[..], &port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            let family = (AF_INET6 as u16).to_ne_bytes();
            [&family[..], &port, &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    };
    let room = u32::from_ne_bytes(syscall.read_array(length)?) as usize;
    syscall.write(buffer, &bytes[..bytes.len().min(room)])?;
    Ok(bytes.len() as u32)
}
