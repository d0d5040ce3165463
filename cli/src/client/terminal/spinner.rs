//! A spinner that is shown on stderr during a long wait.

use std::{
    env,
    io::{self, IsTerminal},
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};

use super::{escape, write_stderr};

const INITIAL_DELAY: Duration = Duration::from_millis(400);
const FRAME_INTERVAL: Duration = Duration::from_millis(100);
const FRAMES: [char; 4] = ['|', '/', '-', '\\'];
const CLEAR_LINE: &str = "\r\x1b[K";

static IS_DRAWN: AtomicBool = AtomicBool::new(false);

/// Erases the spinner, if one is drawn, so that other output can be written.
pub(super) fn erase() {
    if IS_DRAWN.swap(false, Relaxed) {
        write_stderr(CLEAR_LINE);
    }
}

pub(crate) struct Spinner {
    label: String,
    started: Instant,
    next_frame: Instant,
}

impl Spinner {
    pub(crate) fn new(label: &str) -> Self {
        let started = Instant::now();
        Self { label: escape::summary(label), started, next_frame: started + INITIAL_DELAY }
    }

    pub(crate) fn set_label(&mut self, label: &str) {
        self.label = escape::summary(label);
    }

    /// Runs `work` and animates the spinner meanwhile. It is drawn at no other time, so it never overwrites a prompt.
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
        let elapsed = self.started.elapsed();
        let frame = FRAMES[(elapsed.as_millis() / FRAME_INTERVAL.as_millis()) as usize % FRAMES.len()];
        // Line wrapping is turned off while drawing, because only the last row of a wrapped line could be erased.
        write_stderr(&format!("{CLEAR_LINE}\x1b[?7l{frame} {} ({} s)\x1b[?7h", self.label, elapsed.as_secs()));
        IS_DRAWN.store(true, Relaxed);
        self.next_frame = Instant::now() + FRAME_INTERVAL;
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        erase();
    }
}
