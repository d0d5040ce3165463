//! The task that connects the bus to Redis, and reconnects whenever the connection fails.

use std::{collections::HashSet, convert::Infallible, sync::Arc, time::Duration};

use futures_util::StreamExt;
use redis::{
    AsyncConnectionConfig, Client, ErrorKind, RedisResult,
    aio::{MultiplexedConnection, PubSubSink, PubSubStream},
};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    Cluster, ClusterEvent, Wake,
    bus::{SealedMessage, WAKES},
};
use crate::base::StartError;

const TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// The most messages in one pipeline.
const BATCH: usize = 256;

pub(super) struct RedisConnection {
    client: Client,
    outgoing: mpsc::Receiver<SealedMessage>,
}

impl RedisConnection {
    /// Checks the URL. It does not connect yet.
    pub(super) fn new(url: &str, outgoing: mpsc::Receiver<SealedMessage>) -> Result<Self, StartError> {
        let client = Client::open(url)
            .map_err(|_| StartError::new("REDIS_URL is not a URL such as redis://:password@host:6379 or rediss://…"))?;
        Ok(Self { client, outgoing })
    }

    /// Never returns.
    pub(super) async fn run(mut self, cluster: Arc<Cluster>) {
        let mut has_logged_failure = false;
        loop {
            let Err(error) = self.serve(&cluster).await;
            cluster.bus.topics.lock().changed = None;

            let was_connected = cluster.bus.connection.lock().take().is_some();
            if was_connected || !has_logged_failure {
                tracing::warn!(%error, "Redis is away; nodes poll Postgres, and keep their shares of the limits");
                has_logged_failure = true;
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Connects, and then sends and receives until something fails.
    async fn serve(&mut self, cluster: &Cluster) -> RedisResult<Infallible> {
        let bus = &cluster.bus;
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(TIMEOUT));
        let mut connection = with_timeout(self.client.get_multiplexed_async_connection_with_config(&config)).await?;
        // A replica, or a Redis that is out of memory, accepts connections but fails this write.
        redis::cmd("SET").arg(bus.name("probe")).arg("").arg("EX").arg(1).exec_async(&mut connection).await?;
        let (mut sink, messages) = with_timeout(self.client.get_async_pubsub()).await?.split();
        with_timeout(sink.subscribe(bus.name(WAKES))).await?;

        *bus.connection.lock() = Some(connection.clone());
        {
            let mut topics = bus.topics.lock();
            topics.changed = Some(topics.subscribers.iter().map(|(topic, _)| topic.clone()).collect());
        }
        tracing::info!("Redis is connected");
        cluster.wake(Wake::Roster);
        cluster.events.publish(ClusterEvent::Connected);

        tokio::select! {
            failure = self.send(connection) => failure,
            failure = keep_subscribed(cluster, sink) => failure,
            () = receive(cluster, messages) => Err((ErrorKind::Io, "it has closed the connection").into()),
            () = bus.failed.notified() => Err((ErrorKind::Io, "it refuses commands").into()),
        }
    }

    async fn send(&mut self, mut connection: MultiplexedConnection) -> RedisResult<Infallible> {
        let mut batch = Vec::new();
        loop {
            self.outgoing.recv_many(&mut batch, BATCH).await;
            let mut pipeline = redis::pipe();
            for message in batch.drain(..) {
                pipeline.publish(message.channel, message.sealed).ignore();
            }
            pipeline.exec_async(&mut connection).await?;
        }
    }
}

async fn with_timeout<T>(request: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    timeout(TIMEOUT, request).await.unwrap_or_else(|_| Err((ErrorKind::Io, "it does not answer").into()))
}

/// Keeps the subscriptions in Redis in step with the bus's topics, and pings Redis while they do not change.
async fn keep_subscribed(cluster: &Cluster, mut sink: PubSubSink) -> RedisResult<Infallible> {
    let bus = &cluster.bus;
    loop {
        let changed = bus.topics.lock().changed.replace(HashSet::new()).unwrap_or_default();
        for topic in changed {
            let is_wanted = bus.topics.lock().subscribers.of(&topic) > 0;
            if is_wanted {
                with_timeout(sink.subscribe(bus.name(&topic))).await?;
                cluster.events.publish(ClusterEvent::Subscribed(topic));
            } else {
                with_timeout(sink.unsubscribe(bus.name(&topic))).await?;
            }
        }

        if timeout(PING_INTERVAL, bus.topics_changed.notified()).await.is_err() {
            with_timeout(sink.ping::<redis::Value>()).await?;
        }
    }
}

/// Passes on the other nodes' messages until the connection closes.
async fn receive(cluster: &Cluster, mut messages: PubSubStream) {
    let bus = &cluster.bus;
    while let Some(message) = messages.next().await {
        let Some(topic) = message.get_channel_name().strip_prefix(&bus.prefix) else { continue };
        let Some(json) = bus.open(topic, message.get_payload_bytes()) else { continue };

        if topic == WAKES {
            // A later release may send wake-ups that this one does not know.
            if let Ok(wake) = serde_json::from_slice(&json) {
                cluster.handle_wake(wake);
            }
        } else {
            cluster.events.publish(ClusterEvent::Message { topic: topic.to_owned(), json });
        }
    }
}
