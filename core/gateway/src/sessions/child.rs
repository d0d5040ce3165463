//! Finds the memory for a session's child process, by closing idle sessions if it has to.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{Sessions, key::SessionKey, session::LiveSession};
use crate::{
    access::Permit,
    base::{Code, Error, Name, Result, SessionId},
    children::{Availability, Child, Demand, EvictionCandidate},
    settings::{ServerKind, StoredServer, endpoint::Program},
    telemetry::NodeLimit,
};

/// The longest wait for a program's first child to show how much memory it takes.
const MAX_WAIT_FOR_ESTIMATE: Duration = Duration::from_secs(20);

/// Returns `None` unless the server is a child process.
fn demand_of(tenant: &Name, user: Option<Arc<str>>, server: &StoredServer) -> Option<Demand> {
    let program = match server.settings.kind().ok()? {
        ServerKind::Template { name, .. } => name.to_owned(),
        // A command's arguments can hold secrets, and this name is logged.
        ServerKind::Command { .. } => format!("{tenant}/{}", server.name),
        ServerKind::Url { .. } | ServerKind::OpenApi { .. } | ServerKind::Builtin(_) | ServerKind::Toolset => {
            return None;
        }
    };
    Some(Demand { tenant: Some(tenant.clone()), user, program })
}

impl Sessions {
    /// Fails if the session would be new and its child does not fit, so that the request goes on to another worker.
    pub(super) fn check_room_for_child(&self, key: &SessionKey, permit: &Permit, may_evict: bool) -> Result<()> {
        let caller = permit.caller();
        let Some(demand) = demand_of(&caller.tenant.name, key.holder(caller), permit.server()) else { return Ok(()) };
        if self.pool.lock().get(key).is_some() {
            return Ok(());
        }
        let fits = match self.children.promise(&demand) {
            Availability::Enough => true,
            Availability::Soon | Availability::Unknown => may_evict,
            Availability::Short => {
                may_evict
                    && (self.children.may_try(&demand)
                        || self.first_to_evict(&self.children.evictable_for(&demand), &demand).is_some())
            }
        };
        if fits { Ok(()) } else { Err(self.refuse_child(may_evict)) }
    }

    /// Waits for the program's install and for memory.
    pub(super) async fn admit_child(&self, session: &LiveSession, program: &Program) -> Result<Arc<Child>> {
        let demand = demand_of(&session.tenant_name, session.holder.clone(), &session.server);
        let demand = demand.ok_or_else(|| Error::internal("the server is no child process"))?;
        // Shorter than the request's own wait, so that the request is told what it has waited for.
        let patience = session.server.settings.timeout().mul_f32(0.9);
        let deadline = Instant::now() + patience;
        let child = self
            .children
            .prepare(demand.clone(), session.id.clone(), session.in_flight.clone(), program, deadline)
            .await?;

        let estimate_deadline = Instant::now() + MAX_WAIT_FOR_ESTIMATE.min(patience / 2);
        loop {
            match child.try_admit() {
                Availability::Enough => return Ok(child),
                Availability::Soon => {}
                Availability::Unknown if Instant::now() < estimate_deadline => {}
                Availability::Unknown | Availability::Short => match self.evict_for(&demand) {
                    Some(evicted) => {
                        child.note_eviction(&evicted.id);
                        evicted.close();
                        continue;
                    }
                    None if child.admit_on_trial() => return Ok(child),
                    None => break,
                },
            }
            if timeout_at(deadline, self.children.next_measurement()).await.is_err() {
                break;
            }
        }

        // Without the session, the next request is free to go to another worker.
        self.pool.remove(session);
        session.close_when_idle();
        Err(self.refuse_child(true))
    }

    /// Without `is_final`, it does not count as a refusal in the metrics, because the request goes on.
    fn refuse_child(&self, is_final: bool) -> Error {
        if is_final {
            self.metrics.count_node_refusal(NodeLimit::Memory);
        }
        Error::new(Code::Overloaded, "this worker has no memory for another stdio server, and no idle one to close")
    }

    /// Takes a session that carries no request out of the pool, for the caller to close.
    fn evict_for(&self, demand: &Demand) -> Option<Arc<LiveSession>> {
        let children = self.children.evictable_for(demand);
        loop {
            let candidate = self.first_to_evict(&children, demand)?;
            // A request may have taken the session in the meantime.
            let is_still_free = |session: &LiveSession| session.id == candidate.id && is_among(session, &children);
            if let Some(evicted) = self.pool.remove_where(is_still_free).pop() {
                return Some(evicted);
            }
        }
    }

    /// The session with the largest holding, and among equals the least recently used one. There is none if closing all
    /// that may be closed would still not be enough.
    fn first_to_evict(
        &self,
        children: &HashMap<SessionId, EvictionCandidate>,
        demand: &Demand,
    ) -> Option<Arc<LiveSession>> {
        let found = self.pool.find(|session| is_among(session, children));
        if !self.children.is_worth_closing(&found.iter().map(|session| &session.id).collect(), demand) {
            return None;
        }
        found
            .into_iter()
            .max_by_key(|session| (children.get(&session.id).map(|child| child.holding), session.idle_for()))
    }
}

/// Whether the session's child may be closed, and the session itself is free to go.
fn is_among(session: &LiveSession, children: &HashMap<SessionId, EvictionCandidate>) -> bool {
    children.get(&session.id).is_some_and(|child| session.is_evictable(child.evictable))
}
