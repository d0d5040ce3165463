//! The guard through which a request uses a session.

use std::{
    ops::Deref,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use futures_util::future::BoxFuture;
use opentelemetry::trace::SpanKind;
use tokio::time::{Instant, timeout};
use toolway_mcp::{CallOptions, ErrorKind};

use super::{
    Connection, SessionError, Sessions,
    session::{ConnectionState, LiveSession},
};
use crate::{
    access::Caller,
    base::{Code, Error, Result},
    health::RequestKind,
    telemetry::{McpTarget, Operation, Span, Trace},
};

/// Marks a session as in use. While a guard exists, the session is neither evicted nor closed for being idle.
///
/// A session has no limit of its own on guards, which one of its users could fill for the others. The requests, leases
/// and listeners that hold them are shared fairly.
pub(crate) struct SessionGuard {
    sessions: Arc<Sessions>,
    session: Arc<LiveSession>,
    /// The end user whose request this is.
    user: Option<Arc<str>>,
    trace: Option<Trace>,
    hold: Hold,
}

/// What a guard does for its session.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    /// It keeps the session open, and dropping it restarts the session's idle time.
    Use,
    /// The same, but a full node may close the session to make room for a smaller holder.
    Listen,
    /// It only keeps the session open.
    Background,
    /// It does not even keep the session open.
    Weak,
}

impl SessionGuard {
    pub(super) fn new(sessions: &Arc<Sessions>, session: &Arc<LiveSession>, caller: &Caller) -> Self {
        session.in_flight.fetch_add(1, SeqCst);
        let (user, trace) = (caller.user.clone(), caller.trace.clone());
        Self { sessions: sessions.clone(), session: session.clone(), user, trace, hold: Hold::Use }
    }

    /// A guard for the gateway's own work, which must not keep an unused session alive.
    pub(super) fn for_background_work(sessions: &Arc<Sessions>, session: &Arc<LiveSession>) -> Self {
        session.in_flight.fetch_add(1, SeqCst);
        let user = session.holder.clone();
        Self { sessions: sessions.clone(), session: session.clone(), user, trace: None, hold: Hold::Background }
    }

    /// Turns this into the guard of a listener, which holds its session for as long as it likes.
    pub(crate) fn into_listening(mut self) -> Self {
        if self.hold == Hold::Use {
            self.hold = Hold::Listen;
            self.listeners.fetch_add(1, SeqCst);
        }
        self
    }

    /// A handle for work that is worth finishing only while the session stays open anyway.
    pub(crate) fn weak(&self) -> Self {
        Self {
            sessions: self.sessions.clone(),
            session: self.session.clone(),
            user: self.user.clone(),
            trace: self.trace.clone(),
            hold: Hold::Weak,
        }
    }

    /// Returns the open connection, or connects. It waits at most for the server's timeout.
    pub(crate) async fn connect(&self) -> Result<Arc<Connection>, SessionError> {
        if let Some(connection) = self.open_connection() {
            return Ok(connection);
        }
        let span = Span::under(self.trace.as_ref(), SpanKind::Internal, || "connect".into());
        self.wait_for_connection().await.inspect_err(|failure| {
            span.fail(&failure.error.code.to_string());
            self.report_failure(RequestKind::Other, failure);
        })
    }

    /// Like [`SessionGuard::connect`], for a request that is about to be sent. It fails if a circuit breaker is open.
    pub(crate) async fn connect_to_send(&self) -> Result<Arc<Connection>, SessionError> {
        let pass = |checked: Result<()>| {
            checked.map_err(SessionError::from).inspect_err(|failure| self.report_failure(RequestKind::Other, failure))
        };
        pass(self.status_breakers.check(self.requester()))?;
        if let Some(connection) = self.open_connection() {
            pass(self.network_breaker.check())?;
            return Ok(connection);
        }
        if self.key.is_openapi {
            pass(self.network_breaker.check())?;
        }
        self.connect().await
    }

