//! Lists and disconnects sessions across all nodes, for the API.

use std::sync::atomic::Ordering::SeqCst;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::Transport;
use utoipa::{IntoParams, ToSchema};

use super::{
    Sessions,
    key::SessionKey,
    session::{ConnectionState, LiveSession},
};
use crate::{
    access::Caller,
    base::{NodeId, Page, Paging, Result, SessionId},
    rpc::Broadcast,
    settings::Scope,
};

/// A live session with an MCP server.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Session {
    /// The session's id.
    #[schema(value_type = String)]
    pub id: SessionId,
    /// The name of the server that the session is with.
    pub server: String,
    /// The end user whom the session belongs to. Null if the tenant's users share it.
    pub user: Option<String>,
    /// The `Toolway-Session` value of the requests that use the session.
    pub session: Option<String>,
    /// The id of the node that holds the session.
    #[schema(value_type = String)]
    pub worker: NodeId,
    /// The state of the connection: `connecting` or `open`.
    pub status: String,
    /// The transport in use: `streamable_http`, `sse`, `stdio` or `in_process`.
    pub transport: Option<String>,
    /// The MCP revision in use.
    pub protocol_version: Option<String>,
    /// When the session was first used.
    pub created_at: DateTime<Utc>,
    /// The seconds since the session was first used.
    pub age_seconds: u64,
    /// The seconds since the session was last used.
    pub idle_seconds: u64,
    /// The number of requests and event streams that are using the session now.
    pub in_flight: usize,
}

/// Selects the sessions to list or to disconnect.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct SessionFilter {
    /// Selects only the sessions with this server.
    pub server: Option<String>,
    /// Selects only the sessions of this end user.
    pub user: Option<String>,
}

impl SessionFilter {
    /// Whether the filter selects a session that the caller may see.
    fn selects(&self, caller: &Caller, key: &SessionKey) -> bool {
        key.tenant == caller.tenant.id
            && !key.is_openapi
            && (caller.user.is_none() || key.user == caller.user)
            && caller.may_see(&key.server)
            && self.server.as_deref().is_none_or(|server| *key.server == *server)
            && (self.user.is_none() || key.user.as_deref() == self.user.as_deref())
    }
}

/// A transport's name in the API.
pub(crate) fn transport_name(transport: Transport) -> String {
    String::from(match transport {
        Transport::StreamableHttp => "streamable_http",
        Transport::Sse => "sse",
        Transport::Stdio => "stdio",
        _ => "in_process",
    })
}

impl Session {
    /// `None` for a session that is neither connected nor connecting.
    fn of(session: &LiveSession, worker: &NodeId) -> Option<Self> {
        let dialect = session.open_connection().and_then(|connection| connection.dialect());
        if dialect.is_none() && !matches!(*session.state.borrow(), ConnectionState::Connecting) {
            return None;
        }
        Some(Self {
            id: session.id.clone(),
            server: session.key.server.to_string(),
            user: session.user().map(str::to_owned),
            session: session.key.conversation.as_deref().map(str::to_owned),
            worker: worker.clone(),
            status: String::from(if dialect.is_some() { "open" } else { "connecting" }),
            transport: dialect.map(|dialect| transport_name(dialect.transport)),
            protocol_version: dialect.map(|dialect| dialect.revision.as_str().to_owned()),
            created_at: session.created_at,
            age_seconds: (Utc::now() - session.created_at).num_seconds().max(0).unsigned_abs(),
            idle_seconds: session.idle_for().unwrap_or_default().as_secs(),
            in_flight: session.in_flight.load(SeqCst),
        })
    }
}

/// Asks a node for its first `limit` sessions after the id `after`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListSessions {
    filter: SessionFilter,
    after: Option<SessionId>,
    limit: usize,
}

impl Broadcast for ListSessions {
    const NAME: &str = "list_sessions";
    type Handler = Sessions;
    type Output = Vec<Session>;

    async fn run(&self, sessions: &Sessions, caller: &Caller) -> Vec<Session> {
        let mut found = sessions
            .pool
            .find(|session| self.filter.selects(caller, &session.key) && Some(&session.id) > self.after.as_ref());
        found.sort_by(|a, b| a.id.cmp(&b.id));
        found.iter().filter_map(|session| Session::of(session, sessions.cluster.node_id())).take(self.limit).collect()
    }
}

/// Asks a node to close the sessions that the filter selects.
#[derive(Serialize, Deserialize)]
pub(crate) struct Disconnect(SessionFilter);

impl Broadcast for Disconnect {
    const NAME: &str = "disconnect";
    type Handler = Sessions;
    type Output = ();

    async fn run(&self, sessions: &Sessions, caller: &Caller) {
        let selected = sessions.pool.remove_where(|session| self.0.selects(caller, &session.key));
        selected.iter().for_each(|session| session.close());
    }
}

impl Sessions {
    /// Lists the sessions that the caller may see, on all nodes, the oldest first.
    ///
    /// # Errors
    /// The caller has neither `call` nor `manage`, or a node does not answer.
    pub async fn list(&self, caller: &Caller, filter: &SessionFilter, paging: &Paging) -> Result<Page<Session>> {
        caller.require_any(&[Scope::Call, Scope::Manage])?;
        let after = paging.id_cursor(SessionId::PREFIX)?.map(SessionId::from);
        let request = ListSessions { filter: filter.clone(), after, limit: paging.fetch()? as usize };

        let mut sessions = request.run(self, caller).await;
        for of_peer in self.rpc.broadcast(caller, &request).await {
            sessions.extend(of_peer?);
        }
        sessions.sort_by(|a, b| a.id.cmp(&b.id));
        paging.page(sessions, |session| session.id.to_string())
    }

    /// Closes sessions at once, on all nodes. Calls in flight on them end as `outcome_unknown`.
    ///
    /// # Errors
    /// The caller has neither `call` nor `manage`, or a node does not answer.
    pub async fn disconnect(&self, caller: &Caller, filter: &SessionFilter) -> Result<()> {
        caller.require_any(&[Scope::Call, Scope::Manage])?;
        let request = Disconnect(filter.clone());
        request.run(self, caller).await;
        self.rpc.broadcast(caller, &request).await.into_iter().collect()
    }
}
