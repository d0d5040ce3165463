//! A session's connection. It is made when a request needs it, and made again after it has been lost.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use toolway_egress::Backoff;
use toolway_mcp::{APPS_EXTENSION, Client, RawJson, Transport};

use super::{
    Connection, SessionError, SessionEvent, SessionGuard, Sessions,
    session::{ConnectionState, LiveSession},
    upstream::Upstream,
};
use crate::{
    base::{Code, Error, Result},
    children::Child,
    credentials::{Account, ConnectionCredentials},
    settings::endpoint::Address,
};

const CONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// A server that keeps changing its tools is listed no more often than this, unless a caller asks.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

fn closed_meanwhile() -> SessionError {
    Error::new(Code::UpstreamUnavailable, "the server was changed or disconnected meanwhile; try again").into()
}

impl LiveSession {
    /// Makes one connection, and returns when it has ended. It runs as a task of its own, so that connecting goes on
    /// when the request that began it gives up.
    pub(super) async fn run_connection(self: Arc<Self>, sessions: Arc<Sessions>) {
        // Connecting to an OpenAPI service only loads its credential, so it can neither probe nor close the breaker.
        if !self.key.is_openapi
            && let Err(error) = self.network_breaker.check()
        {
            self.state.send_replace(ConnectionState::Failed { error: error.into(), retry_at: Instant::now() });
            return;
        }

        // Boxed, or the task would keep the memory of this future for as long as the connection lasts.
        let dialed = Box::pin(self.closing.run_until_cancelled(self.dial(&sessions))).await;
        // Dropping a child kills its processes and removes its folder, so it is kept until the connection has ended.
        let (upstream, child) = match dialed.unwrap_or_else(|| Err(closed_meanwhile())) {
            Ok(connected) => connected,
            Err(error) => return self.on_connect_failed(error),
        };
        let connection = self.on_connected(&sessions, upstream);

        tokio::select! {
            () = self.closing.cancelled() => {}
            () = connection.closed() => self.log_lost_connection(&connection),
            () = self.publish_tool_changes(&sessions) => {}
        }
        child.iter().for_each(|child| child.set_closing());
        if let Upstream::Mcp(client) = &connection.upstream {
            Box::pin(client.close()).await;
        }
        sessions.events.publish(SessionEvent::ConnectionClosed(connection.serial));
    }

    async fn dial(&self, sessions: &Sessions) -> Result<(Upstream, Option<Arc<Child>>), SessionError> {
        // The request may have read its tenant just before a change, and created this session just after the outdated
        // ones were retired.
        let tenant = sessions.tenants.snapshot(&self.tenant_name).await?;
        let Some(tenant) = tenant.filter(|tenant| self.is_current(tenant)) else {
            sessions.pool.remove(self);
            return Err(closed_meanwhile());
        };

        let account = sessions.credentials.account(&tenant, &self.server, self.user());
        let account = account.with_attributes(self.key.attributes.clone().unwrap_or_default());
        let mut target = self.load_credentials(account).await?.target(&self.scrubber)?;

        target.options.last_dialect = sessions.pool.dialects.get(&self.key.revision);
        target.options.stderr = self.stderr.clone();
        if let Some(apps) = &self.key.apps {
            let settings = RawJson::parse(apps.to_string()).map_err(Error::internal)?;
            target.options.extensions.push((APPS_EXTENSION.into(), settings));
        }
        let scrubber = self.scrubber.clone();
        let mask = Arc::new(move |json| scrubber.mask_result(json));
        target.options.mask = Some(mask.clone());
        let notices = self.notices.clone();
        let list_versions = self.list_versions.clone();
        target.options.on_notice = Some(Arc::new(move |notice| {
            list_versions.on_notification(&notice.method);
            let _ = notices.send(notice);
        }));

        let (endpoint, child) = match target.address {
            Address::Endpoint(endpoint) => (endpoint, None),
            Address::Service(service) => {
                return Ok((Upstream::OpenApi(Arc::new(service.masked_by(mask)), self.closing.clone()), None));
            }
            Address::Program(program) => {
                let child = sessions.admit_child(self, &program).await?;
                (child.endpoint(program), Some(child))
            }
        };
        let client = Client::connect(&endpoint, &target.options)
            .await
            .map_err(|cause| self.explain_for(self.holder.as_deref().unwrap_or_default(), cause))?;
        child.iter().for_each(|child| child.set_started());
        Ok((Upstream::Mcp(client), child))
    }

