//! Which worker owns a session. A worker writes the row before it connects, and lets go of it once the session
//! takes no new requests.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Declined, pool::MEMORY_TIME, session::LiveSession};
use crate::{
    Gateway, Result,
    access::{self, Permit},
    db::Tx,
    limits::Limit,
};

/// Gives the owner, and whether an earlier session elsewhere may have had state. A draining node owns nothing.
const CLAIM: &str = "
    WITH taken AS (
        INSERT INTO placements AS old (tenant_id, key, revision, user_hash, node, session)
        SELECT $1, $2, $3, $4, id, $6 FROM nodes WHERE id = $5
        ON CONFLICT (tenant_id, key, revision) DO UPDATE SET node = $5, session = $6, has_state = true
        WHERE old.node IS NULL OR old.node = $5 OR old.node IN (SELECT id FROM nodes WHERE is_draining)
        RETURNING node
    ), earlier AS (SELECT * FROM placements WHERE tenant_id = $1 AND key = $2)
    SELECT coalesce((SELECT node FROM taken), (SELECT node FROM earlier WHERE revision = $3 AND node <> $5)),
           EXISTS (SELECT FROM earlier WHERE has_state AND node IS DISTINCT FROM $5)";

/// The ids of closed sessions whose rows are still this node's, and whether their callers had left state.
#[derive(Default)]
pub(crate) struct Releases {
    due: Mutex<Vec<(String, bool)>>,
    pub(crate) prompt: Notify,
}

impl Releases {
    pub(super) fn add(&self, session: &str, has_state: bool) {
        self.due.lock().push((session.to_owned(), has_state));
        self.prompt.notify_one();
    }
}

impl Gateway {
    /// Makes this node the owner, unless another is or a limit on sessions is reached.
    pub(super) async fn claim_session(
        &self,
        session: &LiveSession,
        permit: &Permit,
        may_evict: bool,
    ) -> Result<Option<Declined>> {
        let (key, node) = (&session.key, &*self.roster.id);
        let caps = permit.caller().tenant.settings.limits.caps(Limit::Sessions, key.user.as_ref());
        let mut tx = self.db.begin_system_for(permit.caller()).await?;
        if caps.clone().next().is_some() {
            tx.lock_named(&format!("sessions/{}", &*key.tenant)).await?;
        }
        let claim = sqlx::query_as(CLAIM).bind(&*key.tenant).bind(key.digest()).bind(key.revision);
        let claim = claim.bind(key.user.as_deref().map(access::hash)).bind(node).bind(&session.id);
        let (owner, had_state): (Option<String>, bool) = claim.fetch_one(&mut *tx).await?;
        match owner {
            Some(owner) if owner == node => {}
            // None is a claim that was committed while this one ran, or a node that has been taken for dead.
            owner => return Ok(Some(Declined::Owned(owner.map(Arc::from)))),
        }
        for cap in caps {
            let count = sqlx::query_scalar(
                "SELECT count(*) FROM placements JOIN nodes ON id = node
                 WHERE tenant_id = $1 AND node <> $2 AND NOT is_draining AND ($3::text IS NULL OR user_hash = $3)",
            );
            let count = count.bind(&*key.tenant).bind(node).bind(cap.user.as_deref().map(access::hash));
            let elsewhere: i64 = count.fetch_one(&mut *tx).await?;
            let (group, most) = (key.group(cap.user.as_ref()), cap.most.saturating_sub(elsewhere.unsigned_abs()));
            if !self.sessions.trim(&mut self.sessions.sessions(), &group, most as usize, may_evict && most > 0) {
                // Before the lock is given up, so that the next claim does not count it.
                self.sessions.remove_one(session);
                return Err(self.lacks_room(&cap, may_evict));
            }
        }
        if had_state {
            self.sessions.with_state.insert(key.of_any_revision(), ());
        }
        session.has_row.store(true, SeqCst);
        let committed = tx.commit().await;
        if session.retired.is_cancelled() {
            self.sessions.releases.add(&session.id, true);
        }
        committed.map(|()| None)
    }

    pub(crate) async fn release_sessions(&self) -> Result<()> {
        let due = std::mem::take(&mut *self.sessions.releases.due.lock());
        if due.is_empty() {
            return Ok(());
        }
        let ids = |has_state| due.iter().filter(|it| it.1 == has_state).map(|it| &*it.0).collect::<Vec<_>>();
        let release = async {
            let mut tx = self.db.begin_system().await?;
            let release = sqlx::query(
                "WITH forgotten AS (DELETE FROM placements WHERE session = ANY($1) AND session <> ALL($2))
                 UPDATE placements SET node = NULL WHERE session = ANY($2)",
            );
            release.bind(ids(false)).bind(ids(true)).execute(&mut *tx).await?;
            tx.commit().await
        };
        release.await.inspect_err(|_| self.sessions.releases.due.lock().extend(due.iter().cloned()))
    }

    /// For a node that had been taken for dead: it keeps the sessions that no other has claimed since.
    pub(crate) async fn reclaim_sessions(&self, tx: &mut Tx) -> Result<()> {
        let held = self.sessions.find(LiveSession::is_owned);
        let reclaim = sqlx::query_scalar::<_, String>(
            "UPDATE placements SET node = $1 WHERE session = ANY($2) AND node IS NULL RETURNING session",
        );
        let reclaim = reclaim.bind(&*self.roster.id).bind(held.iter().map(|it| &*it.id).collect::<Vec<_>>());
        let kept: std::collections::HashSet<_> = reclaim.fetch_all(&mut **tx).await?.into_iter().collect();
        for lost in held.iter().filter(|session| !kept.contains(&session.id)) {
            self.sessions.remove_one(lost);
            lost.finish();
        }
        Ok(())
    }

    /// Lets other workers have this node's sessions. Each closes once its requests have finished.
    pub(crate) fn hand_over_sessions(&self) {
        if !self.is_handing_over() {
            return;
        }
        let has_row = |session: &LiveSession| session.has_row.load(SeqCst);
        // A call in flight may be about to leave the first state.
        for busy in self.sessions.find(|session| has_row(session) && session.idle_for().is_none()) {
            self.sessions.with_state.insert(busy.key.of_any_revision(), ());
        }
        self.sessions.remove(has_row).iter().for_each(|session| session.finish());
    }

    pub(crate) async fn prune_placements(&self) -> Result<()> {
        let delete = "DELETE FROM placements WHERE ctid = ANY(ARRAY(
                          SELECT ctid FROM placements WHERE node IS NULL AND changed_at < now() - $1 LIMIT 10000))";
        self.db.in_batches(None, || sqlx::query(delete).bind(MEMORY_TIME)).await
    }
}
