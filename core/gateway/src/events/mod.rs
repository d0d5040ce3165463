//! Servers' notifications, as a stream.
//!
//! - A listener hears only its own sessions, and keeps them open.
//! - One that reads slowly loses notifications and is told so. It never slows a session, and costs no more memory.
//! - The stream follows servers that are added, edited or lost, and ends when its key or token does.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use tokio::{
    sync::{
        Semaphore,
        broadcast::{self, error::RecvError},
        mpsc,
    },
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use toolway_mcp::{List, Notice, RawJson, Subscription};
use utoipa::ToSchema;

use crate::{
    Code, Error, Frame, Frames, Gateway, Name, Result,
    access::{Caller, Permit, Scope, Use},
    catalog::ServerError,
    servers::SessionScope,
    sessions::{Connection, Hold},
};

const MAX_LISTENERS: usize = 4096;
const MAX_RESOURCES: usize = 100;
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a server for which there is no session to spare is left alone.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(30);
/// How long opening a stream waits for its subscriptions, so that a change just after it is not missed.
const OPENING_GRACE: Duration = Duration::from_secs(5);

/// An event of `GET /v1/events`.
#[derive(Debug, Serialize, ToSchema)]
#[serde(tag = "event", content = "data")]
#[non_exhaustive]
pub enum ServerEvent {
    /// A server's notification.
    #[serde(rename = "notification")]
    Notification {
        /// The server.
        server: String,
        /// Such as `notifications/resources/updated`.
        method: String,
        /// As the server sent them.
        #[schema(value_type = Object)]
        params: RawJson,
    },
    /// From now on this server is heard. What it sent before is lost.
    #[serde(rename = "server.connected")]
    Connected {
        /// The server.
        server: String,
    },
    /// A server cannot be heard. It is tried again.
    #[serde(rename = "server.error")]
    Failed(ServerError),
    /// Notifications were lost because the stream was read too slowly.
    #[serde(rename = "lagged")]
    Lagged {
        /// The server.
        server: String,
        /// How many.
        missed: u64,
    },
}

pub(crate) struct Listeners(Arc<Semaphore>);

impl Default for Listeners {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LISTENERS)))
    }
}

type Sink = mpsc::Sender<Result<Frame>>;

/// One listener's ear on one session.
struct Ear {
    session: Hold,
    notices: broadcast::Receiver<Notice>,
    resources: Vec<String>,
    /// A key that has only some of a server's tools hears only that the tools have changed.
    hears_all: bool,
}

type Tuned = (Arc<Connection>, Vec<Subscription>);

impl Ear {
    fn new(gateway: &Arc<Gateway>, permit: &Permit, resources: &[String]) -> Result<Self> {
        let session = gateway.hold_session(permit)?;
        let hears_all = permit.caller().permit(&permit.server().name, Use::Content).is_ok();
        Ok(Self { notices: session.notices.subscribe(), session, resources: resources.to_vec(), hears_all })
    }

    async fn tune(&self) -> Result<Tuned> {
        let tune = |connection: Arc<Connection>| async move {
            let mut subscriptions = Vec::new();
            for uri in &self.resources {
                subscriptions.push(connection.client.subscribe(uri).await?);
            }
            connection.client.enable_logs().await;
            Ok((connection, subscriptions))
        };
        Ok(self.session.read(tune).await?)
    }

    fn is_meant_for_it(&self, notice: &Notice) -> bool {
        let is_shared = self.session.server.settings.session_scope == SessionScope::Tenant;
        match notice.method.as_str() {
            method if List::Tools.is_changed_by(method) => true,
            _ if !self.hears_all => false,
            // An update may name a part of the resource that was subscribed to.
            "notifications/resources/updated" if is_shared || !self.resources.is_empty() => {
                let updated: String = notice.params.field("uri").unwrap_or_default();
                self.resources.iter().any(|uri| updated.starts_with(uri))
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

/// Keeps one ear on each server that its caller may hear.
struct Listener {
    gateway: Arc<Gateway>,
    server: Option<String>,
    resources: Vec<String>,
    ears: HashMap<Name, AbortOnDropHandle<()>>,
    sink: Sink,
}

impl Listener {
    fn permits(&self, caller: &Caller) -> Result<Vec<Permit>> {
        let wanted = if self.resources.is_empty() { Use::SomeTools } else { Use::Content };
        self.server
            .as_ref()
            .map_or_else(|| Ok(caller.permits(wanted)), |server| Ok(vec![caller.permit(server, wanted)?]))
    }

    fn add(&mut self, ear: Ear, tuned: Option<Tuned>) {
        let server = ear.session.server.name.clone();
        self.ears.insert(server, AbortOnDropHandle::new(tokio::spawn(ear.listen(tuned, self.sink.clone()))));
    }

    fn update(&mut self, caller: &Caller) -> Result<()> {
        let permits = self.permits(caller)?;
        let wanted: HashSet<_> = permits.iter().map(|permit| &permit.server().name).collect();
        self.ears.retain(|server, task| wanted.contains(server) && !task.is_finished());
        for permit in &permits {
            let server = &permit.server().name;
            match (!self.ears.contains_key(server)).then(|| Ear::new(&self.gateway, permit, &self.resources)) {
                Some(Ok(ear)) => self.add(ear, None),
                Some(Err(error)) => {
                    let (sink, failed) =
                        (self.sink.clone(), Frame::of(&ServerEvent::Failed(ServerError::new(server, &error))));
                    let report = async move { sink.send(Ok(failed)).then(|_| sleep(NO_ROOM_PAUSE)).await };
                    self.ears.insert(server.clone(), AbortOnDropHandle::new(tokio::spawn(report)));
                }
                None => {}
            }
        }
        Ok(())
    }

    async fn run(mut self, caller: Caller) {
        let error = loop {
            if self.gateway.draining.run_until_cancelled(sleep(RECHECK_INTERVAL)).await.is_none() {
                break Error::stopping();
            }
            if let Err(error) = self.gateway.readmit(&caller.stored()).await.and_then(|caller| self.update(&caller)) {
                break error;
            }
        };
        self.ears.clear();
        let _ = self.sink.send(Err(error)).await;
    }
}

impl Gateway {
    /// Streams the [`ServerEvent`]s of one server or of all, and subscribes to `resources` of the one.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such server, or it refuses a subscription.
    pub async fn listen(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<String>,
        resources: Vec<String>,
    ) -> Result<Frames> {
        caller.require(Scope::Call)?;
        if (server.is_none() && !resources.is_empty()) || resources.len() > MAX_RESOURCES {
            return Err(Error::invalid(format!("`resource` needs a `server`, and may be given {MAX_RESOURCES} times")));
        }
        let place = self.listeners.0.clone().try_acquire_owned();
        let place =
            place.map_err(|_| Error::new(Code::Overloaded, format!("this node has {MAX_LISTENERS} listeners")))?;
        let (sink, mut frames) = mpsc::channel(16);
        let mut listener = Listener { gateway: self.clone(), server, resources, ears: HashMap::new(), sink };
        if let [permit] = &listener.permits(caller)?[..]
            && !listener.resources.is_empty()
        {
            let ear = Ear::new(self, permit, &listener.resources)?;
            let tuned = timeout(OPENING_GRACE, ear.tune()).await.ok().transpose()?;
            listener.add(ear, tuned);
        }
        listener.update(caller)?;
        let held = (place, AbortOnDropHandle::new(tokio::spawn(listener.run(caller.clone()))));
        let poll = move |context: &mut std::task::Context| {
            let _ = &held;
            frames.poll_recv(context)
        };
        Ok(stream::poll_fn(poll).boxed())
    }
}
