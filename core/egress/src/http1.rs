//! An HTTP/1 connection that has no task of its own: whoever waits for it drives it.
//!
//! A request and its reply then never pass between tasks, and so never between threads.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::Full;
use hyper::client::conn::http1;
use tokio::task::unconstrained;

use crate::dial::Socket;

/// It bounds a response's head too. A larger buffer would leave the processor's cache between two reads.
const MAX_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) struct Http1 {
    pub(crate) sender: http1::SendRequest<Full<Bytes>>,
    /// `None` once it has ended.
    connection: Option<http1::Connection<Socket, Full<Bytes>>>,
}

impl Http1 {
    pub(crate) async fn open(socket: Socket) -> hyper::Result<Self> {
        let (sender, connection) = http1::Builder::new().max_buf_size(MAX_BUFFER_BYTES).handshake(socket).await?;
        Ok(Self { sender, connection: Some(connection) })
    }

    /// Takes in what has happened since it was last driven, and says whether it can carry a request.
    pub(crate) fn is_ready(&mut self) -> bool {
        // A task that has used up its turn would otherwise not see that the peer has closed.
        let catch_up = unconstrained(async { self.advance(&mut Context::from_waker(Waker::noop())) });
        pin!(catch_up).now_or_never();
        self.sender.is_ready()
    }

    /// Drives the connection until `wanted`, which is its response or a part of that, is ready.
    pub(crate) fn poll_until<T>(
        &mut self,
        context: &mut Context<'_>,
        mut wanted: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // hyper's two halves wake each other. With the task's own waker, each such call would schedule it once more.
        let unheard = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(value) = wanted(unheard) {
            return Poll::Ready(value);
        }
        self.advance(unheard);
        if let Poll::Ready(value) = wanted(unheard) {
            return Poll::Ready(value);
        }
        self.advance(context);
        wanted(context)
    }

    /// A failure reaches the request under way, as its response or its body's.
    fn advance(&mut self, context: &mut Context<'_>) {
        if self.connection.as_mut().is_some_and(|connection| connection.poll_unpin(context).is_ready()) {
            self.connection = None;
        }
    }
}
