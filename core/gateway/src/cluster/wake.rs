//! Wake-ups, which tell all nodes to look at something now instead of at their next poll.

use serde::{Deserialize, Serialize};

use super::{Cluster, ClusterEvent};
use crate::base::{CallId, LeaseToken, RunId};

/// A wake-up may be lost, so it never carries anything that polling would not find.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wake {
    /// A call or run is waiting for a worker.
    Work,
    /// The table `changes` has new rows.
    Changes,
    /// A node has joined, has begun to drain, or has left.
    Roster,
    /// The work that is held under this lease has to be cancelled.
    Cancel(LeaseToken),
    /// This call's row has changed.
    Call(CallId),
    /// One of this run's calls has changed.
    Run(RunId),
    /// This run's worker has released its lease.
    Released(RunId),
    /// A reader of this run asks for the text of the turn in progress, which follows the stored event `after`. It has
    /// only the first `length` bytes.
    Draft { run: RunId, after: i64, length: usize },
}

impl Cluster {
    /// Wakes every node, this one included.
    pub(crate) fn wake(&self, wake: Wake) {
        self.bus.announce(&wake);
        self.handle_wake(wake);
    }

    pub(super) fn handle_wake(&self, wake: Wake) {
        match wake {
            Wake::Changes => self.changes.poll_wanted.notify_one(),
            Wake::Roster => self.roster.heartbeat_wanted.notify_one(),
            Wake::Cancel(token) => self.leases.cancel(&token),
            other => self.events.publish(ClusterEvent::Wake(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::TenantId;

    #[tokio::test]
    async fn a_cancellation_reaches_only_the_lease_that_it_names() {
        let cluster = Cluster::for_test();
        let leases = [(); 2].map(|()| cluster.leases.draft(&TenantId::generate(), ""));
        leases.iter().for_each(|lease| lease.start_renewing());

        cluster.wake(Wake::Cancel(leases[0].token.clone()));
        assert_eq!(leases.map(|lease| lease.cancel_requested().is_cancelled()), [true, false]);
    }
}
