//! The calls that wait to be written. Each tenant has a lane, and the lanes take turns, so one tenant's backlog or lock
//! delays nobody else's calls.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use ahash::HashMap;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::batch::{Batch, GroupSize};
use crate::base::TenantId;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Queue {
    /// The tenants that have calls waiting. An empty lane stays until its next turn.
    lanes: HashMap<TenantId, Lane>,
    /// The same tenants, the one whose turn is next first.
    turns: VecDeque<TenantId>,
}

#[derive(Default)]
struct Lane {
    /// The oldest first. A batch stays here until it has been written.
    closed: VecDeque<Arc<Batch>>,
    open: Option<Batch>,
    /// Set while the oldest batch cannot be written for a reason that may be this tenant's alone.
    retry_at: Option<Instant>,
}

impl Lane {
    fn oldest(&mut self) -> Option<Arc<Batch>> {
        if self.closed.is_empty() {
            self.closed.extend(self.open.take().map(Batch::close));
        }
        self.closed.front().cloned()
    }

    fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.closed.iter().map(Arc::as_ref).chain(&self.open)
    }
}

impl Queue {
    pub(super) fn call_count(&self) -> usize {
        self.lanes.values().flat_map(Lane::batches).map(Batch::len).sum()
    }

    /// The batch that takes a tenant's next call.
    pub(super) fn open_batch(&mut self, tenant: &TenantId) -> &mut Batch {
        let lane = self.lanes.entry(tenant.clone()).or_insert_with(|| {
            self.turns.push_back(tenant.clone());
            Lane::default()
        });
        lane.closed.extend(lane.open.take_if(|batch| batch.is_full()).map(Batch::close));
        lane.open.get_or_insert_with(|| Batch::new(tenant.clone()))
    }

    /// The batches for the next statement: the oldest of each tenant in turn, until they fill it.
    /// A batch that is being retried goes alone, so that it cannot make others fail.
    pub(super) fn next_group(&mut self) -> Vec<Arc<Batch>> {
        let mut group = Vec::new();
        let mut size = GroupSize::default();
        for _ in 0..self.turns.len() {
            let Some(lane) = self.turns.front().and_then(|tenant| self.lanes.get_mut(tenant)) else { break };
            if lane.batches().next().is_none() {
                self.turns.pop_front().and_then(|tenant| self.lanes.remove(&tenant));
                continue;
            }
            let retry_at = lane.retry_at;
            let is_due = retry_at.is_none_or(|time| time <= Instant::now());
            if is_due && retry_at.is_some() && !group.is_empty() {
                break;
            }

            self.turns.rotate_left(1);
            if is_due && let Some(batch) = lane.oldest() {
                size.add(&batch);
                group.push(batch);
                if retry_at.is_some() || size.is_full() {
                    break;
                }
            }
        }
        group
    }

    /// Removes batches of the last group that have been written, or that never will be.
    pub(super) fn remove<'a>(&mut self, batches: impl IntoIterator<Item = &'a Arc<Batch>>) {
        for batch in batches {
            batch.written.cancel();
            let Some(lane) = self.lanes.get_mut(&batch.tenant) else { continue };
            lane.closed.pop_front();
            lane.retry_at = None;
        }
    }

    /// Keeps batches of the last group for another attempt, after a pause.
    pub(super) fn retry_later<'a>(&mut self, batches: impl IntoIterator<Item = &'a Arc<Batch>>) {
        for batch in batches {
            if let Some(lane) = self.lanes.get_mut(&batch.tenant) {
                lane.retry_at = Some(Instant::now() + RETRY_PAUSE);
            }
        }
    }

    /// Tokens that fire when all that is queued now has been written, for one tenant or for all.
    pub(super) fn written_tokens(&self, tenant: Option<&TenantId>) -> Vec<CancellationToken> {
        let last_token = |lane: &Lane| Some(lane.batches().last()?.written.clone());
        match tenant {
            Some(tenant) => self.lanes.get(tenant).and_then(last_token).into_iter().collect(),
            None => self.lanes.values().filter_map(last_token).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use toolway_egress::Budget;

    use super::*;
    use crate::{
        access::Caller,
        base::CallId,
        calls::{CallStatus, log::batch::MAX_ROWS, record::CallRecord},
        settings::Tenant,
        tenants::TenantSnapshot,
    };

    fn queue_of(calls: &[(&str, usize)]) -> Queue {
        let caller = Caller::for_test(TenantSnapshot::for_test(Tenant::default()));
        let record = CallRecord::new(CallId::generate(), &caller, "crm", "find");
        let share = Budget::new(0).share("");
        let mut queue = Queue::default();
        for &(tenant, count) in calls {
            for _ in 0..count {
                queue.open_batch(&tenant.into()).push(&record, &share, CallStatus::Succeeded, &[], None, false);
            }
        }
        queue
    }

    /// Takes the next group as if it had been written, and returns its tenants.
    fn write_next(queue: &mut Queue) -> Vec<String> {
        let group = queue.next_group();
        queue.remove(&group);
        group.iter().map(|batch| batch.tenant.to_string()).collect()
    }

    #[test]
    fn a_quiet_tenant_does_not_wait_for_a_backlog() {
        let mut queue = queue_of(&[("busy", 3 * MAX_ROWS), ("quiet", 1)]);
        assert_eq!(write_next(&mut queue), ["busy"]);
        assert_eq!(write_next(&mut queue), ["quiet", "busy"]);
        assert_eq!(queue.call_count(), MAX_ROWS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_that_has_failed_is_retried_alone_after_a_pause() {
        let mut queue = queue_of(&[("locked", 1), ("other", 1)]);
        let group = queue.next_group();
        queue.retry_later(&group);
        assert!(queue.next_group().is_empty());

        tokio::time::advance(RETRY_PAUSE).await;
        assert_eq!([write_next(&mut queue), write_next(&mut queue)], [["locked"], ["other"]]);
        assert_eq!(queue.call_count(), 0);
    }

    #[test]
    fn a_flush_waits_only_for_its_own_tenant() {
        let mut queue = queue_of(&[("quiet", 1), ("busy", 2 * MAX_ROWS)]);
        let tokens = ["quiet", "busy"].map(|tenant| queue.written_tokens(Some(&tenant.into())).remove(0));
        write_next(&mut queue);
        assert_eq!(tokens.map(|token| token.is_cancelled()), [true, false]);
    }
}
