//! A port, and its HTTP connections.

mod paced;

use std::{mem, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{net::TcpSocket, task::JoinHandle, time::sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::paced::Paced;

/// It is longer than the minute that load balancers keep their idle connections.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// How long a client may take nothing of its answer.
#[cfg(target_os = "linux")]
const UNREAD_MILLIS: u32 = 60_000;
const MIN_CONNECTIONS: usize = 512;
/// Another node may open a connection for each of a burst of requests.
const BACKLOG: u32 = 4096;

pub(crate) struct Listener {
    socket: tokio::net::TcpListener,
    pub(crate) address: SocketAddr,
}

impl Listener {
    /// `setting` is what chose the address.
    pub(crate) fn bind(address: SocketAddr, setting: &str) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok::<_, std::io::Error>(Self { address: socket.local_addr()?, socket: socket.listen(BACKLOG)? })
        };
        bind().with_context(|| format!("cannot listen on {address}; {setting} chooses another address"))
    }

    /// Serves until `closing` fires. The task then ends when the requests under way have been answered.
    ///
    /// It has room for twice as many connections as `max_requests`. At that many the idle ones are closed, and the
    /// others after their answer, so a new client is never kept out by those that only hold a connection.
    pub(crate) fn serve(self, routes: Router, max_requests: usize, closing: CancellationToken) -> JoinHandle<()> {
        let (service, mut http) = (TowerToHyperService::new(routes), http1::Builder::new());
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_header_size(MAX_HEAD_BYTES);
        tokio::spawn(async move {
            let (mut connections, ending) = (GracefulShutdown::new(), TaskTracker::new());
            while let Some(accepted) = closing.run_until_cancelled(self.socket.accept()).await {
                // A failure is most likely a want of descriptors.
                if accepted.is_err() || connections.count() >= (2 * max_requests).max(MIN_CONNECTIONS) {
                    ending.spawn(mem::take(&mut connections).shutdown());
                }
                match accepted {
                    Ok((stream, _)) => {
                        let _ = stream.set_nodelay(true);
                        #[cfg(target_os = "linux")]
                        let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, UNREAD_MILLIS);
                        let (stream, service) = (Paced::new(stream), service.clone());
                        let phase = stream.phase.clone();
                        let service = service_fn(move |request| phase.serve(service.call(request)));
                        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
            drop(self.socket);
            ending.spawn(connections.shutdown());
            ending.close();
            ending.wait().await;
        })
    }
}
