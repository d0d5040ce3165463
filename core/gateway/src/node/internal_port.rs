//! The internal port, which serves other nodes over TLS and `/metrics` over plain HTTP.

use std::{io, sync::Arc, time::Duration};

use axum::{Router, extract::State, routing::get};
use http::header::CONTENT_TYPE;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_util::either::Either;

use super::{Gateway, metrics, rpc_routes};

/// The first byte of a TLS handshake. No HTTP request begins with it.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a client may take to send its first byte and to finish its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

impl Gateway {
    /// Takes a new connection to the internal port. Returns the stream to serve HTTP/1.1 on, and the routes for it.
    ///
    /// A node of this installation proves itself with its TLS certificate, and gets the RPC routes. A client that
    /// speaks plain HTTP gets only [`Gateway::metrics_routes`]. Serve the routes on no other stream.
    ///
    /// # Errors
    /// The TLS handshake fails, or the client has neither finished it nor begun a plain request within 10 seconds.
    pub async fn accept_internal(
        self: &Arc<Self>,
        stream: TcpStream,
    ) -> io::Result<(impl AsyncRead + AsyncWrite + Send + Unpin + use<>, Router)> {
        let accept = async {
            let mut first_byte = [0];
            stream.peek(&mut first_byte).await?;
            if first_byte != [TLS_HANDSHAKE] {
                return Ok((Either::Left(stream), self.metrics_routes()));
            }
            let stream = self.cluster.tls.acceptor.accept(stream).await?;
            Ok((Either::Right(stream), rpc_routes::routes().with_state(self.clone())))
        };
        timeout(HANDSHAKE_TIMEOUT, accept).await?
    }

    /// The route `/metrics`, which needs no credential.
    pub fn metrics_routes(self: &Arc<Self>) -> Router {
        let render = async |State(gateway): State<Arc<Self>>| {
            ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics::render(&gateway))
        };
        Router::new().route("/metrics", get(render)).with_state(self.clone())
    }
}
