//! Spaces out the batches of a long deletion that nobody waits for, so that Postgres has its time for calls.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// A batch and its pause together last this many times as long as the batch, if there is one worker.
const SLOWDOWN: u32 = 20;
/// A batch that took longer has probably waited for a lock, and does not earn a longer pause.
const LONGEST_COUNTED_BATCH: Duration = Duration::from_millis(100);
/// A deletion that lasts this long may not be keeping up with new rows. Its pauses then shrink to the length of a batch.
const HURRY_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Pace {
    workers: u32,
    began: Instant,
    batch_began: Instant,
}

impl Pace {
    /// Every worker does the same deletions, so each pauses longer the more of them there are.
    pub(crate) fn shared_by(workers: usize) -> Self {
        let now = Instant::now();
        Self { workers: workers.clamp(1, 100) as u32, began: now, batch_began: now }
    }

    /// Pauses in proportion to the work since the last pause. Call it outside any transaction.
    pub(crate) async fn pause(&mut self) {
        let worked = self.batch_began.elapsed().min(LONGEST_COUNTED_BATCH);
        let slowdown = if self.began.elapsed() < HURRY_AFTER { SLOWDOWN * self.workers } else { 2 };
        sleep(worked * (slowdown - 1)).await;
        self.batch_began = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of the pause after a batch of this length.
    async fn pause_after(pace: &mut Pace, batch: Duration) -> u128 {
        sleep(batch).await;
        let began = Instant::now();
        pace.pause().await;
        began.elapsed().as_millis()
    }

    const BATCH: Duration = Duration::from_millis(10);

    #[tokio::test(start_paused = true)]
    async fn each_batch_takes_a_twentieth_of_the_time() {
        let pace = &mut Pace::shared_by(1);
        assert_eq!([pause_after(pace, BATCH).await, pause_after(pace, 2 * BATCH).await], [190, 380]);
    }

    #[tokio::test(start_paused = true)]
    async fn more_workers_do_not_delete_faster() {
        assert_eq!(pause_after(&mut Pace::shared_by(4), BATCH).await, 790);
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_for_a_lock_does_not_lengthen_the_pause() {
        assert_eq!(pause_after(&mut Pace::shared_by(1), Duration::from_secs(60)).await, 1900);
    }

    #[tokio::test(start_paused = true)]
    async fn a_deletion_that_falls_behind_speeds_up() {
        let pace = &mut Pace::shared_by(4);
        pause_after(pace, HURRY_AFTER).await;
        assert_eq!(pause_after(pace, BATCH).await, 10);
    }
}
