//! The one path of a call: permit, session, limit, look-up, validation, and then the send.

use std::sync::Arc;

use tokio::time::Instant;
use toolway_mcp::{Arguments, CallOptions, ErrorKind, RawJson, RpcError};

use super::Answer;
use crate::{
    Code, Error, Result,
    access::Permit,
    catalog::{Age, KnownTool},
    limits::Slot,
    sessions::Hold,
    telemetry::Operation,
};

/// A call that has passed every check but approval.
pub(super) struct Ready {
    pub(super) permit: Permit,
    pub(super) arguments: Arguments,
    session: Hold,
    tool: Arc<KnownTool>,
    _slot: Option<Slot>,
}

impl Ready {
    pub(super) async fn prepare(permit: Permit, session: Hold, name: &str, arguments: Arguments) -> Result<Self> {
        let gateway = &session.gateway;
        let slot = gateway.admit_call(permit.caller()).await?;
        let mut tool = gateway.find_tool(&permit, &session, name, Age::Any).await?;
        let validates = permit.server().settings.validate_arguments != Some(false);
        if validates && !gateway.catalogs.violations(&tool, &arguments).await.is_empty() {
            // The schema may be the one that is out of date.
            tool = Box::pin(gateway.find_tool(&permit, &session, name, Age::Unexpired)).await?;
            let violations = Box::pin(gateway.catalogs.violations(&tool, &arguments)).await;
            if !violations.is_empty() {
                let advice = ". If the schema is wrong, set the server's `validate_arguments` to false";
                return Err(Error::violating(violations, "the arguments do not fit the tool's schema", advice));
            }
        }
        Ok(Self { permit, arguments, session, tool, _slot: slot })
    }

    pub(super) fn definition(&self) -> &RawJson {
        self.tool.tool.definition()
    }

    pub(super) fn needs_approval(&self) -> bool {
        self.permit.server().needs_approval(self.tool.tool.name())
    }

    pub(super) fn is_retry_safe(&self) -> bool {
        self.permit.server().is_retry_safe(self.tool.tool.name())
    }

    /// The call is sent at most twice, and the second time only where that is safe.
    pub(super) async fn send(&self, call_id: &str, options: CallOptions) -> Result<Answer> {
        let gateway = &self.session.gateway;
        let (mut tool, mut earlier, mut was_reset) = (self.tool.clone(), None::<Error>, false);
        // Once the tool may have run, that stays the news, whatever stops the second try.
        let worst = |earlier: Option<Error>, latest: Error| match earlier {
            Some(earlier) if earlier.dispatched == Some(true) && latest.dispatched != Some(true) => earlier,
            _ => latest,
        };
        loop {
            let connection = match self.session.connect_to_send().await {
                Ok(connection) => connection,
                Err(fault) => return Err(worst(earlier, fault.error.dispatched(false))),
            };
            was_reset |= self.session.note_call(&connection);
            let (dialect, name) = (connection.client.info().dialect, tool.tool.name());
            let mut operation = Operation::mcp(&self.session, dialect, "tools/call", Some(name));
            let sent =
                connection.client.call_tool(&tool.tool, &self.arguments, operation.options(options.clone())).await;
            self.session.note_answer(&sent);
            let cause = match sent {
                Ok(result) => {
                    let answer = Answer::new(call_id.to_owned(), result, was_reset);
                    if answer.is_error {
                        operation.tool_failed()
                    } else {
                        operation.succeed()
                    }
                    return Ok(answer);
                }
                Err(cause) => cause,
            };
            let error = self.session.call_failure(&cause).with(|failure| failure.session_reset = was_reset);
            operation.fail(&error);
            let is_lost = matches!(cause.kind(), ErrorKind::SessionLost | ErrorKind::Closed(_));
            let is_mismatch = cause.rpc().is_some_and(|rpc| rpc.code() == RpcError::HEADER_MISMATCH);
            let may_resend = match cause.dispatched() {
                true => error.code == Code::OutcomeUnknown && self.is_retry_safe(),
                false => is_lost || is_mismatch,
            };
            if earlier.is_some() || !may_resend {
                return Err(worst(earlier, error));
            }
            was_reset |= matches!(cause.kind(), ErrorKind::SessionLost);
            if is_mismatch {
                let relisted =
                    gateway.find_tool(&self.permit, &self.session, tool.tool.name(), Age::FetchedAfter(Instant::now()));
                tool = Box::pin(relisted).await.map_err(|error| error.dispatched(false))?;
            }
            earlier = Some(error);
        }
    }
}
