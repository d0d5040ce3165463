//! Sends an admitted call to its server, decides whether it may be sent a second time, and screens the answer.

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use toolway_mcp::{CallOptions, ErrorKind, RpcError};

use super::{Admitted, Answer, Outcome, call::with_trail};
use crate::{
    base::{Age, Code, Error, Trail},
    failure::{CallError, Dispatch},
    health::RequestKind,
    policy::Screen,
    settings::LogPayloads,
};

impl Admitted {
    /// Whether the server lists the tool as safe to run twice.
    pub(super) fn is_retry_safe(&self) -> bool {
        self.permit.server().is_retry_safe(self.tool.tool.name())
    }

    /// Sends the call, and returns its result as the rules leave it.
    pub(crate) async fn send(&self, options: CallOptions) -> Outcome {
        let mut trail = self.trail_for_log();
        let outcome = match &self.screen {
            None => self.send_unscreened(options).await,
            Some(screen) => self.send_screened(screen, options, &mut trail).await,
        };
        with_trail(outcome, trail)
    }

    pub(super) fn cancelled(&self, dispatch: Dispatch) -> Outcome {
        with_trail(Err(CallError::cancelled(dispatch)), self.trail_for_log())
    }

    /// The arguments are left out if the log would not keep them, since the trail may travel to another node.
    fn trail_for_log(&self) -> Trail {
        let Trail { rules, arguments } = &self.ruling.trail;
        let may_be_logged = self.permit.caller().tenant.settings.log_payloads != LogPayloads::None;
        Trail { rules: rules.clone(), arguments: arguments.clone().filter(|_| may_be_logged) }
    }

    fn send_screened<'a>(
        &'a self,
        screen: &'a Screen,
        options: CallOptions,
        trail: &'a mut Trail,
    ) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let (answer, dispatch, session_reset) =
                match screen.redact_events(options, trail, |options| self.send_unscreened(options)).await {
                    Ok(answer) => (Ok(answer.result), Dispatch::MaybeSent, answer.session_reset),
                    Err(failure) => (Err(failure.error), failure.dispatch, failure.session_reset),
                };
            match screen.answer(answer, trail).await {
                Ok(result) => Ok(Answer::new(self.call.id.clone(), result, session_reset)),
                Err(mut error) => {
                    // A caller or a model that mistakes this for a denied call would run the tool again.
                    if error.code == Code::Denied && dispatch == Dispatch::MaybeSent {
                        let detail = format!("the tool has run, but its result is withheld: {}", error.detail);
                        error = error.with_detail(detail);
                    }
                    Err(CallError { session_reset, ..CallError::new(error, dispatch) })
                }
            }
        })
    }

    /// There is at most one retry, and only where [`may_resend`] allows it.
    async fn send_unscreened(&self, mut options: CallOptions) -> Outcome {
        options.sent.get_or_insert_with(|| self.call.send_state.sent.clone());
        let mut tool = self.tool.clone();
        let mut first_failure = None;
        let mut session_reset = false;
        loop {
            let connection = match self.session.connect_to_send().await {
                Ok(connection) => connection,
                Err(failed) => return Err(error_to_report(first_failure, CallError::not_sent(failed.error))),
            };
            session_reset |= self.session.note_call(&connection);

            let mut operation = self.session.operation(&connection, "tools/call", Some(tool.tool.name()));
            let options = operation.options(options.clone());
            let callee = (&tool.tool, tool.operation.as_deref());
            let sent = self.session.call_tool(&connection, callee, &self.arguments, options).await;

            let error = match sent {
                Ok(result) => {
                    let answer = Answer::new(self.call.id.clone(), result, session_reset);
                    if answer.is_error {
                        operation.tool_failed();
                    } else {
                        operation.succeed();
                    }
                    return Ok(answer);
                }
                Err(error) => error,
            };
            let cause = Cause::of(&error);
            let explained = self.session.explain(error.clone());
            self.session.report_failure(RequestKind::ToolCall, &explained);
            let failure = CallError { session_reset, ..call_error(explained.error, cause, error.dispatched()) };
            operation.fail(&failure.error);
            if first_failure.is_some() || !may_resend(&failure, cause, self.is_retry_safe()) {
                return Err(error_to_report(first_failure, failure));
            }

            match cause {
                Cause::SessionLost => session_reset = true,
                Cause::HeaderMismatch => {
                    let age = Age::FetchedAfter(Instant::now());
                    let relisted = self.catalogs.find_tool(&self.permit, &self.session, self.tool.tool.name(), age);
                    match Box::pin(relisted).await {
                        Ok(current) => tool = current,
                        Err(error) => return Err(error_to_report(Some(failure), CallError::not_sent(error))),
                    }
                }
                _ => {}
            }
            first_failure = Some(failure);
        }
    }
}

