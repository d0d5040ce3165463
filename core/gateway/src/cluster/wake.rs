//! What a node tells all nodes, so that they need not wait for their next poll.

use serde::{Deserialize, Serialize};

use super::Signal;
use crate::Gateway;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wake {
    /// A call or run waits for a worker.
    Work,
    /// There are new rows in `changes`.
    Changes,
    /// A node has come, is draining or has gone.
    Roster,
    /// The work under the lease with this token is to be cancelled.
    Cancel(String),
    /// This call's row has changed.
    Call(String),
    /// One of this run's calls has changed.
    Run(String),
    /// This run's worker has let go of it.
    Released(String),
    /// A reader has only so much of the turn after a run's stored event.
    Draft { run: String, after: i64, length: usize },
}

impl Gateway {
    /// Tells every node, this one too.
    pub(crate) fn wake(&self, wake: Wake) {
        self.bus.announce(&wake);
        self.hear(wake);
    }

    pub(super) fn hear(&self, wake: Wake) {
        match wake {
            Wake::Work => self.work_waiting.notify_one(),
            Wake::Changes => self.changes.prompt.notify_one(),
            Wake::Roster => self.roster.prompt.notify_one(),
            Wake::Cancel(token) => self.leases.cancel(&token),
            Wake::Call(id) => self.calls.report_changed(&id),
            Wake::Run(id) => self.runs.wakes.send(&id, Signal::Changed),
            Wake::Released(id) => self.runs.report_released(&id),
            Wake::Draft { run, after, length } => self.runs.offer_draft(&run, after, length),
        }
    }
}
