//! The SQL for the table `actions`.

use chrono::{DateTime, Utc};
use sqlx::{Postgres, postgres::PgArguments, query::QueryAs};
use toolway_mcp::RawJson;

use super::{Action, ActionFilter, ActionKind, ActionStatus, ApprovalReason, LISTED_BYTES, NewAction, Waiter};
use crate::{
    base::{ActionId, CallId, KeyId, Paging, Result, RunId, Source, Status, TenantId},
    store::{Db, EmptyAsNone, Tx, interval, row, rows_by},
    vault::{PayloadColumn, PayloadKey},
};

row! {
    /// An action with the tool and the arguments of its call.
    struct ActionRow {
        id: ActionId,
        kind: ActionKind,
        status: ActionStatus,
        run_id: Option<RunId>,
        call_id: Option<CallId>,
        end_user: EmptyAsNone,
        server: String,
        called_server: Option<String>,
        run_tag: Option<String>,
        run_agent: Option<String>,
        tool: Option<String>,
        source_server: Option<String>,
        source_tool: Option<String>,
        corrected_arguments: Option<Vec<u8>>,
        arguments: Option<Vec<u8>>,
        request: Option<Vec<u8>>,
        login_url: Option<String>,
        created_at: DateTime<Utc>,
        expires_at: DateTime<Utc>,
        answered_at: Option<DateTime<Utc>>,
    }
}

impl ActionRow {
    fn open(self, key: &PayloadKey) -> Result<Action> {
        let arguments = PayloadColumn::CALL_ARGUMENTS.of(self.call_id.as_deref().unwrap_or_default());
        let mut request = key.open_optional_raw(PayloadColumn::ACTION_REQUEST.of(&self.id), self.request.as_deref())?;
        let reason =
            request.take_if(|_| self.kind == ActionKind::Approval).and_then(|it| it.read::<ApprovalReason>().ok());
        let (rule, message) = reason.map(|reason| (reason.rule, reason.message)).unzip();
        let corrected = self.corrected_arguments.as_deref();
        Ok(Action {
            arguments: key.open_optional_raw(arguments, self.arguments.as_deref())?,
            corrected_arguments: key.open_optional_raw(PayloadColumn::ACTION_ANSWER.of(&self.id), corrected)?,
            request,
            rule,
            message,
            source: Source::of(self.source_server, self.source_tool),
            called_server: self.called_server,
            run_tag: self.run_tag,
            run_agent: self.run_agent,
            id: self.id,
            kind: self.kind,
            status: self.status,
            run_id: self.run_id,
            call_id: self.call_id,
            user: self.end_user.into_string(),
            server: self.server,
            tool: self.tool,
            authorization_url: self.login_url,
            created_at: self.created_at,
            expires_at: self.expires_at,
            answered_at: self.answered_at,
        })
    }
}

/// A query for [`ActionRow`]s from `$from AS a`. `$1` is the most bytes of arguments to read. `OFFSET 0` makes Postgres
/// look each call up by its id, as in [`rows_by`].
macro_rules! select_actions {
    ($from:expr, $rest:literal) => {
        sqlx::query_as(concat!(
            "SELECT a.id, kind, a.status, a.run_id, call_id, a.end_user, a.server, tool, request, login_url, a.created_at,
                    expires_at, answered_at, called_server, source_server, source_tool,
                    (SELECT mark FROM runs WHERE id = a.run_id) AS run_tag,
                    (SELECT agent FROM runs WHERE id = a.run_id) AS run_agent,
                    CASE WHEN opened_length(arguments) <= $1 THEN arguments END AS arguments,
                    CASE WHEN kind = 'approval' AND opened_length(answer) <= $1 THEN answer END AS corrected_arguments
             FROM ",
            $from,
            " AS a LEFT JOIN LATERAL (SELECT server AS called_server, tool, source_server, source_tool,
                                               coalesce(a.original_arguments, arguments) AS arguments
                                        FROM calls WHERE id = a.call_id OFFSET 0) AS call ON true ",
            $rest
        ))
    };
}

