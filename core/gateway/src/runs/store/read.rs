//! Reads runs, with their calls and actions.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use toolway_mcp::RawJson;

use super::request::open_instructions;
use crate::{
    access::Caller,
    actions::{self, ActionStatus, LISTED_BYTES, WHOLE, has_actions},
    base::{ConversationId, Error, Page, Paging, Result, RunId},
    calls::{self, Call},
    failure::Failure,
    limits::{COPIES, Room, count_within, parsed_size},
    runs::{Run, RunFilter, RunRequest, RunStatus, journal::Summary},
    store::{
        EmptyAsNone, Tx,
        idempotency::{self, find_key_holder_sql},
        row, rows_by,
    },
    vault::{PayloadColumn, PayloadKey},
};

/// A page of a list ends before the run that would take it over this size.
const MAX_LIST_BYTES: usize = 8 * 1024 * 1024;

/// The visibility tag that a run's own tag has to begin with for this caller to see it, if there is such a condition.
///
/// Another caller's run may show tools and models that a restricted caller must not see.
pub(in crate::runs) fn required_tag(caller: &Caller) -> Option<String> {
    caller.is_restricted().then(|| caller.visibility_tag().into_owned())
}

/// The fields of a [`Run`] that have plain columns of their own.
pub(in crate::runs) struct RunHeader {
    pub(in crate::runs) id: RunId,
    pub(in crate::runs) conversation: ConversationId,
    /// The model in the request.
    pub(in crate::runs) model: String,
    pub(in crate::runs) user: Option<String>,
    pub(in crate::runs) status: RunStatus,
    pub(in crate::runs) created_at: DateTime<Utc>,
    pub(in crate::runs) finished_at: Option<DateTime<Utc>>,
}

impl RunHeader {
    /// The run without its calls and actions.
    pub(in crate::runs) fn into_run(self, summary: Summary, request: Option<RunRequest>) -> Run {
        let output = summary.has_output.then(|| RawJson::parse(summary.output_text.clone()).ok()).flatten();
        Run {
            id: self.id,
            conversation: self.conversation,
            status: self.status,
            stop_reason: summary.stop_reason,
            output_text: summary.output_text,
            output,
            model_used: summary.model_used.unwrap_or(self.model),
            function_calls: summary.function_calls,
            rounds: summary.rounds,
            tool_calls: Vec::new(),
            actions: Vec::new(),
            server_errors: summary.server_errors,
            tool_errors: summary.tool_errors,
            unmatched_patterns: summary.unmatched_patterns,
            usage: summary.usage,
            error: summary.error.map(Failure::from),
            request: request.map(RunRequest::shown),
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
        model: Option<String>,
        status: RunStatus,
        summary: Vec<u8>,
        /// `None` if it is longer than was asked for, together with its instructions.
        request: Option<Vec<u8>>,
        instructions_run: Option<RunId>,
        instructions: Option<Vec<u8>>,
        created_at: DateTime<Utc>,
        finished_at: Option<DateTime<Utc>>,
        has_actions: bool,
    }
}

impl RunRow {
    fn open(self, key: &PayloadKey, request: Option<RunRequest>) -> Result<Run> {
        let summary = key.open_json(PayloadColumn::RUN_SUMMARY.of(&self.id), &self.summary)?;
        let header = RunHeader {
            id: self.id,
            conversation: self.conversation,
            model: self.model.unwrap_or_default(),
            user: self.end_user.into_string(),
            status: self.status,
            created_at: self.created_at,
            finished_at: self.finished_at,
        };
        Ok(header.into_run(summary, request))
    }

