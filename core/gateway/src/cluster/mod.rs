//! Lets several nodes act as one.
//!
//! - Postgres is the only source of truth about which nodes are alive, and who holds the lease on a piece of work.
//! - A change reaches the other nodes' caches through a table that every node polls.
//! - Signals within a node, and Redis between nodes, only speed up what polling would find anyway.

mod bus;
mod changes;
mod heartbeat;
mod leases;
mod polls;
mod redis_connection;
mod roster;
mod shared_reads;
mod signals;
mod store;
mod tls;
mod wake;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use url::Url;

pub(crate) use self::{
    bus::{Bus, Subscription},
    changes::{Change, Changes, CredentialChange, HealthChange, Invalidation},
    heartbeat::Renewal,
    leases::{Claim, ClaimOptions, Lease, Leases},
    polls::{PolledRow, Polls},
    roster::{Peer, Roster},
    shared_reads::SharedReads,
    signals::{Signal, Signals, Watcher},
    store::renew_leases,
    wake::Wake,
};
use self::{heartbeat::AnnouncedState, redis_connection::RedisConnection, tls::NodeTls};
use crate::{
    base::{Lifecycle, NodeId, Publisher, Secret, StartError},
    store::Db,
    vault::SealingKey,
};

/// What a node does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Is an API node and a worker in one process.
    #[default]
    All,
    /// Answers requests, and holds nothing durable.
    Api,
    /// Holds sessions and executes runs.
    Worker,
}

pub(crate) struct ClusterOptions {
    pub(crate) role: Role,
    /// Where other nodes reach this node's internal port.
    pub(crate) advertise_url: Option<Url>,
    pub(crate) redis_url: Option<Secret>,
    /// How long a silent node keeps its sessions, calls and runs.
    pub(crate) lease: Duration,
}

/// News for the parts above this one.
pub(crate) enum ClusterEvent {
    /// This node has connected to Redis. What it has published, or been sent, before that is lost.
    Connected,
    /// A wake-up that the cluster does not handle itself.
    Wake(Wake),
    /// Redis has begun to deliver this topic's messages. Earlier ones may have been missed.
    Subscribed(String),
    /// Another node has published a message on a topic that this node subscribes to.
    Message { topic: String, json: Bytes },
}

/// This node's membership of the cluster.
pub(crate) struct Cluster {
    pub(crate) roster: Roster,
    pub(crate) bus: Arc<Bus>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) leases: Arc<Leases>,
    pub(crate) tls: NodeTls,
    pub(crate) events: Publisher<ClusterEvent>,
    node_id: NodeId,
    role: Role,
    advertise_url: Option<Url>,
    /// Locked for the whole of a heartbeat.
    announced: tokio::sync::Mutex<AnnouncedState>,
    /// Taken when its task is spawned. It is `None` from the start if no Redis is configured.
    redis: Mutex<Option<RedisConnection>>,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
}

impl Cluster {
    /// `key` is the cluster key, which all nodes of an installation have in common.
    pub(crate) fn new(
        options: ClusterOptions,
        key: SealingKey,
        lifecycle: Arc<Lifecycle>,
        db: Arc<Db>,
    ) -> Result<Arc<Self>, StartError> {
        let node_id = NodeId::generate();
        let (bus, outgoing) = Bus::new(key.clone(), node_id.clone());
        let redis = options.redis_url.map(|url| RedisConnection::new(url.expose(), outgoing)).transpose()?;

        Ok(Arc::new(Self {
            roster: Roster::new(),
            changes: Changes::new(node_id.clone(), lifecycle.clone(), db.clone(), bus.clone()),
            bus,
            leases: Leases::new(options.lease, db.clone()),
            tls: NodeTls::new(&key, &node_id)?,
            events: Publisher::new(),
            node_id,
            role: options.role,
            advertise_url: options.advertise_url,
            announced: tokio::sync::Mutex::new(AnnouncedState::New),
            redis: Mutex::new(redis),
            lifecycle,
            db,
        }))
    }

    /// A node that is alone, with no database behind it.
    #[cfg(test)]
    pub(crate) fn for_test() -> Arc<Self> {
        let options =
            ClusterOptions { role: Role::All, advertise_url: None, redis_url: None, lease: Duration::from_secs(10) };
        let key = SealingKey::new(&[1; 32]).expect("a key has 32 bytes");
        Self::new(options, key, Arc::default(), Db::for_test()).expect("the options are valid")
    }

    /// Connects to Redis, if one is configured, and keeps reconnecting until the node stops.
    pub(crate) fn spawn_redis_connection(self: &Arc<Self>) {
        if let Some(redis) = self.redis.lock().take() {
            tokio::spawn(self.lifecycle.stopped.clone().run_until_cancelled_owned(redis.run(self.clone())));
        }
    }

    pub(crate) fn node_id(&self) -> &NodeId {
        &self.node_id
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// Whether this node's role includes holding sessions and executing runs.
    pub(crate) fn takes_work(&self) -> bool {
        self.role != Role::Api
    }

    /// Whether this node does everything itself and has no address for other nodes. Such a node shares no session.
    pub(crate) fn is_standalone(&self) -> bool {
        self.role == Role::All && self.advertise_url.is_none()
    }

    /// Whether this node is draining, and another worker can take over its work.
    pub(crate) fn is_handing_over(&self) -> bool {
        self.lifecycle.is_draining() && self.roster.workers().next().is_some()
    }
}
