//! Redis, which carries wake-ups to all nodes and a run's live events to those that follow it.
//!
//! Nothing waits for it and nothing is kept in it: what cannot be sent is dropped. Every message is sealed, so Redis
//! sees no payload and cannot make one up.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::StreamExt;
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ErrorKind, RedisError, RedisResult,
    aio::{MultiplexedConnection, PubSubSink, PubSubStream},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};

use super::Wake;
use crate::{Gateway, StartError, counts::Counts, vault::SealingKey};

const TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
const OUTBOX_CAPACITY: usize = 8192;
const BATCH: usize = 256;
/// The topic of wake-ups. Every other topic is a run's id.
const WAKES: &str = "wakes";

/// A topic, and what is sealed for it.
type Message = (String, Vec<u8>);

pub(crate) struct Bus {
    key: SealingKey,
    node: Arc<str>,
    /// Keeps apart the installations that share a Redis.
    prefix: String,
    outbox: mpsc::Sender<Message>,
    connection: Mutex<Option<MultiplexedConnection>>,
    /// A node that is alone says nothing.
    pub(super) has_audience: AtomicBool,
    topics: Mutex<Topics>,
    topics_changed: Notify,
    failed: Notify,
}

#[derive(Default)]
struct Topics {
    readers: Counts<String>,
    /// Those that Redis has yet to be told of. Nothing collects here while it is away.
    changed: Option<HashSet<String>>,
}

/// Keeps a topic's messages coming.
pub(crate) struct Subscription(Arc<Bus>, String);

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.count_readers(&self.1, Counts::remove);
    }
}

/// The bus's own task.
pub(crate) struct Link(Client, mpsc::Receiver<Message>);

impl Bus {
    pub(crate) fn new(url: Option<&str>, key: SealingKey, node: Arc<str>) -> Result<(Self, Option<Link>), StartError> {
        let malformed = |_| StartError::new("REDIS_URL is not a URL such as redis://:password@host:6379 or rediss://…");
        let (client, (outbox, posted)) = (url.map(Client::open).transpose(), mpsc::channel(OUTBOX_CAPACITY));
        let prefix = format!("toolway:{}:", hex::encode(&key.derive(&["prefix"])[..4]));
        let (connection, has_audience, topics, topics_changed, failed) = Default::default();
        let bus = Self { key, node, prefix, outbox, connection, has_audience, topics, topics_changed, failed };
        Ok((bus, client.map_err(malformed)?.map(|client| Link(client, posted))))
    }

    pub(crate) fn is_up(&self) -> bool {
        self.connection.lock().is_some()
    }

    pub(crate) fn connection(&self) -> Option<MultiplexedConnection> {
        self.connection.lock().clone()
    }

    /// A Redis that answers pings but refuses commands, as a replica or a full one does, counts as away.
    pub(crate) fn report_failure(&self, error: &RedisError) {
        tracing::warn!(%error, "Redis has refused the counts of limits");
        self.failed.notify_waiters();
    }

    /// The name of a key or a channel.
    pub(crate) fn name(&self, topic: &str) -> String {
        [&self.prefix, topic].concat()
    }

    /// Tells the other nodes.
    pub(crate) fn announce(&self, wake: &Wake) {
        self.publish(WAKES, wake);
    }

    pub(crate) fn publish(&self, topic: &str, message: &impl Serialize) {
        if self.has_audience.load(Relaxed) && self.is_up() {
            let _ = self.outbox.try_send((self.name(topic), self.key.seal_json(&[topic], &(&self.node, message))));
        }
    }

    /// `None` for this node's own, and for one from a later release.
    fn open<T: DeserializeOwned>(&self, topic: &str, sealed: &[u8]) -> Option<T> {
        let (node, message): (String, T) = serde_json::from_slice(&self.key.open(&[topic], sealed)?).ok()?;
        (*node != *self.node).then_some(message)
    }

    pub(crate) fn subscribe(self: &Arc<Self>, run: &str) -> Subscription {
        self.count_readers(run, Counts::add);
        Subscription(self.clone(), run.to_owned())
    }

