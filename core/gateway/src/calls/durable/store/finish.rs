//! Stores the outcomes of calls.

use chrono::NaiveDate;

use crate::{
    base::{CallId, Error, LeaseToken, Result, RunId, Status, TenantId},
    calls::{
        CallStatus, Outcome,
        call::{full_reason, trail_of},
    },
    records::usage::{self, CallCount},
    store::{Tx, column, row},
    vault::PayloadColumn,
};

/// A longer result is stored in parts of this size, because the driver holds two more copies of what it sends.
const PART_BYTES: usize = 1024 * 1024;

pub(in crate::calls) struct Ending<'a> {
    pub(in crate::calls) id: &'a CallId,
    pub(in crate::calls) outcome: &'a Outcome,
    /// If it is set, the call ends only if it is `running` under this lease. Such a call has no pending action.
    pub(in crate::calls) lease: Option<&'a LeaseToken>,
}

impl Ending<'_> {
    fn status(&self) -> CallStatus {
        CallStatus::of(self.outcome)
    }

    fn result(&self) -> Option<&[u8]> {
        self.outcome.as_ref().ok().map(|answer| &answer.result.as_bytes()[..])
    }

    /// The statuses in which the call may be, with commas between them.
    fn predecessors(&self) -> String {
        let is_allowed = |status: &CallStatus| self.lease.is_none() || *status == CallStatus::Running;
        let statuses = self.status().predecessors().into_iter().filter(is_allowed);
        statuses.map(|status| status.as_str()).collect::<Vec<_>>().join(",")
    }

    /// The caller may retry a call that failed before it was sent, so its key must not replay that failure.
    fn frees_key(&self) -> bool {
        let Err(failure) = self.outcome else { return false };
        !failure.may_have_been_sent() && (self.status() == CallStatus::Failed || failure.error.retryable)
    }
}

row! {
    pub(in crate::calls) struct EndedRow {
        pub(in crate::calls) id: CallId,
        pub(in crate::calls) run_id: Option<RunId>,
        tenant_id: TenantId,
        end_user: String,
        server: String,
        status: CallStatus,
        day: NaiveDate,
    }
}

/// This is an update: each row has just been locked, so it always conflicts. An `UPDATE` would need a join, for which a
/// planner that expects a tenant to have few rows reads all of them. `ON CONFLICT` always looks a row up by its key.
const FINISH: &str = "
    INSERT INTO calls (tenant_id, id, end_user, server, tool, created_at, status, result, result_bytes, error,
                       session_reset, idempotency_key, rules)
    SELECT old.tenant_id, old.id, old.end_user, old.server, old.tool, old.created_at, new.status, new.result,
           new.result_bytes, new.error, new.session_reset, CASE WHEN NOT frees_key THEN old.idempotency_key END,
           CASE new.rules WHEN '' THEN old.rules ELSE old.rules || ARRAY(
               SELECT rule FROM string_to_table(new.rules, ',') AS rule WHERE rule <> ALL(old.rules)) END
    FROM unnest((SELECT $1::text[]), $2::text[], $3::text[], $4::text[], $5::bytea[], $6::integer[], $7::bytea[],
                $8::boolean[], $9::boolean[], $10::text[])
             AS new (id, lease_token, predecessors, status, result, result_bytes, error, session_reset, frees_key, rules),
         LATERAL (SELECT tenant_id, id, end_user, server, tool, created_at, status, lease_token, idempotency_key, rules
                  FROM calls WHERE id = new.id OFFSET 0 FOR NO KEY UPDATE) AS old
    WHERE old.status = ANY(string_to_array(predecessors, ','))
      AND (new.lease_token IS NULL OR new.lease_token = old.lease_token)
    ON CONFLICT (tenant_id, id) DO UPDATE
    SET status = excluded.status, result = excluded.result, result_bytes = excluded.result_bytes,
        error = excluded.error, session_reset = excluded.session_reset, idempotency_key = excluded.idempotency_key,
        rules = excluded.rules, finished_at = now(), lease_token = NULL, lease_until = NULL
    RETURNING id, run_id, tenant_id, end_user, server, status, (finished_at AT TIME ZONE 'UTC')::date AS day";