    /// Starts the task that connects, unless one is running or the back-off is not over, and waits for its outcome.
    fn wait_for_connection(&self) -> BoxFuture<'_, Result<Arc<Connection>, SessionError>> {
        Box::pin(async move {
            let must_connect = self.state.send_if_modified(|state| {
                let is_due = match state {
                    ConnectionState::Unconnected => true,
                    ConnectionState::Connecting => false,
                    ConnectionState::Open(connection) => connection.is_closed(),
                    ConnectionState::Failed { retry_at, .. } => *retry_at <= Instant::now(),
                };
                if is_due {
                    *state = ConnectionState::Connecting;
                }
                is_due
            });
            if must_connect {
                self.sessions.pool.connections.spawn(self.session.clone().run_connection(self.sessions.clone()));
            }

            let limit = self.server.settings.timeout();
            let mut state = self.state.subscribe();
            let settled = timeout(limit, state.wait_for(|state| !matches!(state, ConnectionState::Connecting))).await;
            match settled.ok().and_then(Result::ok).as_deref() {
                Some(ConnectionState::Open(connection)) => Ok(connection.clone()),
                Some(ConnectionState::Failed { error, .. }) => Err(error.clone()),
                _ => {
                    let detail =
                        format!("server `{}`: it did not finish connecting within {limit:?}", self.server.name);
                    Err(Error::new(Code::Timeout, detail).into())
                }
            }
        })
    }

    /// Starts the span and the timer of one request to the server. `target` is the tool or prompt that it names.
    pub(crate) fn operation(
        &self,
        connection: &Connection,
        method: &'static str,
        target: Option<&str>,
    ) -> Operation<'_> {
        let url = self.server.settings.url.as_deref();
        let dialect = connection.dialect();
        let server = McpTarget { trace: self.trace.as_ref(), server: &self.server.name, url, dialect };
        Operation::mcp(&self.sessions.metrics, server, method, target)
    }

    /// Converts the error of this guard's request, and counts it in a circuit breaker. Call it once for each error.
    pub(crate) fn explain(&self, cause: toolway_mcp::Error) -> SessionError {
        self.explain_for(self.requester(), cause)
    }

    fn requester(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    /// Closes the circuit breakers, and counts the server as working, if it has answered. A JSON-RPC error is an answer.
    pub(super) fn note_answer<T>(&self, request: RequestKind, outcome: &Result<T, toolway_mcp::Error>) {
        if outcome.as_ref().err().is_none_or(|error| error.rpc().is_some()) {
            self.network_breaker.reset();
            self.status_breakers.reset(self.requester());
            self.health.record_answer(request);
        }
    }

    /// Notes that a tool call is about to be sent on `connection`, and returns whether the session has been reset.
    /// That is so if this is the connection's first call, and earlier calls left state on a connection that is gone.
    pub(crate) fn note_call(&self, connection: &Connection) -> bool {
        if connection.is_stateless() || connection.has_carried_calls.swap(true, SeqCst) {
            return false;
        }
        self.sessions.pool.mark_has_state(&self.key)
    }

    /// Sends a request that changes nothing at the server. If the connection is lost, it is therefore retried once.
    pub(crate) async fn read<T, F>(
        &self,
        method: &'static str,
        request: impl Fn(Arc<Connection>) -> F,
    ) -> Result<T, SessionError>
    where
        F: Future<Output = Result<T, toolway_mcp::Error>>,
    {
        self.read_with(method, None, &CallOptions::default(), |connection, _| request(connection)).await
    }

    /// Like [`SessionGuard::read`], with options. `target` is the prompt that the request names, for its span.
    pub(crate) async fn read_with<T, F>(
        &self,
        method: &'static str,
        target: Option<&str>,
        options: &CallOptions,
        request: impl Fn(Arc<Connection>, CallOptions) -> F,
    ) -> Result<T, SessionError>
    where
        F: Future<Output = Result<T, toolway_mcp::Error>>,
    {
        let mut has_retried = false;
        loop {
            let connection = self.connect_to_send().await?;
            let mut operation = self.operation(&connection, method, target);
            let outcome = request(connection, operation.options(options.clone())).await;
            self.note_answer(RequestKind::Other, &outcome);
            let cause = match outcome {
                Ok(answer) => {
                    operation.succeed();
                    return Ok(answer);
                }
                Err(cause) => cause,
            };

            let is_connection_lost = matches!(
                cause.kind(),
                ErrorKind::SessionLost
                    | ErrorKind::Closed(_)
                    | ErrorKind::Network(toolway_egress::Error::Interrupted(_))
            );
            let failure = self.explain(cause);
            operation.fail(&failure.error);
            if has_retried || !is_connection_lost {
                self.report_failure(RequestKind::Other, &failure);
                return Err(failure);
            }
            has_retried = true;
        }
    }
}

impl Deref for SessionGuard {
    type Target = LiveSession;

    fn deref(&self) -> &LiveSession {
        &self.session
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        if self.hold == Hold::Weak {
            return;
        }
        if self.hold == Hold::Listen {
            self.listeners.fetch_sub(1, SeqCst);
        }
        if self.hold != Hold::Background {
            *self.last_used.lock() = Instant::now();
        }
        let was_last = self.in_flight.fetch_sub(1, SeqCst) == 1;
        if was_last && self.retired.is_cancelled() {
            self.close();
        }
    }
}