/// A subquery for the bytes that reading a call's actions takes. Each action repeats the call's arguments, a
/// corrected approval has them twice, and the constant stands for its other fields.
macro_rules! action_bytes {
    ($call_id:literal, $argument_bytes:literal) => {
        concat!(
            "(SELECT coalesce(sum(512 + coalesce(octet_length(request), 0)
                                  + coalesce(octet_length(original_arguments), 0) + (1 + (answer IS NOT NULL)::integer) * ",
            $argument_bytes,
            "), 0) FROM actions WHERE call_id = ",
            $call_id,
            ")"
        )
    };
}
pub(crate) use action_bytes;

/// A subquery for whether any action has this value in this column. Most calls and runs have none, which saves a query.
macro_rules! has_actions {
    ($column:literal, $value:literal) => {
        concat!("EXISTS (SELECT FROM actions WHERE ", $column, " = ", $value, " OFFSET 0)")
    };
}
pub(crate) use has_actions;

async fn fetch(tx: &mut Tx, query: QueryAs<'_, Postgres, ActionRow, PgArguments>) -> Result<Vec<Action>> {
    let rows = query.fetch_all(&mut **tx).await?;
    let key = tx.payload_key().await?;
    rows.into_iter().map(|row| row.open(&key)).collect()
}

pub(super) async fn insert(tx: &mut Tx, action: &NewAction, waiter: Waiter<'_>) -> Result<()> {
    let key = tx.payload_key().await?;
    let seal = |request: &RawJson| key.seal(PayloadColumn::ACTION_REQUEST.of(&action.id), request.as_bytes());
    let login = action.login.as_deref();
    // `tried_at` is sent as an age, so that it ends up on the database's clock.
    let tried_ago = login.map(|login| interval(login.tried_at.elapsed()));

    sqlx::query(
        "INSERT INTO actions (tenant_id, end_user, call_id, run_id, server, id, kind, status, request, expires_at,
                              login_url, login_owner, tried_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, now() + $10, $11, $12, now() - $13)",
    )
    .bind(waiter.tenant)
    .bind(waiter.user)
    .bind(waiter.call)
    .bind(waiter.run)
    .bind(waiter.server)
    .bind(&action.id)
    .bind(action.kind)
    .bind(ActionStatus::Pending)
    .bind(action.request.as_ref().map(seal))
    .bind(action.timeout)
    .bind(login.and_then(|login| login.url.as_ref()))
    .bind(login.map(|login| &login.owner))
    .bind(tried_ago)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(crate) async fn get(tx: &mut Tx, id: &ActionId, max_bytes: i32) -> Result<Option<Action>> {
    let query = select_actions!("actions", "WHERE a.id = $2").bind(max_bytes).bind(id);
    Ok(fetch(tx, query).await?.pop())
}

/// The actions after the cursor, the newest first.
pub(crate) async fn list(tx: &mut Tx, filter: &ActionFilter, paging: &Paging) -> Result<Vec<Action>> {
    let query = select_actions!(
        "actions",
        "WHERE ($2::text IS NULL OR a.id < $2) AND ($3::text IS NULL OR a.status = $3)
           AND ($4::text IS NULL OR kind = $4) AND ($5::text IS NULL OR call_id = $5)
           AND ($6::text IS NULL OR a.run_id = $6) AND ($7::text IS NULL OR a.end_user = $7)
           AND ($8::text IS NULL OR a.server = $8) AND ($9::text IS NULL OR tool = $9)
         ORDER BY a.id DESC LIMIT $10"
    )
    .persistent(false)
    .bind(LISTED_BYTES)
    .bind(paging.id_cursor(ActionId::PREFIX)?)
    .bind(filter.status)
    .bind(filter.kind)
    .bind(&filter.call_id)
    .bind(&filter.run_id)
    .bind(&filter.user)
    .bind(&filter.server)
    .bind(&filter.tool)
    .bind(paging.fetch()?);
    fetch(tx, query).await
}

