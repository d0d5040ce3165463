//! Runs that continue one another.
//!
//! A run stores only its own part of the transcript, so a conversation grows linearly. The rest is read from the runs
//! before it, which are kept for as long as it is.

use sqlx::Row;

use super::{RunRequest, journal::Journal, store, tools::Toolbox};
use crate::{
    Code, Error, Result,
    access::Caller,
    db::{self, Columns, Tx},
};

/// Far more than any model reads.
const MAX_RUNS: i32 = 2000;

/// What the run before has left.
pub(super) struct Earlier {
    pub(super) request: RunRequest,
    pub(super) tools: Option<Toolbox>,
    /// Whether all of its servers answered.
    is_whole: bool,
}

impl Earlier {
    /// Its tools, if the new run asks for the same.
    pub(super) fn tools_for(&self, new: &RunRequest) -> Option<&Toolbox> {
        let choice = |it: &RunRequest| db::json(&(&it.servers, &it.allowed_tools, &it.disabled_tools, it.tool_search));
        self.tools.as_ref().filter(|_| self.is_whole && choice(&self.request) == choice(new))
    }

    /// Whether the model's reasoning so far is still valid: it is signed for what preceded it.
    pub(super) fn is_same_start(&self, new: &RunRequest, tools: &Toolbox) -> bool {
        let start = |it: &RunRequest, tools| {
            db::json(&(&it.model, it.all_instructions(), &it.task_tag, &it.result_tag, &it.tool_prompt, tools))
        };
        start(&self.request, self.tools.as_ref()) == start(new, Some(tools))
    }
}

/// Completes a request from the run that it continues, and gives that run's conversation.
pub(super) async fn inherit(tx: &mut Tx, caller: &Caller, request: &mut RunRequest) -> Result<Option<String>> {
    let Some(id) = request.previous_run.clone() else { return Ok(None) };
    let query = sqlx::query(
        "SELECT id, request, conversation, end_user, finished_at IS NOT NULL AS has_ended,
                (SELECT count(*) FROM runs AS other WHERE other.conversation = runs.conversation) >= $3 AS is_full
         FROM runs WHERE id = $1 AND ($2::text IS NULL OR starts_with(mark, $2))",
    );
    let row = query.bind(&id).bind(store::only_mark(caller)).bind(MAX_RUNS).fetch_optional(&mut **tx).await?;
    let row = row.ok_or_else(|| Error::not_found("run", &id))?;
    if row.user()?.as_deref() != caller.user.as_deref() {
        return Err(Error::invalid("`previous_run` is an end user's; continue it with the same `Toolway-User`"));
    }
    if !row.try_get::<bool, _>("has_ended")? {
        return Err(Error::new(Code::Conflict, "`previous_run` has not ended"));
    }
    if row.try_get("is_full")? {
        return Err(Error::invalid(format!("a conversation may have {MAX_RUNS} runs")));
    }
    let old: RunRequest = store::request(&caller.tenant.payload_key, &row)?;
    if request.mode.is_some_and(|mode| mode != old.mode.unwrap_or_default()) {
        return Err(Error::invalid("a conversation cannot change its `mode`"));
    }
    if request.all_instructions().is_none() {
        request.instructions = old.all_instructions();
    }
    macro_rules! keep {
        ($($field:ident),*) => { $(request.$field = request.$field.take().or(old.$field);)* };
    }
    keep!(
        servers,
        allowed_tools,
        disabled_tools,
        tool_search,
        mode,
        task_tag,
        result_tag,
        tool_prompt,
        auto_execute,
        require_approval
    );
    Ok(row.try_get("conversation")?)
}

/// Reads the journal of a run, on top of the transcript of the runs before it.
pub(super) async fn load(tx: &mut Tx, id: &str) -> Result<(RunRequest, Journal, Option<Earlier>)> {
    let chain = sqlx::query(
        "WITH RECURSIVE chain AS (
             SELECT id, previous_run, request, 0 AS age FROM runs WHERE id = $1
             UNION ALL SELECT earlier.*, age + 1 FROM chain,
                 LATERAL (SELECT id, previous_run, request FROM runs WHERE id = chain.previous_run OFFSET 0) AS earlier)
         SELECT id, request FROM chain ORDER BY age DESC",
    );
    let key = tx.payload_key().await?;
    let mut latest: Option<(RunRequest, Journal, _)> = None;
    for row in chain.bind(id).fetch_all(&mut **tx).await? {
        let request: RunRequest = store::request(&key, &row)?;
        let (repairs, mut messages, earlier) = match latest {
            Some((request, mut journal, _)) => {
                let earlier = Earlier {
                    request,
                    tools: journal.tools.take(),
                    is_whole: journal.summary.server_errors.is_empty(),
                };
                (std::mem::take(&mut journal.repairs), journal.into_transcript(), Some(earlier))
            }
            None => (Vec::new(), Vec::new(), None),
        };
        messages.extend(request.messages());
        let mut journal = Journal::new(messages, repairs);
        store::entries(tx, row.try_get("id")?).await?.into_iter().for_each(|entry| journal.apply(entry));
        latest = Some((request, journal, earlier));
    }
    latest.ok_or_else(|| Error::not_found("run", id))
}
