//! Back-off: how long to wait before each retry.

use std::time::Duration;

/// A schedule of growing delays between retries. It has no state: the caller counts the attempts and decides when to
/// give up.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    schedule: Schedule,
    /// The largest fraction of a delay that is added to it at random.
    jitter: f64,
}

#[derive(Debug, Clone, Copy)]
enum Schedule {
    Doubling { first: Duration, max: Duration },
    Seconds(&'static [u64]),
}

impl Backoff {
    /// Delays that start at `first` and double until they reach `max`.
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { schedule: Schedule::Doubling { first, max }, jitter: 0.0 }
    }

    /// Delays that are listed one by one, in seconds. The last one repeats.
    ///
    /// # Panics
    ///
    /// If the list is empty.
    pub const fn from_secs(delays: &'static [u64]) -> Self {
        assert!(!delays.is_empty(), "a back-off needs at least one delay");
        Self { schedule: Schedule::Seconds(delays), jitter: 0.0 }
    }

    /// Lengthens each delay by a random amount of up to `fraction` of it, so that callers that failed together do not
    /// retry together. The jitter is added after the cap.
    ///
    /// # Panics
    ///
    /// If `fraction` is not between 0 and 1.
    #[must_use]
    pub const fn with_jitter(self, fraction: f64) -> Self {
        assert!(0.0 <= fraction && fraction <= 1.0, "jitter is a fraction between 0 and 1");
        Self { jitter: fraction, ..self }
    }

    /// How long to wait after the attempt with this number has failed. Attempts count from 0, so `delay(0)` is the
    /// first delay.
    pub fn delay(&self, attempt: u32) -> Duration {
        let delay = match self.schedule {
            Schedule::Doubling { first, max } => first.saturating_mul(2u32.saturating_pow(attempt)).min(max),
            Schedule::Seconds(delays) => Duration::from_secs(delays[(attempt as usize).min(delays.len() - 1)]),
        };
        delay.saturating_add(delay.mul_f64(self.jitter * rand::random::<f64>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOUBLING: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

    #[test]
    fn delays_double_up_to_the_cap() {
        let delays = [0, 1, 2, 3, 4, 5].map(|attempt| DOUBLING.delay(attempt).as_millis());
        assert_eq!(delays, [100, 200, 400, 800, 1000, 1000]);
    }

    #[test]
    fn a_large_attempt_number_does_not_overflow() {
        for attempt in [31, 32, 64, u32::MAX] {
            assert_eq!(DOUBLING.delay(attempt), Duration::from_secs(1));
        }
    }

    #[test]
    fn the_last_listed_delay_repeats() {
        let backoff = Backoff::from_secs(&[2, 10, 60]);
        let delays = [0, 1, 2, 3, u32::MAX].map(|attempt| backoff.delay(attempt).as_secs());
        assert_eq!(delays, [2, 10, 60, 60, 60]);
    }

    #[test]
    fn jitter_spreads_delays_over_its_range() {
        let backoff = DOUBLING.with_jitter(0.5);
        let delays: Vec<_> = (0..1000).map(|_| backoff.delay(9).as_millis()).collect();
        let shortest = delays.iter().min().unwrap();
        let longest = delays.iter().max().unwrap();

        assert!((1000..1100).contains(shortest), "{shortest}");
        assert!((1400..=1500).contains(longest), "{longest}");
    }
}
