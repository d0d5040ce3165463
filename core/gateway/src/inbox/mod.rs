//! Lists and answers actions, and lets their calls and runs go on.
//!
//! - An approval covers the stored arguments and the server's destination. Nothing is held while it waits.
//! - An approval is accepted only if its call can be sent. One whose call never can be is cancelled.
//! - A login is settled by the credential that it waits for, on whichever node that is stored.
//! - Expiry denies a call, declines a question, and lets a run go on without its login.

mod answer;
mod feasibility;
mod rules;
mod settle;

use std::sync::Arc;

pub use self::answer::ActionAnswer;
use self::{feasibility::Feasibility, settle::Resolution};
use crate::{
    access::Caller,
    actions::{self, Action, ActionFilter, ActionKind, ActionStatus, WHOLE},
    base::{ActionId, Code, Error, Lifecycle, Page, Paging, Result},
    calls::{self, Calls},
    cluster::Cluster,
    failure::{CallError, Failure},
    settings::Scope,
    store::Db,
};

/// Any of these lets a caller see actions.
const READ_SCOPES: [Scope; 3] = [Scope::Call, Scope::Run, Scope::Approve];

/// The actions that calls and runs wait for.
pub struct Inbox {
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    calls: Arc<Calls>,
}

/// Why an answer was not accepted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AnswerError {
    /// The answer itself was refused.
    #[error(transparent)]
    Refused(#[from] Error),
    /// The approved call would fail now, because its server is down, for example. The approval goes on waiting.
    #[error(transparent)]
    CallWouldFail(CallError),
}

impl AnswerError {
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Refused(error) => error,
            Self::CallWouldFail(failure) => failure.error,
        }
    }
}

impl From<AnswerError> for Failure {
    fn from(error: AnswerError) -> Self {
        match error {
            AnswerError::Refused(error) => error.into(),
            AnswerError::CallWouldFail(failure) => failure.into(),
        }
    }
}

impl Inbox {
    pub(crate) fn new(lifecycle: Arc<Lifecycle>, db: Arc<Db>, cluster: Arc<Cluster>, calls: Arc<Calls>) -> Arc<Self> {
        Arc::new(Self { lifecycle, db, cluster, calls })
    }

    /// Lists actions, the newest first.
    ///
    /// # Errors
    /// The caller has none of the scopes `call`, `run` and `approve`.
    pub async fn list(&self, caller: &Caller, filter: &ActionFilter, paging: &Paging) -> Result<Page<Action>> {
        caller.require_any(&READ_SCOPES)?;
        let actions = actions::list(&mut self.db.begin_list(caller, &caller.memory()).await?, filter, paging).await?;
        let mut page = paging.page(actions, |action| action.id.to_string())?;
        page.data.retain(|action| may_see(caller, action));
        Ok(page)
    }

    /// Returns one action.
    ///
    /// # Errors
    /// The caller has none of the scopes `call`, `run` and `approve`, or there is no such action.
    pub async fn get(&self, caller: &Caller, id: &ActionId) -> Result<Action> {
        caller.require_any(&READ_SCOPES)?;
        let action = actions::get(&mut self.db.begin(caller).await?, id, WHOLE).await?;
        action.filter(|action| may_see(caller, action)).ok_or_else(|| Error::not_found("action", id))
    }

    /// Answers an action, and returns it.
    ///
    /// # Errors
    /// The caller lacks the scope for this kind of action, the answer does not fit it, it is settled already, or an
    /// approval can no longer be carried out.
    pub async fn answer(&self, caller: &Caller, id: &ActionId, answer: ActionAnswer) -> Result<Action, AnswerError> {
        let action = self.get(caller, id).await?;
        match (action.kind, &action.run_id) {
            (ActionKind::Approval, _) => caller.require(Scope::Approve)?,
            (ActionKind::Tool, _) => caller.require(Scope::Run)?,
            (_, Some(_)) => caller.require_any(&[Scope::Call, Scope::Run])?,
            (_, None) => caller.require(Scope::Call)?,
        }
        let resolution = answer.resolution(&action).await?;

        match self.feasibility(&caller.tenant.id, &action, &resolution).await? {
            Feasibility::Possible => {}
            Feasibility::NotNow(cause) => return Err(AnswerError::CallWouldFail(cause)),
            Feasibility::Impossible(cause) => {
                self.settle_by_id(&caller.tenant.id, id, Resolution::Cancel(cause)).await?;
                return Err(self.why_unanswerable(caller, id).await?.into());
            }
        }

        let (resolution, trail) = self.apply_rules(&caller.tenant.id, &action, resolution).await?;
        let status = resolution.status();
        if !self.settle(self.db.begin(caller).await?, &action, resolution, &trail, Some(caller)).await? {
            return Err(self.why_unanswerable(caller, id).await?.into());
        }
        // The answer is committed, so a failure to read it back must not look like a refusal.
        let as_settled = Action { status, answered_at: Some(chrono::Utc::now()), ..action };
        Ok(self.get(caller, id).await.unwrap_or(as_settled))
    }

    async fn why_unanswerable(&self, caller: &Caller, id: &ActionId) -> Result<Error> {
        let action = self.get(caller, id).await?;
        // An action that is still pending has run out of time, and the sweep has yet to reach it.
        let status = if action.status == ActionStatus::Pending { ActionStatus::Expired } else { action.status };

        if status == ActionStatus::Cancelled
            && let Some(call_id) = &action.call_id
            && let Some(failure) = calls::error_of(&mut self.db.begin(caller).await?, call_id).await?
            && failure.code != Code::Cancelled
        {
            let detail = format!("the action is cancelled, because its call cannot go on: {}", failure.detail);
            return Ok(Error::new(Code::Conflict, detail));
        }
        Ok(Error::new(Code::Conflict, format!("the action is already {status}")))
    }
}

fn may_see(caller: &Caller, action: &Action) -> bool {
    // An answer makes the run go on, so it takes the right to its agent too.
    let lacks_agent =
        caller.has_allowed_agents() && !action.run_agent.as_ref().is_some_and(|it| caller.may_start_agent(it));
    let is_of_visible_run = !lacks_agent && action.run_tag.as_ref().is_some_and(|tag| caller.may_see_run(tag));
    if action.kind == ActionKind::Tool {
        return is_of_visible_run && caller.has(Scope::Run);
    }
    // A caller with `allowed_agents` often has no `allowed_tools`, so the checks below would show it every action.
    if caller.has_allowed_agents() && !caller.has(Scope::Call) && !is_of_visible_run {
        return false;
    }
    match action.called_server.as_ref().zip(action.tool.as_ref()) {
        Some((server, tool)) => caller.may_see_call(server, tool, action.source.as_ref()),
        None => caller.may_see(&action.server) || caller.reachable_server(&action.server).is_some(),
    }
}
