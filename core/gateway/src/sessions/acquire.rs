//! Gets a session on this node, and creates it if the caps on sessions allow.

use std::sync::Arc;

use toolway_egress::Reservation;

use super::{SessionGuard, Sessions, key::SessionKey, pool::SessionTable};
use crate::{
    access::Permit,
    base::{Code, Error, Result},
    limits::{Cap, Limit, Subject},
    rpc::Declined,
    telemetry::NodeLimit,
};

const MAX_PER_USER: usize = 100;
const MAX_AT_ONCE_FOR_USER: usize = 64;
const MAX_AT_ONCE: usize = 256;

/// The caps that the tenant's `limits` put on the sessions with this key.
pub(super) fn tenant_caps(key: &SessionKey, permit: &Permit) -> Vec<Cap> {
    Subject { tenant: &permit.caller().tenant, user: key.user.as_ref(), is_management: false }
        .caps(Limit::Sessions)
        .filter(|_| !key.is_openapi)
        .collect()
}

impl Sessions {
    /// Returns this node's session for the permit, if this node owns it or can become its owner. With `may_evict`, an
    /// idle session may be closed to make room.
    pub(crate) async fn acquire(self: &Arc<Self>, permit: &Permit, may_evict: bool) -> Result<SessionGuard, Declined> {
        let key = SessionKey::of(permit, &self.config);
        self.check_room_for_child(&key, permit, may_evict).map_err(|error| Declined::Refused(error.into()))?;
        let session = self.get_or_create(&key, permit, may_evict).map_err(|error| Declined::Refused(error.into()))?;
        if session.is_usable() || self.needs_no_owner(&key) {
            return Ok(session);
        }

        let claim = || async {
            self.claim(&session, permit, may_evict).await.inspect_err(|_| {
                self.pool.remove(&session);
                session.close_when_idle();
            })
        };
        Box::pin(session.ownership.get_or_init(claim)).await.clone()?;
        Ok(session)
    }

    /// How many sessions one request should keep busy at once. It leaves room for the caller's other requests.
    pub(crate) fn max_at_once(&self, has_user: bool) -> usize {
        let usual = if has_user { MAX_AT_ONCE_FOR_USER } else { MAX_AT_ONCE };
        usual.min(self.config.max_sessions.div_ceil(2))
    }

    /// Whether this node may have a session with this key without a row in `placements`.
    pub(super) fn needs_no_owner(&self, key: &SessionKey) -> bool {
        key.is_openapi || self.cluster.is_standalone() || self.pool.is_stateless(key.revision)
    }

    /// The permit's session, if this node has it already. It is not marked as used.
    pub(crate) fn existing(self: &Arc<Self>, permit: &Permit) -> Option<SessionGuard> {
        let key = SessionKey::of(permit, &self.config);
        self.pool.lock().get(&key).map(|session| SessionGuard::for_background_work(self, session))
    }

    /// This node's session for `key`, if it has one that it may use without claiming it.
    pub(super) fn get_usable(self: &Arc<Self>, key: &SessionKey, permit: &Permit) -> Option<SessionGuard> {
        let table = self.pool.lock();
        let session = table.get(key).filter(|session| session.is_usable() || self.cluster.is_standalone())?;
        Some(SessionGuard::new(self, session, permit.caller()))
    }

    /// The guard is created under the table's lock, so that no other request can evict the session first.
    pub(super) fn get_or_create(
        self: &Arc<Self>,
        key: &SessionKey,
        permit: &Permit,
        may_evict: bool,
    ) -> Result<SessionGuard> {
        let mut table = self.pool.lock();
        if let Some(session) = table.get(key) {
            return Ok(SessionGuard::new(self, session, permit.caller()));
        }

        let slot = self.make_room(&mut table, key, permit, may_evict)?;
        let health = self.health.tracker(&permit.caller().tenant, permit.server());
        let session = self.pool.insert(&mut table, key, permit, health, slot);
        Ok(SessionGuard::new(self, &session, permit.caller()))
    }

    /// Takes a place for one more session, under the tenant's limits and within its share of this node.
    fn make_room(
        &self,
        table: &mut SessionTable,
        key: &SessionKey,
        permit: &Permit,
        may_evict: bool,
    ) -> Result<Reservation> {
        for cap in tenant_caps(key, permit) {
            let group = key.group_of(cap.user.as_ref());
            if !self.pool.shrink(table, &group, (cap.max as usize).saturating_sub(1), may_evict) {
                return Err(self.no_room(&cap, may_evict));
            }
        }

        if let Some(user) = &key.user
            && !key.is_openapi
            && !self.pool.shrink(table, &key.group_of(Some(user)), MAX_PER_USER - 1, may_evict)
        {
            return Err(Error::new(
                Code::Overloaded,
                format!("all {MAX_PER_USER} sessions that this user may have are busy"),
            ));
        }

        let share = self.pool.share_of(key, permit.caller());
        loop {
            match share.try_take(1) {
                Ok(slot) => return Ok(slot),
                Err(_) if may_evict && self.pool.evict_for(table, key, &share) => {}
                Err(exceeded) => {
                    if may_evict {
                        self.metrics.count_node_refusal(NodeLimit::Sessions);
                    }
                    return Err(Error::no_room(exceeded, "sessions, and those that could be closed are busy"));
                }
            }
        }
    }

    /// The error for a tenant's cap that has been reached. Without `may_evict` it does not count as a refusal in the
    /// metrics, because the request goes on to the next worker.
    pub(super) fn no_room(&self, cap: &Cap, may_evict: bool) -> Error {
        if may_evict {
            self.limiter.refuse(cap)
        } else {
            Error::new(Code::RateLimited, "there is no room for a session")
        }
    }
}
