//! A connection on which a request's head, once it has begun, has to be whole soon. hyper's own limit also ends idle
//! connections, and so has to be long.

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

/// What a connection and its service tell each other.
#[derive(Default)]
pub(super) struct Phase {
    is_serving: AtomicBool,
    has_begun_head: AtomicBool,
}

impl Phase {
    /// Does the work for a request whose head has come.
    pub(super) fn serve<F: Future>(self: &Arc<Self>, work: F) -> impl Future<Output = F::Output> + use<F> {
        self.is_serving.store(true, Relaxed);
        self.has_begun_head.store(false, Relaxed);
        let phase = self.clone();
        futures_util::FutureExt::inspect(work, move |_| phase.is_serving.store(false, Relaxed))
    }
}

pub(super) struct Paced<S> {
    stream: S,
    pub(super) phase: Arc<Phase>,
    /// Most heads come in one piece, and never need it.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S> Paced<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, phase: Arc::default(), deadline: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { stream, phase, deadline } = &mut *self;
        if !phase.has_begun_head.load(Relaxed) {
            *deadline = None;
        } else if deadline.get_or_insert_with(|| Box::pin(sleep(HEAD_TIMEOUT))).as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let read = Pin::new(stream).poll_read(context, buffer);
        if read.is_ready() && !phase.is_serving.load(Relaxed) {
            phase.has_begun_head.store(true, Relaxed);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Paced<S> {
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