pub(crate) async fn of_calls(tx: &mut Tx, calls: &[CallId], max_bytes: i32) -> Result<Vec<Action>> {
    if calls.is_empty() {
        return Ok(Vec::new());
    }
    fetch(tx, select_actions!(rows_by!("actions", "call_id"), "ORDER BY a.id").bind(max_bytes).bind(calls)).await
}

/// A run's pending actions without their arguments, in the order of their calls.
pub(crate) async fn pending_of_run(tx: &mut Tx, run: &RunId) -> Result<Vec<Action>> {
    let query = select_actions!(rows_by!("actions", "run_id"), "WHERE a.status = 'pending' ORDER BY call_id");
    fetch(tx, query.bind(0).bind(std::slice::from_ref(run))).await
}

/// The logins that these runs needed before they could start.
pub(crate) async fn start_logins_of_runs(tx: &mut Tx, runs: &[RunId]) -> Result<Vec<Action>> {
    if runs.is_empty() {
        return Ok(Vec::new());
    }
    let query = select_actions!(rows_by!("actions", "run_id"), "WHERE call_id IS NULL ORDER BY a.id");
    fetch(tx, query.bind(0).bind(runs)).await
}

/// Gives an action its final status. Returns `false` if it was settled already, or if an answer comes after its expiry.
pub(crate) async fn settle(
    tx: &mut Tx,
    id: &ActionId,
    status: ActionStatus,
    response: Option<&RawJson>,
) -> Result<bool> {
    let key = tx.payload_key().await?;
    let sealed = response.map(|response| key.seal(PayloadColumn::ACTION_ANSWER.of(id), response.as_bytes()));
    let may_be_late = matches!(status, ActionStatus::Expired | ActionStatus::Cancelled);

    let updated = sqlx::query(
        "UPDATE actions SET status = $2, answer = $3, answered_at = now(),
                original_arguments = (SELECT arguments FROM calls
                                      WHERE id = call_id AND kind = 'approval' AND $3::bytea IS NOT NULL)
         WHERE id = $1 AND status = ANY($4) AND (expires_at > now() OR $5)",
    )
    .bind(id)
    .bind(status)
    .bind(sealed)
    .bind(status.predecessors())
    .bind(may_be_late)
    .execute(&mut **tx)
    .await?;
    Ok(updated.rows_affected() == 1)
}

/// Cancels the pending actions of a call.
pub(crate) async fn withdraw_all(tx: &mut Tx, call: &CallId) -> Result<()> {
    sqlx::query("UPDATE actions SET status = $2, answered_at = now() WHERE call_id = $1 AND status = ANY($3)")
        .bind(call)
        .bind(ActionStatus::Cancelled)
        .bind(ActionStatus::Cancelled.predecessors())
        .execute(&mut **tx)
        .await?;
    Ok(())
}

pub(crate) async fn any_pending(tx: &mut Tx, call: &CallId) -> Result<bool> {
    let query = sqlx::query_scalar("SELECT EXISTS (SELECT FROM actions WHERE call_id = $1 AND status = $2)");
    Ok(query.bind(call).bind(ActionStatus::Pending).fetch_one(&mut **tx).await?)
}

/// How many actions of this kind a call has had, settled or not.
pub(crate) async fn count(tx: &mut Tx, call: &CallId, kind: ActionKind) -> Result<i64> {
    let query = sqlx::query_scalar("SELECT count(*) FROM actions WHERE call_id = $1 AND kind = $2");
    Ok(query.bind(call).bind(kind).fetch_one(&mut **tx).await?)
}

/// How a server's question stands.
pub(crate) enum QuestionState {
    Open,
    Answered(RawJson),
    /// It was denied, has expired, or was withdrawn.
    Declined,
}

