//! Settles an action, and lets its call go on or end.

use std::sync::Arc;

use chrono::Utc;
use serde::Deserialize;
use serde_json::{Value, json};
use toolway_mcp::{Arguments, Feature, RawJson, Schema};
use utoipa::ToSchema;

use super::{
    Action, ActionKind, ActionStatus,
    feasibility::{self, Feasibility},
    store,
};
use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Scope},
    audit,
    calls::{self, Answer, Moved},
    db::{self, Statement, Tx},
    tenants::TenantId,
};

/// The answer to an action: one of `approve`, `result` and `response`.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ActionAnswer {
    /// `true` lets the call run, or tries a login's server again. `false` denies the call, declines a question, or lets
    /// a run go on without the login.
    pub approve: Option<bool>,
    /// With `approve: false`: why. A model is told.
    pub reason: Option<String>,
    /// For an approval, when you have run the tool yourself: an MCP result, or any other value to be made into one.
    #[schema(value_type = Option<Value>)]
    pub result: Option<RawJson>,
    /// For a question: the MCP result of its request, such as `{"action": "accept", "content": {…}}`.
    #[schema(value_type = Option<Object>)]
    pub response: Option<RawJson>,
}

#[derive(Clone)]
enum Verdict {
    Approve,
    Deny(Option<String>),
    Result(RawJson),
    Response(RawJson),
    Expire,
    Withdraw,
    /// The call can no longer be sent, and fails with this error.
    Cancel(Error),
}

impl Verdict {
    fn status(&self) -> ActionStatus {
        match self {
            Self::Approve => ActionStatus::Approved,
            Self::Deny(_) => ActionStatus::Denied,
            Self::Result(_) | Self::Response(_) => ActionStatus::Answered,
            Self::Expire => ActionStatus::Expired,
            Self::Withdraw | Self::Cancel(_) => ActionStatus::Cancelled,
        }
    }
}

impl ActionAnswer {
    async fn verdict(self, action: &Action) -> Result<Verdict> {
        use ActionKind::{Approval, Authorization, Input};
        if self.reason.as_ref().is_some_and(|reason| reason.len() > 4096) {
            return Err(Error::invalid("`reason` may have 4,096 bytes"));
        }
        match (action.kind, self.approve, self.result, self.response) {
            (_, Some(false), None, None) => Ok(Verdict::Deny(self.reason)),
            (Approval | Authorization, Some(true), None, None) => Ok(Verdict::Approve),
            (Approval, None, Some(result), None) => Ok(Verdict::Result(as_tool_result(result))),
            (Input, None, None, Some(response)) => {
                check_response(action, &response).await.map(|()| Verdict::Response(response))
            }
            (Approval, ..) => Err(Error::invalid("an approval takes either `approve` or `result`")),
            (Authorization, ..) => Err(Error::invalid("a login is settled by its credential, or by `approve`")),
            (Input, ..) => Err(Error::invalid("a question takes either `response` or `\"approve\": false`")),
        }
    }
}

fn as_tool_result(value: RawJson) -> RawJson {
    if value.get("content").is_some_and(|content| content.as_str().starts_with('[')) {
        return value;
    }
    let text = value.read().unwrap_or_else(|_| value.to_string());
    let content = ("content", RawJson::of(&json!([{"type": "text", "text": text}])));
    [content].into_iter().chain(value.is_object().then_some(("structuredContent", value))).collect()
}

