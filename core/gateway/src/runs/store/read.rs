//! Reads runs, with their calls and actions.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use toolway_mcp::RawJson;

use crate::{
    access::Caller,
    actions::{self, ActionStatus, LISTED_BYTES, WHOLE},
    base::{ConversationId, Error, Paging, Result, RunId},
    calls::{self, Call},
    failure::Failure,
    runs::{Run, RunFilter, RunRequest, RunStatus, journal::Summary},
    store::{
        EmptyAsNone, Tx,
        idempotency::{self, find_key_holder_sql},
        row,
    },
    vault::{PayloadColumn, PayloadKey},
};

/// The visibility tag that a run's own tag has to begin with for this caller to see it, if there is such a condition.
///
/// Another caller's run may show tools and models that a restricted caller must not see.
pub(in crate::runs) fn required_tag(caller: &Caller) -> Option<String> {
    caller.is_restricted().then(|| caller.visibility_tag().into_owned())
}

fn open_request<T: DeserializeOwned>(key: &PayloadKey, id: &RunId, sealed: &[u8]) -> Result<T> {
    key.open_json(PayloadColumn::RUN_REQUEST.of(id), sealed)
}

/// The fields of a [`Run`] that have plain columns of their own.
pub(in crate::runs) struct RunHeader {
    pub(in crate::runs) id: RunId,
    pub(in crate::runs) conversation: ConversationId,
    pub(in crate::runs) user: Option<String>,
    pub(in crate::runs) status: RunStatus,
    pub(in crate::runs) created_at: DateTime<Utc>,
    pub(in crate::runs) finished_at: Option<DateTime<Utc>>,
}

impl RunHeader {
    /// The run without its calls and actions.
    pub(in crate::runs) fn into_run(self, summary: Summary, request: Option<RunRequest>) -> Run {
        Run {
            id: self.id,
            conversation: self.conversation,
            status: self.status,
            stop_reason: summary.stop_reason,
            output_text: summary.output_text,
            rounds: summary.rounds,
            tool_calls: Vec::new(),
            actions: Vec::new(),
            server_errors: summary.server_errors,
            tool_errors: summary.tool_errors,
            unmatched_patterns: summary.unmatched_patterns,
            usage: summary.usage,
            error: summary.error.map(Failure::from),
            request,
            user: self.user,
            created_at: self.created_at,
            finished_at: self.finished_at,
        }
    }
}

row! {
    struct RunRow {
        id: RunId,
        conversation: ConversationId,
        end_user: EmptyAsNone,
        status: RunStatus,
        summary: Vec<u8>,
        /// `None` if it is longer than was asked for.
        request: Option<Vec<u8>>,
        created_at: DateTime<Utc>,
        finished_at: Option<DateTime<Utc>>,
    }
}

impl RunRow {
    fn open(self, key: &PayloadKey) -> Result<Run> {
        let summary = key.open_json(PayloadColumn::RUN_SUMMARY.of(&self.id), &self.summary)?;
        // A request that only a later release can read must not hide the run, or the whole list that it is in.
        let request = self.request.and_then(|sealed| open_request(key, &self.id, &sealed).ok());
        let header = RunHeader {
            id: self.id,
            conversation: self.conversation,
            user: self.end_user.into_string(),
            status: self.status,
            created_at: self.created_at,
            finished_at: self.finished_at,
        };
        Ok(header.into_run(summary, request))
    }
}

/// A query for [`RunRow`]s. `$1` is the most bytes to read of the request.
macro_rules! select_runs {
    ($rest:literal) => {
        sqlx::query_as(concat!(
            "SELECT id, conversation, end_user, status, summary, created_at, finished_at,
                    CASE WHEN opened_length(request) <= $1 THEN request END AS request FROM runs ",
            $rest
        ))
    };
}

/// Opens the rows, and adds each run's calls and pending actions.
async fn complete(tx: &mut Tx, rows: Vec<RunRow>, max_bytes: i32) -> Result<Vec<Run>> {
    let ids: Vec<_> = rows.iter().map(|row| row.id.clone()).collect();
    let mut calls_by_run = HashMap::<_, Vec<_>>::new();
    for call in calls::of_runs(tx, &ids, max_bytes).await? {
        calls_by_run.entry(call.run_id.clone()).or_default().push(call);
    }
    let mut logins = actions::start_logins_of_runs(tx, &ids).await?;
    logins.retain(|login| login.status == ActionStatus::Pending);

    let key = tx.payload_key().await?;
    let mut runs = Vec::with_capacity(rows.len());
    for row in rows {
        let mut run = row.open(&key)?;
        let id = Some(run.id.clone());
        run.tool_calls = calls_by_run.remove(&id).unwrap_or_default();
        run.actions.extend(logins.extract_if(.., |login| login.run_id == id));
        run.actions.extend(run.tool_calls.iter().flat_map(Call::open_actions));
        runs.push(run);
    }
    Ok(runs)
}

/// Fails with `not_found` if there is no such run, or if it lacks the [`required_tag`].
pub(in crate::runs) async fn get(tx: &mut Tx, id: &RunId, tag: Option<String>) -> Result<Run> {
    let rows = select_runs!("WHERE id = $2 AND ($3::text IS NULL OR starts_with(mark, $3))")
        .bind(WHOLE)
        .bind(id)
        .bind(tag)
        .fetch_all(&mut **tx)
        .await?;
    complete(tx, rows, WHOLE).await?.pop().ok_or_else(|| Error::not_found("run", id))
}

