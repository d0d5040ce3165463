//! Stops sending to a failing server for a while, so that its callers neither wait for it nor keep it down.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;
use toolway_egress::Backoff;

use crate::base::{Code, Error, Result};

/// The number of consecutive failures that opens the breaker.
const THRESHOLD: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// The longest `Retry-After` that is obeyed in full.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CircuitBreaker {
    /// Consecutive failures. While it is zero, requests take no lock.
    failures: AtomicU32,
    /// `Some` while the breaker is open.
    pause: Mutex<Option<Pause>>,
}

struct Pause {
    until: Instant,
    length: Duration,
    cause: String,
}

impl CircuitBreaker {
    /// Fails during a pause. When a pause is over, one request is let through as a probe, and a longer pause begins
    /// for all others. The probe's success ends that pause.
    pub(super) fn check(&self) -> Result<()> {
        if self.failures.load(Relaxed) == 0 {
            return Ok(());
        }

        let mut pause = self.pause.lock();
        let Some(pause) = pause.as_mut() else { return Ok(()) };
        let now = Instant::now();
        if now < pause.until {
            let detail = format!("{}. That was an earlier request; this one was not sent, to spare it", pause.cause);
            return Err(Error::new(Code::UpstreamUnavailable, detail).with_retry_after(pause.until - now));
        }

        // The doubling starts from the last pause, whose length the server may have chosen.
        pause.length = Backoff::new(pause.length, MAX_PAUSE).delay(1).max(FIRST_PAUSE);
        pause.until = now + pause.length;
        Ok(())
    }

    /// Closes the breaker.
    pub(super) fn reset(&self) {
        if self.failures.load(Relaxed) > 0 {
            let mut pause = self.pause.lock();
            self.failures.store(0, Relaxed);
            *pause = None;
        }
    }

    /// Counts a failure, and returns whether it has opened the breaker. The server's `retry_after` opens it at once.
    ///
    /// Other callers are shown `cause`, so it must not quote a request or a response.
    pub(super) fn record_failure(&self, cause: &str, retry_after: Option<Duration>) -> bool {
        let mut pause = self.pause.lock();
        let was_closed = pause.is_none();
        let failures = self.failures.load(Relaxed).saturating_add(1);
        self.failures.store(failures, Relaxed);

        let length = match retry_after {
            Some(retry_after) => retry_after.min(MAX_RETRY_AFTER),
            None if was_closed && failures >= THRESHOLD => FIRST_PAUSE,
            None => return false,
        };
        *pause = Some(Pause { until: Instant::now() + length, length, cause: cause.to_owned() });
        was_closed
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_ten_seconds_with_one_request_between_them() {
        let breaker = CircuitBreaker::default();
        for _ in 0..5 {
            breaker.check().unwrap();
            breaker.record_failure("down", None);
        }
        for millis in [500, 1000, 2000, 4000, 8000, 10_000, 10_000] {
            advance(Duration::from_millis(millis - 1)).await;
            assert!(breaker.check().is_err());
            advance(Duration::from_millis(1)).await;
            assert!(breaker.check().is_ok() && breaker.check().is_err());
            breaker.record_failure("down", None);
        }
        breaker.reset();
        assert!(breaker.check().is_ok() && breaker.check().is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_failure_that_opens_it_says_so() {
        let breaker = CircuitBreaker::default();
        let opened = [(); 6].map(|()| breaker.record_failure("down", None));
        assert_eq!(opened, [false, false, false, false, true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_after_opens_it_at_once_for_at_most_a_minute() {
        let breaker = CircuitBreaker::default();
        breaker.record_failure("busy", Some(Duration::from_secs(3600)));
        assert_eq!(breaker.check().unwrap_err().retry_after_seconds, Some(60));
    }

    #[tokio::test(start_paused = true)]
    async fn a_success_starts_the_count_again() {
        let breaker = CircuitBreaker::default();
        for _ in 1..THRESHOLD {
            breaker.record_failure("down", None);
        }
        breaker.reset();
        breaker.record_failure("down", None);
        assert!(breaker.check().is_ok());
    }
}