    fn count_readers(&self, topic: &str, change: fn(&mut Counts<String>, String)) {
        let mut topics = self.topics.lock();
        let before = topics.readers.of(topic);
        change(&mut topics.readers, topic.to_owned());
        let after = topics.readers.of(topic);
        if let Some(changed) = topics.changed.as_mut().filter(|_| before == 0 || after == 0) {
            changed.insert(topic.to_owned());
            self.topics_changed.notify_one();
        }
    }
}

async fn in_time<T>(request: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(TIMEOUT, request).await.unwrap_or_else(|_| Err((ErrorKind::Io, "it does not answer").into()))
}

impl Link {
    pub(crate) async fn run(mut self, gateway: Arc<Gateway>) {
        let mut is_reported = false;
        loop {
            let Err(error) = self.serve(&gateway).await;
            gateway.bus.topics.lock().changed = None;
            if gateway.bus.connection.lock().take().is_some() || !std::mem::replace(&mut is_reported, true) {
                tracing::warn!(%error, "Redis is away; nodes poll Postgres, and keep their shares of the limits");
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn serve(&mut self, gateway: &Gateway) -> RedisResult<std::convert::Infallible> {
        let (bus, config) = (&gateway.bus, AsyncConnectionConfig::new().set_response_timeout(Some(TIMEOUT)));
        let mut connection = in_time(self.0.get_multiplexed_async_connection_with_config(&config)).await?;
        redis::cmd("SET").arg(bus.name("probe")).arg("").arg("EX").arg(1).exec_async(&mut connection).await?;
        let (mut sink, messages) = in_time(self.0.get_async_pubsub()).await?.split();
        in_time(sink.subscribe(bus.name(WAKES))).await?;
        *bus.connection.lock() = Some(connection.clone());
        {
            let mut topics = bus.topics.lock();
            topics.changed = Some(topics.readers.iter().map(|(topic, _)| topic.clone()).collect());
        }
        tracing::info!("Redis is connected");
        gateway.wake(Wake::Roster);
        let send = async {
            let mut batch = Vec::new();
            loop {
                self.1.recv_many(&mut batch, BATCH).await;
                let mut pipeline = redis::pipe();
                batch.drain(..).for_each(|(channel, sealed)| _ = pipeline.publish(channel, sealed).ignore());
                pipeline.exec_async(&mut connection).await?;
            }
        };
        tokio::select! {
            failure = send => failure,
            failure = keep_subscribed(gateway, sink) => failure,
            () = receive(gateway, messages) => Err((ErrorKind::Io, "it has closed the connection").into()),
            () = bus.failed.notified() => Err((ErrorKind::Io, "it refuses commands").into()),
        }
    }
}

async fn keep_subscribed<T>(gateway: &Gateway, mut sink: PubSubSink) -> RedisResult<T> {
    let bus = &gateway.bus;
    loop {
        let changed = bus.topics.lock().changed.replace(HashSet::new()).unwrap_or_default();
        for run in changed {
            if bus.topics.lock().readers.of(&run) > 0 {
                in_time(sink.subscribe(bus.name(&run))).await?;
                gateway.runs.report_subscribed(&run);
            } else {
                in_time(sink.unsubscribe(bus.name(&run))).await?;
            }
        }
        if timeout(PING_INTERVAL, bus.topics_changed.notified()).await.is_err() {
            in_time(sink.ping::<redis::Value>()).await?;
        }
    }
}

async fn receive(gateway: &Gateway, mut messages: PubSubStream) {
    let bus = &gateway.bus;
    while let Some(message) = messages.next().await {
        let sealed = message.get_payload_bytes();
        match message.get_channel_name().strip_prefix(&bus.prefix) {
            Some(WAKES) => bus.open(WAKES, sealed).into_iter().for_each(|wake| gateway.hear(wake)),
            Some(run) => bus.open(run, sealed).into_iter().for_each(|live| gateway.runs.deliver(run, live)),
            None => {}
        }
    }
}