/// Fails with `not_found` if there is no such run, or if it lacks the [`required_tag`].
pub(in crate::runs) async fn status(tx: &mut Tx, id: &RunId, tag: Option<String>) -> Result<RunStatus> {
    let query =
        sqlx::query_scalar("SELECT status FROM runs WHERE id = $1 AND ($2::text IS NULL OR starts_with(mark, $2))");
    query.bind(id).bind(tag).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

/// The runs after the cursor that the caller may see, the newest first.
pub(in crate::runs) async fn list(
    tx: &mut Tx,
    caller: &Caller,
    filter: &RunFilter,
    paging: &Paging,
) -> Result<Vec<Run>> {
    let rows = select_runs!(
        "WHERE ($2::text IS NULL OR id < $2) AND ($3::text IS NULL OR status = $3)
           AND ($4::text IS NULL OR end_user = $4) AND ($5::text IS NULL OR conversation = $5)
           AND ($6::text IS NULL OR model = $6) AND ($7::timestamptz IS NULL OR created_at >= $7)
           AND ($8::timestamptz IS NULL OR created_at < $8) AND ($9::text IS NULL OR starts_with(mark, $9))
         ORDER BY id DESC LIMIT $10"
    )
    // It is planned anew each time, so that the filters which are set can use their indexes.
    .persistent(false)
    .bind(LISTED_BYTES)
    .bind(paging.id_cursor(RunId::PREFIX)?)
    .bind(filter.status)
    .bind(filter.user.as_deref().or(caller.user.as_deref()))
    .bind(&filter.conversation)
    .bind(&filter.model)
    .bind(filter.since)
    .bind(filter.until)
    .bind(required_tag(caller))
    .bind(paging.fetch()?)
    .fetch_all(&mut **tx)
    .await?;
    complete(tx, rows, LISTED_BYTES).await
}

/// The run that holds an idempotency key. A key that has run out is freed instead, once `tx` commits.
pub(in crate::runs) async fn key_holder(tx: &mut Tx, user: &str, key: &str) -> Result<Option<RunId>> {
    idempotency::find_holder(tx, find_key_holder_sql!("runs"), user, key).await
}

/// A run's request, as the JSON that was stored.
pub(in crate::runs) async fn stored_request(tx: &mut Tx, id: &RunId) -> Result<RawJson> {
    let query = sqlx::query_scalar("SELECT request FROM runs WHERE id = $1");
    let sealed: Vec<u8> = query.bind(id).fetch_one(&mut **tx).await?;
    open_request(&tx.payload_key().await?, id, &sealed)
}

row! {
    /// A run that a new run wants to continue.
    pub(in crate::runs) struct Predecessor {
        id: RunId,
        request: Vec<u8>,
        pub(in crate::runs) conversation: ConversationId,
        pub(in crate::runs) end_user: EmptyAsNone,
        pub(in crate::runs) has_ended: bool,
        pub(in crate::runs) runs_in_conversation: i64,
    }
}

impl Predecessor {
    pub(in crate::runs) fn request(&self, key: &PayloadKey) -> Result<RunRequest> {
        open_request(key, &self.id, &self.request)
    }
}

/// Fails with `not_found` if there is no such run, or if it lacks the [`required_tag`].
pub(in crate::runs) async fn predecessor(tx: &mut Tx, id: &RunId, tag: Option<String>) -> Result<Predecessor> {
    let query = sqlx::query_as(
        "SELECT id, request, conversation, end_user, finished_at IS NOT NULL AS has_ended,
                (SELECT count(*) FROM runs AS other WHERE other.conversation = runs.conversation)
                    AS runs_in_conversation
         FROM runs WHERE id = $1 AND ($2::text IS NULL OR starts_with(mark, $2))",
    );
    query.bind(id).bind(tag).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

/// A run that continues this one, if there is any.
pub(in crate::runs) async fn successor(tx: &mut Tx, id: &RunId) -> Result<Option<RunId>> {
    Ok(sqlx::query_scalar("SELECT id FROM runs WHERE previous_run = $1").bind(id).fetch_optional(&mut **tx).await?)
}

row! {
    /// One of the runs that lead up to a given run.
    pub(in crate::runs) struct ChainLink {
        pub(in crate::runs) id: RunId,
        request: Vec<u8>,
    }
}

impl ChainLink {
    pub(in crate::runs) fn request(&self, key: &PayloadKey) -> Result<RunRequest> {
        open_request(key, &self.id, &self.request)
    }
}

/// A run and all the runs that it continues, the oldest first.
pub(in crate::runs) async fn chain(tx: &mut Tx, id: &RunId) -> Result<Vec<ChainLink>> {
    let query = sqlx::query_as(
        "WITH RECURSIVE chain AS (
             SELECT id, previous_run, request, 0 AS age FROM runs WHERE id = $1
             UNION ALL SELECT earlier.*, age + 1 FROM chain,
                 LATERAL (SELECT id, previous_run, request FROM runs WHERE id = chain.previous_run OFFSET 0) AS earlier)
         SELECT id, request FROM chain ORDER BY age DESC",
    );
    Ok(query.bind(id).fetch_all(&mut **tx).await?)
}
