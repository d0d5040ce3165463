//! Counts the failures of one tenant's requests to one server, on this node.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::Observed;
use crate::{
    base::{Name, TenantId},
    settings::{HealthError, HealthStatus, StoredServer},
    tenants::TenantSnapshot,
};

/// The number of failures in a row that makes a server `failing`.
const THRESHOLD: u32 = 5;
/// A failing server that nobody has tried for this long no longer counts in the metrics.
const LATELY: Duration = Duration::from_secs(600);

/// What kind of request has had an outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    ToolCall,
    /// Connecting, listing or reading.
    Other,
}

pub(crate) struct Tracker {
    pub(super) tenant: TenantId,
    pub(super) tenant_name: Name,
    pub(super) server: Name,
    pub(super) session_revision: i64,
    pub(super) is_shared: bool,
    /// Whether an answer would be no news. While it is set, an answered request takes no lock.
    is_known_to_work: AtomicBool,
    state: Mutex<State>,
    write_wanted: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// The stored status, as far as this node knows.
    stored: HealthStatus,
    /// The latest news, until it has been written.
    unwritten: Option<Observed>,
    failures_in_a_row: u32,
    /// Whether a tool call is among those failures. A server can list its tools and still fail every call, so then only
    /// an answered call ends the series.
    has_failed_calls: bool,
    last_failure: Option<Instant>,
}

impl State {
    fn expected(&self) -> HealthStatus {
        match self.unwritten {
            Some(Observed::Ok) => HealthStatus::Ok,
            Some(Observed::Failing(_)) => HealthStatus::Failing,
            None => self.stored,
        }
    }
}

impl Tracker {
    pub(super) fn new(tenant: &TenantSnapshot, server: &StoredServer, write_wanted: Arc<Notify>) -> Self {
        Self {
            tenant: tenant.id.clone(),
            tenant_name: tenant.name.clone(),
            server: server.name.clone(),
            session_revision: server.session_revision,
            is_shared: server.is_shared,
            is_known_to_work: AtomicBool::new(false),
            state: Mutex::default(),
            write_wanted,
        }
    }

    pub(crate) fn record_answer(&self, request: RequestKind) {
        if self.is_known_to_work.load(Relaxed) {
            return;
        }
        self.update(|state| {
            if state.has_failed_calls && request == RequestKind::Other {
                return;
            }
            state.failures_in_a_row = 0;
            state.has_failed_calls = false;
            if state.expected() != HealthStatus::Ok {
                state.unwritten = Some(Observed::Ok);
                self.write_wanted.notify_one();
            }
        });
    }

    pub(crate) fn record_failure(&self, request: RequestKind, error: HealthError) {
        self.update(|state| {
            state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
            state.has_failed_calls |= request == RequestKind::ToolCall;
            state.last_failure = Some(Instant::now());
            if state.failures_in_a_row >= THRESHOLD && state.expected() != HealthStatus::Failing {
                state.unwritten = Some(Observed::Failing(error));
                self.write_wanted.notify_one();
            }
        });
    }

    /// Lets any answer end the series of failures, because someone is checking the server.
    pub(crate) fn forget_failed_calls(&self) {
        self.update(|state| state.has_failed_calls = false);
    }

    pub(super) fn set_stored(&self, status: HealthStatus) {
        self.update(|state| {
            // Another node's answered request has ended the series here too.
            if status == HealthStatus::Ok && state.stored == HealthStatus::Failing {
                state.failures_in_a_row = 0;
            }
            state.stored = status;
        });
    }

    pub(super) fn unwritten(&self) -> Option<Observed> {
        self.state.lock().unwritten.clone()
    }

    pub(super) fn mark_written(&self, observed: &Observed) {
        self.update(|state| {
            state.stored = if *observed == Observed::Ok { HealthStatus::Ok } else { HealthStatus::Failing };
            state.unwritten.take_if(|unwritten| unwritten == observed);
        });
    }

    pub(super) fn has_been_failing_lately(&self) -> bool {
        let state = self.state.lock();
        state.expected() == HealthStatus::Failing && state.last_failure.is_some_and(|at| at.elapsed() < LATELY)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.is_known_to_work.store(state.expected() == HealthStatus::Ok && state.failures_in_a_row == 0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::Code,
        settings::{Server, Stored, Tenant},
    };

    fn working_server() -> Tracker {
        let tenant = TenantSnapshot::for_test(Tenant::default());
        let tracker = Tracker::new(&tenant, &Stored::for_test("crm", Server::default()), Arc::default());
        tracker.set_stored(HealthStatus::Ok);
        tracker
    }

    fn fail(tracker: &Tracker, request: RequestKind, times: u32) {
        for _ in 0..times {
            tracker.record_failure(request, HealthError { code: Code::Timeout, detail: "late".into() });
        }
    }

    #[test]
    fn an_answer_starts_the_count_again() {
        let tracker = working_server();
        fail(&tracker, RequestKind::Other, THRESHOLD - 1);
        tracker.record_answer(RequestKind::Other);
        fail(&tracker, RequestKind::Other, THRESHOLD - 1);
        assert_eq!(tracker.unwritten(), None);
        fail(&tracker, RequestKind::Other, 1);
        assert!(matches!(tracker.unwritten(), Some(Observed::Failing(_))));
    }

    #[test]
    fn a_list_between_failed_calls_does_not_hide_them() {
        let tracker = working_server();
        for _ in 0..THRESHOLD {
            tracker.record_answer(RequestKind::Other);
            fail(&tracker, RequestKind::ToolCall, 1);
        }
        assert!(tracker.has_been_failing_lately());
        tracker.record_answer(RequestKind::ToolCall);
        assert_eq!(tracker.unwritten(), Some(Observed::Ok));
    }

    #[test]
    fn an_answer_is_news_once_another_node_has_stored_a_failure() {
        let tracker = working_server();
        tracker.record_answer(RequestKind::ToolCall);
        assert_eq!(tracker.unwritten(), None);
        tracker.set_stored(HealthStatus::Failing);
        tracker.record_answer(RequestKind::ToolCall);
        assert_eq!(tracker.unwritten(), Some(Observed::Ok));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_server_that_nobody_uses_stops_counting() {
        let tracker = working_server();
        fail(&tracker, RequestKind::Other, THRESHOLD);
        tokio::time::advance(LATELY).await;
        assert!(!tracker.has_been_failing_lately());
    }
}
