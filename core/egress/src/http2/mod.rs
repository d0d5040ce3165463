//! An HTTP/2 connection that counts its streams.
//!
//! A request needs a [`StreamSlot`], and a connection gives out no more of those than the server allows streams. So a
//! request does not queue behind streams that may never end.

mod driver;
mod stream;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, mpsc},
    time::Instant,
};
use url::Url;

use self::driver::{Driver, NewStream};
pub(crate) use self::stream::{Http2Body, StreamSlot};
use crate::Error;

/// The most streams on one connection, even if the server allows more.
pub(crate) const MAX_STREAMS: usize = 100;

/// A handle to a connection. The connection closes when its last handle and its last slot have been dropped.
#[derive(Clone)]
pub(crate) struct Http2Connection {
    new_streams: mpsc::Sender<NewStream>,
    capacity: Arc<Capacity>,
}

/// How many streams a connection may carry, and how many it does.
struct Capacity {
    /// What the server allows, up to [`MAX_STREAMS`]. Zero after a `GOAWAY`, and once the connection has closed.
    limit: AtomicUsize,
    /// The number of [`StreamSlot`]s.
    in_use: AtomicUsize,
    /// Whether the answer to a ping is overdue.
    is_silent: AtomicBool,
    last_used: Mutex<Instant>,
    /// Wakes the requests that wait for a slot.
    has_room: Arc<Notify>,
}

impl Http2Connection {
    /// Starts HTTP/2 on a socket to `url`, and waits until the server allows a stream. Returns the first slot too.
    pub(crate) async fn open(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        url: &Url,
        has_room: Arc<Notify>,
    ) -> Result<(Self, StreamSlot), Error> {
        let capacity = Arc::new(Capacity {
            limit: AtomicUsize::new(0),
            in_use: AtomicUsize::new(1),
            is_silent: AtomicBool::new(false),
            last_used: Mutex::new(Instant::now()),
            has_room,
        });
        let driver = Driver::handshake(socket, url, capacity.clone()).await?;

        let (new_streams, queued) = mpsc::channel(MAX_STREAMS);
        tokio::spawn(driver.run(queued));
        let connection = Self { new_streams, capacity };
        Ok((connection.clone(), StreamSlot(connection)))
    }

    /// How many streams the connection may carry now.
    pub(crate) fn limit(&self) -> usize {
        if self.capacity.is_silent.load(SeqCst) || self.is_closed() { 0 } else { self.capacity.limit.load(SeqCst) }
    }

    /// Takes a slot, unless the connection is full.
    pub(crate) fn take_slot(&self) -> Option<StreamSlot> {
        let limit = self.limit();
        self.capacity.in_use.fetch_update(SeqCst, SeqCst, |in_use| (in_use < limit).then_some(in_use + 1)).ok()?;
        Some(StreamSlot(self.clone()))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.new_streams.is_closed()
    }

    /// Whether the connection has had no stream for this long.
    pub(crate) fn has_been_idle_for(&self, time: Duration) -> bool {
        self.capacity.in_use.load(SeqCst) == 0 && self.capacity.last_used.lock().elapsed() >= time
    }
}

#[cfg(test)]
mod tests;
