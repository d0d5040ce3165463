//! A reply that is being received.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::CONTENT_LENGTH;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use toolway_egress::{MAX_UNCOUNTED_BYTES, Reservation};

use crate::access::Caller;

/// How long to go on reading from a node that has left the roster. A stopping node leaves just before its last replies.
const LAST_REPLIES: Duration = Duration::from_secs(1);

/// A reply whose head has arrived. Its body is read only while the other node is alive and this one is not halting.
pub(crate) struct Incoming {
    pub(super) response: toolway_egress::Response,
    pub(super) max_bytes: usize,
    pub(super) abort: Abort,
    pub(super) sent_at: Instant,
}

impl Incoming {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.response.header(name)
    }

    /// When the request was sent.
    pub(crate) fn sent_at(&self) -> Instant {
        self.sent_at
    }

    /// Waits until the caller has room for a long body. The other node has done the work, so it is not refused.
    pub(super) async fn wait_for_memory(&self, caller: &Caller) -> Option<Reservation> {
        let length: usize = self.header(CONTENT_LENGTH.as_str())?.parse().ok()?;
        if length <= MAX_UNCOUNTED_BYTES {
            return None;
        }
        let memory = caller.memory();
        let bytes = memory.budget().limit().min(length);
        Box::pin(self.abort.run(memory.take(bytes))).await
    }

    /// The whole body, or `None` if it breaks off or is too long.
    pub(crate) async fn bytes(self) -> Option<Bytes> {
        self.abort.run(self.response.bytes(self.max_bytes)).await?.ok()
    }

    /// The body as server-sent events.
    pub(super) fn events(self) -> impl Stream<Item = toolway_egress::Event> + Send {
        let next = async |mut events: toolway_egress::Events| {
            let Ok(Some(event)) = events.next().await else { return None };
            Some((event, events))
        };
        stream::unfold(self.response.events(self.max_bytes), next).take_until(self.abort.triggered())
    }
}

/// When to stop waiting for another node: as soon as this node halts, or shortly after the other has left the roster.
#[derive(Clone)]
pub(super) struct Abort {
    pub(super) peer_gone: CancellationToken,
    pub(super) halting: CancellationToken,
}

impl Abort {
    async fn triggered(self) {
        let peer_is_silent = async {
            self.peer_gone.cancelled().await;
            sleep(LAST_REPLIES).await;
        };
        self.halting.run_until_cancelled(peer_is_silent).await;
    }

    /// Returns `None` if the work is aborted.
    pub(super) async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            output = work => Some(output),
            () = self.clone().triggered() => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn abort() -> Abort {
        Abort { peer_gone: CancellationToken::new(), halting: CancellationToken::new() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_has_left_gets_a_moment_for_its_last_reply() {
        let abort = abort();
        abort.peer_gone.cancel();
        assert_eq!(abort.run(sleep(LAST_REPLIES / 2)).await, Some(()));
        assert_eq!(abort.run(sleep(LAST_REPLIES * 2)).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_halting_node_does_not_wait() {
        let abort = abort();
        abort.halting.cancel();
        assert_eq!(abort.run(sleep(LAST_REPLIES / 2)).await, None);
    }
}
