//! The rows of actions. One that has a call is changed only under that call's lock.

use sqlx::{Row, postgres::PgRow};
use toolway_mcp::RawJson;

use super::{Action, ActionStatus};
use crate::{
    Gateway, Result,
    db::{self, Columns, Statement, Tx},
    tenants::TenantId,
    vault::{PayloadColumn, PayloadKey},
};

/// A query for actions as `a`, whose `$1` is the most bytes to read of the arguments. Each one's call is looked up
/// as in [`db::rows_by`].
macro_rules! select_actions {
    ($from:expr, $rest:literal) => {
        sqlx::query(concat!(
            "SELECT a.id, kind, a.status, a.run_id, call_id, a.end_user, a.server, tool, request, login_url, a.created_at,
                    expires_at, answered_at, CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments
             FROM ",
            $from,
            " AS a LEFT JOIN LATERAL (SELECT tool, arguments FROM calls WHERE id = a.call_id OFFSET 0) AS call ON true ",
            $rest
        ))
    };
}
pub(super) use select_actions;

/// Runs one of the queries that [`select_actions`] makes.
pub(super) async fn fetch(tx: &mut Tx, query: Statement<'_>) -> Result<Vec<Action>> {
    let (rows, key) = (query.fetch_all(&mut **tx).await?, tx.payload_key().await?);
    rows.iter().map(|row| read(&key, row)).collect()
}

fn read(key: &PayloadKey, row: &PgRow) -> Result<Action> {
    let call_id: Option<&str> = row.try_get("call_id")?;
    Ok(Action {
        id: row.try_get("id")?,
        kind: row.word("kind")?,
        status: row.word("status")?,
        run_id: row.try_get("run_id")?,
        call_id: call_id.map(str::to_owned),
        user: row.user()?,
        server: row.try_get("server")?,
        tool: row.try_get("tool")?,
        arguments: key.raw(row, PayloadColumn::CALL_ARGUMENTS.of(call_id.unwrap_or_default()))?,
        request: key.raw(row, PayloadColumn::ACTION_REQUEST.of(row.try_get("id")?))?,
        authorization_url: row.try_get("login_url")?,
        created_at: row.try_get("created_at")?,
        expires_at: row.try_get("expires_at")?,
        answered_at: row.try_get("answered_at")?,
    })
}

pub(super) async fn get(tx: &mut Tx, id: &str, max_bytes: i32) -> Result<Option<Action>> {
    Ok(fetch(tx, select_actions!("actions", "WHERE a.id = $2").bind(max_bytes).bind(id)).await?.pop())
}

pub(crate) async fn of_calls(tx: &mut Tx, calls: &[String], max_bytes: i32) -> Result<Vec<Action>> {
    let query = select_actions!(db::rows_by!("actions", "call_id"), "ORDER BY a.id").bind(max_bytes).bind(calls);
    fetch(tx, query).await
}

/// The logins that these runs have needed in order to start.
pub(crate) async fn of_starts(tx: &mut Tx, runs: &[String]) -> Result<Vec<Action>> {
    let query = select_actions!(db::rows_by!("actions", "run_id"), "WHERE call_id IS NULL ORDER BY a.id");
    fetch(tx, query.bind(0).bind(runs)).await
}

/// `false` means that it was settled before, or that an answer comes after its expiry.
pub(super) async fn settle(tx: &mut Tx, id: &str, status: ActionStatus, response: Option<&RawJson>) -> Result<bool> {
    let update = sqlx::query(
        "UPDATE actions SET status = $2, answer = $3, answered_at = now()
         WHERE id = $1 AND status = 'pending' AND (expires_at > now() OR $2 IN ('expired', 'cancelled'))",
    );
    let key = tx.payload_key().await?;
    let response = response.map(|response| key.seal(PayloadColumn::ACTION_ANSWER.of(id), response.as_bytes()));
    let update = update.bind(id).bind(db::word(status)).bind(response);
    Ok(update.execute(&mut **tx).await?.rows_affected() == 1)
}

pub(crate) async fn withdraw_all(tx: &mut Tx, call_id: &str) -> Result<()> {
    let update =
        "UPDATE actions SET status = 'cancelled', answered_at = now() WHERE call_id = $1 AND status = 'pending'";
    sqlx::query(update).bind(call_id).execute(&mut **tx).await?;
    Ok(())
}

pub(crate) async fn any_pending(tx: &mut Tx, call_id: &str) -> Result<bool> {
    let query = sqlx::query_scalar("SELECT EXISTS (SELECT FROM actions WHERE call_id = $1 AND status = 'pending')");
    Ok(query.bind(call_id).fetch_one(&mut **tx).await?)
}

/// `None` while a question is open; then its response, if it got one.
pub(crate) async fn response(gateway: &Gateway, tenant: &TenantId, id: &str) -> Result<Option<Option<RawJson>>> {
    let query = sqlx::query("SELECT answer FROM actions WHERE id = $1 AND status <> 'pending'").bind(id);
    let mut tx = gateway.db.begin_for(tenant).await?;
    let (row, key) = (query.fetch_optional(&mut *tx).await?, tx.payload_key().await?);
    row.map(|row| key.raw(&row, PayloadColumn::ACTION_ANSWER.of(id))).transpose()
}

pub(super) const OVERDUE: &str =
    "SELECT tenant_id, id FROM actions WHERE status = 'pending' AND expires_at <= now() LIMIT 1000";
pub(super) const TENANTS_LOGINS: &str = "
    SELECT tenant_id, id FROM actions
    WHERE status = 'pending' AND login_owner = '' AND ($1::text IS NULL OR tenant_id = $1) AND server = $2";
pub(super) const CONNECTED: &str = "
    SELECT tenant_id, actions.id FROM actions JOIN credentials USING (tenant_id, server)
    WHERE status = 'pending' AND login_owner = credentials.end_user AND connected_at > tried_at
    AND ($1::text IS NULL OR tenant_id = $1) LIMIT 1000";

/// The actions that one of those queries finds, across tenants.
pub(super) async fn find(gateway: &Gateway, query: Statement<'_>) -> Result<Vec<(TenantId, String)>> {
    let rows = query.persistent(false).fetch_all(&mut *gateway.db.begin_system().await?).await?;
    rows.iter().map(|row| Ok((row.word("tenant_id")?, row.try_get("id")?))).collect()
}
