//! Listens to one session, on the node that holds it.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{
        broadcast::{self, error::RecvError},
        mpsc,
    },
    time::{sleep, timeout},
};
use toolway_mcp::{List, Notice, Subscription};

use super::{Notifications, RECHECK_INTERVAL, ServerEvent, event::SessionEvents};
use crate::{
    access::{Permit, Use},
    base::{Error, Result, spawn_stream},
    catalog::ServerError,
    sessions::{Connection, SessionGuard, SessionRequest},
    settings::SessionScope,
};

/// How long opening a stream waits for its subscriptions, so that a change just after the opening is not missed.
const SUBSCRIBE_WAIT: Duration = Duration::from_secs(5);

/// Asks for a session's events, until the session is retired.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listen {
    /// The URIs of the resources to subscribe to.
    pub(super) resources: Vec<String>,
    /// Whether a refused subscription fails this request. Otherwise it is only an event, and is retried.
    pub(super) must_subscribe: bool,
    /// An MCP client gets the log lines of its requests with those requests, and must not get them twice.
    pub(super) is_for_mcp_client: bool,
}

impl SessionRequest for Listen {
    const NAME: &str = "listen";
    type Handler = Notifications;
    type Output = SessionEvents;

    fn wanted(&self) -> Use<'_> {
        if self.resources.is_empty() { Use::SomeTools } else { Use::Content }
    }

    async fn run(self, _: &Arc<Notifications>, permit: Permit, session: SessionGuard) -> Result<SessionEvents> {
        if !self.resources.is_empty() {
            session.server.ensure_has_content()?;
        }
        let filter = NoticeFilter {
            resources: self.resources,
            may_use_content: permit.covers_content(),
            is_session_shared: session.server.settings.session_scope == SessionScope::Tenant,
            is_for_mcp_client: self.is_for_mcp_client,
        };
        let listener =
            SessionListener { notices: session.notices.subscribe(), session: session.into_listening(), filter };

        let mut subscribed = None;
        if self.must_subscribe
            && let Ok(outcome) = timeout(SUBSCRIBE_WAIT, listener.subscribe()).await
        {
            subscribed = Some(outcome?);
        }
        Ok(SessionEvents(spawn_stream(|sender| listener.run(subscribed, sender))))
    }
}

/// Decides which of a session's notifications one listener gets.
struct NoticeFilter {
    resources: Vec<String>,
    /// A key that has only some of a server's tools is told only that the tools have changed.
    may_use_content: bool,
    /// Whether the tenant's users share the session. Its other notifications may then be about another user's request.
    is_session_shared: bool,
    is_for_mcp_client: bool,
}

impl NoticeFilter {
    fn accepts(&self, notice: &Notice) -> bool {
        match notice.method.as_str() {
            method if List::Tools.is_changed_by(method) => true,
            _ if !self.may_use_content || (self.is_for_mcp_client && notice.is_routed_to_request) => false,
            Notice::UPDATED if self.is_session_shared || !self.resources.is_empty() => {
                self.resources.iter().any(|uri| notice.updates(uri))
            }
            method => !self.is_session_shared || method.ends_with("/list_changed"),
        }
    }
}

/// A connection with its subscriptions, which end when they are dropped.
struct Subscribed {
    /// An OpenAPI service needs none, since its only news come from this node.
    connection: Option<Arc<Connection>>,
    _subscriptions: Vec<Subscription>,
}

struct SessionListener {
    session: SessionGuard,
    notices: broadcast::Receiver<Notice>,
    filter: NoticeFilter,
}