pub(crate) async fn question_state(tx: &mut Tx, id: &ActionId) -> Result<QuestionState> {
    let query =
        sqlx::query_as::<_, (ActionStatus, Option<Vec<u8>>)>("SELECT status, answer FROM actions WHERE id = $1");
    Ok(match query.bind(id).fetch_optional(&mut **tx).await? {
        None | Some((ActionStatus::Pending, _)) => QuestionState::Open,
        Some((_, None)) => QuestionState::Declined,
        Some((_, Some(sealed))) => {
            QuestionState::Answered(tx.payload_key().await?.open_raw(PayloadColumn::ACTION_ANSWER.of(id), &sealed)?)
        }
    })
}

// The queries below spell out `'pending'`, so that Postgres can use the partial indexes on that status.

/// Up to 1,000 pending actions whose time has run out, in any tenant.
pub(crate) async fn overdue(db: &Db) -> Result<Vec<(TenantId, ActionId)>> {
    let query =
        sqlx::query_as("SELECT tenant_id, id FROM actions WHERE status = 'pending' AND expires_at <= now() LIMIT 1000");
    Ok(query.persistent(false).fetch_all(&mut *db.begin_system().await?).await?)
}

/// The pending logins that wait for a tenant's own credential for `server`, in one tenant or in all.
pub(crate) async fn logins_of_tenants(
    db: &Db,
    tenant: Option<&TenantId>,
    server: &str,
) -> Result<Vec<(TenantId, ActionId)>> {
    let query = sqlx::query_as(
        "SELECT tenant_id, id FROM actions
         WHERE status = 'pending' AND login_owner = '' AND ($1::text IS NULL OR tenant_id = $1) AND server = $2",
    );
    Ok(query.persistent(false).bind(tenant).bind(server).fetch_all(&mut *db.begin_system().await?).await?)
}

/// Up to 1,000 pending logins whose credential has been stored since it was found missing, in one tenant or in all.
pub(crate) async fn logins_with_new_credential(
    db: &Db,
    tenant: Option<&TenantId>,
) -> Result<Vec<(TenantId, ActionId)>> {
    let query = sqlx::query_as(
        "SELECT tenant_id, actions.id FROM actions JOIN credentials USING (tenant_id, server)
         WHERE status = 'pending' AND login_owner = credentials.end_user AND connected_at > tried_at
           AND ($1::text IS NULL OR tenant_id = $1) LIMIT 1000",
    );
    Ok(query.persistent(false).bind(tenant).fetch_all(&mut *db.begin_system().await?).await?)
}

/// Selects approvals by something that their calls depend on.
pub(crate) enum ApprovalsOf {
    Key(KeyId),
    Server(String),
    User(String),
}

/// Up to 200 pending approvals with ids after `after`, in the order of their ids, each with its call.
pub(crate) async fn pending_approvals(
    tx: &mut Tx,
    of: &ApprovalsOf,
    after: Option<&ActionId>,
) -> Result<Vec<(ActionId, CallId)>> {
    let (key, server, user) = match of {
        ApprovalsOf::Key(key) => (Some(key), None, None),
        ApprovalsOf::Server(server) => (None, Some(server), None),
        ApprovalsOf::User(user) => (None, None, Some(user)),
    };
    let approvals = sqlx::query_as(
        "SELECT actions.id, call_id FROM actions JOIN calls ON calls.id = call_id
         WHERE actions.status = 'pending' AND kind = 'approval' AND calls.status = 'requires_action'
           AND actions.id > coalesce($1, '')
           AND (key_id = $2 OR $3 IN (calls.server, source_server) OR calls.end_user = $4)
         ORDER BY actions.id LIMIT 200",
    )
    .persistent(false)
    .bind(after)
    .bind(key)
    .bind(server)
    .bind(user)
    .fetch_all(&mut **tx)
    .await?;
    Ok(approvals)
}