    /// A request that only a later release can read is left out. It must not hide the run, or the list that it is in.
    fn open_request(&self, key: &PayloadKey, room: &mut Room) -> Result<Option<RunRequest>> {
        let opened = self.request.as_ref().map(|sealed| key.open_raw(PayloadColumn::RUN_REQUEST.of(&self.id), sealed));
        let Some(Ok(json)) = opened else { return Ok(None) };
        room.keep(parsed_size(&json))?;

        let Ok(mut request) = RunRequest::from_stored(&json) else { return Ok(None) };
        if let Some((holder, sealed)) = self.instructions_run.as_ref().zip(self.instructions.as_ref()) {
            request.instructions = Some(open_instructions(key, holder, sealed)?);
        }
        Ok(Some(request))
    }
}

/// Follows `FROM runs`. It adds each run's `shared_instructions`, and `request_bytes`, which includes them.
macro_rules! with_instructions {
    () => {
        " LEFT JOIN LATERAL (SELECT instructions AS shared_instructions FROM runs AS holder
                             WHERE holder.id = runs.instructions_run OFFSET 0) AS holder ON true,
          LATERAL (SELECT opened_length(request) + coalesce(opened_length(shared_instructions), 0) AS request_bytes)
              AS size "
    };
}

async fn rows(tx: &mut Tx, ids: &[RunId], max_request_bytes: i32) -> Result<Vec<RunRow>> {
    let query = sqlx::query_as(concat!(
        "SELECT id, conversation, end_user, model, status, summary, created_at, finished_at, instructions_run,
                CASE WHEN request_bytes <= $1 THEN request END AS request,
                CASE WHEN request_bytes <= $1 THEN shared_instructions END AS instructions, ",
        has_actions!("run_id", "runs.id"),
        " AS has_actions FROM ",
        rows_by!("runs", "id"),
        " AS runs",
        with_instructions!(),
        "ORDER BY id DESC"
    ));
    Ok(query.bind(max_request_bytes).bind(ids).fetch_all(&mut **tx).await?)
}

/// Reads runs with their calls and pending actions, the newest first. Longer payloads than `max_bytes` are left out.
pub(in crate::runs) async fn read(tx: &mut Tx, ids: &[RunId], max_bytes: i32, room: &mut Room) -> Result<Vec<Run>> {
    let rows = rows(tx, ids, max_bytes).await?;
    let mut calls_by_run = HashMap::<_, Vec<_>>::new();
    for call in calls::of_runs(tx, ids, max_bytes).await? {
        calls_by_run.entry(call.run_id.clone()).or_default().push(call);
    }
    let with_actions: Vec<_> = rows.iter().filter(|row| row.has_actions).map(|row| row.id.clone()).collect();
    let mut logins = actions::start_logins_of_runs(tx, &with_actions).await?;
    logins.retain(|login| login.status == ActionStatus::Pending);

    let key = tx.payload_key().await?;
    let mut runs = Vec::with_capacity(rows.len());
    for row in rows {
        let request = row.open_request(&key, room)?;
        let mut run = row.open(&key, request)?;
        let id = Some(run.id.clone());
        run.tool_calls = calls_by_run.remove(&id).unwrap_or_default();
        run.actions.extend(logins.extract_if(.., |login| login.run_id == id));
        run.actions.extend(run.tool_calls.iter().flat_map(Call::open_actions));
        runs.push(run);
    }
    Ok(runs)
}

/// The run without its request, its calls and its actions.
pub(in crate::runs) async fn without_payloads(tx: &mut Tx, id: &RunId) -> Result<Run> {
    let row = rows(tx, std::slice::from_ref(id), 0).await?.pop().ok_or_else(|| Error::not_found("run", id))?;
    row.open(&tx.payload_key().await?, None)
}

row! {
    pub(in crate::runs) struct RunSize {
        id: RunId,
        /// What [`read`] reads of the run and its calls.
        pub(in crate::runs) bytes: i64,
        /// Whether an earlier run holds its instructions.
        pub(in crate::runs) shares_instructions: bool,
    }
}

/// A query for [`RunSize`]s without the calls. `$1` is the most bytes to read of the request.
macro_rules! select_sizes {
    ($rest:literal) => {
        sqlx::query_as(concat!(
            "SELECT id, coalesce(instructions_run <> id, false) AS shares_instructions,
                    octet_length(summary)::bigint + CASE WHEN request_bytes <= $1 THEN request_bytes ELSE 0 END AS bytes
             FROM runs",
            with_instructions!(),
            $rest
        ))
    };
}

