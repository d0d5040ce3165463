//! The chain of runs that lead up to a run, and what each of them adds to a prompt.

use futures_util::TryStreamExt;

use crate::{
    base::{Error, Result, RunId},
    runs::transcript::StoredTranscript,
    store::{Tx, row},
    vault::PayloadColumn,
};

/// A query on `links`, which has the run `$1` and those that it continues, back to the latest checkpoint.
/// `bytes` is what a prompt needs of each run, apart from tools and instructions.
macro_rules! from_links {
    ($query:literal) => {
        concat!(
            "WITH RECURSIVE chain AS (
                 SELECT id, previous_run, forgets_reasoning, is_checkpoint, true AS needs_reasoning, 0 AS age
                 FROM runs WHERE id = $1
                 UNION ALL SELECT earlier.*, needs_reasoning AND NOT chain.forgets_reasoning, age + 1 FROM chain,
                     LATERAL (SELECT id, previous_run, forgets_reasoning, is_checkpoint FROM runs
                          WHERE id = chain.previous_run OFFSET 0) AS earlier
                 WHERE NOT chain.is_checkpoint
             ), links AS (
                 SELECT chain.*, size.* FROM chain, LATERAL (
                     SELECT transcript IS NOT NULL AS has_transcript, CASE
                         WHEN transcript IS NULL THEN octet_length(request) + (
                             SELECT coalesce(sum(octet_length(entry)), 0) FROM run_events
                             WHERE run_id = runs.id AND type <> 'run.started')
                         WHEN needs_reasoning THEN octet_length(transcript) + octet_length(reasoning)
                         ELSE octet_length(transcript) END AS bytes
                     FROM runs WHERE id = chain.id OFFSET 0) AS size) ",
            $query
        )
    };
}

row! {
    /// One of the runs that lead up to a given run.
    pub(in crate::runs) struct ChainLink {
        pub(in crate::runs) id: RunId,
        pub(in crate::runs) has_transcript: bool,
        /// It is `false` if a later run has dropped this one's reasoning.
        needs_reasoning: bool,
        pub(in crate::runs) bytes: i64,
    }
}

/// A run and the runs whose transcripts its prompts need, the oldest first.
pub(in crate::runs) async fn chain(tx: &mut Tx, id: &RunId) -> Result<Vec<ChainLink>> {
    let query =
        sqlx::query_as(from_links!("SELECT id, has_transcript, needs_reasoning, bytes FROM links ORDER BY age DESC"));
    Ok(query.bind(id).fetch_all(&mut **tx).await?)
}

/// The sum of the `bytes` of a [`chain`].
pub(in crate::runs) async fn chain_bytes(tx: &mut Tx, id: &RunId) -> Result<usize> {
    let query = sqlx::query_scalar::<_, i64>(from_links!("SELECT coalesce(sum(bytes), 0)::bigint FROM links"));
    Ok(query.bind(id).fetch_one(&mut **tx).await? as usize)
}

/// Reads the transcripts of runs that have one, a row at a time and in the order given.
pub(in crate::runs) async fn for_each_transcript(
    tx: &mut Tx,
    links: &[ChainLink],
    mut apply: impl FnMut(StoredTranscript) -> Result<()>,
) -> Result<()> {
    let key = tx.payload_key().await?;
    let mut rows = sqlx::query_as::<_, (Vec<u8>, Option<Vec<u8>>, bool, bool)>(
        "SELECT transcript, CASE WHEN needs_reasoning THEN reasoning END, forgets_reasoning, is_checkpoint
         FROM unnest($1::text[], $2::boolean[]) WITH ORDINALITY AS wanted (run, needs_reasoning, place),
             LATERAL (SELECT * FROM runs WHERE id = run OFFSET 0) AS found
         ORDER BY place",
    )
    .bind(links.iter().map(|link| &link.id).collect::<Vec<_>>())
    .bind(links.iter().map(|link| link.needs_reasoning).collect::<Vec<_>>())
    .fetch(&mut **tx);

    for ChainLink { id, .. } in links {
        let (messages, reasoning, forgets_reasoning, is_checkpoint) =
            rows.try_next().await?.ok_or_else(|| Error::not_found("run", id))?;
        apply(StoredTranscript {
            messages: key.open_raw(PayloadColumn::RUN_TRANSCRIPT.of(id), &messages)?,
            reasoning: key.open_optional_raw(PayloadColumn::RUN_REASONING.of(id), reasoning.as_deref())?,
            forgets_reasoning,
            is_checkpoint,
        })?;
    }
    Ok(())
}

/// Stores the transcript of a run that has ended. It waits for no lock, since a later run can store it just as well.
pub(in crate::runs) async fn save_transcript(tx: &mut Tx, id: &RunId, transcript: &StoredTranscript) -> Result<()> {
    let key = tx.payload_key().await?;
    sqlx::query(
        "UPDATE runs SET transcript = $2, reasoning = $3, forgets_reasoning = $4, is_checkpoint = $5
         WHERE id = (SELECT id FROM runs WHERE id = $1 AND transcript IS NULL FOR NO KEY UPDATE SKIP LOCKED)",
    )
    .bind(id)
    .bind(key.seal(PayloadColumn::RUN_TRANSCRIPT.of(id), transcript.messages.as_bytes()))
    .bind(transcript.reasoning.as_ref().map(|json| key.seal(PayloadColumn::RUN_REASONING.of(id), json.as_bytes())))
    .bind(transcript.forgets_reasoning)
    .bind(transcript.is_checkpoint)
    .execute(&mut **tx)
    .await?;
    Ok(())
}
