//! Takes log lines to stderr on a thread of its own, so that nothing else ever waits for whoever reads them.

use std::{
    io::{self, Write},
    mem, thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tracing::Level;

/// Lines are collected for this long, because one system call for each would be a large part of the cost of a tool call.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BUFFERED_BYTES: usize = 2 << 20;
/// The end of the buffer is kept for warnings and errors.
const MAX_BUFFERED_INFO_BYTES: usize = MAX_BUFFERED_BYTES - (256 << 10);
/// With this much in the buffer, the writer does not wait for the interval to end.
const WRITE_EARLY_BYTES: usize = 64 << 10;
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(1);

static BUFFER: Mutex<Buffer> = Mutex::new(Buffer { lines: Vec::new(), dropped: 0, is_being_written: false });
static WRITE_WANTED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();

struct Buffer {
    lines: Vec<u8>,
    /// How many lines have been dropped since the log last said so.
    dropped: u64,
    /// Whether the writer is still busy with lines that it has taken.
    is_being_written: bool,
}

pub(super) fn start() {
    thread::spawn(|| {
        let mut lines = Vec::new();
        loop {
            let dropped = {
                let mut buffer = BUFFER.lock();
                buffer.is_being_written = false;
                WRITTEN.notify_all();
                if buffer.lines.len() < WRITE_EARLY_BYTES {
                    WRITE_WANTED.wait_for(&mut buffer, WRITE_INTERVAL);
                }
                buffer.is_being_written = true;
                mem::swap(&mut buffer.lines, &mut lines);
                mem::take(&mut buffer.dropped)
            };

            if dropped > 0 {
                tracing::warn!(dropped, "log lines were dropped, because stderr was not read fast enough");
            }
            if io::stderr().write_all(&lines).is_err() {
                toolway_gateway::count_dropped_log_lines(lines.split_inclusive(|byte| *byte == b'\n').count() as u64);
            }
            lines.clear();
        }
    });
}

/// Queues a line, or drops it if the buffer is full.
pub(super) fn push(line: &[u8], level: Level) {
    let limit = if level <= Level::WARN { MAX_BUFFERED_BYTES } else { MAX_BUFFERED_INFO_BYTES };
    let mut buffer = BUFFER.lock();
    if buffer.lines.len() + line.len() > limit {
        buffer.dropped += 1;
        toolway_gateway::count_dropped_log_lines(1);
        return;
    }
    buffer.lines.extend_from_slice(line);
    if buffer.lines.len() >= WRITE_EARLY_BYTES {
        WRITE_WANTED.notify_one();
    }
}

/// Waits briefly for the queued lines to be written.
pub(super) fn flush() {
    let is_pending = |buffer: &mut Buffer| {
        WRITE_WANTED.notify_one();
        buffer.is_being_written || !buffer.lines.is_empty()
    };
    WRITTEN.wait_while_for(&mut BUFFER.lock(), is_pending, LAST_WRITE_TIMEOUT);
}
