//! What the node that runs a call tells the call's follower, which may be on another node.

use std::sync::Arc;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::DropGuard;
use toolway_mcp::RawJson;

use super::{Calls, Outcome};
use crate::{
    base::CallId,
    cluster::{Signal, Watcher},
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
                Update::CheckRow => subscription.has_row = true,
                Update::Progress(_) | Update::Log(_) => {}
            }
            Some((update, Some(subscription)))
        })
        .boxed()
    }
}

/// The updates about one call that reach this node. Subscribe before starting the call, so that none is missed.
pub(crate) struct Subscription {
    id: CallId,
    watcher: Watcher<CallId, Arc<Update>>,
    /// Whether the call is known to have a row. Only then is the row polled.
    pub(super) has_row: bool,
    /// Whether the first update is a [`Update::CheckRow`].
    pub(super) checks_row_first: bool,
    /// For a call that began without a row: cancels it when its follower leaves.
    pub(super) cancel_on_drop: Option<DropGuard>,
}

impl Subscription {
    pub(super) fn new(calls: &Calls, id: &CallId) -> Self {
        Self {
            id: id.clone(),
            watcher: calls.signals.watch(id),
            has_row: false,
            checks_row_first: false,
            cancel_on_drop: None,
        }
    }

    pub(super) async fn next(&mut self) -> Update {
        if std::mem::take(&mut self.checks_row_first) {
            return Update::CheckRow;
        }
        loop {
            match self.watcher.next().await {
                Signal::Live(update) => return Arc::unwrap_or_clone(update),
                Signal::Poll if !self.has_row => {}
                Signal::Changed | Signal::Poll => return Update::CheckRow,
            }
        }
    }
}

impl Calls {
    /// Tells the call's subscriptions on this node.
    pub(super) fn publish(&self, id: &CallId, update: Update) {
        self.signals.send(id, Signal::Live(Arc::new(update)));
    }
}
