//! Passes what an approver gives a call, other arguments or its result, through the call's toolsets and rules.

use toolway_mcp::Arguments;

use super::{AnswerError, Inbox, settle::Resolution};
use crate::{
    actions::{Action, ActionKind, ActionStatus},
    base::{Code, Error, TenantId, Trail},
    failure::CallError,
};

impl Inbox {
    /// The resolution to store, and what the call's record gains from it. After an error the approval goes on waiting.
    pub(super) async fn apply_rules(
        &self,
        tenant: &TenantId,
        action: &Action,
        resolution: Resolution,
    ) -> Result<(Resolution, Trail), AnswerError> {
        let gives_payload = matches!(resolution, Resolution::Correct(_) | Resolution::SupplyResult(_));
        let call = match &action.call_id {
            Some(id)
                if gives_payload && action.kind == ActionKind::Approval && action.status == ActionStatus::Pending =>
            {
                self.calls.read_waiting(tenant, id).await?
            }
            _ => None,
        };

        match (call, resolution) {
            (Some(call), Resolution::Correct(arguments)) => {
                let arguments = Arguments::of(Some(arguments)).map_err(Error::invalid)?;
                if call.has_arguments(&arguments) {
                    return Ok((Resolution::Approve, Trail::default()));
                }
                let (shown, trail) = self.calls.admit_correction(&call, arguments).await.map_err(refusal)?;
                Ok((Resolution::Correct(shown), trail))
            }
            (Some(call), Resolution::SupplyResult(result)) => {
                let (result, trail) = self.calls.redact_supplied(&call, result).await?;
                Ok((Resolution::SupplyResult(result), trail))
            }
            (_, resolution) => Ok((resolution, Trail::default())),
        }
    }
}

fn refusal(error: Error) -> AnswerError {
    match error.code {
        Code::InvalidArguments | Code::Denied => AnswerError::Refused(error),
        _ => {
            AnswerError::CallWouldFail(CallError::not_sent(error.append(". The approval still waits; answer it again")))
        }
    }
}