/// The causes of a failed attempt that are treated differently.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    /// The server no longer knows the session.
    SessionLost,
    /// The connection has closed, or the server's process has ended.
    Closed,
    /// The server wants other `Mcp-Param-*` headers, so our definition of the tool is out of date.
    HeaderMismatch,
    /// The server's reply is not valid MCP.
    BadReply,
    Other,
}

impl Cause {
    fn of(error: &toolway_mcp::Error) -> Self {
        match error.kind() {
            ErrorKind::SessionLost => Self::SessionLost,
            ErrorKind::Closed(_) => Self::Closed,
            ErrorKind::Protocol(_) => Self::BadReply,
            ErrorKind::Rpc(rpc) if rpc.code() == RpcError::HEADER_MISMATCH => Self::HeaderMismatch,
            _ => Self::Other,
        }
    }
}

/// A call that may have been sent, and got no usable reply, has an unknown outcome.
fn call_error(error: Error, cause: Cause, may_have_been_sent: bool) -> CallError {
    if !may_have_been_sent {
        return CallError::not_sent(error);
    }
    if error.code != Code::UpstreamUnavailable && cause != Cause::BadReply {
        return CallError::maybe_sent(error);
    }
    let error = error.with_code(Code::OutcomeUnknown).with_login(None);
    CallError::maybe_sent(error.append(". The tool may have run, so it was not sent again"))
}

fn may_resend(failure: &CallError, cause: Cause, is_retry_safe: bool) -> bool {
    if failure.may_have_been_sent() {
        is_retry_safe && failure.error.code == Code::OutcomeUnknown
    } else {
        matches!(cause, Cause::SessionLost | Cause::Closed | Cause::HeaderMismatch)
    }
}

/// If the first attempt may have run the tool, that error is reported, even when the retry fails before sending.
fn error_to_report(first: Option<CallError>, latest: CallError) -> CallError {
    match first {
        Some(first) if first.may_have_been_sent() && !latest.may_have_been_sent() => first,
        _ => latest,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unavailable() -> Error {
        Error::new(Code::UpstreamUnavailable, "it closed the connection")
    }

    #[test]
    fn a_call_that_broke_off_after_sending_has_an_unknown_outcome() {
        let failure = call_error(unavailable(), Cause::Closed, true);
        assert_eq!((failure.error.code, failure.error.retryable), (Code::OutcomeUnknown, false));
    }

    #[test]
    fn a_call_that_may_have_run_is_resent_only_if_it_is_retry_safe() {
        let failure = call_error(unavailable(), Cause::Closed, true);
        assert_eq!([false, true].map(|is_safe| may_resend(&failure, Cause::Closed, is_safe)), [false, true]);
    }

    #[test]
    fn a_servers_own_error_is_not_resent_even_if_it_is_retry_safe() {
        let failure = call_error(Error::new(Code::UpstreamError, ""), Cause::Other, true);
        assert!(!may_resend(&failure, Cause::Other, true));
    }

    #[test]
    fn an_unsent_call_is_resent_only_where_a_second_attempt_would_differ() {
        let is_resent = |cause| may_resend(&call_error(unavailable(), cause, false), cause, false);
        let causes = [Cause::SessionLost, Cause::Closed, Cause::HeaderMismatch, Cause::Other];
        assert_eq!(causes.map(is_resent), [true, true, true, false]);
    }

    #[test]
    fn a_retry_that_was_not_sent_does_not_hide_a_first_attempt_that_was() {
        let first = call_error(unavailable(), Cause::Closed, true);
        let reported = error_to_report(Some(first), CallError::not_sent(unavailable()));
        assert_eq!(reported.error.code, Code::OutcomeUnknown);
    }
}
