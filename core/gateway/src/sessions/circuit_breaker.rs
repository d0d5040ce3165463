//! Stops sending to a failing server for a while, so that its callers neither wait for it nor keep it down.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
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
/// Beyond this many failing users, a session forgets them all.
const MAX_FAILING_USERS: usize = 1000;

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

/// The circuit breakers for the HTTP statuses that a server answers one session with.
#[derive(Default)]
pub(super) struct StatusBreakers {
    /// Opens when the server sends `Retry-After`. That is meant for the session's credential, and so for all its users.
    of_session: CircuitBreaker,
    /// Other failures count for each user apart, because one user's arguments can cause them.
    /// It has only the users whose last request has failed.
    by_user: Mutex<HashMap<String, CircuitBreaker>>,
    /// Whether `by_user` has any. While it has none, requests take no lock.
    has_any: AtomicBool,
}

impl StatusBreakers {
    pub(super) fn check(&self, user: &str) -> Result<()> {
        if self.has_any.load(Relaxed) {
            self.by_user.lock().get(user).map_or(Ok(()), CircuitBreaker::check)?;
        }
        self.of_session.check()
    }

    pub(super) fn reset(&self, user: &str) {
        self.of_session.reset();
        if self.has_any.load(Relaxed) {
            let mut by_user = self.by_user.lock();
            by_user.remove(user);
            self.has_any.store(!by_user.is_empty(), Relaxed);
        }
    }

    pub(super) fn reset_all(&self) {
        self.of_session.reset();
        self.by_user.lock().clear();
    }

    /// See [`CircuitBreaker::record_failure`].
    pub(super) fn record_failure(&self, user: &str, cause: &str, retry_after: Option<Duration>) -> bool {
        if retry_after.is_some() {
            return self.of_session.record_failure(cause, retry_after);
        }
        let mut by_user = self.by_user.lock();
        if by_user.len() >= MAX_FAILING_USERS && !by_user.contains_key(user) {
            by_user.clear();
        }
        self.has_any.store(true, Relaxed);
        by_user.entry(user.to_owned()).or_default().record_failure(cause, None)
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
