//! How long a transaction's statements may take.

use std::time::Duration;

/// Postgres ends a slow statement itself. If it has not said so this much later, the connection is silent.
const ANSWER_MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// The most that a statement may take, with its waits for locks.
    pub(super) statement: Duration,
    /// The most that a statement waits for one lock. Zero is no limit.
    pub(super) lock: Duration,
}

impl Timeouts {
    /// Short enough that all work goes on within 15 s of a connection falling silent.
    pub(super) const USUAL: Self = Self { statement: Duration::from_secs(8), lock: Duration::ZERO };
    /// For lists and housekeeping, which may read many rows.
    pub(super) const LONG: Self = Self { statement: Duration::from_secs(30), lock: Duration::ZERO };
    /// For a loop that works for all tenants, and so must not stand still at one tenant's lock.
    pub(super) const SKIPS_LOCKS: Self = Self { lock: Duration::from_millis(250), ..Self::USUAL };
    /// Short enough that a renewal can fail and be repeated within one lease of the default length.
    pub(super) const VITAL: Self = Self { statement: Duration::from_secs(2), ..Self::SKIPS_LOCKS };

    /// The deadline on our side.
    pub(super) fn deadline(self) -> Duration {
        self.statement + ANSWER_MARGIN
    }
}
