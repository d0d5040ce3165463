//! Thins out a log line that clients or an outage can cause any number of times.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LINES_PER_SECOND: u32 = 20;

/// Lets the first 20 lines of each second through, and counts the rest.
#[derive(Default)]
pub struct LogSampler(Mutex<Window>);

#[derive(Default)]
struct Window {
    began_at: Option<Instant>,
    lines: u32,
    skipped: u64,
}

/// The permission to write one line.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// How many lines were left out just before it, if any were.
    pub skipped: Option<u64>,
}

impl LogSampler {
    /// A sampler that has seen no line yet.
    pub const fn new() -> Self {
        Self(Mutex::new(Window { began_at: None, lines: 0, skipped: 0 }))
    }

    /// Returns `None` if the line is to be left out.
    pub fn sample(&self) -> Option<Sample> {
        self.sample_at(Instant::now())
    }

    fn sample_at(&self, now: Instant) -> Option<Sample> {
        let mut window = self.0.lock();
        if window.began_at.is_none_or(|began_at| now - began_at >= Duration::from_secs(1)) {
            window.began_at = Some(now);
            window.lines = 0;
        }
        if window.lines == LINES_PER_SECOND {
            window.skipped += 1;
            return None;
        }
        window.lines += 1;
        let skipped = std::mem::take(&mut window.skipped);
        Some(Sample { skipped: (skipped > 0).then_some(skipped) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_counts_those_that_were_left_out() {
        let sampler = LogSampler::new();
        let now = Instant::now();
        assert_eq!((0..100).filter_map(|_| sampler.sample_at(now)).count(), 20);
        assert_eq!(sampler.sample_at(now + Duration::from_secs(1)), Some(Sample { skipped: Some(80) }));
    }
}
