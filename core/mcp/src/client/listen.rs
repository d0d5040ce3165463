//! Receives the notifications that belong to no request: changes to lists and to subscribed resources.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::json;
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};

use super::connection::{Connection, RequestParts};
use crate::{
    CallOptions, Client, Error, ErrorKind, Event, Notice, RawJson, RpcError, ServerInfo,
    revision::Era,
    router::{CallResult, Purpose},
    transport::ReconnectDelay,
};

/// How long connecting waits for the notification stream to open, so that notifications caused by the first request are
/// not missed.
const OPENING_GRACE: Duration = Duration::from_millis(500);

/// Starts listening for a new connection's notifications in the background.
pub(crate) async fn start(connection: &Arc<Connection>, info: &ServerInfo) {
    let (opened, is_open) = oneshot::channel();
    if info.dialect.revision.is_modern() {
        let changing = ["tools", "prompts", "resources"].into_iter().filter(|list| info.offers(&[list, "listChanged"]));
        let filter: RawJson = changing.map(|list| (format!("{list}ListChanged"), RawJson::of(&true))).collect();
        if connection.router.options.on_notice.is_none() || filter.members().is_empty() {
            return;
        }
        connection.router.spawn(keep_listening(connection.clone(), filter, opened));
    } else {
        let listener = connection.clone();
        connection.router.spawn(async move { listener.transport.listen(&listener.router, opened).await });
    }
    let _ = timeout(OPENING_GRACE, is_open).await;
}

/// Keeps a `subscriptions/listen` request open, and sends a new one whenever it ends. `opened` receives the first
/// acknowledgement, or the error that came instead.
async fn keep_listening(connection: Arc<Connection>, filter: RawJson, opened: oneshot::Sender<CallResult>) {
    let request = RequestParts::new("subscriptions/listen", [("notifications", filter.clone())]);
    let mut opened = Some(opened);
    let mut reconnect_delay = ReconnectDelay::default();

    loop {
        let (events, mut acknowledgements) = mpsc::channel(1);
        let call = connection.new_call(
            Purpose::Internal,
            Duration::MAX,
            CallOptions { events: Some(events), ..CallOptions::default() },
        );
        let started = Instant::now();
        let mut listening = std::pin::pin!(connection.exchange(&request, Era::Modern, &call));
        let ended = loop {
            tokio::select! {
                biased;
                Some(Event::Notice(ack)) = acknowledgements.recv() => match opened {
                    Some(_) => report(&mut opened, Ok(ack.params)),
                    None => assume_changes(&connection, &filter),
                },
                ended = &mut listening => break ended,
            }
        };

        if let Err(error) = ended {
            // Only these two errors are final. The SDKs' servers, for example, return an internal error while they have
            // too many listeners.
            let is_refused = error.has_code(RpcError::METHOD_NOT_FOUND) || error.has_code(RpcError::INVALID_PARAMS);
            report(&mut opened, Err(error));
            if is_refused {
                return;
            }
        }
        sleep(reconnect_delay.after(started.elapsed())).await;
    }
}

/// Reports everything in `filter` as changed. A modern stream cannot be resumed, so any change between two streams
/// would otherwise be missed.
fn assume_changes(connection: &Connection, filter: &RawJson) {
    for (key, value) in filter.members() {
        match key.strip_suffix("ListChanged") {
            Some(list) => connection.router.route_notice(
                format!("notifications/{list}/list_changed"),
                RawJson::empty_object(),
                None,
            ),
            None => {
                for uri in value.items() {
                    connection.router.route_notice(Notice::UPDATED.into(), [("uri", uri)].into_iter().collect(), None);
                }
            }
        }
    }
}

fn report(opened: &mut Option<oneshot::Sender<CallResult>>, outcome: CallResult) {
    if let Some(opened) = opened.take() {
        let _ = opened.send(outcome);
    }
}

/// The subscribed resources, by URI. The lock is held across the subscribe and unsubscribe requests, to keep them in
/// order.
#[derive(Default)]
pub(crate) struct Subscriptions(Mutex<HashMap<String, Subscribed>>);

struct Subscribed {
    holders: usize,
    /// The task that keeps `subscriptions/listen` open. `None` in the legacy era.
    listener: Option<Listener>,
}

struct Listener(AbortHandle);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A subscription to a resource. Until it is dropped, changes to the resource reach
/// [`Options::on_notice`](crate::Options::on_notice).
#[must_use = "dropping it unsubscribes"]
pub struct Subscription {
    connection: Arc<Connection>,
    all: Arc<Subscriptions>,
    uri: String,
}

impl Client {
    /// Subscribes to a resource.
    ///
    /// # Errors
    /// The server has no subscriptions, or refuses this one.
    pub async fn subscribe(&self, uri: &str) -> Result<Subscription, Error> {
        if !self.info().offers(&["resources", "subscribe"]) {
            return Err(unsupported());
        }

        let mut all = self.0.subscriptions.0.lock().await;
        if let Some(subscribed) = all.get_mut(uri) {
            subscribed.holders += 1;
        } else if self.is_modern() {
            all.insert(uri.to_owned(), Subscribed { holders: 1, listener: Some(self.listen_to(uri).await?) });
        } else {
            self.send_internal(&RequestParts::new("resources/subscribe", [("uri", RawJson::of(uri))])).await?;
            all.insert(uri.to_owned(), Subscribed { holders: 1, listener: None });
        }

        Ok(Subscription {
            connection: self.0.connection.clone(),
            all: self.0.subscriptions.clone(),
            uri: uri.to_owned(),
        })
    }

    async fn listen_to(&self, uri: &str) -> Result<Listener, Error> {
        let connection = &self.0.connection;
        let (opened, is_open) = oneshot::channel();
        let filter = RawJson::of(&json!({"resourceSubscriptions": [uri]}));
        let listener = Listener(connection.router.spawn(keep_listening(Arc::clone(connection), filter, opened)));
        let limit = connection.router.options.timeout;
        let acknowledged = timeout(limit, is_open).await.map_err(|_| ErrorKind::Timeout(limit).maybe_sent())?;
        let acknowledged =
            acknowledged.map_err(|_| ErrorKind::Closed("the connection was closed".into()).maybe_sent())??;
        let granted = acknowledged.get("notifications").and_then(|granted| granted.get("resourceSubscriptions"));
        if granted.is_some_and(|uris| !uris.items().is_empty()) { Ok(listener) } else { Err(unsupported()) }
    }
}

fn unsupported() -> Error {
    ErrorKind::Unsupported("the server does not offer subscriptions to this resource".into()).not_sent()
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let connection = self.connection.clone();
        let all = self.all.clone();
        let uri = std::mem::take(&mut self.uri);
        self.connection.router.spawn(async move {
            let mut all = all.0.lock().await;
            let Some(subscribed) = all.get_mut(&uri) else { return };
            subscribed.holders -= 1;
            if subscribed.holders > 0 {
                return;
            }

            // Dropping a modern subscription's listener ends it. A legacy one needs a request.
            let is_legacy = subscribed.listener.is_none();
            all.remove(&uri);
            if is_legacy {
                let request = RequestParts::new("resources/unsubscribe", [("uri", RawJson::of(&uri))]);
                let _ = connection
                    .request_once(&request, Era::Legacy, Purpose::Internal, connection.router.options.timeout)
                    .await;
            }
        });
    }
}
