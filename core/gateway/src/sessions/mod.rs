//! Live connections to servers.
//!
//! - Nothing is shared between two keys: tenant, server, server revision, end user, `Toolway-Session`, and what
//!   an MCP client has declared of MCP Apps.
//! - A session connects on first use, once however many callers wait, and carries their requests at the same time.
//! - In a cluster it lives on one worker, and every node's requests go there. A modern HTTP server keeps nothing
//!   between requests, so each node calls it itself.
//! - It closes when it is idle, outdated, or the least recently used where room is needed. Its processes end with it.

mod backoff;
mod connection;
mod hold;
mod key;
mod placement;
mod pool;
mod route;
mod session;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::Transport;
use utoipa::{IntoParams, ToSchema};

use self::session::LiveSession;
pub(crate) use self::{
    connection::{Connection, Fault},
    hold::Hold,
    pool::Pool,
    route::{Declined, Routed},
};
use crate::{
    Gateway, Name, Page, Paging, Result,
    access::{self, Caller, Scope},
    cluster::hop::Inquiry,
    credentials::Replacement,
    tenants::TenantId,
};

/// A live session.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Session {
    /// Its id.
    pub id: String,
    /// Its server.
    pub server: String,
    /// Its end user, unless the tenant's users share it.
    pub user: Option<String>,
    /// Its `Toolway-Session` value.
    pub session: Option<String>,
    /// The node that holds it.
    pub worker: String,
    /// `connecting` or `open`.
    pub status: String,
    /// `streamable_http`, `sse`, `stdio` or `in_process`.
    pub transport: Option<String>,
    /// The MCP revision in use.
    pub protocol_version: Option<String>,
    /// When it was first used.
    pub created_at: DateTime<Utc>,
    /// The time since then.
    pub age_seconds: u64,
    /// The time since it was last used.
    pub idle_seconds: u64,
    /// Its load: the requests and event streams that are using it.
    pub in_flight: usize,
}

/// Which sessions are meant.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct SessionFilter {
    /// Only those of this server.
    pub server: Option<String>,
    /// Only those of this end user.
    pub user: Option<String>,
}

pub(crate) fn transport_name(transport: Transport) -> String {
    String::from(match transport {
        Transport::StreamableHttp => "streamable_http",
        Transport::Sse => "sse",
        Transport::Stdio => "stdio",
        _ => "in_process",
    })
}

impl SessionFilter {
    fn admits(&self, caller: &Caller, key: &key::Key) -> bool {
        key.tenant == caller.tenant.id
            && (caller.user.is_none() || key.user == caller.user)
            && caller.may_see(&key.server)
            && self.server.as_deref().is_none_or(|server| *key.server == *server)
            && (self.user.is_none() || key.user.as_deref() == self.user.as_deref())
    }
}

/// A node's first `most` sessions after the id `after`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListSessions {
    filter: SessionFilter,
    after: Option<String>,
    most: usize,
}

impl Inquiry for ListSessions {
    const NAME: &str = "list_sessions";
    type Output = Vec<Session>;

    async fn run(&self, gateway: &Gateway, caller: &Caller) -> Vec<Session> {
        let is_wanted = |it: &LiveSession| self.filter.admits(caller, &it.key) && Some(&it.id) > self.after.as_ref();
        let mut found = gateway.sessions.find(is_wanted);
        found.sort_by(|a, b| a.id.cmp(&b.id));
        found.iter().filter_map(|session| session.shown(&gateway.roster.id)).take(self.most).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Disconnect(SessionFilter);

impl Inquiry for Disconnect {
    const NAME: &str = "disconnect";
    type Output = ();

    async fn run(&self, gateway: &Gateway, caller: &Caller) {
        gateway.sessions.remove(|session| self.0.admits(caller, &session.key)).iter().for_each(|it| it.close());
    }
}

impl Gateway {
    /// Lists the sessions that the caller may see, on all nodes, the oldest first.
    ///
    /// # Errors
    /// The caller has neither `call` nor `manage`, or a node does not answer.
    pub async fn list_sessions(
        &self,
        caller: &Caller,
        filter: &SessionFilter,
        paging: &Paging,
    ) -> Result<Page<Session>> {
        caller.require_any(&[Scope::Call, Scope::Manage])?;
        let list =
            ListSessions { filter: filter.clone(), after: paging.cursor.clone(), most: paging.fetch()? as usize };
        let mut shown = list.run(self, caller).await;
        for listed in self.ask_peers(caller, &list).await {
            shown.extend(listed?);
        }
        shown.sort_by(|a, b| a.id.cmp(&b.id));
        paging.page(shown, |session| session.id.clone())
    }

    /// Closes sessions at once, on all nodes. Calls in flight on them end as `outcome_unknown`.
    ///
    /// # Errors
    /// The caller has neither `call` nor `manage`, or a node does not answer.
    pub async fn disconnect(&self, caller: &Caller, filter: &SessionFilter) -> Result<()> {
        caller.require_any(&[Scope::Call, Scope::Manage])?;
        let disconnect = Disconnect(filter.clone());
        disconnect.run(self, caller).await;
        self.ask_peers(caller, &disconnect).await.into_iter().collect()
    }

    /// The sessions that hold a replaced credential finish their calls, and the next request makes a new one.
    pub(crate) fn retire_sessions_of(&self, replacement: &Replacement) {
        let outdated = self.sessions.remove(|session| {
            session.key.tenant == replacement.tenant
                && session.server.binding == replacement.binding
                && session.is_outdated_by(replacement)
        });
        outdated.iter().for_each(|session| session.retire());
    }

    pub(crate) fn close_sessions_of(&self, tenant: &TenantId, user_hash: &str) {
        let is_users = |user: &str| access::hash(user) == user_hash;
        let found =
            self.sessions.remove(|session| session.key.tenant == *tenant && session.user().is_some_and(is_users));
        found.iter().for_each(|session| session.close());
    }

    /// After a change to one tenant, or perhaps to any: the sessions of an edited server finish their calls, and
    /// those of a server or tenant that is gone or disabled close at once.
    pub(crate) async fn retire_outdated_sessions(&self, tenant: Option<&Name>) -> Result<()> {
        for session in self.sessions.find(|session| tenant.is_none_or(|name| session.tenant_name == *name)) {
            let tenant = match self.snapshot(&session.tenant_name).await {
                Err(error) if !error.retryable => continue,
                read => read?,
            };
            if session.is_current(tenant.as_deref()) {
                continue;
            }
            self.sessions.remove_one(&session);
            let tenant = tenant.filter(|tenant| tenant.id == session.key.tenant && !tenant.settings.disabled);
            match tenant.as_ref().and_then(|tenant| tenant.servers.get(&session.key.server)) {
                Some(server) if !server.settings.disabled => session.retire(),
                _ => session.close(),
            }
        }
        Ok(())
    }
}
