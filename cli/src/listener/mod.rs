//! A port, and its HTTP connections.

mod paced;

use std::{future::ready, io, mem, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::{GracefulShutdown, Watcher},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream},
    task::JoinHandle,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_gateway::Gateway;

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
            Ok::<_, io::Error>(Self { address: socket.local_addr()?, socket: socket.listen(BACKLOG)? })
        };
        bind().with_context(|| format!("cannot listen on {address}; {setting} chooses another address"))
    }

    /// Serves until `closing` fires. The task then ends when the requests under way have been answered.
    ///
    /// It has room for twice as many connections as `max_requests`. At that many the idle ones are closed, and the
    /// others after their answer, so a new client is never kept out by those that only hold a connection.
    pub(crate) fn serve(self, routes: Router, max_requests: usize, closing: CancellationToken) -> JoinHandle<()> {
        tokio::spawn(self.accept(move |stream| ready(Ok((stream, routes.clone()))), max_requests, closing))
    }

    /// As [`Listener::serve`], for a gateway's internal port. A connection in its TLS handshake counts as idle.
    pub(crate) fn serve_internal(
        self,
        gateway: Arc<Gateway>,
        max_requests: usize,
        closing: CancellationToken,
    ) -> JoinHandle<()> {
        let open = move |stream| {
            let gateway = gateway.clone();
            async move { gateway.accept_internal(stream).await }
        };
        tokio::spawn(self.accept(open, max_requests, closing))
    }

    /// `open` turns a new connection into the stream to speak HTTP on, and chooses its routes.
    async fn accept<S, F>(self, open: impl Fn(TcpStream) -> F, max_requests: usize, closing: CancellationToken)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = io::Result<(S, Router)>> + Send + 'static,
    {
        let (mut connections, ending) = (Connections::default(), TaskTracker::new());
        while let Some(accepted) = closing.run_until_cancelled(self.socket.accept()).await {
            // A failure is most likely a want of descriptors.
            if accepted.is_err() || connections.all.count() >= (2 * max_requests).max(MIN_CONNECTIONS) {
                ending.spawn(mem::take(&mut connections).close());
            }
            match accepted {
                Ok((stream, client)) => {
                    let _ = stream.set_nodelay(true);
                    #[cfg(target_os = "linux")]
                    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, UNREAD_MILLIS);
                    let opening = connections.stop_opening.clone().run_until_cancelled_owned(open(stream));
                    let watcher = connections.all.watcher();
                    tokio::spawn(async move {
                        match opening.await {
                            Some(Ok((stream, routes))) => serve_http(stream, routes, watcher).await,
                            Some(Err(error)) => tracing::debug!(%client, %error, "a handshake has failed"),
                            None => {}
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(self.socket);
        ending.spawn(connections.close());
        ending.close();
        ending.wait().await;
    }
}

/// The connections that have been accepted since the port was last full.
#[derive(Default)]
struct Connections {
    all: GracefulShutdown,
    /// Drops those that do not speak HTTP yet.
    stop_opening: CancellationToken,
}

impl Connections {
    /// Closes the idle ones now, and the others after their answer.
    async fn close(self) {
        self.stop_opening.cancel();
        self.all.shutdown().await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, routes: Router, watcher: Watcher) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_header_size(MAX_HEAD_BYTES);
    let (stream, service) = (Paced::new(stream), TowerToHyperService::new(routes));
    let phase = stream.phase.clone();
    let service = service_fn(move |request| phase.serve(service.call(request)));
    let _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await;
}
