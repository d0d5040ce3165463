//! Relays one of a child's connections through the operator's proxy. The child never learns the proxy's address or
//! credentials.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use rustix::net::{bind, getsockname};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::timeout,
};
use url::Host;

use super::destinations::Destinations;

const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts a loopback listener that accepts only `socket`. Returns the address to connect `socket` to, and the task that
/// relays its bytes.
pub(super) fn start(
    socket: &OwnedFd,
    destination: SocketAddr,
    host: Host,
    destinations: Arc<Destinations>,
) -> io::Result<(SocketAddr, JoinHandle<()>)> {
    let loopback: IpAddr = match destination.ip() {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(address) if address.to_ipv4_mapped().is_some() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    };

    // Bind the child's socket first, so that the listener can recognise it by its address and reject all others.
    bind(socket, &SocketAddr::new(loopback, 0))?;
    let expected = SocketAddr::new(loopback.to_canonical(), SocketAddr::try_from(getsockname(socket)?)?.port());

    let listener = std::net::TcpListener::bind((loopback.to_canonical(), 0))?;
    listener.set_nonblocking(true)?;
    let address = SocketAddr::new(loopback, listener.local_addr()?.port());
    let listener = TcpListener::from_std(listener)?;

    let task = tokio::spawn(async move {
        let Ok(Ok(mut child)) = timeout(ACCEPT_TIMEOUT, accept_from(listener, expected)).await else { return };
        let is_complete = match destinations.tunnel(&host, destination.port()).await {
            Some(mut tunnel) => copy_bidirectional(&mut child, &mut tunnel).await.is_ok(),
            None => false,
        };
        if !is_complete {
            // Close with a TCP reset, so that the child does not mistake the failure for the end of the data.
            let _ = child.set_zero_linger();
        }
    });
    Ok((address, task))
}

async fn accept_from(listener: TcpListener, expected: SocketAddr) -> io::Result<TcpStream> {
    loop {
        let (stream, peer) = listener.accept().await?;
        if peer == expected {
            stream.set_nodelay(true)?;
            return Ok(stream);
        }
    }
}
