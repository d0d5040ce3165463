//! Finds the first and the latest run of conversations.
//!
//! Runs are ordered by `created_at` here, because ids come from the clocks of different nodes.

use chrono::{DateTime, Utc};

use super::required_tag;
use crate::{
    access::Caller,
    actions::LISTED_BYTES,
    base::{ConversationId, Error, Paging, Result, RunId},
    runs::{Conversation, ConversationFilter, RunRequest, RunStatus, conversation_list::title_of},
    store::{EmptyAsNone, Tx, row, rows_by},
    vault::{PayloadColumn, PayloadKey},
};

/// The latest of the conversation's runs that have the [`required_tag`].
pub(in crate::runs) async fn latest_run(tx: &mut Tx, id: &ConversationId, tag: Option<String>) -> Result<RunId> {
    let query = sqlx::query_scalar(
        "SELECT id FROM runs WHERE conversation = $1 AND ($2::text IS NULL OR starts_with(mark, $2))
         ORDER BY created_at DESC LIMIT 1",
    );
    query.bind(id).bind(tag).fetch_optional(&mut **tx).await?.ok_or_else(|| Error::not_found("conversation", id))
}

/// The latest run of each conversation after the cursor, among the runs that the caller may see.
pub(in crate::runs) async fn latest_runs(
    tx: &mut Tx,
    caller: &Caller,
    filter: &ConversationFilter,
    paging: &Paging,
) -> Result<Vec<RunId>> {
    let ids = sqlx::query_scalar(
        "SELECT id FROM runs
         WHERE ($1::text IS NULL OR id < $1) AND ($2::text IS NULL OR end_user = $2)
           AND ($3::text IS NULL OR agent = $3) AND ($4::text IS NULL OR starts_with(mark, $4))
           AND NOT EXISTS (SELECT FROM runs AS later
                           WHERE later.conversation = runs.conversation AND later.created_at > runs.created_at
                             AND ($4::text IS NULL OR starts_with(later.mark, $4)) OFFSET 0)
         ORDER BY id DESC LIMIT $5",
    )
    .persistent(false)
    .bind(paging.id_cursor(RunId::PREFIX)?)
    .bind(filter.user.as_deref().or(caller.user.as_deref()))
    .bind(&filter.agent)
    .bind(required_tag(caller))
    .bind(paging.fetch()?)
    .fetch_all(&mut **tx)
    .await?;
    Ok(ids)
}

row! {
    struct ConversationRow {
        conversation: ConversationId,
        end_user: EmptyAsNone,
        agent: Option<String>,
        latest_run: RunId,
        status: RunStatus,
        last_activity_at: DateTime<Utc>,
        first_run: RunId,
        created_at: DateTime<Utc>,
        title: Option<Vec<u8>>,
        /// Release 0.1.0 stored no title, so there it is taken from the request, if that is short.
        request: Option<Vec<u8>>,
    }
}

impl ConversationRow {
    fn open(self, key: &PayloadKey) -> Result<Conversation> {
        let title = key.open_optional_text(PayloadColumn::RUN_TITLE.of(&self.first_run), self.title.as_deref())?;
        let request = key.open_optional_raw(PayloadColumn::RUN_REQUEST.of(&self.first_run), self.request.as_deref())?;
        Ok(Conversation {
            id: self.conversation,
            title: title.or_else(|| title_of(&RunRequest::from_stored(&request?).ok()?.input)),
            user: self.end_user.into_string(),
            agent: self.agent,
            latest_run: self.latest_run,
            status: self.status,
            created_at: self.created_at,
            last_activity_at: self.last_activity_at,
        })
    }
}

/// The conversations whose latest runs these are, the newest first.
pub(in crate::runs) async fn conversations(tx: &mut Tx, latest_runs: &[RunId]) -> Result<Vec<Conversation>> {
    let query = sqlx::query_as::<_, ConversationRow>(concat!(
        "SELECT conversation, end_user, agent, id AS latest_run, status, latest.created_at AS last_activity_at, first.*
         FROM ",
        rows_by!("runs", "id"),
        " AS latest, LATERAL (
             SELECT id AS first_run, created_at, title,
                    CASE WHEN title IS NULL AND octet_length(request) <= $1 THEN request END AS request
             FROM runs WHERE conversation = latest.conversation ORDER BY created_at LIMIT 1) AS first
         ORDER BY id DESC"
    ));
    let rows = query.bind(LISTED_BYTES).bind(latest_runs).fetch_all(&mut **tx).await?;
    let key = tx.payload_key().await?;
    rows.into_iter().map(|row| row.open(&key)).collect()
}

pub(in crate::runs) async fn share_conversation(tx: &mut Tx, one: &RunId, other: &RunId) -> Result<bool> {
    let query = sqlx::query_scalar(
        "SELECT EXISTS (SELECT FROM runs WHERE id = $1 AND conversation = (SELECT conversation FROM runs WHERE id = $2))",
    );
    Ok(query.bind(one).bind(other).fetch_one(&mut **tx).await?)
}

/// Whether the conversation has a run that lacks the [`required_tag`].
pub(in crate::runs) async fn has_hidden_run(tx: &mut Tx, id: &ConversationId, tag: Option<String>) -> Result<bool> {
    let query =
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM runs WHERE conversation = $1 AND NOT starts_with(mark, $2))");
    Ok(query.bind(id).bind(tag).fetch_one(&mut **tx).await?)
}

pub(in crate::runs) async fn has_unfinished_run(tx: &mut Tx, id: &ConversationId) -> Result<bool> {
    let query = sqlx::query_scalar("SELECT EXISTS (SELECT FROM runs WHERE conversation = $1 AND finished_at IS NULL)");
    Ok(query.bind(id).fetch_one(&mut **tx).await?)
}
