//! Keeps the last output of a child process, to explain why it failed.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{
        Arc,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

use parking_lot::Mutex;

const TAIL_BYTES: usize = 8 * 1024;
/// How many pieces of up to `TAIL_BYTES` may wait to be echoed.
const ECHO_CAPACITY: usize = 512;

/// The last 8 KiB that a child process wrote to stderr, or wrote to stdout without it being a message. Clones share one
/// buffer.
#[derive(Clone, Default)]
pub struct StderrTail {
    bytes: Arc<Mutex<VecDeque<u8>>>,
    echo: Option<SyncSender<Vec<u8>>>,
}

impl StderrTail {
    /// Creates a tail that also copies everything to this process's stderr, on a thread of its own. If nobody reads that
    /// stderr, up to 4 MiB wait, and further output is not copied.
    pub fn echoing() -> Self {
        let (echo, queued) = sync_channel::<Vec<u8>>(ECHO_CAPACITY);
        thread::spawn(move || queued.iter().try_for_each(|piece| io::stderr().write_all(&piece)));
        Self { echo: Some(echo), ..Self::default() }
    }

    /// The buffered output as text. It starts with `…` if earlier output was dropped.
    pub fn text(&self) -> String {
        let mut bytes = self.bytes.lock();
        let cut = if bytes.len() == TAIL_BYTES { "…" } else { "" };
        format!("{cut}{}", String::from_utf8_lossy(bytes.make_contiguous()))
    }

    pub(crate) fn clear(&self) {
        self.bytes.lock().clear();
    }

    /// Adds output. It never blocks.
    pub fn push(&self, written: &[u8]) {
        if let Some(echo) = &self.echo {
            let _ = written.chunks(TAIL_BYTES).try_for_each(|piece| echo.try_send(piece.to_vec()));
        }
        let mut bytes = self.bytes.lock();
        bytes.extend(&written[written.len().saturating_sub(TAIL_BYTES)..]);
        let excess = bytes.len().saturating_sub(TAIL_BYTES);
        bytes.drain(..excess);
    }
}
