//! Merges the events of all the servers that one caller listens to, and keeps that set of servers up to date.

use std::{collections::HashMap, future::ready, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Listen, Notifications, RECHECK_INTERVAL, ServerEvent, event::SessionEvents};
use crate::{
    access::{Caller, Permit},
    base::{Code, Error, Name, Result, Trail, spawn_stream},
    catalog::ServerError,
    sessions::SessionRequest,
    settings::Scope,
    telemetry::NodeLimit,
};

/// How long to wait before asking again for a session that there was no room for.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(30);

pub(crate) enum ListenerEvent {
    Server(ServerEvent),
    /// One of the servers has been edited, or the caller may no longer use it. Only an MCP client is told.
    ServersChanged,
}

pub(super) struct Listener {
    notifications: Arc<Notifications>,
    /// `None` for all of the caller's servers.
    server: Option<String>,
    request: Listen,
    sender: mpsc::Sender<Result<ListenerEvent>>,
    /// For each server, the task that forwards its session's events to `sender`.
    forwarders: HashMap<Path, AbortOnDropHandle<()>>,
    /// The latest revision on each path, at the last update.
    revisions: HashMap<Path, i64>,
    /// The caller as of the last update. Its tenant's rules redact the notifications.
    caller: Arc<Mutex<Caller>>,
}

/// The toolsets that lead to a server, if any, and then that server.
type Path = Vec<Name>;

fn path_of(permit: &Permit) -> Path {
    permit.toolset_names().into_iter().chain([permit.server().name.clone()]).collect()
}

fn latest_revision(permit: &Permit) -> i64 {
    permit.hops().iter().map(|hop| hop.toolset.revision).fold(permit.server().revision, i64::max)
}

/// A toolset's tools change with those of its sources, so those are listened to in its place.
fn permits(caller: &Caller, server: Option<&str>, request: &Listen) -> Result<Vec<Permit>> {
    match server {
        Some(server) if request.resources.is_empty() => caller.permit(server, request.wanted())?.sources(),
        Some(server) => Ok(vec![caller.permit(server, request.wanted())?]),
        None => {
            Ok(caller.permits(request.wanted()).into_iter().flat_map(|it| it.sources().unwrap_or_default()).collect())
        }
    }
}

/// The event under the name of the server that the caller has named, and redacted. It is `None` if it cannot be.
async fn for_caller(mut event: ServerEvent, path: &Path, caller: &Mutex<Caller>) -> Option<ServerEvent> {
    if let ServerEvent::Notification { server, params, .. } = &mut event {
        // A log line does not say which tool it is from.
        let caller = caller.lock().clone();
        let screen =
            caller.tenant.policy.redaction_screen(|tools| tools.may_restrict_tool_of(server), || caller.facts(server));
        if let Some(screen) = screen.await.ok()? {
            *params = screen.redact(params.clone(), &mut Trail::default()).await.ok()?;
        }
    }
    *event.server_mut() = path[0].to_string();
    Some(event)
}

impl Listener {
    /// Starts a listener, which runs until its stream is dropped or has given an error.
    pub(super) async fn start(
        notifications: &Arc<Notifications>,
        caller: &Caller,
        server: Option<String>,
        request: Listen,
    ) -> Result<BoxStream<'static, Result<ListenerEvent>>> {
        let share = notifications.listeners.share(&caller.tenant.id).of_user(caller.user_column());
        let slot = share.take_or_evict().map_err(|exceeded| {
            notifications.metrics.count_node_refusal(NodeLimit::Listeners);
            Error::no_room(exceeded, "listeners")
        })?;
        let mut permits = permits(caller, server.as_deref(), &request)?;

        // Subscriptions are made before the stream is returned, so that a refusal is the request's error.
        let mut subscribed = None;
        if !request.resources.is_empty()
            && let Some(permit) = permits.pop()
        {
            let name = path_of(&permit);
            let first_request = Listen { must_subscribe: true, ..request.clone() };
            subscribed = Some((name, notifications.sessions.run(notifications, permit, first_request).await?));
        }

        Ok(spawn_stream(|sender| {
            let mut listener = Self {
                notifications: notifications.clone(),
                server,
                request,
                sender,
                forwarders: HashMap::new(),
                revisions: HashMap::new(),
                caller: Arc::new(Mutex::new(caller.clone())),
            };
            if let Some((name, events)) = subscribed {
                listener.spawn_forwarder(name, ready(Ok(events)));
            }
            let caller = caller.clone();
            let offer = share.offer_for_eviction();
            async move {
                let error = tokio::select! {
                    error = listener.follow_servers(caller) => error,
                    () = offer.evicted() => Error::evicted(),
                };
                listener.forwarders.clear();
                drop(slot);
                let _ = listener.sender.send(Err(error)).await;
            }
        }))
    }

    /// Returns the error that ends the stream.
    async fn follow_servers(&mut self, mut caller: Caller) -> Error {
        loop {
            if let Err(error) = self.update(&caller).await {
                return error;
            }
            if self.notifications.lifecycle.draining.run_until_cancelled(sleep(RECHECK_INTERVAL)).await.is_none() {
                return Error::stopping();
            }
            match self.notifications.access.reauthenticate(&caller.stored()).await {
                Ok(mut current) => {
                    current.only_servers = caller.only_servers;
                    caller = current;
                }
                Err(error) => return error,
            }
        }
    }

    /// Makes sure that exactly the caller's current servers have a forwarder. A forwarder ends when its session is
    /// retired or its worker stops, and is replaced here.
    async fn update(&mut self, caller: &Caller) -> Result<()> {
        caller.require(Scope::Call)?;
        *self.caller.lock() = caller.clone();
        let permits = permits(caller, self.server.as_deref(), &self.request)?;
        let revisions: HashMap<_, _> =
            permits.iter().map(|permit| (path_of(permit), latest_revision(permit))).collect();

        let has_changed = self.revisions.iter().any(|(server, revision)| revisions.get(server) != Some(revision));
        if has_changed && self.request.is_for_mcp_client {
            let _ = self.sender.send(Ok(ListenerEvent::ServersChanged)).await;
        }
        self.forwarders.retain(|server, task| revisions.contains_key(server) && !task.is_finished());
        self.revisions = revisions;

        for permit in permits {
            let server = path_of(&permit);
            if !self.forwarders.contains_key(&server) {
                let notifications = self.notifications.clone();
                let request = self.request.clone();
                let opening = async move { notifications.sessions.run(&notifications, permit, request).await };
                self.spawn_forwarder(server, opening);
            }
        }
        Ok(())
    }

    fn spawn_forwarder(&mut self, server: Path, opening: impl Future<Output = Result<SessionEvents>> + Send + 'static) {
        let path = server.clone();
        let caller = self.caller.clone();
        let sender = self.sender.clone();
        let forward = async move {
            match opening.await {
                Ok(SessionEvents(mut events)) => {
                    while let Some(event) = events.next().await {
                        if let Some(event) = for_caller(event, &path, &caller).await {
                            let _ = sender.send(Ok(ListenerEvent::Server(event))).await;
                        }
                    }
                }
                Err(error) => {
                    let failed = ServerEvent::Failed(ServerError::new(&path[0], &error));
                    let _ = sender.send(Ok(ListenerEvent::Server(failed))).await;
                    // The task is not replaced until it has ended, so this delays the next attempt.
                    sleep(if error.code == Code::Unavailable { RECHECK_INTERVAL } else { NO_ROOM_PAUSE }).await;
                }
            }
        };
        self.forwarders.insert(server, AbortOnDropHandle::new(tokio::spawn(forward)));
    }
}
