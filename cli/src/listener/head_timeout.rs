//! Limits the time from the first byte of a request's head to its last, to drop clients that send headers slowly.
//!
//! hyper's own header timeout also runs while a connection is idle, so it has to be long.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// How far the current request has come. The stream and the service that handles its requests share this state.
#[derive(Default)]
pub(super) struct RequestProgress {
    is_serving: AtomicBool,
    is_reading_head: AtomicBool,
}

impl RequestProgress {
    /// Wraps the handler of a request whose head has arrived. The timeout is off until the handler finishes.
    pub(super) fn track<F: Future>(self: &Arc<Self>, handler: F) -> impl Future<Output = F::Output> + use<F> {
        self.is_serving.store(true, Relaxed);
        self.is_reading_head.store(false, Relaxed);
        let progress = self.clone();
        futures_util::FutureExt::inspect(handler, move |_| progress.is_serving.store(false, Relaxed))
    }
}

/// A stream whose reads fail if a request's head takes longer than `HEAD_TIMEOUT`.
pub(super) struct HeadTimeout<S> {
    stream: S,
    pub(super) progress: Arc<RequestProgress>,
    /// The timer is created only when a head needs a second read. Most heads arrive in one piece.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S> HeadTimeout<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, progress: Arc::default(), deadline: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HeadTimeout<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { stream, progress, deadline } = &mut *self;
        if !progress.is_reading_head.load(Relaxed) {
            *deadline = None;
        } else if deadline.get_or_insert_with(|| Box::pin(sleep(HEAD_TIMEOUT))).as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }

        let read = Pin::new(stream).poll_read(context, buffer);
        if read.is_ready() && !progress.is_serving.load(Relaxed) {
            progress.is_reading_head.store(true, Relaxed);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HeadTimeout<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
