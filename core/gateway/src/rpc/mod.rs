//! RPC between nodes: a request from one node to another's internal port. Metrics and spans call one a "hop".
//!
//! - A request is a whole operation, together with its caller. The receiver checks the caller's rights again, and runs
//!   the same code as for a request that it got directly.
//! - It goes over TLS, and both ends show a certificate that only the cluster key can issue. The sender checks the
//!   receiver's id before it sends anything, so a request for a dead node never reaches whoever has its address now.
//! - The receiver first catches up with the changes that the sender has seen.
//! - Closing the connection cancels the request.
//! - The path has a version. Within one version, fields are only added, and a node declines a request that it does not
//!   know.

mod incoming;
mod reply;
mod send;
mod wire;

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::{
    incoming::Incoming,
    reply::{FrameStream, Json, Reply},
    send::{Answered, Outgoing, Unanswered},
    wire::{Declined, Envelope, PATH, Refusal, STATELESS, WireError},
};
use crate::{
    access::Caller,
    base::{Lifecycle, Result},
    cluster::Cluster,
    telemetry::Metrics,
};

/// A request that is sent to every other node.
pub(crate) trait Broadcast: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The last segment of its path.
    const NAME: &str;
    /// The part that serves it.
    type Handler: Send + Sync + 'static;
    type Output: Serialize + DeserializeOwned + Send;

    fn run(&self, handler: &Self::Handler, caller: &Caller) -> impl Future<Output = Self::Output> + Send;
}

/// A request for one particular node, which serves it even while it drains.
pub(crate) trait NodeRequest: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The last segment of its path.
    const NAME: &str;
    /// The part that serves it.
    type Handler: Send + Sync + 'static;
    type Output: Reply;

    fn run(self, handler: Arc<Self::Handler>, caller: Caller) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// Sends requests to other nodes. The routes that receive them are in `node`.
pub(crate) struct Rpc {
    max_reply_bytes: usize,
    lifecycle: Arc<Lifecycle>,
    metrics: Arc<Metrics>,
    cluster: Arc<Cluster>,
}

impl Rpc {
    pub(crate) fn new(
        max_result_bytes: usize,
        lifecycle: Arc<Lifecycle>,
        metrics: Arc<Metrics>,
        cluster: Arc<Cluster>,
    ) -> Arc<Self> {
        // A reply can be longer than a server's result: a list also has the names and aliases of its items.
        let max_reply_bytes = 4 * max_result_bytes + (64 << 20);
        Arc::new(Self { max_reply_bytes, lifecycle, metrics, cluster })
    }
}