/// A response that the server would refuse costs the whole call, so it is refused here, where it can be given again.
async fn check_response(action: &Action, response: &RawJson) -> Result<()> {
    let request: Value = action.request.as_ref().and_then(|request| request.read().ok()).unwrap_or_default();
    let fits = async |schema: &Value, value: &RawJson, pointer: &str| {
        let value = Arguments::of(Some(value.clone()));
        let value = value.map_err(|_| Error::invalid(format!("`{pointer}` must be an object that repeats no key")))?;
        let Ok(schema) = Schema::compile(RawJson::of(schema)).await else { return Ok(()) };
        let mut violations = schema.violations(&value).await;
        violations.iter_mut().for_each(|violation| violation.pointer.insert_str(0, pointer));
        if violations.is_empty() {
            Ok(())
        } else {
            Err(Error::violating(violations, "the response does not fit the question", ""))
        }
    };
    let shape = match request["method"].as_str() {
        Some(method) if method == Feature::Roots.method() => {
            json!({"required": ["roots"], "properties": {"roots": {"type": "array", "items": {"required": ["uri"]}}}})
        }
        Some(method) if method == Feature::Sampling.method() => json!({"required": ["role", "content", "model"]}),
        _ => json!({"required": ["action"], "properties": {"action": {"enum": ["accept", "decline", "cancel"]}}}),
    };
    fits(&shape, response, "/response").await?;
    let mut form = request["params"]["requestedSchema"].clone();
    if !form.is_object() || response.field::<String>("action").is_none_or(|action| action != "accept") {
        return Ok(());
    }
    // A field with a default is filled in on the way to the server.
    let properties = form["properties"].clone();
    if let Some(Value::Array(required)) = form.get_mut("required") {
        required.retain(|name| properties[name.as_str().unwrap_or_default()].get("default").is_none());
    }
    fits(&form, &response.get("content").unwrap_or(RawJson::empty_object()), "/response/content").await
}

/// `false` means that the action could not be settled any more. `caller` is whoever has answered it.
async fn settle(
    gateway: &Arc<Gateway>,
    mut tx: Tx,
    action: &Action,
    verdict: Verdict,
    caller: Option<&Caller>,
) -> Result<bool> {
    let is_held = match &action.call_id {
        Some(call_id) => calls::lock(&mut tx, call_id).await?.is_some(),
        None => false,
    };
    let status = verdict.status();
    let response = if let Verdict::Response(response) = &verdict { Some(response) } else { None };
    if !store::settle(&mut tx, &action.id, status, response).await? {
        return Ok(false);
    }
    if let Some(caller) = caller {
        audit::Change::by(caller, &format!("action.{}", db::word(status)), &action.id).write(&mut tx).await?;
    }
    let Some(call_id) = &action.call_id else {
        return Moved::new(&mut tx, "", action.run_id.clone(), false).await?.commit(gateway, tx).await.map(|()| true);
    };
    let denied = |detail: String| Some(Err(Error::new(Code::Denied, detail)));
    let ending = match verdict {
        _ if action.kind == ActionKind::Input => None,
        Verdict::Deny(_) | Verdict::Expire if action.kind == ActionKind::Authorization => {
            let detail = format!("server `{}`: it needs a login, and nobody has signed in", action.server);
            Some(Err(Error::new(Code::AuthorizationRequired, detail)))
        }
        Verdict::Deny(None) => denied("the call was denied".into()),
        Verdict::Deny(Some(reason)) => denied(format!("the call was denied: {reason}")),
        Verdict::Expire => denied("the call was denied: nobody approved it in time".into()),
        Verdict::Cancel(error) => Some(Err(error)),
        Verdict::Result(result) => Some(Ok(Answer::new(call_id.clone(), result, false))),
        _ => None,
    };
    let moved = match ending {
        Some(outcome) => calls::finish(&mut tx, call_id, &outcome).await?,
        None => calls::resume(&mut tx, call_id, is_held).await?,
    };
    moved.commit(gateway, tx).await.map(|()| true)
}

async fn settle_unasked(gateway: &Arc<Gateway>, tenant: &TenantId, id: &str, verdict: Verdict) -> Result<()> {
    let mut tx = gateway.db.begin_for(tenant).await?;
    let Some(action) = store::get(&mut tx, id, 0).await? else { return Ok(()) };
    settle(gateway, tx, &action, verdict, None).await.map(drop)
}

/// The server no longer waits for the answer to this question, or the run for this login.
pub(crate) async fn withdraw(gateway: &Arc<Gateway>, tenant: &TenantId, id: &str) -> Result<()> {
    settle_unasked(gateway, tenant, id, Verdict::Withdraw).await
}