    /// Loads the credentials to connect with. It loads them again if one was replaced in the meantime.
    async fn load_credentials(&self, account: Account) -> Result<Arc<ConnectionCredentials>> {
        loop {
            let changes_before = {
                let mut state = self.credentials.lock();
                state.in_use = None;
                state.changes
            };
            let loaded = account.clone().load().await?;

            let mut state = self.credentials.lock();
            if state.changes == changes_before {
                return Ok(state.in_use.insert(Arc::new(loaded)).clone());
            }
        }
    }

    fn on_connect_failed(&self, error: SessionError) {
        let mut retry_at = Instant::now();
        // There is no back-off for a missing credential: another node may store it at any moment.
        let lacks_credential = error.cause.is_none() && error.error.login.is_some();
        if !lacks_credential {
            let earlier_failures = self.connect_failures.fetch_add(1, SeqCst);
            retry_at += CONNECT_BACKOFF.delay(earlier_failures);
            // A full worker is no fault of the server, and the metrics count its refusals.
            if earlier_failures == 0 && !self.closing.is_cancelled() && error.error.code != Code::Overloaded {
                tracing::warn!(
                    tenant = &*self.tenant_name,
                    server = &*self.server.name,
                    session = &*self.id,
                    code = %error.error.code,
                    cause = error.cause_for_log(),
                    "cannot connect to a server"
                );
            }
        }
        self.state.send_replace(ConnectionState::Failed { error, retry_at });
    }

    /// Hands the new connection to the requests that wait for it.
    fn on_connected(&self, sessions: &Sessions, upstream: Upstream) -> Arc<Connection> {
        let failures = self.connect_failures.swap(0, SeqCst);
        if failures > 0 {
            tracing::info!(
                tenant = &*self.tenant_name,
                server = &*self.server.name,
                session = &*self.id,
                failures,
                "connected to a server after failed attempts"
            );
        }

        let connection = Arc::new(Connection::new(upstream));
        if let Some(dialect) = connection.dialect() {
            self.network_breaker.reset();
            sessions.pool.dialects.insert(self.key.revision, dialect);
        }
        self.is_stateless.store(connection.is_stateless(), SeqCst);
        sessions.pool.set_stateless(self.key.revision, connection.is_stateless());
        self.state.send_replace(ConnectionState::Open(connection.clone()));
        connection
    }

    fn log_lost_connection(&self, connection: &Connection) {
        if self.closing.is_cancelled() {
            return;
        }
        let tenant = &*self.tenant_name;
        let server = &*self.server.name;
        let session = &*self.id;
        if connection.dialect().is_some_and(|dialect| dialect.transport == Transport::Stdio) {
            tracing::warn!(tenant, server, session, "a server's process has died; the next request starts another");
        } else {
            tracing::info!(tenant, server, session, "a server has closed its connection; the next request reconnects");
        }
    }

    /// Publishes an event whenever the server says that its tools have changed. It never returns.
    async fn publish_tool_changes(self: &Arc<Self>, sessions: &Arc<Sessions>) {
        loop {
            self.list_versions.tools_changed.notified().await;
            sleep(RELIST_PAUSE).await;
            let guard = SessionGuard::for_background_work(sessions, self);
            let handled = CancellationToken::new();
            sessions.events.publish(SessionEvent::ToolsChanged(guard, handled.clone().drop_guard()));
            handled.cancelled().await;
        }
    }
}
