//! What a call or run waits for: an approval, the answer to a server's question, or a login.
//!
//! - An action is settled exactly once: by an answer, by its expiry, or by the end of its call.
//! - An approval covers the stored arguments and where the server points, and holds nothing while it waits.
//! - An approval is accepted only if its call can be sent. One whose call never can be is cancelled.
//! - A login is settled by the credential that it waits for, on whichever node that is stored.
//! - Expiry denies a call, declines a question, and lets a run go on without a login.

mod answer;
mod feasibility;
mod opening;
mod store;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::{IntoParams, ToSchema};

pub use self::answer::ActionAnswer;
pub(crate) use self::{
    answer::{expire_overdue, retry_logins, settle_logins, withdraw},
    feasibility::{Revoked, cancel_impossible_approvals},
    opening::Opening,
    store::{any_pending, of_calls, of_starts, response, withdraw_all},
};
use crate::{
    Error, Gateway, Page, Paging, Result,
    access::{Caller, Scope},
    calls::{LISTED_BYTES, WHOLE},
    db,
};

const SCOPES: [Scope; 3] = [Scope::Call, Scope::Run, Scope::Approve];

/// Something that a call or run waits for.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Action {
    /// Its id.
    pub id: String,
    /// `approval`, `input` for a server's question, or `authorization` for a login.
    #[schema(value_type = String)]
    pub kind: ActionKind,
    /// `pending`, `approved`, `denied`, `answered`, `expired`, or `cancelled` where nothing waits for it any more.
    #[schema(value_type = String)]
    pub status: ActionStatus,
    /// Its run.
    pub run_id: Option<String>,
    /// Its call. A login that a run needs in order to start has none.
    pub call_id: Option<String>,
    /// Its end user.
    pub user: Option<String>,
    /// Its server.
    pub server: String,
    /// The call's tool.
    pub tool: Option<String>,
    /// The call's arguments. A list leaves out those over 64 KiB.
    #[schema(value_type = Option<Object>)]
    pub arguments: Option<RawJson>,
    /// For `input`: the server's `method` and `params`.
    #[schema(value_type = Option<Object>)]
    pub request: Option<RawJson>,
    /// For `authorization`, where OAuth applies: the page at which to sign in.
    pub authorization_url: Option<String>,
    /// When it was raised.
    pub created_at: DateTime<Utc>,
    /// When it expires, if it is not answered.
    pub expires_at: DateTime<Utc>,
    /// When it was settled.
    pub answered_at: Option<DateTime<Utc>>,
}

impl Action {
    fn is_visible_to(&self, caller: &Caller) -> bool {
        self.tool.as_ref().map_or_else(|| caller.may_see(&self.server), |tool| caller.may_call(&self.server, tool))
    }
}

/// What an action asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActionKind {
    /// Leave to make a call.
    Approval,
    /// The answer to a server's question.
    Input,
    /// A credential for its server.
    Authorization,
}

/// Whether and how an action has been settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActionStatus {
    /// It waits.
    Pending,
    /// The call may go ahead, or the credential has come.
    Approved,
    /// The call was refused, or the question declined.
    Denied,
    /// A response or a result was given.
    Answered,
    /// Nobody answered in time.
    Expired,
    /// Its call has ended or can no longer be sent, or the server has taken the question back.
    Cancelled,
}

/// Which actions are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ActionFilter {
    /// Only those with this status.
    #[param(inline)]
    pub status: Option<ActionStatus>,
    /// Only those of this kind.
    #[param(inline)]
    pub kind: Option<ActionKind>,
    /// Only those of this call.
    pub call_id: Option<String>,
    /// Only those of this run.
    pub run_id: Option<String>,
    /// Only those of this end user.
    pub user: Option<String>,
    /// Only those of this server.
    pub server: Option<String>,
    /// Only those of this tool.
    pub tool: Option<String>,
}

impl Gateway {
    /// Lists actions, the newest first.
    ///
    /// # Errors
    /// The caller has none of `call`, `run` and `approve`.
    pub async fn list_actions(&self, caller: &Caller, filter: &ActionFilter, paging: &Paging) -> Result<Page<Action>> {
        caller.require_any(&SCOPES)?;
        let query = store::select_actions!(
            "actions",
            "WHERE ($2::text IS NULL OR a.id < $2) AND ($3::text IS NULL OR a.status = $3)
               AND ($4::text IS NULL OR kind = $4) AND ($5::text IS NULL OR call_id = $5)
               AND ($6::text IS NULL OR a.run_id = $6) AND ($7::text IS NULL OR a.end_user = $7)
               AND ($8::text IS NULL OR a.server = $8) AND ($9::text IS NULL OR tool = $9)
             ORDER BY a.id DESC LIMIT $10"
        );
        let query = query.persistent(false).bind(LISTED_BYTES).bind(&paging.cursor).bind(filter.status.map(db::word));
        let query = query.bind(filter.kind.map(db::word)).bind(&filter.call_id).bind(&filter.run_id).bind(&filter.user);
        let query = query.bind(&filter.server).bind(&filter.tool).bind(paging.fetch()?);
        let mut page =
            paging.page(store::fetch(&mut self.db.begin(caller).await?, query).await?, |it| it.id.clone())?;
        page.data.retain(|action| action.is_visible_to(caller));
        Ok(page)
    }

    /// Gives one action.
    ///
    /// # Errors
    /// The caller has none of `call`, `run` and `approve`, or there is no such action.
    pub async fn get_action(&self, caller: &Caller, id: &str) -> Result<Action> {
        caller.require_any(&SCOPES)?;
        let action = store::get(&mut self.db.begin(caller).await?, id, WHOLE).await?;
        action.filter(|it| it.is_visible_to(caller)).ok_or_else(|| Error::not_found("action", id))
    }
}