/// Cancels an approval whose call can no longer be sent, and fails that call.
pub(super) async fn cancel(gateway: &Arc<Gateway>, tenant: &TenantId, id: &str, cause: Error) -> Result<()> {
    settle_unasked(gateway, tenant, id, Verdict::Cancel(cause)).await
}

async fn settle_found(gateway: &Arc<Gateway>, query: Statement<'_>, verdict: Verdict) -> Result<()> {
    for (tenant, id) in store::find(gateway, query).await? {
        settle_unasked(gateway, &tenant, &id, verdict.clone()).await?;
    }
    Ok(())
}

pub(crate) async fn expire_overdue(gateway: &Arc<Gateway>) -> Result<()> {
    settle_found(gateway, sqlx::query(store::OVERDUE), Verdict::Expire).await
}

/// Lets whatever waits for a credential go on, if that has been stored since it last tried.
pub(crate) async fn settle_logins(gateway: &Arc<Gateway>, tenant: Option<&TenantId>) -> Result<()> {
    settle_found(gateway, sqlx::query(store::CONNECTED).bind(tenant.map(|id| &**id)), Verdict::Approve).await
}

/// Lets whatever waits for a tenant's own credential for `server` try again, in one tenant or in all.
pub(crate) async fn retry_logins(gateway: &Arc<Gateway>, tenant: Option<&TenantId>, server: &str) -> Result<()> {
    let query = sqlx::query(store::TENANTS_LOGINS).bind(tenant.map(|id| &**id)).bind(server);
    settle_found(gateway, query, Verdict::Approve).await
}

impl Gateway {
    /// Answers an action, and gives it.
    ///
    /// # Errors
    /// The caller lacks the scope for this kind, the answer does not fit, the action is already settled, or an
    /// approval cannot be carried out.
    pub async fn answer_action(self: &Arc<Self>, caller: &Caller, id: &str, answer: ActionAnswer) -> Result<Action> {
        let action = self.get_action(caller, id).await?;
        match (action.kind, &action.run_id) {
            (ActionKind::Approval, _) => caller.require(Scope::Approve)?,
            (_, Some(_)) => caller.require_any(&[Scope::Call, Scope::Run])?,
            (_, None) => caller.require(Scope::Call)?,
        }
        let verdict = answer.verdict(&action).await?;
        let (tenant, status) = (&caller.tenant.id, verdict.status());
        let lets_call_go_on = action.kind == ActionKind::Approval && status != ActionStatus::Denied;
        if lets_call_go_on
            && action.status == ActionStatus::Pending
            && let Feasibility::Impossible(cause) =
                feasibility::of(self, tenant, &action, status == ActionStatus::Approved).await?
        {
            cancel(self, tenant, id, cause).await?;
        } else if settle(self, self.db.begin(caller).await?, &action, verdict, Some(caller)).await? {
            // The answer is committed, so a failure to read it back must not look like a refusal.
            let settled = Action { status, answered_at: Some(Utc::now()), ..action };
            return Ok(self.get_action(caller, id).await.unwrap_or(settled));
        }
        Err(self.why_unanswerable(caller, id).await?)
    }

    async fn why_unanswerable(&self, caller: &Caller, id: &str) -> Result<Error> {
        let action = self.get_action(caller, id).await?;
        let status = if action.status == ActionStatus::Pending { ActionStatus::Expired } else { action.status };
        let mut detail = format!("the action is already {}", db::word(status));
        if let Some(call_id) = action.call_id.filter(|_| status == ActionStatus::Cancelled)
            && let Some(error) = calls::error_of(&mut self.db.begin(caller).await?, &call_id).await?
            && error.code != Code::Cancelled
        {
            detail = format!("the action is cancelled, because its call cannot go on: {}", error.detail);
        }
        Ok(Error::new(Code::Conflict, detail))
    }
}
