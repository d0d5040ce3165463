//! What the node that runs a call tells the call's follower, which may be on another node.

use std::sync::Arc;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::DropGuard;
use toolway_mcp::RawJson;

use super::{Calls, Outcome, durable::CallState};
use crate::{
    access::Caller,
    base::{CallId, TenantId},
    cluster::{PolledRow, Signal, Watcher},
};

#[derive(Clone)]
pub(crate) enum Update {
    Progress(RawJson),
    Log(RawJson),
    /// The call's row may have changed, so the follower has to read it.
    CheckRow,
    Ended(Outcome),
}

/// Where a follower gets its updates.
pub(crate) enum Updates {
    Local(Subscription),
    /// From the worker that started the call. The stream ends early if the connection breaks.
    Remote {
        id: CallId,
        stream: BoxStream<'static, Update>,
    },
}

impl Updates {
    pub(super) fn id(&self) -> &CallId {
        match self {
            Self::Local(subscription) => &subscription.id,
            Self::Remote { id, .. } => id,
        }
    }

    /// The updates up to the call's end, for sending to another node.
    pub(super) fn into_stream(self) -> BoxStream<'static, Update> {
        let subscription = match self {
            Self::Local(subscription) => subscription,
            Self::Remote { stream, .. } => return stream,
        };
        stream::unfold(Some(subscription), async |subscription| {
            let mut subscription = subscription?;
            let update = subscription.next().await;
            match update {
                Update::Ended(_) => return Some((update, None)),
                Update::CheckRow => subscription.poll_row(),
                Update::Progress(_) | Update::Log(_) => {}
            }
            Some((update, Some(subscription)))
        })
        .boxed()
    }
}

/// The updates about one call that reach this node. Subscribe before starting the call, so that none is missed.
pub(crate) struct Subscription {
    calls: Arc<Calls>,
    tenant: TenantId,
    id: CallId,
    watcher: Watcher<CallId, Arc<Update>>,
    /// `None` until the call is known to have a row.
    row: Option<PolledRow<CallState>>,
    /// A poll that finds any other state leads to a [`Update::CheckRow`].
    pub(super) known_state: Option<CallState>,
    /// Whether the first update is a [`Update::CheckRow`].
    pub(super) checks_row_first: bool,
    /// For a call that began without a row: cancels it when its follower leaves.
    pub(super) cancel_on_drop: Option<DropGuard>,
}

impl Subscription {
    pub(super) fn new(calls: &Arc<Calls>, caller: &Caller, id: &CallId) -> Self {
        Self {
            calls: calls.clone(),
            tenant: caller.tenant.id.clone(),
            id: id.clone(),
            watcher: calls.signals.watch_within(id, caller.memory()),
            row: None,
            known_state: None,
            checks_row_first: false,
            cancel_on_drop: None,
        }
    }

    /// From now on, the node's poll includes the call's row.
    pub(super) fn poll_row(&mut self) {
        self.row.get_or_insert_with(|| self.calls.polls.watch(&self.tenant, &self.id));
    }

    pub(super) fn has_row(&self) -> bool {
        self.row.is_some()
    }

    pub(super) async fn next(&mut self) -> Update {
        if std::mem::take(&mut self.checks_row_first) {
            return Update::CheckRow;
        }
        tokio::select! {
            biased;
            signal = self.watcher.next() => match signal {
                Signal::Live(update) => Arc::unwrap_or_clone(update),
                Signal::Changed => Update::CheckRow,
            },
            () = polled_change(&mut self.row, &mut self.known_state) => Update::CheckRow,
        }
    }

    /// Waits until the row may have changed, and ignores the call's progress.
    pub(super) async fn until_changed(&mut self) {
        while matches!(self.next().await, Update::Progress(_) | Update::Log(_)) {}
    }

    /// Like [`Subscription::until_changed`], but only a poll ends the wait.
    pub(super) async fn until_polled_change(&mut self) {
        polled_change(&mut self.row, &mut self.known_state).await;
    }
}

async fn polled_change(row: &mut Option<PolledRow<CallState>>, known: &mut Option<CallState>) {
    let Some(row) = row else { return std::future::pending().await };
    loop {
        let polled = row.next().await;
        if polled.is_none() || polled != *known {
            *known = polled;
            return;
        }
    }
}

impl Calls {
    /// Tells the call's subscriptions on this node. Progress and log messages are dropped if there is no room for them.
    pub(super) fn publish(&self, id: &CallId, update: Update) {
        match &update {
            Update::Progress(params) | Update::Log(params) => {
                let bytes = params.as_bytes().len();
                self.signals.send_if_room(id, Arc::new(update), bytes);
            }
            Update::CheckRow | Update::Ended(_) => self.signals.send(id, Signal::Live(Arc::new(update))),
        }
    }
}
