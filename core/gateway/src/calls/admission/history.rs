//! The variable `history`: the earlier calls of a run's conversation. It is read from their rows, so it outlasts a
//! restart, and a model cannot talk it away.

use toolway_mcp::{Arguments, RawJson};

use super::PlaceInRun;
use crate::{
    access::{Caller, Permit},
    actions::LISTED_BYTES,
    base::{CallId, Result},
    calls::{CallStatus, Calls, durable},
    catalog,
    policy::PastCall,
};

/// With more calls, `history` is unknown. A rule that reads it then applies.
const MAX_CALLS: usize = 10_000;

/// What to read of a conversation's calls.
#[derive(Clone, Copy)]
pub(crate) struct HistoryScope {
    pub(crate) with_arguments: bool,
    /// The later calls of a turn were admitted with this call's old arguments, so a correction has to count them.
    pub(crate) with_later_calls: bool,
}

impl PlaceInRun {
    /// The item of `history` for a call that is being admitted, or `None` if none of the tenant's rules would read it.
    pub(crate) fn history_item(permit: &Permit, tool: &str, arguments: &Arguments) -> Option<RawJson> {
        let reads = || permit.caller().tenant.policy.rules().iter().map(|rule| rule.reads());
        if !reads().any(|it| it.history) {
            return None;
        }
        let has_arguments =
            reads().any(|it| it.past_arguments) && arguments.as_json().as_bytes().len() <= LISTED_BYTES as usize;
        let fixed = has_arguments
            .then(|| catalog::fix_arguments(permit, &catalog::DeclaredArguments::default(), arguments).ok())
            .flatten();
        Some(RawJson::of(&PastCall {
            server: &permit.server().name,
            tool: permit.own_name(tool),
            toolset: permit.hops().first().map(|hop| hop.toolset.name.as_str()),
            status: CallStatus::Pending.as_str(),
            args: fixed.as_ref().map(Arguments::as_json),
        }))
    }
}

impl Calls {
    /// The calls before this one, the oldest first. `None` means that there are too many.
    pub(crate) async fn history(
        &self,
        caller: &Caller,
        call: &CallId,
        run: Option<&PlaceInRun>,
        scope: HistoryScope,
    ) -> Result<Option<RawJson>> {
        let Some(run) = run else { return Ok(Some(RawJson::array([]))) };

        let mut tx = self.db.begin(caller).await?;
        let stored = durable::history(&mut tx, &run.id, call, scope, MAX_CALLS + 1).await?;
        Ok((stored.len() <= MAX_CALLS)
            .then(|| RawJson::array(stored.into_iter().chain(run.unstored_history.iter().cloned()))))
    }
}
