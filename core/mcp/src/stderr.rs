//! Keeps the last output of a child process, to explain why it failed.

use std::{collections::VecDeque, io, sync::Arc};

use parking_lot::Mutex;

const TAIL_BYTES: usize = 8 * 1024;

/// The last 8 KiB that a child process wrote to stderr, or wrote to stdout without it being a message. Clones share one
/// buffer.
#[derive(Clone, Default)]
pub struct StderrTail {
    bytes: Arc<Mutex<VecDeque<u8>>>,
    echoes: bool,
}

impl StderrTail {
    /// Creates a tail that also copies everything to this process's stderr.
    pub fn echoing() -> Self {
        Self { echoes: true, ..Self::default() }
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

    pub(crate) fn push(&self, written: &[u8]) {
        if self.echoes {
            let _ = io::Write::write_all(&mut io::stderr(), written);
        }
        let mut bytes = self.bytes.lock();
        bytes.extend(&written[written.len().saturating_sub(TAIL_BYTES)..]);
        let excess = bytes.len().saturating_sub(TAIL_BYTES);
        bytes.drain(..excess);
    }
}
