//! Notices background loops that have stopped making progress, for the node's probes.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::base::{Code, Error, Result};

/// No step comes near this, because each of its waits has a deadline.
const UNREADY_AFTER: Duration = Duration::from_secs(60);
/// A restart loses the calls that wait to be logged, so it is the last resort.
const DEAD_AFTER: Duration = Duration::from_secs(180);

#[derive(Default)]
pub(super) struct Watchdog(Mutex<HashMap<&'static str, Progress>>);

/// What the node needs of a loop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Requirement {
    /// Its steps have to end. They may fail, as they do while one table is locked.
    StepsEnd,
    /// Its steps have to succeed, or the node is of no use to its cluster.
    StepsSucceed,
}

#[derive(Default)]
struct Progress {
    step_began_at: Option<Instant>,
    /// Since when the loop has been trying to meet its requirement. `None` once a step has met it.
    behind_since: Option<Instant>,
}

impl Watchdog {
    pub(super) fn step_began(&self, name: &'static str) {
        let mut loops = self.0.lock();
        let progress = loops.entry(name).or_default();
        progress.step_began_at = Some(Instant::now());
        progress.behind_since.get_or_insert_with(Instant::now);
    }

    pub(super) fn step_ended(&self, name: &'static str, requirement: Requirement, has_succeeded: bool) {
        let mut loops = self.0.lock();
        let progress = loops.entry(name).or_default();
        progress.step_began_at = None;
        if has_succeeded || requirement == Requirement::StepsEnd {
            progress.behind_since = None;
        }
    }

    pub(super) fn ensure_ready(&self) -> Result<()> {
        self.ensure_none(UNREADY_AFTER, |progress| progress.behind_since)
    }

    /// Fails only for what a restart can mend. An outage of the database is not such a thing.
    pub(super) fn ensure_alive(&self) -> Result<()> {
        self.ensure_none(DEAD_AFTER, |progress| progress.step_began_at)
    }

    fn ensure_none(&self, limit: Duration, since: fn(&Progress) -> Option<Instant>) -> Result<()> {
        let loops = self.0.lock();
        let Some((name, _)) = loops.iter().find(|(_, progress)| since(progress).is_some_and(|at| at.elapsed() > limit))
        else {
            return Ok(());
        };
        let detail = format!("this node's loop `{name}` has made no progress for {} s", limit.as_secs());
        Err(Error::new(Code::Unavailable, detail))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn probes(watchdog: &Watchdog) -> [bool; 2] {
        [watchdog.ensure_ready().is_ok(), watchdog.ensure_alive().is_ok()]
    }

    async fn after_failing_for_ten_minutes(requirement: Requirement) -> Watchdog {
        let watchdog = Watchdog::default();
        for _ in 0..600 {
            watchdog.step_began("work");
            advance(Duration::from_secs(1)).await;
            watchdog.step_ended("work", requirement, false);
        }
        watchdog
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_that_never_ends_fails_readiness_and_then_liveness() {
        let watchdog = Watchdog::default();
        watchdog.step_began("claims");
        advance(Duration::from_secs(61)).await;
        assert_eq!(probes(&watchdog), [false, true]);
        advance(Duration::from_secs(120)).await;
        assert_eq!(
            watchdog.ensure_alive().unwrap_err().detail,
            "this node's loop `claims` has made no progress for 180 s"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn steps_that_only_have_to_end_may_keep_failing() {
        assert_eq!(probes(&after_failing_for_ten_minutes(Requirement::StepsEnd).await), [true, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn steps_that_have_to_succeed_fail_readiness_until_one_does() {
        let watchdog = after_failing_for_ten_minutes(Requirement::StepsSucceed).await;
        assert_eq!(probes(&watchdog), [false, true]);
        watchdog.step_ended("work", Requirement::StepsSucceed, true);
        assert_eq!(probes(&watchdog), [true, true]);
    }
}
