//! Shows at a terminal that a long wait is going on.

use std::{
    env,
    io::{self, IsTerminal},
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{escape, tell};

const DELAY: Duration = Duration::from_millis(400);
const FRAME: Duration = Duration::from_millis(100);
const FRAMES: [char; 4] = ['|', '/', '-', '\\'];
const CLEAR_LINE: &str = "\r\x1b[K";

static IS_DRAWN: AtomicBool = AtomicBool::new(false);

/// Makes room for other output.
pub(super) fn erase() {
    if IS_DRAWN.swap(false, Relaxed) {
        tell(CLEAR_LINE);
    }
}

pub(crate) struct Spinner {
    label: String,
    since: Instant,
    next_frame: Instant,
}

impl Spinner {
    pub(crate) fn new(label: &str) -> Self {
        let since = Instant::now();
        Self { label: escape::summary(label), since, next_frame: since + DELAY }
    }

    pub(crate) fn relabel(&mut self, label: &str) {
        self.label = escape::summary(label);
    }

    /// It turns only within this, so it never draws over a prompt.
    pub(crate) async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        if !io::stderr().is_terminal() || env::var_os("TERM").is_some_and(|kind| kind == "dumb") {
            return work.await;
        }
        let mut work = pin!(work);
        loop {
            match timeout_at(self.next_frame, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.draw(),
            }
        }
    }

    fn draw(&mut self) {
        let elapsed = self.since.elapsed();
        let frame = FRAMES[(elapsed.as_millis() / FRAME.as_millis()) as usize % FRAMES.len()];
        // Wrapping is off meanwhile, since only the last row of a wrapped line could be erased.
        tell(&format!("{CLEAR_LINE}\x1b[?7l{frame} {} ({} s)\x1b[?7h", self.label, elapsed.as_secs()));
        IS_DRAWN.store(true, Relaxed);
        self.next_frame = Instant::now() + FRAME;
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        erase();
    }
}
