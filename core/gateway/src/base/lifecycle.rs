//! The stages in which a node stops, and the tasks that it waits for.

use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Code, Result, Tasks};

/// How long to wait before trying the database again during an outage.
pub(crate) const OUTAGE_RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The three tokens are cancelled in the order in which they are listed.
#[derive(Default)]
pub(crate) struct Lifecycle {
    /// Work that outlives its request. A graceful stop waits for these tasks.
    pub(crate) tasks: Tasks,
    /// The node takes no new work, and finishes what it has.
    pub(crate) draining: CancellationToken,
    /// The grace period is over. Work that is left has to record how it ended, and return.
    pub(crate) halting: CancellationToken,
    /// The background loops end.
    pub(crate) stopped: CancellationToken,
}

impl Lifecycle {
    pub(crate) fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    pub(crate) fn is_halting(&self) -> bool {
        self.halting.is_cancelled()
    }

    /// Repeats an operation for as long as it fails with `unavailable`, or until the node halts.
    pub(crate) async fn retry_during_outage<T, F>(&self, operation: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            match operation().await {
                Err(error) if error.code == Code::Unavailable && !self.is_halting() => sleep(OUTAGE_RETRY_PAUSE).await,
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::base::Error;

    /// Fails with `code` twice and then succeeds. Returns whether it succeeded, and the number of attempts.
    async fn attempts(lifecycle: &Lifecycle, code: Code) -> (bool, u32) {
        let count = Cell::new(0);
        let operation = || async {
            count.set(count.get() + 1);
            if count.get() <= 2 { Err(Error::new(code, "")) } else { Ok(()) }
        };
        (lifecycle.retry_during_outage(operation).await.is_ok(), count.get())
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_waited_out() {
        assert_eq!(attempts(&Lifecycle::default(), Code::Unavailable).await, (true, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn another_error_is_not_retried() {
        assert_eq!(attempts(&Lifecycle::default(), Code::Conflict).await, (false, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_halting_node_gives_up() {
        let lifecycle = Lifecycle::default();
        lifecycle.halting.cancel();
        assert_eq!(attempts(&lifecycle, Code::Unavailable).await, (false, 1));
    }
}