async fn add_calls(tx: &mut Tx, mut sizes: Vec<RunSize>, max_bytes: i32) -> Result<Vec<RunSize>> {
    let ids: Vec<_> = sizes.iter().map(|size| size.id.clone()).collect();
    let of_calls = calls::bytes_of_runs(tx, &ids, max_bytes).await?;
    for size in &mut sizes {
        size.bytes += of_calls.get(&size.id).unwrap_or(&0);
    }
    Ok(sizes)
}

/// Fails with `not_found` if there is no such run, or if it lacks the [`required_tag`].
pub(in crate::runs) async fn size(tx: &mut Tx, id: &RunId, tag: Option<String>) -> Result<RunSize> {
    let query = select_sizes!("WHERE id = $2 AND ($3::text IS NULL OR starts_with(mark, $3))");
    let sizes = query.bind(WHOLE).bind(id).bind(tag).fetch_all(&mut **tx).await?;
    add_calls(tx, sizes, WHOLE).await?.pop().ok_or_else(|| Error::not_found("run", id))
}

/// Reads a whole run, if `room` can grow enough for it. It fails like [`size`].
pub(in crate::runs) async fn get(tx: &mut Tx, id: &RunId, tag: Option<String>, room: &mut Room) -> Result<Run> {
    let size = size(tx, id, tag).await?;
    room.ensure_spare(COPIES * size.bytes as usize)?;
    read(tx, &[size.id], WHOLE, room).await?.pop().ok_or_else(|| Error::not_found("run", id))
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
    room: &mut Room,
) -> Result<Page<Run>> {
    let sizes = select_sizes!(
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

    let Page { data: sizes, mut next_cursor } = paging.page(sizes, |size: &RunSize| size.id.to_string())?;
    let mut sizes = add_calls(tx, sizes, LISTED_BYTES).await?;
    let (count, bytes) = count_within(sizes.iter().map(|size| size.bytes as usize), MAX_LIST_BYTES);
    if count < sizes.len() {
        sizes.truncate(count);
        next_cursor = sizes.last().map(|size| size.id.to_string());
    }

    room.ensure_spare(COPIES * bytes)?;
    let ids: Vec<_> = sizes.into_iter().map(|size| size.id).collect();
    Ok(Page { data: read(tx, &ids, LISTED_BYTES, room).await?, next_cursor })
}

/// The run that holds an idempotency key. A key that has run out is freed instead, once `tx` commits.
pub(in crate::runs) async fn key_holder(tx: &mut Tx, user: &str, key: &str) -> Result<Option<RunId>> {
    idempotency::find_holder(tx, find_key_holder_sql!("runs"), user, key).await
}

row! {
    /// What a run's request and its caller's attributes are compared by. Release 0.1.0 stored neither.
    pub(in crate::runs) struct KeyDigests {
        pub(in crate::runs) request_digest: Option<String>,
        pub(in crate::runs) attributes_digest: Option<String>,
    }
}

pub(in crate::runs) async fn key_digests(tx: &mut Tx, id: &RunId) -> Result<KeyDigests> {
    let query = sqlx::query_as("SELECT request_digest, attributes_digest FROM runs WHERE id = $1").bind(id);
    query.fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

row! {
    /// A run that a new run wants to continue.
    pub(in crate::runs) struct Predecessor {
        pub(in crate::runs) conversation: ConversationId,
        pub(in crate::runs) end_user: EmptyAsNone,
        pub(in crate::runs) has_ended: bool,
    }
}

/// Fails with `not_found` if there is no such run, or if it lacks the [`required_tag`].
pub(in crate::runs) async fn predecessor(tx: &mut Tx, id: &RunId, tag: Option<String>) -> Result<Predecessor> {
    let query = sqlx::query_as(
        "SELECT conversation, end_user, finished_at IS NOT NULL AS has_ended
         FROM runs WHERE id = $1 AND ($2::text IS NULL OR starts_with(mark, $2))",
    );
    query.bind(id).bind(tag).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("run", id))
}

/// A run that continues this one, if there is any.
pub(in crate::runs) async fn successor(tx: &mut Tx, id: &RunId) -> Result<Option<RunId>> {
    Ok(sqlx::query_scalar("SELECT id FROM runs WHERE previous_run = $1").bind(id).fetch_optional(&mut **tx).await?)
}
