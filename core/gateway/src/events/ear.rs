//! Hears one session, on the node that holds it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{sleep, timeout},
};
use toolway_mcp::{List, Notice, Subscription};

use super::{RECHECK_INTERVAL, ServerEvent, Sink, produce};
use crate::{
    Frame, Frames, Result,
    access::{Permit, Use},
    catalog::ServerError,
    cluster::hop::Errand,
    servers::SessionScope,
    sessions::{Connection, Hold},
};

/// How long opening a stream waits for its subscriptions, so that a change just after it is not missed.
const OPENING_GRACE: Duration = Duration::from_secs(5);

/// A session's [`ServerEvent`]s, until it is retired.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listen {
    pub(super) resources: Vec<String>,
    /// Whether a refused subscription is an error, and not just an event.
    pub(super) is_opening: bool,
    /// An MCP client gets its requests' log lines with those requests, and must not get them twice.
    #[serde(default)]
    pub(super) is_for_client: bool,
}

impl Listen {
    pub(crate) fn for_client(resource: Option<String>) -> Self {
        Self { resources: resource.into_iter().collect(), is_opening: false, is_for_client: true }
    }
}

impl Errand for Listen {
    const NAME: &str = "listen";
    type Output = Frames;

    fn wanted(&self) -> Use<'_> {
        if self.resources.is_empty() { Use::SomeTools } else { Use::Content }
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Frames> {
        let hears_all = permit.caller().permit(&permit.server().name, Use::Content).is_ok();
        let Self { resources, is_opening, is_for_client } = self;
        let ear = Ear { notices: session.notices.subscribe(), session, resources, hears_all, is_for_client };
        let tuned = if is_opening { timeout(OPENING_GRACE, ear.tune()).await.ok().transpose()? } else { None };
        Ok(produce(|sink| ear.listen(tuned, sink)))
    }
}

/// One listener's ear on one session.
struct Ear {
    session: Hold,
    notices: broadcast::Receiver<Notice>,
    resources: Vec<String>,
    /// A key that has only some of a server's tools hears only that the tools have changed.
    hears_all: bool,
    is_for_client: bool,
}

type Tuned = (Arc<Connection>, Vec<Subscription>);

impl Ear {
    async fn tune(&self) -> Result<Tuned> {
        let subscribe = |connection: Arc<Connection>| async move {
            let mut subscriptions = Vec::new();
            for uri in &self.resources {
                subscriptions.push(connection.client.subscribe(uri).await?);
            }
            Ok((connection, subscriptions))
        };
        let (connection, subscriptions) = match self.resources.is_empty() {
            true => (self.session.connect().await?, Vec::new()),
            false => self.session.read("resources/subscribe", subscribe).await?,
        };
        connection.client.enable_logs().await;
        Ok((connection, subscriptions))
    }

    fn is_meant_for_it(&self, notice: &Notice) -> bool {
        let is_shared = self.session.server.settings.session_scope == SessionScope::Tenant;
        match notice.method.as_str() {
            method if List::Tools.is_changed_by(method) => true,
            _ if !self.hears_all || (self.is_for_client && notice.is_claimed) => false,
            Notice::UPDATED if is_shared || !self.resources.is_empty() => {
                self.resources.iter().any(|uri| notice.updates(uri))
            }
            method => !is_shared || method.ends_with("/list_changed"),
        }
    }

    /// Passes notifications on, over one connection after another, until the session is retired.
    async fn listen(mut self, mut tuned: Option<Tuned>, sink: Sink) {
        let (server, retired) = (self.session.server.name.to_string(), self.session.retired.clone());
        let send = async |event: ServerEvent| drop(sink.send(Ok(Frame::of(&event))).await);
        let listening = async {
            let mut last_failure = None;
            loop {
                let attempt = if let Some(tuned) = tuned.take() { Ok(tuned) } else { self.tune().await };
                match attempt {
                    Ok((connection, _subscriptions)) => {
                        last_failure = None;
                        send(ServerEvent::Connected { server: server.clone() }).await;
                        while let Some(event) = self.next(&connection, &server).await {
                            send(event).await;
                        }
                    }
                    Err(error) if last_failure.replace(error.code) == Some(error.code) => {}
                    Err(error) => send(ServerEvent::Failed(ServerError::new(&server, &error))).await,
                }
                sleep(RECHECK_INTERVAL).await;
            }
        };
        retired.run_until_cancelled(listening).await;
    }

    async fn next(&mut self, connection: &Connection, server: &str) -> Option<ServerEvent> {
        loop {
            let received = tokio::select! {
                biased;
                received = self.notices.recv() => received,
                () = connection.client.closed() => return None,
            };
            match received {
                Ok(notice) if !self.is_meant_for_it(&notice) => {}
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
