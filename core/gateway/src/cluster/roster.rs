//! Which nodes live. Each renews its own row, and removes the rows that have run out.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::RwLock;
use serde::Serialize;
use sqlx::{Row, postgres::PgRow};
use tokio::{
    sync::{Mutex, Notify},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{Wake, hop::Address};
use crate::{Gateway, Result, names};

const FIND_PATIENCE: Duration = Duration::from_secs(2);

/// What a node does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Both of the others, with no hop between them.
    #[default]
    All,
    /// Answers requests, and holds nothing durable.
    Api,
    /// Holds sessions and executes runs.
    Worker,
}

/// Another node.
pub(crate) struct Peer {
    pub(crate) id: Arc<str>,
    pub(crate) address: Option<Address>,
    pub(crate) takes_requests: bool,
    /// Not once it drains.
    pub(crate) takes_work: bool,
    /// Fires when it has left the roster.
    pub(crate) gone: CancellationToken,
}

pub(crate) struct Roster {
    /// This node's, which is new at every start.
    pub(crate) id: Arc<str>,
    peers: RwLock<Arc<[Arc<Peer>]>>,
    /// Asks for a heartbeat now.
    pub(crate) prompt: Notify,
    renewed: Notify,
    /// Held during a heartbeat.
    standing: Mutex<Standing>,
}

/// What the other nodes have been told.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    New,
    Ready,
    Draining,
    Gone,
}

impl Roster {
    pub(crate) fn new() -> Self {
        let (id, standing) = (names::new_id("node").into(), Mutex::new(Standing::New));
        Self { id, peers: RwLock::default(), prompt: Notify::new(), renewed: Notify::new(), standing }
    }

    pub(crate) fn peers(&self) -> Arc<[Arc<Peer>]> {
        self.peers.read().clone()
    }

    pub(crate) fn peer(&self, id: &str) -> Option<Arc<Peer>> {
        self.peers().iter().find(|peer| *peer.id == *id).cloned()
    }

    /// As [`Roster::peer`], but waits for the next heartbeat, since the node may have joined after the last.
    pub(crate) async fn find(&self, id: &str) -> Option<Arc<Peer>> {
        let renewed = self.renewed.notified();
        if self.peer(id).is_none() {
            let _ = timeout(FIND_PATIENCE, renewed).await;
        }
        self.peer(id)
    }

    /// The other nodes that take work.
    pub(crate) fn workers(&self) -> impl Iterator<Item = Arc<Peer>> + use<> {
        self.peers().to_vec().into_iter().filter(|peer| peer.takes_work)
    }
}

impl Gateway {
    /// What this node does.
    pub fn role(&self) -> Role {
        self.config.role
    }

    pub(crate) fn takes_work(&self) -> bool {
        self.config.role != Role::Api
    }

    /// Whether this node is stopping, and another worker can go on with its work.
    pub(crate) fn is_handing_over(&self) -> bool {
        self.is_stopping() && self.roster.workers().next().is_some()
    }

    pub(crate) async fn beat(&self) -> Result<()> {
        let mut standing = self.roster.standing.lock().await;
        if *standing == Standing::Gone {
            return Ok(());
        }
        let now = if self.is_stopping() { Standing::Draining } else { Standing::Ready };
        // Before the row says that it drains, since others may then take its sessions.
        self.hand_over_sessions();
        let (id, url) = (&*self.roster.id, self.config.advertise_url.as_ref().map(url::Url::as_str));
        let mut tx = self.db.begin_system().await?;
        let renew = sqlx::query_scalar(
            "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5, clock_timestamp() + $6, $7)
             ON CONFLICT (id) DO UPDATE SET is_draining = $5, alive_until = excluded.alive_until RETURNING xmax = 0",
        );
        let renew = renew.bind(id).bind(url).bind(self.config.role != Role::Worker).bind(self.takes_work());
        let renew = renew.bind(now == Standing::Draining).bind(self.leases.duration).bind(env!("CARGO_PKG_VERSION"));
        let is_new: bool = renew.fetch_one(&mut *tx).await?;
        if is_new && *standing != Standing::New {
            tracing::warn!("the other nodes had taken this one for dead");
            self.reclaim_sessions(&mut tx).await?;
        }
        // A node that had this one's address before it has gone. After an outage every row looks abandoned, until its
        // node has had the time to renew it.
        let reap = sqlx::query(
            "DELETE FROM nodes WHERE id IN (
                 SELECT id FROM nodes WHERE id <> $1 AND (url = $2 OR ($3 AND alive_until < now()))
                 FOR UPDATE SKIP LOCKED)",
        );
        let reap = reap.bind(id).bind(url.filter(|_| *standing == Standing::New));
        let reaped = reap.bind(self.changes.has_been_steady_for(self.leases.duration)).execute(&mut *tx).await?;
        let rows = sqlx::query("SELECT * FROM nodes WHERE id <> $1").bind(id).fetch_all(&mut *tx).await?;
        tx.commit().await?;
        self.note_peers(rows.iter().map(|row| self.read_peer(row)).collect::<Result<_>>()?);
        if std::mem::replace(&mut *standing, now) != now || is_new || reaped.rows_affected() > 0 {
            self.bus.announce(&Wake::Roster);
        }
        Ok(())
    }

    fn read_peer(&self, row: &PgRow) -> Result<Arc<Peer>> {
        let (id, url): (&str, Option<&str>) = (row.try_get("id")?, row.try_get("url")?);
        // A node's URL never changes, so a known node keeps its address and with it the open connections.
        let (address, gone) = match self.roster.peer(id) {
            Some(known) => (known.address.clone(), known.gone.clone()),
            None => (url.and_then(|url| self.hop.address(id, url)), CancellationToken::new()),
        };
        Ok(Arc::new(Peer {
            id: id.into(),
            address,
            takes_requests: row.try_get("takes_requests")?,
            takes_work: row.try_get("takes_work")? && !row.try_get::<bool, _>("is_draining")?,
            gone,
        }))
    }

    fn note_peers(&self, peers: Arc<[Arc<Peer>]>) {
        self.bus.has_audience.store(!peers.is_empty(), Relaxed);
        let mut known = self.roster.peers.write();
        let before = std::mem::replace(&mut *known, peers.clone());
        drop(known);
        self.roster.renewed.notify_waiters();
        before.iter().filter(|old| peers.iter().all(|new| new.id != old.id)).for_each(|old| old.gone.cancel());
        if before.is_empty() && !peers.is_empty() && self.keeps_to_itself() {
            tracing::warn!("there are other nodes, and without TOOLWAY_ADVERTISE_URL this one shares no session");
        }
    }

    /// Removes this node's row, which frees its sessions.
    pub(crate) async fn sign_off(&self) -> Result<()> {
        *self.roster.standing.lock().await = Standing::Gone;
        let mut tx = self.db.begin_system().await?;
        sqlx::query("DELETE FROM nodes WHERE id = $1").bind(&*self.roster.id).execute(&mut *tx).await?;
        tx.commit().await.map(|()| self.bus.announce(&Wake::Roster))
    }
}
