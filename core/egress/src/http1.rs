//! An HTTP/1 connection without a background task. The task that waits for the response also drives the connection.
//!
//! So a request and its response never pass between tasks, or between threads.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::Full;
use hyper::client::conn::http1;
use tokio::task::unconstrained;

use crate::connect::Socket;

/// The size limit of hyper's buffer, which is also the limit of a response's head. A larger buffer would fall out of
/// the CPU's cache between two reads.
const MAX_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) struct Http1Connection {
    pub(crate) sender: http1::SendRequest<Full<Bytes>>,
    /// The future that reads and writes the socket. `None` once the connection has closed.
    driver: Option<http1::Connection<Socket, Full<Bytes>>>,
}

impl Http1Connection {
    pub(crate) async fn open(socket: Socket) -> hyper::Result<Self> {
        let (sender, driver) = http1::Builder::new().max_buf_size(MAX_BUFFER_BYTES).handshake(socket).await?;
        Ok(Self { sender, driver: Some(driver) })
    }

    /// Whether the connection can carry a request. It is polled first, since the peer may have closed it while it was
    /// idle.
    pub(crate) fn is_ready(&mut self) -> bool {
        // Without `unconstrained`, a task that has used up its cooperative budget in tokio would not see the close.
        let catch_up = unconstrained(async { self.drive(&mut Context::from_waker(Waker::noop())) });
        pin!(catch_up).now_or_never();
        self.sender.is_ready()
    }

    /// Drives the connection until `poll_wanted` is ready. That function polls the response's head or a frame of its
    /// body.
    pub(crate) fn poll_until<T>(
        &mut self,
        context: &mut Context<'_>,
        mut poll_wanted: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // hyper's driver and its response wake each other. With the task's real waker, each such wake-up would schedule
        // the task once more. So make all the progress possible with a no-op waker, and register the real one last.
        let noop_context = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(value) = poll_wanted(noop_context) {
            return Poll::Ready(value);
        }

        self.drive(noop_context);
        if let Poll::Ready(value) = poll_wanted(noop_context) {
            return Poll::Ready(value);
        }

        self.drive(context);
        poll_wanted(context)
    }

    /// Polls the driver once. Its error is ignored here, because hyper also reports it through the response or the
    /// body.
    fn drive(&mut self, context: &mut Context<'_>) {
        if self.driver.as_mut().is_some_and(|driver| driver.poll_unpin(context).is_ready()) {
            self.driver = None;
        }
    }
}
