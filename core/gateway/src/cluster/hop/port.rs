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

use super::serve::hop_routes;
use crate::Gateway;

/// The first byte of a TLS handshake, with which no HTTP request begins.
const TLS_HANDSHAKE: u8 = 0x16;
/// How long a client may take to send its first byte and to finish its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

impl Gateway {
    /// Takes a new connection to the internal port, and gives the stream to serve HTTP/1.1 on, with its routes.
    ///
    /// A node of this installation, which proves itself with its TLS certificate, gets the routes that nodes use
    /// among themselves. A client of plain HTTP gets [`Gateway::metrics_routes`]. The routes are for this one stream.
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
            let stream = self.hop.acceptor.accept(stream).await?;
            Ok((Either::Right(stream), hop_routes().with_state(self.clone())))
        };
        timeout(HANDSHAKE_TIMEOUT, accept).await?
    }

    /// `/metrics`, which needs no credential.
    pub fn metrics_routes(self: &Arc<Self>) -> Router {
        let metrics = async |State(gateway): State<Arc<Self>>| {
            ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], gateway.metrics_text())
        };
        Router::new().route("/metrics", get(metrics)).with_state(self.clone())
    }
}
