//! Tells a sender that stops waiting which node, if any, has its request.

use std::sync::Arc;

use parking_lot::Mutex;
use toolway_egress::SentFlag;

use crate::base::NodeId;

/// The latest attempt to pass a request on to another node. Clones share the record.
#[derive(Clone, Default)]
pub(crate) struct RemoteAttempt(Arc<Mutex<Option<(NodeId, SentFlag)>>>);

impl RemoteAttempt {
    /// The node that the request has been written to, and that has not declined it.
    pub(crate) fn node(&self) -> Option<NodeId> {
        let (node, sent) = self.0.lock().clone()?;
        sent.is_set().then_some(node)
    }

    /// Returns the flag that the RPC has to set when it is written.
    pub(super) fn begin(&self, node: &NodeId) -> SentFlag {
        let sent = SentFlag::default();
        *self.0.lock() = Some((node.clone(), sent.clone()));
        sent
    }

    pub(super) fn mark_declined(&self) {
        *self.0.lock() = None;
    }
}
