//! Leaves a failing server alone for a while, so that its callers neither wait for it nor keep it down.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Code, Error, Result};

/// The failures in a row after which requests are held back.
const THRESHOLD: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed in full.
const MAX_ASKED_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Backoff {
    failures: AtomicU32,
    pause: Mutex<Option<Pause>>,
}

struct Pause {
    until: Instant,
    length: Duration,
    cause: String,
}

impl Backoff {
    /// When a pause is over, one request goes ahead. It begins a longer pause, which its success ends.
    pub(super) fn admit(&self) -> Result<()> {
        if self.failures.load(Relaxed) == 0 {
            return Ok(());
        }
        let (mut guard, now) = (self.pause.lock(), Instant::now());
        let Some(pause) = guard.as_mut() else { return Ok(()) };
        if now < pause.until {
            let detail = format!("{}. That was an earlier request; this one was not sent, to spare it", pause.cause);
            return Err(Error::new(Code::UpstreamUnavailable, detail).retry_after(pause.until - now));
        }
        pause.length = (2 * pause.length).clamp(FIRST_PAUSE, MAX_PAUSE);
        pause.until = now + pause.length;
        Ok(())
    }

    pub(super) fn reset(&self) {
        if self.failures.load(Relaxed) > 0 {
            let mut pause = self.pause.lock();
            self.failures.store(0, Relaxed);
            *pause = None;
        }
    }

    /// Other callers are told of `cause`, so it must quote nothing. `asked` is the server's own `Retry-After`.
    pub(super) fn note_failure(&self, cause: &str, asked: Option<Duration>) {
        let mut pause = self.pause.lock();
        let failures = self.failures.load(Relaxed).saturating_add(1);
        self.failures.store(failures, Relaxed);
        let first = (failures >= THRESHOLD && pause.is_none()).then_some(FIRST_PAUSE);
        if let Some(length) = asked.map(|asked| asked.min(MAX_ASKED_PAUSE)).or(first) {
            *pause = Some(Pause { until: Instant::now() + length, length, cause: cause.to_owned() });
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_ten_seconds_with_one_request_between_them() {
        let backoff = Backoff::default();
        for _ in 0..5 {
            backoff.admit().unwrap();
            backoff.note_failure("down", None);
        }
        for millis in [500, 1000, 2000, 4000, 8000, 10_000, 10_000] {
            advance(Duration::from_millis(millis - 1)).await;
            assert!(backoff.admit().is_err());
            advance(Duration::from_millis(1)).await;
            assert!(backoff.admit().is_ok() && backoff.admit().is_err());
            backoff.note_failure("down", None);
        }
        backoff.reset();
        assert!(backoff.admit().is_ok() && backoff.admit().is_ok());
    }
}
