//! Listens on a TCP port and serves HTTP/1 on its connections.

mod cores;
mod head_timeout;

use std::{convert::Infallible, future::ready, io, mem, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::{GracefulShutdown, Watcher},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream},
    task::JoinHandle,
    time::sleep,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use toolway_gateway::Gateway;
use tower_service::Service;

pub(crate) use self::cores::Cores;
use self::head_timeout::HeadTimeout;

/// How long an idle connection stays open. Load balancers usually keep theirs for a minute, and must be the ones to
/// close them.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// How long a client may stop reading its response before the kernel closes the connection.
#[cfg(target_os = "linux")]
const TCP_USER_TIMEOUT_MILLIS: u32 = 60_000;
const MIN_CONNECTIONS: usize = 512;
/// The backlog is large because another node may open one connection for each request of a burst.
const BACKLOG: u32 = 4096;

/// Answers the requests of a connection.
pub(crate) type Handler = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;

pub(crate) fn handler_of(routes: Router) -> Handler {
    Arc::new(move |request| routes.clone().call(request).map(IntoResponse::into_response).boxed())
}

pub(crate) struct Listener {
    socket: tokio::net::TcpListener,
    pub(crate) address: SocketAddr,
}

impl Listener {
    /// Binds `address`. `setting` names the flag or variable that it came from, for the error message.
    pub(crate) fn bind(address: SocketAddr, setting: &str) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            Ok::<_, io::Error>(Self { address: socket.local_addr()?, socket: socket.listen(BACKLOG)? })
        };
        bind().with_context(|| format!("cannot listen on {address}; {setting} chooses another address"))
    }

    /// Serves requests until `shutdown` is cancelled. The task then ends once the requests in progress have been
    /// answered.
    ///
    /// The listener allows twice as many connections as `max_requests`. When that limit is reached, it closes all idle
    /// connections at once and the others after their response, so clients that only hold connections open never keep a
    /// new client out.
    pub(crate) fn serve(
        self,
        handler: Handler,
        cores: Arc<Cores>,
        max_requests: usize,
        shutdown: CancellationToken,
    ) -> JoinHandle<()> {
        tokio::spawn(self.accept(move |stream| ready(Ok((stream, handler))), cores, max_requests, shutdown))
    }

    /// Like [`Listener::serve`], for the gateway's internal port. A connection that is still in its TLS handshake
    /// counts as idle.
    pub(crate) fn serve_internal(
        self,
        gateway: Arc<Gateway>,
        cores: Arc<Cores>,
        max_requests: usize,
        shutdown: CancellationToken,
    ) -> JoinHandle<()> {
        let open = move |stream| async move {
            let (stream, routes) = gateway.accept_internal(stream).await?;
            Ok((stream, handler_of(routes)))
        };
        tokio::spawn(self.accept(open, cores, max_requests, shutdown))
    }

    /// The accept loop. `open` performs any handshake on a new connection, and returns the stream and its handler.
    async fn accept<S, F>(
        self,
        open: impl FnOnce(TcpStream) -> F + Clone + Send + 'static,
        cores: Arc<Cores>,
        max_requests: usize,
        shutdown: CancellationToken,
    ) where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = io::Result<(S, Handler)>> + Send + 'static,
    {
        let mut connections = Connections::default();
        let closing_tasks = TaskTracker::new();
        while let Some(accepted) = shutdown.run_until_cancelled(self.socket.accept()).await {
            // A failed accept most likely means that the process is out of file descriptors, so it also closes
            // connections.
            if accepted.is_err() || connections.all.count() >= (2 * max_requests).max(MIN_CONNECTIONS) {
                closing_tasks.spawn(mem::take(&mut connections).close());
            }

            match accepted {
                Ok((stream, client)) => {
                    let _ = stream.set_nodelay(true);
                    #[cfg(target_os = "linux")]
                    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, TCP_USER_TIMEOUT_MILLIS);

                    // The stream leaves this runtime, and is registered with its core's.
                    let (stream, open) = (stream.into_std(), open.clone());
                    let handshake = async move { open(TcpStream::from_std(stream?)?).await };
                    let handshake = connections.cancel_handshakes.clone().run_until_cancelled_owned(handshake);
                    let watcher = connections.all.watcher();
                    cores.spawn(async move {
                        match handshake.await {
                            Some(Ok((stream, handler))) => serve_http(stream, handler, watcher).await,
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
        closing_tasks.spawn(connections.close());
        closing_tasks.close();
        closing_tasks.wait().await;
    }
}

/// The connections that have been accepted since the connection limit was last reached.
#[derive(Default)]
struct Connections {
    all: GracefulShutdown,
    /// Drops the connections that are still in their handshake.
    cancel_handshakes: CancellationToken,
}

impl Connections {
    /// Closes idle connections now, and the others after their response.
    async fn close(self) {
        self.cancel_handshakes.cancel();
        self.all.shutdown().await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, handler: Handler, watcher: Watcher) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_header_size(MAX_HEAD_BYTES);

    let stream = HeadTimeout::new(stream);
    let progress = stream.progress.clone();
    let service = service_fn(move |request: Request<Incoming>| {
        progress.track(handler(request.map(Body::new))).map(Ok::<_, Infallible>)
    });
    let _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await;
}
