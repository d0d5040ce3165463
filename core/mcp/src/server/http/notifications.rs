//! A legacy session's stream for notifications that belong to no request, and the subscriptions that feed it.
//!
//! `Handler::listen` runs only while the stream is open, and is called again for each new stream. So a client that has
//! left holds no resources, and one that reconnects has its current permissions checked.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Reply,
    listen::MAX_RESOURCES,
    session::{Session, Subscription},
    translate,
};
use crate::{
    Notice, NoticeStream, RawJson, RpcError, message,
    server::{NoticeSink, SharedHandler},
};

const CAPACITY: usize = 64;
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// What a subscription takes besides its URI.
const SUBSCRIPTION_OVERHEAD_BYTES: usize = 128;
const MAX_URI_BYTES: usize = 8 * 1024;

/// The sending side of a session's notification stream. Dropping it ends the stream.
pub(super) struct NotificationStream {
    pub(super) sender: mpsc::Sender<RawJson>,
    closed: CancellationToken,
}

impl NotificationStream {
    pub(super) fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    /// Forwards `notices` to the client until the returned guard is dropped. If `notices` ends first, the stream is
    /// closed.
    fn forward(&self, session: &Arc<Session>, mut notices: NoticeStream) -> DropGuard {
        let session = session.clone();
        let sender = self.sender.clone();
        let closed = self.closed.clone();
        let stop = self.closed.child_token();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            while let Some(notice) = notices.next().await {
                if let Some(message) = session.write(&notice) {
                    let _ = sender.send(message).await;
                }
            }
            closed.cancel();
        }));
        stop.drop_guard()
    }
}

impl Drop for NotificationStream {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

impl Session {
    /// Serializes a notification for this session. Returns `None` for a log line below the session's level.
    fn write(&self, notice: &Notice) -> Option<RawJson> {
        let is_wanted = notice.method != Notice::LOG || self.state().level.admits(&notice.params);
        is_wanted.then(|| message::notification(&notice.method, Some(&translate::subscribed_as(&notice.params, None))))
    }
}

impl NoticeSink for Session {
    fn notify(&self, notice: Notice) {
        if let Some(message) = self.write(&notice)
            && let Some(stream) = &self.state().notifications
        {
            let _ = stream.sender.try_send(message);
        }
    }
}

/// Calls `Handler::listen`, and retries while it fails, because an open stream has no way to report an error.
fn listen_with_retry(handler: SharedHandler, resource: Option<String>) -> NoticeStream {
    let listening = async move {
        loop {
            match handler.clone().listen(resource.clone()).await {
                Ok(notices) => return notices,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    };
    listening.flatten_stream().boxed()
}

pub(super) fn open(session: &Arc<Session>, handler: SharedHandler) -> Reply {
    Reply::Stream(messages(session, &handler))
}

/// Lives as long as the client reads the stream. Dropping it stops the forwarding, and starts the session's idle time.
struct ReaderGuard {
    session: Arc<Session>,
    _forwarding: DropGuard,
    _closing: DropGuard,
}

impl Drop for ReaderGuard {
    fn drop(&mut self) {
        self.session.state().last_used = Instant::now();
    }
}

/// Opens the session's notification stream. It replaces any earlier one, whose client may have vanished unnoticed.
pub(super) fn messages(session: &Arc<Session>, handler: &SharedHandler) -> BoxStream<'static, RawJson> {
    let (sender, mut received) = mpsc::channel(CAPACITY);
    let closed = CancellationToken::new();
    let stream = NotificationStream { sender, closed: closed.clone() };
    let mut state = session.state();

    for (uri, subscription) in &mut state.subscriptions {
        subscription.forwarding = Some(stream.forward(session, listen_with_retry(handler.clone(), Some(uri.clone()))));
    }

    let reader = ReaderGuard {
        session: session.clone(),
        _forwarding: stream.forward(session, listen_with_retry(handler.clone(), None)),
        _closing: closed.clone().drop_guard(),
    };

    state.notifications = Some(stream);
    let next = move |context: &mut std::task::Context| {
        // Moves the guard into the stream.
        let _ = &reader;
        received.poll_recv(context)
    };
    stream::poll_fn(next).take_until(closed.cancelled_owned()).boxed()
}

pub(super) async fn subscribe(session: &Arc<Session>, handler: SharedHandler, uri: String) -> Result<(), RpcError> {
    if uri.len() > MAX_URI_BYTES {
        return Err(RpcError::invalid_params(format!("`uri` may have {MAX_URI_BYTES} bytes")));
    }

    let Some(share) = &session.subscription_memory else {
        let detail = "a subscription needs a session; send the Mcp-Session-Id that `initialize` has given";
        return Err(RpcError::new(RpcError::INVALID_REQUEST, detail));
    };
    let memory = share.try_take(uri.len() + SUBSCRIPTION_OVERHEAD_BYTES).map_err(|exceeded| {
        RpcError::new(RpcError::INTERNAL, format!("{exceeded} bytes of subscriptions; end some sessions and try again"))
    })?;

    let updates = handler.listen(Some(uri.clone())).await?;
    let mut state = session.state();
    if state.subscriptions.len() >= MAX_RESOURCES && !state.subscriptions.contains_key(&uri) {
        return Err(RpcError::invalid_params(format!("a session may subscribe to {MAX_RESOURCES} resources")));
    }

    let forwarding = state.notifications.as_ref().map(|stream| stream.forward(session, updates));
    state.subscriptions.insert(uri, Subscription { forwarding, _memory: memory });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Description, Handler, Peer,
        http::{ClientIdentity, session::Sessions},
    };

    /// Has every resource, and none of them ever changes.
    struct Still;

    impl Handler for Still {
        async fn describe(&self) -> Result<Description, RpcError> {
            Ok(Description::new("still", "1", RawJson::empty_object()))
        }

        async fn handle(&self, method: &str, _: RawJson, _: Peer) -> Result<RawJson, RpcError> {
            Err(RpcError::method_not_found(method))
        }

        async fn listen(&self, _: Option<&str>) -> Result<NoticeStream, RpcError> {
            Ok(stream::pending().boxed())
        }
    }

    /// Begins a session for this user, and subscribes it to as many long URIs as a session may have.
    async fn fill_session(sessions: &Sessions, id: usize, user: &str) -> Result<(), RpcError> {
        let session = sessions.begin(id.to_string(), ClientIdentity::default().of_user(user.into()));
        for number in 0..MAX_RESOURCES {
            subscribe(&session, Arc::new(Still), format!("{number}{}", "x".repeat(8000))).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn only_the_user_with_the_most_subscriptions_is_refused() {
        let sessions = Sessions::default();
        for id in 0..123 {
            fill_session(&sessions, id, "greedy").await.unwrap();
        }

        let refusal = fill_session(&sessions, 123, "greedy").await.unwrap_err();
        assert!(refusal.message().starts_with("this user holds"), "{}", refusal.message());
        fill_session(&sessions, 124, "quiet").await.unwrap();

        sessions.end_all();
        fill_session(&sessions, 125, "greedy").await.unwrap();
    }
}