/// Stores the outcomes, ends the leases, and counts the calls in usage. Returns the calls that it has ended.
pub(in crate::calls) async fn finish(tx: &mut Tx, endings: &[Ending<'_>]) -> Result<Vec<EndedRow>> {
    let key = tx.payload_key().await?;
    let sealed_result = |ending: &Ending| {
        let short = ending.result().filter(|bytes| bytes.len() <= PART_BYTES);
        short.map(|bytes| key.seal(PayloadColumn::CALL_RESULT.of(ending.id), bytes))
    };
    let sealed_error = |Ending { id, outcome, .. }: &Ending| {
        full_reason(id, outcome).map(|reason| key.seal_json(PayloadColumn::CALL_ERROR.of(id), &reason))
    };
    let update = sqlx::query_as(FINISH)
        .bind(column(endings, |ending| ending.id.as_str()))
        .bind(column(endings, |ending| ending.lease.map(LeaseToken::as_str)))
        .bind(column(endings, Ending::predecessors))
        .bind(column(endings, |ending| ending.status().as_str()))
        .bind(column(endings, sealed_result))
        .bind(column(endings, |ending| ending.result().map(|bytes| bytes.len() as i32)))
        .bind(column(endings, sealed_error))
        .bind(column(endings, |ending| ending.outcome.as_ref().is_ok_and(|answer| answer.session_reset)))
        .bind(column(endings, Ending::frees_key))
        .bind(column(endings, |ending| trail_of(ending.outcome).rules.join(",")));
    let ended: Vec<EndedRow> = update.fetch_all(&mut **tx).await?;

    for ending in endings {
        if let Some(long_result) = ending.result().filter(|bytes| bytes.len() > PART_BYTES)
            && ended.iter().any(|row| row.id == *ending.id)
        {
            insert_parts(tx, ending.id, long_result).await?;
        }
    }
    usage::add_calls(tx, &counts(&ended)).await?;
    Ok(ended)
}

fn counts(ended: &[EndedRow]) -> Vec<CallCount> {
    // A call without a server is one that its run answered or refused itself.
    let mut rows: Vec<_> = ended.iter().filter(|row| !row.server.is_empty()).collect();
    rows.sort_by_key(|row| (&row.end_user, &row.server, row.day));
    let alike = rows.chunk_by(|a, b| (&a.end_user, &a.server, a.day) == (&b.end_user, &b.server, b.day));
    let count = |rows: &[&EndedRow]| CallCount {
        tenant: rows[0].tenant_id.clone(),
        day: rows[0].day,
        user: rows[0].end_user.clone(),
        server: rows[0].server.clone(),
        calls: rows.len() as i64,
        failed_calls: rows.iter().filter(|row| row.status != CallStatus::Succeeded).count() as i64,
    };
    alike.map(count).collect()
}

/// Explains why [`finish`] has not ended a call. Unless it had ended already, the table of transitions forbids that change.
pub(in crate::calls) async fn ensure_ended(tx: &mut Tx, id: &CallId, wanted: CallStatus) -> Result<()> {
    let unfinished = sqlx::query_scalar("SELECT status FROM calls WHERE id = $1 AND finished_at IS NULL").bind(id);
    let status: Option<CallStatus> = unfinished.fetch_optional(&mut **tx).await?;
    match status {
        Some(status) => Err(Error::internal(format!("a call cannot go from {status:?} to {wanted:?}"))),
        None => Ok(()),
    }
}

async fn insert_parts(tx: &mut Tx, id: &CallId, result: &[u8]) -> Result<()> {
    let key = tx.payload_key().await?;
    for (place, part) in (0_i32..).zip(result.chunks(PART_BYTES)) {
        sqlx::query("INSERT INTO result_parts SELECT tenant_id, id, $2, end_user, $3 FROM calls WHERE id = $1")
            .bind(id)
            .bind(place)
            .bind(key.seal(PayloadColumn::RESULT_PART.at(id, place.into()), part))
            .execute(&mut **tx)
            .await?;
    }
    Ok(())
}