impl SessionListener {
    /// Connects, subscribes to the resources, and asks the server for its log lines.
    async fn subscribe(&self) -> Result<Subscribed> {
        if self.session.server.settings.is_openapi() {
            return Ok(Subscribed { connection: None, _subscriptions: Vec::new() });
        }
        let resources = &self.filter.resources;
        let subscribe_all = |connection: Arc<Connection>| async move {
            let mut subscriptions = Vec::new();
            for uri in resources {
                subscriptions.push(connection.mcp()?.subscribe(uri).await?);
            }
            Ok((connection, subscriptions))
        };

        let (connection, subscriptions) = if resources.is_empty() {
            (self.session.connect().await?, Vec::new())
        } else {
            self.session.read("resources/subscribe", subscribe_all).await?
        };
        connection.mcp().map_err(Error::internal)?.enable_logs().await;
        Ok(Subscribed { connection: Some(connection), _subscriptions: subscriptions })
    }

    /// Sends events, reconnecting whenever the connection ends, until the session is retired.
    async fn run(mut self, mut already_subscribed: Option<Subscribed>, sender: mpsc::Sender<ServerEvent>) {
        let server = self.session.server.name.to_string();
        let retired = self.session.retired.clone();
        let listening = async {
            let mut reported_failure = None;
            loop {
                let attempt = match already_subscribed.take() {
                    Some(subscribed) => Ok(subscribed),
                    None => self.subscribe().await,
                };
                match attempt {
                    Ok(subscribed) => {
                        reported_failure = None;
                        let _ = sender.send(ServerEvent::Connected { server: server.clone() }).await;
                        while let Some(event) = self.next_event(subscribed.connection.as_deref(), &server).await {
                            let _ = sender.send(event).await;
                        }
                    }
                    Err(error) if reported_failure == Some(error.code) => {}
                    Err(error) => {
                        reported_failure = Some(error.code);
                        let _ = sender.send(ServerEvent::Failed(ServerError::new(&server, &error))).await;
                    }
                }
                sleep(RECHECK_INTERVAL).await;
            }
        };
        retired.run_until_cancelled(listening).await;
    }

    /// `None` once the connection has ended and its last notifications have been read.
    async fn next_event(&mut self, connection: Option<&Connection>, server: &str) -> Option<ServerEvent> {
        loop {
            let received = tokio::select! {
                biased;
                received = self.notices.recv() => received,
                Some(()) = OptionFuture::from(connection.map(Connection::closed)) => return None,
            };
            match received {
                Ok(notice) if !self.filter.accepts(&notice) => {}
                Ok(Notice { method, params, .. }) => {
                    return Some(ServerEvent::Notification { server: server.to_owned(), method, params });
                }
                Err(RecvError::Lagged(missed)) => {
                    return Some(ServerEvent::Lagged { server: server.to_owned(), missed });
                }
                Err(RecvError::Closed) => return None,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use toolway_mcp::RawJson;

    use super::*;

    const UNRESTRICTED: NoticeFilter = NoticeFilter {
        resources: Vec::new(),
        may_use_content: true,
        is_session_shared: false,
        is_for_mcp_client: false,
    };

    /// Whether the filter accepts a change of tools, a change of prompts, an update of `file:///a`, and a log line.
    fn accepted(filter: &NoticeFilter) -> [bool; 4] {
        let updated = Notice::new(Notice::UPDATED, RawJson::parse(r#"{"uri":"file:///a"}"#).unwrap());
        let log = Notice::new(Notice::LOG, RawJson::empty_object());
        [List::Tools.change(), List::Prompts.change(), updated, log].map(|notice| filter.accepts(&notice))
    }

    #[test]
    fn a_listener_gets_everything_from_its_own_session() {
        assert_eq!(accepted(&UNRESTRICTED), [true; 4]);
    }

    #[test]
    fn a_key_with_only_some_tools_gets_only_changes_of_tools() {
        assert_eq!(accepted(&NoticeFilter { may_use_content: false, ..UNRESTRICTED }), [true, false, false, false]);
    }

    #[test]
    fn a_shared_session_gives_only_list_changes_and_the_listeners_own_subscriptions() {
        let shared = NoticeFilter { is_session_shared: true, ..UNRESTRICTED };
        assert_eq!(accepted(&shared), [true, true, false, false]);
        assert_eq!(
            accepted(&NoticeFilter { resources: vec!["file:///a".into()], ..shared }),
            [true, true, true, false]
        );
    }
}
