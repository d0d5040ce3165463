//! The log: a JSON object on each line of stderr.

use std::{
    io::{self, BufWriter, Stderr, Write},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// A write for each line would be a good part of what a call costs.
static BUFFER: LazyLock<Mutex<BufWriter<Stderr>>> =
    LazyLock::new(|| Mutex::new(BufWriter::with_capacity(64 * 1024, io::stderr())));

fn buffer() -> MutexGuard<'static, BufWriter<Stderr>> {
    BUFFER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes what is left of the log when it is dropped.
pub(crate) struct Logging;

pub(crate) fn start(level: LevelFilter) -> Logging {
    // Libraries log URLs and statements below `warn`, and those can hold secrets.
    let targets = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("toolway", level);
    let lines = fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false).with_writer(|| Lines);
    tracing_subscriber::registry().with(targets).with(lines.log_internal_errors(false)).init();
    thread::spawn(|| {
        loop {
            thread::sleep(FLUSH_INTERVAL);
            let _ = Lines.flush();
        }
    });
    Logging
}

impl Drop for Logging {
    fn drop(&mut self) {
        let _ = Lines.flush();
    }
}

struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        buffer().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        buffer().flush()
    }
}
