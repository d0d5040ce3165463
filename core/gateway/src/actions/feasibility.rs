//! Finds out whether an approval can still be carried out.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Action, answer};
use crate::{Code, Error, Gateway, Result, calls::StoredCall, tenants::TenantId};

/// A server that takes longer to connect or to list its tools gets the benefit of the doubt.
const SERVER_PATIENCE: Duration = Duration::from_secs(3);
const BATCH: i64 = 200;

pub(super) enum Feasibility {
    Possible,
    /// The call can never be sent, for this reason.
    Impossible(Error),
}

/// Whether an error means that the call's caller, server or tool is no longer what the call was made for.
fn is_final(error: &Error) -> bool {
    use Code::{Conflict, Forbidden, InvalidArguments, NotFound, ToolChanged, Unauthenticated};
    matches!(error.code, Conflict | Forbidden | InvalidArguments | NotFound | ToolChanged | Unauthenticated)
}

/// Takes the call of an approval along its path, up to the send. `is_sent` is false where the approver has run the tool.
///
/// # Errors
/// The call would fail now, but may succeed later: its server is down, say. The approval then goes on waiting.
pub(super) async fn of(
    gateway: &Arc<Gateway>,
    tenant: &TenantId,
    action: &Action,
    is_sent: bool,
) -> Result<Feasibility> {
    let Some(call) = StoredCall::read(&gateway.db, tenant, action.call_id.as_deref().unwrap_or_default()).await? else {
        return Ok(Feasibility::Possible);
    };
    // Another node may just have changed the key or the server.
    gateway.catch_up(Duration::ZERO).await;
    let checked = match is_sent {
        true => timeout(SERVER_PATIENCE, call.check(gateway)).await.unwrap_or(Ok(())),
        false => call.caller(gateway).await.map(drop),
    };
    let Err(error) = checked else { return Ok(Feasibility::Possible) };
    match error.code {
        _ if is_final(&error) => Ok(Feasibility::Impossible(error)),
        // An approved call waits for its turn or for a worker, and a run's call waits for a login.
        Code::RateLimited | Code::Unavailable => Ok(Feasibility::Possible),
        _ if error.need.is_some() && action.run_id.is_some() => Ok(Feasibility::Possible),
        _ => Err(error.dispatched(false).with(|it| it.detail.push_str(". The approval still waits; answer it again"))),
    }
}

/// Something that has been taken away for good.
#[derive(Clone, Copy)]
pub(crate) enum Revoked<'a> {
    /// A key, by its id.
    Key(&'a str),
    Server(&'a str),
    TokensOf(&'a str),
}

/// Takes the approvals that depended on it out of the inbox. Any that this misses is found when it is answered.
pub(crate) async fn cancel_impossible_approvals(gateway: &Arc<Gateway>, tenant: &TenantId, revoked: Revoked<'_>) {
    let (gateway, tenant) = (gateway.clone(), tenant.clone());
    let filter = match revoked {
        Revoked::Key(id) => [Some(id), None, None],
        Revoked::Server(name) => [None, Some(name), None],
        Revoked::TokensOf(user) => [None, None, Some(user)],
    };
    let filter = filter.map(|value| value.map(str::to_owned));
    let cancelling = gateway.tasks.clone().spawn(async move { cancel_matching(&gateway, &tenant, &filter).await });
    let _ = timeout(SERVER_PATIENCE, cancelling).await;
}

async fn cancel_matching(
    gateway: &Arc<Gateway>,
    tenant: &TenantId,
    [key, server, user]: &[Option<String>; 3],
) -> Result<()> {
    let mut after = String::new();
    loop {
        let waiting = sqlx::query_as(
            "SELECT actions.id, call_id FROM actions JOIN calls ON calls.id = call_id
             WHERE actions.status = 'pending' AND kind = 'approval' AND calls.status = 'requires_action'
               AND actions.id > $1 AND (key_id = $2 OR calls.server = $3 OR calls.end_user = $4)
             ORDER BY actions.id LIMIT $5",
        );
        let waiting = waiting.persistent(false).bind(after.clone()).bind(key).bind(server).bind(user).bind(BATCH);
        let waiting: Vec<(String, String)> = waiting.fetch_all(&mut *gateway.db.begin_for(tenant).await?).await?;
        if waiting.is_empty() {
            return Ok(());
        }
        for (action, call) in waiting {
            if let Some(call) = StoredCall::read(&gateway.db, tenant, &call).await?
                && let Some(error) = call.permit(gateway).await.err().filter(is_final)
            {
                answer::cancel(gateway, tenant, &action, error).await?;
            }
            after = action;
        }
    }
}
