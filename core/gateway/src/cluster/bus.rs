//! Publish and subscribe between nodes, over Redis. It carries wake-ups, and the live events of runs.
//!
//! Nothing waits for Redis and nothing is kept there: a message that cannot be sent is dropped. Every message is
//! sealed, so Redis can neither read nor forge one.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use redis::{RedisError, aio::MultiplexedConnection};
use serde::Serialize;
use tokio::sync::{Notify, mpsc};
use toolway_mcp::RawJson;

use super::Wake;
use crate::{
    base::{Counts, NodeId},
    vault::SealingKey,
};

const QUEUE_CAPACITY: usize = 8192;
/// The topic of wake-ups, to which every node subscribes.
pub(super) const WAKES: &str = "wakes";

/// A message that waits to be sent to Redis.
pub(super) struct SealedMessage {
    pub(super) channel: String,
    pub(super) sealed: Vec<u8>,
}

pub(crate) struct Bus {
    key: SealingKey,
    node: NodeId,
    /// Begins every name in Redis, to keep apart the installations that share one.
    pub(super) prefix: String,
    outgoing: mpsc::Sender<SealedMessage>,
    /// `None` while Redis is unavailable.
    pub(super) connection: Mutex<Option<MultiplexedConnection>>,
    /// A node without peers publishes nothing.
    has_peers: AtomicBool,
    pub(super) topics: Mutex<Topics>,
    pub(super) topics_changed: Notify,
    /// Tells the connection's task to reconnect.
    pub(super) failed: Notify,
}

/// The topics that this node subscribes to.
#[derive(Default)]
pub(super) struct Topics {
    pub(super) subscribers: Counts<String>,
    /// The topics that have gained their first subscriber or lost their last, and that Redis has yet to be told of.
    /// It is `None` while Redis is unavailable, so that nothing piles up.
    pub(super) changed: Option<HashSet<String>>,
}

/// A topic's messages keep arriving until this guard is dropped.
pub(crate) struct Subscription {
    bus: Arc<Bus>,
    topic: String,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.bus.count_subscribers(&self.topic, Counts::remove);
    }
}

impl Bus {
    /// Also returns the queue of the messages to send.
    pub(super) fn new(key: SealingKey, node: NodeId) -> (Arc<Self>, mpsc::Receiver<SealedMessage>) {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        let bus = Self {
            prefix: format!("toolway:{}:", hex::encode(&key.derive(&["prefix"])[..4])),
            key,
            node,
            outgoing: sender,
            connection: Mutex::default(),
            has_peers: AtomicBool::new(false),
            topics: Mutex::default(),
            topics_changed: Notify::new(),
            failed: Notify::new(),
        };
        (Arc::new(bus), receiver)
    }

    pub(crate) fn is_up(&self) -> bool {
        self.connection.lock().is_some()
    }

    /// A connection for other commands, unless Redis is unavailable.
    pub(crate) fn connection(&self) -> Option<MultiplexedConnection> {
        self.connection.lock().clone()
    }

    /// Reports that a command on [`Bus::connection`] has failed. A Redis that answers pings but refuses commands, as a
    /// replica or a full one does, then counts as unavailable.
    pub(crate) fn report_failure(&self, error: &RedisError) {
        tracing::warn!(%error, "Redis has refused the counts of limits");
        self.failed.notify_waiters();
    }

    pub(super) fn set_has_peers(&self, has_peers: bool) {
        self.has_peers.store(has_peers, Relaxed);
    }

    /// The full name of a key or a channel in Redis.
    pub(crate) fn name(&self, topic: &str) -> String {
        [&self.prefix, topic].concat()
    }

    /// Wakes the other nodes, but not this one.
    pub(crate) fn announce(&self, wake: &Wake) {
        self.publish(WAKES, wake);
    }

    /// Sends a message to the other nodes that subscribe to `topic`.
    pub(crate) fn publish(&self, topic: &str, message: &impl Serialize) {
        if self.has_peers.load(Relaxed) && self.is_up() {
            let message = SealedMessage { channel: self.name(topic), sealed: self.seal(topic, message) };
            let _ = self.outgoing.try_send(message);
        }
    }

    fn seal(&self, topic: &str, message: &impl Serialize) -> Vec<u8> {
        self.key.seal_json(&[topic], &(&self.node, message))
    }

    /// The JSON of a received message. `None` if this node has sent it, or if it cannot be opened.
    pub(super) fn open(&self, topic: &str, sealed: &[u8]) -> Option<Bytes> {
        let plain = self.key.open(&[topic], sealed)?;
        let (sender, message): (NodeId, RawJson) = serde_json::from_slice(&plain).ok()?;
        (sender != self.node).then(|| message.as_bytes().clone())
    }

    /// The topic's messages arrive as [`ClusterEvent::Message`](super::ClusterEvent::Message).
    pub(crate) fn subscribe(self: &Arc<Self>, topic: &str) -> Subscription {
        self.count_subscribers(topic, Counts::add);
        Subscription { bus: self.clone(), topic: topic.to_owned() }
    }

    fn count_subscribers(&self, topic: &str, change: fn(&mut Counts<String>, String)) {
        let mut topics = self.topics.lock();
        let before = topics.subscribers.of(topic);
        change(&mut topics.subscribers, topic.to_owned());
        let after = topics.subscribers.of(topic);

        if (before == 0 || after == 0)
            && let Some(changed) = &mut topics.changed
        {
            changed.insert(topic.to_owned());
            self.topics_changed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bus() -> Arc<Bus> {
        Bus::new(SealingKey::new(&[1; 32]).unwrap(), NodeId::generate()).0
    }

    #[test]
    fn a_message_is_for_the_other_nodes_only() {
        let sender = bus();
        let sealed = sender.seal("topic", &[1, 2]);
        assert_eq!(bus().open("topic", &sealed).unwrap(), "[1,2]");
        assert_eq!(sender.open("topic", &sealed), None);
    }

    #[test]
    fn a_message_does_not_open_on_another_topic() {
        assert_eq!(bus().open("other", &bus().seal("topic", &[1, 2])), None);
    }
}
