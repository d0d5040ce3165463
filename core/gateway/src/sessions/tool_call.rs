//! Sends one tool call on a connection of either kind.

use http::StatusCode;
use toolway_egress::SentFlag;
use toolway_mcp::{Arguments, CallOptions, ErrorKind, RawJson, Tool};
use toolway_openapi::{Operation, Service};

use super::{Connection, SessionGuard};
use crate::{base::Code, health::RequestKind, settings::HealthError};

type Outcome = Result<RawJson, toolway_mcp::Error>;

impl SessionGuard {
    /// Makes one attempt, and notes whether the server has answered. An OpenAPI service's tool has an `operation`.
    pub(crate) async fn call_tool(
        &self,
        connection: &Connection,
        (tool, operation): (&Tool, Option<&Operation>),
        arguments: &Arguments,
        options: CallOptions,
    ) -> Outcome {
        if let Some((service, operation)) = connection.service().zip(operation) {
            return Box::pin(self.call_operation(service, operation, arguments, options)).await;
        }
        let outcome = connection.mcp()?.call_tool(tool, arguments, options).await;
        self.note_answer(RequestKind::ToolCall, &outcome);
        outcome
    }

    async fn call_operation(
        &self,
        service: &Service,
        operation: &Operation,
        arguments: &Arguments,
        mut options: CallOptions,
    ) -> Outcome {
        let sent = options.sent.get_or_insert_with(SentFlag::default).clone();
        let called = self.closing.run_until_cancelled(service.call(operation, arguments, options)).await;
        let removed = || ErrorKind::Closed("the server was deleted or disabled".into()).maybe_sent_if(sent.is_set());
        let (status, result) = called.ok_or_else(removed)??;

        // The caller gets these as results too, but they come from a service that is not working.
        if matches!(status, StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT) {
            let error = HealthError { code: Code::UpstreamUnavailable, detail: format!("HTTP {status}") };
            self.network_breaker.reset();
            self.health.record_failure(RequestKind::ToolCall, error);
        } else {
            self.note_answer(RequestKind::ToolCall, &Ok(()));
        }
        Ok(result)
    }
}
