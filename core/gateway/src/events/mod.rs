//! Servers' notifications, as a stream.
//!
//! - A listener hears only its own sessions, and keeps them open.
//! - One that reads slowly loses notifications and is told so. It never slows a session, and costs no more memory.
//! - The stream follows servers that are added, edited or lost, and ends when its key or token does.

mod ear;
mod places;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

pub(crate) use self::{ear::Listen, places::Listeners};
use crate::{
    Code, Error, Frame, Frames, Gateway, Name, Result,
    access::{Caller, Permit, Scope},
    catalog::ServerError,
    cluster::hop::Errand,
};

const MAX_RESOURCES: usize = 100;
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a server for which there is no session to spare is left alone.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(30);

/// The frame that tells an MCP client's listener that one of its servers has been edited or is no longer its own.
pub(crate) const CHANGED: &str = "server.changed";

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

type Sink = mpsc::Sender<Result<Frame>>;

/// The events of a task, which ends when they are dropped.
pub(crate) fn produce<F: Future<Output = ()> + Send + 'static>(task: impl FnOnce(Sink) -> F) -> Frames {
    let (sink, frames) = mpsc::channel(16);
    let state = (frames, AbortOnDropHandle::new(tokio::spawn(task(sink))));
    stream::unfold(state, async |mut state| Some((state.0.recv().await?, state))).boxed()
}

/// Keeps one ear on each server that its caller may hear.
struct Listener {
    gateway: Arc<Gateway>,
    server: Option<String>,
    listen: Listen,
    ears: HashMap<Name, AbortOnDropHandle<()>>,
    /// The revision of each server at the last update.
    revisions: HashMap<Name, i64>,
}

impl Listener {
    fn permits(&self, caller: &Caller) -> Result<Vec<Permit>> {
        let wanted = self.listen.wanted();
        self.server
            .as_ref()
            .map_or_else(|| Ok(caller.permits(wanted)), |server| Ok(vec![caller.permit(server, wanted)?]))
    }

    fn add(&mut self, server: Name, ear: impl Future<Output = Result<Frames>> + Send + 'static, sink: &Sink) {
        let (name, sink) = (server.clone(), sink.clone());
        let pass_on = async move {
            match ear.await {
                Ok(mut frames) => {
                    while let Some(frame) = frames.next().await {
                        let _ = sink.send(frame).await;
                    }
                }
                Err(error) => {
                    let _ = sink.send(Ok(Frame::of(&ServerEvent::Failed(ServerError::new(&name, &error))))).await;
                    sleep(if error.code == Code::Unavailable { RECHECK_INTERVAL } else { NO_ROOM_PAUSE }).await;
                }
            }
        };
        self.ears.insert(server, AbortOnDropHandle::new(tokio::spawn(pass_on)));
    }

    /// An ear ends when its session is retired or its worker stops, and another is opened here.
    async fn update(&mut self, caller: &Caller, sink: &Sink) -> Result<()> {
        let permits = self.permits(caller)?;
        let wanted: HashMap<_, _> = permits.iter().map(|it| (it.server().name.clone(), it.server().revision)).collect();
        if self.listen.is_for_client
            && self.revisions.iter().any(|(server, revision)| wanted.get(server) != Some(revision))
        {
            let _ = sink.send(Ok(Frame::new(CHANGED, RawJson::empty_object()))).await;
        }
        self.ears.retain(|server, task| wanted.contains_key(server) && !task.is_finished());
        self.revisions = wanted;
        for permit in permits {
            let (server, gateway, listen) = (permit.server().name.clone(), self.gateway.clone(), self.listen.clone());
            if !self.ears.contains_key(&server) {
                self.add(server, async move { gateway.on_session(permit, listen).await }, sink);
            }
        }
        Ok(())
    }

    async fn run(mut self, mut caller: Caller, sink: Sink) {
        let error = loop {
            if let Err(error) = self.update(&caller, &sink).await {
                break error;
            }
            if self.gateway.draining.run_until_cancelled(sleep(RECHECK_INTERVAL)).await.is_none() {
                break Error::stopping();
            }
            match self.gateway.readmit(&caller.stored()).await {
                Ok(current) => caller = current,
                Err(error) => break error,
            }
        };
        self.ears.clear();
        let _ = sink.send(Err(error)).await;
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
        self.open_listener(caller, server, Listen { resources, is_opening: false, is_for_client: false }).await
    }

    pub(crate) async fn open_listener(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<String>,
        listen: Listen,
    ) -> Result<Frames> {
        let place = self.listeners.take_place(&caller.tenant.id)?;
        let mut listener =
            Listener { gateway: self.clone(), server, listen, ears: HashMap::new(), revisions: HashMap::new() };
        let mut first = None;
        if let Some(permit) = listener.permits(caller)?.pop().filter(|_| !listener.listen.resources.is_empty()) {
            let (server, opening) =
                (permit.server().name.clone(), Listen { is_opening: true, ..listener.listen.clone() });
            first = Some((server, self.on_session(permit, opening).await?));
        }
        let caller = caller.clone();
        Ok(produce(|sink| {
            first.into_iter().for_each(|(server, frames)| listener.add(server, std::future::ready(Ok(frames)), &sink));
            listener.run(caller, sink).map(move |()| drop(place))
        }))
    }
}
