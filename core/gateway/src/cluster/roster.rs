//! The other live nodes, as of this node's last heartbeat.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{sync::Notify, time::timeout};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{store::NodeRow, tls::NodeTls};
use crate::base::NodeId;

/// How long [`Roster::find`] waits for a heartbeat.
const FIND_TIMEOUT: Duration = Duration::from_secs(2);

/// Another node.
pub(crate) struct Peer {
    pub(crate) id: NodeId,
    /// `None` if it does not advertise a usable URL.
    pub(crate) address: Option<Address>,
    pub(crate) takes_requests: bool,
    /// Whether it is a worker that is not draining.
    pub(crate) takes_work: bool,
    is_draining: bool,
    /// Cancelled when it has left the roster.
    pub(crate) gone: CancellationToken,
}

/// A node's internal port, and the connections to it.
#[derive(Clone)]
pub(crate) struct Address {
    /// `https://host:port/`.
    pub(crate) url: Url,
    /// A client that completes a TLS handshake with this one node only.
    pub(crate) client: toolway_egress::Client,
    /// Set by the first failure to connect, which is the only one that is logged.
    pub(crate) has_been_unreachable: Arc<AtomicBool>,
}

impl Address {
    /// Only the host and the port of the advertised URL are used. The connection is TLS whatever the scheme says.
    fn new(node: &NodeId, advertised: &str, tls: &NodeTls) -> Option<Self> {
        let advertised = Url::parse(advertised).ok()?;
        let url = format!("https://{}:{}/", advertised.host()?, advertised.port_or_known_default()?);

        let mut options = toolway_egress::Options::default();
        // Nodes have private addresses. Allowing all is safe here, because this client's URL comes from the roster.
        options.allow = "0.0.0.0/0, ::/0".parse().ok()?;
        options.tls = Some(tls.client_for(node)?);
        let client = toolway_egress::Client::new(&options).ok()?;
        Some(Self { url: url.parse().ok()?, client, has_been_unreachable: Arc::default() })
    }
}

pub(crate) struct Roster {
    peers: RwLock<Arc<[Arc<Peer>]>>,
    /// Asks the background loop for a heartbeat now.
    pub(crate) heartbeat_wanted: Notify,
    updated: Notify,
}

impl Roster {
    pub(super) fn new() -> Self {
        Self { peers: RwLock::default(), heartbeat_wanted: Notify::new(), updated: Notify::new() }
    }

    pub(crate) fn peers(&self) -> Arc<[Arc<Peer>]> {
        self.peers.read().clone()
    }

    pub(crate) fn peer(&self, id: &NodeId) -> Option<Arc<Peer>> {
        self.peers().iter().find(|peer| peer.id == *id).cloned()
    }

    /// Like [`Roster::peer`], but waits for the next heartbeat if the node is unknown: it may just have joined.
    pub(crate) async fn find(&self, id: &NodeId) -> Option<Arc<Peer>> {
        let updated = self.updated.notified();
        if self.peer(id).is_none() {
            let _ = timeout(FIND_TIMEOUT, updated).await;
        }
        self.peer(id)
    }

    /// The other nodes that take work.
    pub(crate) fn workers(&self) -> impl Iterator<Item = Arc<Peer>> + use<> {
        self.peers().to_vec().into_iter().filter(|peer| peer.takes_work)
    }

    /// Replaces the peers with the rows that a heartbeat has read, and logs what has changed.
    pub(super) fn update(&self, rows: Vec<NodeRow>, tls: &NodeTls) {
        let peers: Arc<[_]> = rows.into_iter().map(|row| self.peer_from(row, tls)).collect();
        let before = std::mem::replace(&mut *self.peers.write(), peers.clone());
        self.updated.notify_waiters();

        for departed in before.iter().filter(|old| peers.iter().all(|new| new.id != old.id)) {
            tracing::info!(node = %departed.id, "a node has left the cluster");
            departed.gone.cancel();
        }
    }

    fn peer_from(&self, row: NodeRow, tls: &NodeTls) -> Arc<Peer> {
        let known = self.peer(&row.id);
        if known.is_none() {
            tracing::info!(node = %row.id, takes_requests = row.takes_requests, takes_work = row.takes_work, "a node has joined the cluster");
        }
        if row.is_draining && !known.as_ref().is_some_and(|known| known.is_draining) {
            tracing::info!(node = %row.id, "a node is draining");
        }

        // A node's URL never changes, so a known node keeps its address, and with it the open connections.
        let (address, gone) = match known {
            Some(known) => (known.address.clone(), known.gone.clone()),
            None => (row.url.and_then(|url| Address::new(&row.id, &url, tls)), CancellationToken::new()),
        };
        Arc::new(Peer {
            id: row.id,
            address,
            takes_requests: row.takes_requests,
            takes_work: row.takes_work && !row.is_draining,
            is_draining: row.is_draining,
            gone,
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::cluster::Cluster;

    fn worker(id: &NodeId) -> NodeRow {
        NodeRow { id: id.clone(), url: None, takes_requests: false, takes_work: true, is_draining: false }
    }

    #[tokio::test]
    async fn a_draining_node_is_no_worker() {
        let cluster = Cluster::for_test();
        let id = NodeId::generate();
        cluster.roster.update(vec![worker(&id)], &cluster.tls);
        assert_eq!(cluster.roster.workers().count(), 1);

        cluster.roster.update(vec![NodeRow { is_draining: true, ..worker(&id) }], &cluster.tls);
        assert_eq!((cluster.roster.workers().count(), cluster.roster.peers().len()), (0, 1));
    }

    #[tokio::test]
    async fn a_peer_is_gone_once_its_row_is() {
        let cluster = Cluster::for_test();
        let id = NodeId::generate();
        cluster.roster.update(vec![worker(&id)], &cluster.tls);
        let peer = cluster.roster.peer(&id).unwrap();

        cluster.roster.update(vec![worker(&id)], &cluster.tls);
        assert!(!peer.gone.is_cancelled());
        cluster.roster.update(Vec::new(), &cluster.tls);
        assert!(peer.gone.is_cancelled());
    }

    #[tokio::test(start_paused = true)]
    async fn find_waits_for_a_node_that_has_just_joined() {
        let cluster = Cluster::for_test();
        let id = NodeId::generate();
        let heartbeat = async {
            sleep(FIND_TIMEOUT / 2).await;
            cluster.roster.update(vec![worker(&id)], &cluster.tls);
        };
        assert!(tokio::join!(cluster.roster.find(&id), heartbeat).0.is_some());
    }
}
