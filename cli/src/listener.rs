//! A port, and its HTTP connections.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{net::TcpSocket, task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

/// It also ends idle connections, so it is longer than the minute that load balancers keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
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
    pub(crate) fn serve(self, routes: Router, closing: CancellationToken) -> JoinHandle<()> {
        let (service, mut http) = (TowerToHyperService::new(routes), http1::Builder::new());
        http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        tokio::spawn(async move {
            let connections = GracefulShutdown::new();
            while let Some(accepted) = closing.run_until_cancelled(self.socket.accept()).await {
                match accepted {
                    Ok((stream, _)) => {
                        let _ = stream.set_nodelay(true);
                        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service.clone())));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
            drop(self.socket);
            connections.shutdown().await;
        })
    }
}
