//! Admits a durable call on whichever worker holds its session.
//!
//! The call itself is never sent from here to another worker. Its row names that worker, which then claims it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::NewDurableCall;
use crate::{
    access::{Permit, Use},
    base::{Age, Code, Error, NodeId, Result},
    calls::{Admitted, Calls, Decision, ProposedCall, admission::Ruling},
    rpc::Json,
    sessions::{Routed, SessionGuard, SessionRequest},
};

/// A call that admission has not denied.
pub(super) enum Placed {
    Here(Box<Admitted>),
    OnWorker(NodeId, Ruling),
}

impl Placed {
    pub(super) fn ruling(&self) -> &Ruling {
        match self {
            Self::Here(admitted) => &admitted.ruling,
            Self::OnWorker(_, ruling) => ruling,
        }
    }
}

impl Calls {
    /// Admits a call that a run's model has made. Whatever the decision is, the run stores the call.
    pub(crate) async fn prepare(&self, permit: Permit, call: ProposedCall) -> NewDurableCall {
        match self.admit_anywhere(permit.clone(), call.clone()).await {
            Ok(Placed::Here(admitted)) if admitted.ruling.needs_approval => {
                NewDurableCall::awaiting_approval(&admitted)
            }
            Ok(Placed::Here(admitted)) => NewDurableCall::ready_to_send(*admitted),
            Ok(Placed::OnWorker(worker, ruling)) => NewDurableCall::waiting(&permit, &call, ruling, Some(worker)),
            Err(error) if can_wait_for(&error, true) => NewDurableCall::deferred(&permit, &call).because_of(error),
            Err(error) => NewDurableCall::denied(&permit, &call, error),
        }
    }

    /// An error means that the call is denied, or that no worker could be reached.
    pub(super) async fn admit_anywhere(&self, permit: Permit, call: ProposedCall) -> Result<Placed> {
        let request = AdmitCall { call, refresh_tools: false };
        match self.sessions.route(&permit, &request).await? {
            Routed::Local(session) => {
                Ok(Placed::Here(Box::new(unless_denied(self.admit(permit, session, request.call).await)?)))
            }
            Routed::Remote(Json((worker, ruling))) => Ok(Placed::OnWorker(worker, ruling)),
        }
    }
}

/// Whether a durable call waits after this error, instead of failing. It waits for its turn under a limit and for the end
/// of an outage. Only a run's call also waits for a login.
pub(crate) fn can_wait_for(error: &Error, is_in_run: bool) -> bool {
    matches!(error.code, Code::RateLimited | Code::Unavailable) || (is_in_run && error.login.is_some())
}

fn unless_denied(decision: Decision) -> Result<Admitted> {
    match decision {
        Decision::Deny(error) => Err(error),
        Decision::NeedsApproval(admitted) | Decision::Send(admitted) => Ok(admitted),
    }
}

/// Asks the worker that holds a call's session to admit the call without sending it. The reply names that worker.
#[derive(Serialize, Deserialize)]
pub(crate) struct AdmitCall {
    pub(super) call: ProposedCall,
    /// Whether to fetch the server's tools first, which shows whether it is up and still has the tool.
    pub(super) refresh_tools: bool,
}

impl SessionRequest for AdmitCall {
    const NAME: &str = "admit_call";
    type Handler = Calls;
    type Output = Json<(NodeId, Ruling)>;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.call.tool)
    }

    fn needs_worker(&self) -> bool {
        true
    }

    async fn run(self, calls: &Arc<Calls>, permit: Permit, session: SessionGuard) -> Result<Self::Output> {
        if self.refresh_tools {
            calls.catalogs.tools(&session, Age::FetchedAfter(Instant::now())).await?;
        }
        let admitted = unless_denied(calls.admit(permit, session, self.call).await)?;
        Ok(Json((calls.cluster.node_id().clone(), admitted.ruling)))
    }
}
