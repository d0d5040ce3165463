//! What a request does with a session.

use std::{
    ops::Deref,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use opentelemetry::trace::SpanKind;
use tokio::time::{Instant, timeout};
use toolway_mcp::{CallOptions, ErrorKind};

use super::{
    Connection, Fault,
    session::{LiveSession, State},
};
use crate::{
    Code, Error, Gateway, Result, db,
    telemetry::{Operation, Span, Trace},
};

const MAX_IN_FLIGHT: usize = 4096;

/// A session that is in use.
pub(crate) struct Hold {
    pub(crate) gateway: Arc<Gateway>,
    session: Arc<LiveSession>,
    pub(crate) trace: Option<Trace>,
    /// Whether it puts off the session's idling out. Our own upkeep does not.
    pub(super) is_use: bool,
}

impl Hold {
    pub(super) fn new(gateway: &Arc<Gateway>, session: &Arc<LiveSession>, trace: Option<Trace>) -> Result<Self> {
        let others = session.in_flight.fetch_add(1, SeqCst);
        let hold = Self { gateway: gateway.clone(), session: session.clone(), trace, is_use: true };
        if others >= MAX_IN_FLIGHT {
            return Err(Error::new(Code::Overloaded, format!("this session is carrying {MAX_IN_FLIGHT} requests")));
        }
        Ok(hold)
    }

    /// The connection, which is made first if there is none. The wait for it ends with the server's timeout.
    pub(crate) async fn connect(&self) -> Result<Arc<Connection>, Fault> {
        match self.open_connection() {
            Some(connection) => Ok(connection),
            None => {
                let span = Span::under(self.trace.as_ref(), SpanKind::Internal, || "connect".into());
                Box::pin(self.await_connection()).await.inspect_err(|fault| span.fail(&db::word(fault.error.code)))
            }
        }
    }

    /// The connection for a request that is about to be sent, unless the server is being left alone.
    pub(crate) async fn connect_to_send(&self) -> Result<Arc<Connection>, Fault> {
        self.willingness.admit()?;
        if let Some(connection) = self.open_connection() {
            return Ok(self.reachability.admit().map(|()| connection)?);
        }
        self.connect().await
    }

    /// The server has answered a request, if only with an error of its own.
    pub(crate) fn note_answer<T>(&self, outcome: &Result<T, toolway_mcp::Error>) {
        if outcome.as_ref().err().is_none_or(|error| error.rpc().is_some()) {
            self.reachability.reset();
            self.willingness.reset();
        }
    }

    async fn await_connection(&self) -> Result<Arc<Connection>, Fault> {
        let is_first = self.state.send_if_modified(|state| {
            let is_due = match state {
                State::Unconnected => true,
                State::Connecting => false,
                State::Open(connection) => connection.client.is_closed(),
                State::Failed(_, until) => *until <= Instant::now(),
            };
            if is_due {
                *state = State::Connecting;
            }
            is_due
        });
        if is_first {
            self.gateway.sessions.connections.spawn(self.session.clone().run_connection(self.gateway.clone()));
        }
        let (mut state, limit) = (self.state.subscribe(), self.server.settings.timeout());
        let settled = timeout(limit, state.wait_for(|state| !matches!(state, State::Connecting))).await;
        match settled.ok().and_then(Result::ok).as_deref() {
            Some(State::Open(connection)) => Ok(connection.clone()),
            Some(State::Failed(fault, _)) => Err(fault.clone()),
            _ => {
                let detail = format!("server `{}`: it did not finish connecting within {limit:?}", self.server.name);
                Err(Error::new(Code::Timeout, detail).into())
            }
        }
    }

    /// Runs a request that changes nothing, and so is made once more if the connection was lost.
    pub(crate) async fn read<T, F>(
        &self,
        method: &'static str,
        request: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, toolway_mcp::Error>>,
    {
        self.read_with(method, None, &CallOptions::default(), |connection, _| request(connection)).await
    }

    /// As [`Hold::read`]. `target` is the prompt that it is about.
    pub(crate) async fn read_with<T, F>(
        &self,
        method: &'static str,
        target: Option<&str>,
        options: &CallOptions,
        request: impl Fn(Arc<Connection>, CallOptions) -> F,
    ) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, toolway_mcp::Error>>,
    {
        use ErrorKind::{Closed, Network, SessionLost};
        let mut is_first = true;
        loop {
            let connection = self.connect_to_send().await?;
            let mut operation = Operation::mcp(self, connection.client.info().dialect, method, target);
            let outcome = request(connection, operation.options(options.clone())).await;
            self.note_answer(&outcome);
            let cause = match outcome {
                Ok(answer) => {
                    operation.succeed();
                    return Ok(answer);
                }
                Err(cause) => cause,
            };
            let is_lost =
                matches!(cause.kind(), SessionLost | Closed(_) | Network(toolway_egress::Error::Interrupted(_)));
            let fault = self.fault(cause);
            operation.fail(&fault.error);
            if !is_lost || !std::mem::take(&mut is_first) {
                return Err(fault);
            }
        }
    }

    /// The failure of a tool call, which may have run.
    pub(crate) fn call_failure(&self, cause: &toolway_mcp::Error) -> Error {
        let failure = self.fault(cause.clone()).error.dispatched(cause.dispatched());
        let is_unknown = failure.code == Code::UpstreamUnavailable || matches!(cause.kind(), ErrorKind::Protocol(_));
        if !cause.dispatched() || !is_unknown {
            return failure;
        }
        failure.with(|failure| {
            (failure.code, failure.need) = (Code::OutcomeUnknown, None);
            failure.detail.push_str(". The tool may have run, so it was not sent again");
        })
    }

    /// Notes that a tool call is going out on `connection`. `true` means that it is the first, and that the state
    /// which earlier calls left at the server was lost with their connection.
    pub(crate) fn note_call(&self, connection: &Connection) -> bool {
        if connection.is_stateless() || connection.has_carried_calls.swap(true, SeqCst) {
            return false;
        }
        !self.gateway.sessions.with_state.entry(self.key.of_any_revision()).or_insert(()).is_fresh()
    }
}

impl Deref for Hold {
    type Target = LiveSession;

    fn deref(&self) -> &LiveSession {
        &self.session
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.is_use {
            *self.last_used() = Instant::now();
        }
        if self.in_flight.fetch_sub(1, SeqCst) == 1 && self.retired.is_cancelled() {
            self.close();
        }
    }
}
