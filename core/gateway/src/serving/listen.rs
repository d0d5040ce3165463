//! Gives a client the notifications that belong to none of its requests.

use std::{collections::HashSet, future::ready, time::Duration};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde_json::json;
use tokio::time::timeout;
use toolway_mcp::{List, Notice, NoticeStream, RawJson};

use super::{directory::qualify_uri_of, handler::RequestContext};
use crate::{
    access::Use,
    base::Result,
    notifications::{ListenerEvent, ServerEvent},
};

/// How long opening a stream waits for the servers' connections, so that a change just after it is not missed.
const CONNECT_WAIT: Duration = Duration::from_secs(3);

/// What a listener's event means to an MCP client.
enum Update {
    Notice(Notice),
    /// Notifications may have been missed, so anything may have changed.
    Gap,
}

impl Update {
    fn of(event: ListenerEvent) -> Option<Self> {
        match event {
            ListenerEvent::Server(ServerEvent::Notification { method, params, .. }) => {
                Some(Self::Notice(Notice::new(method, params)))
            }
            ListenerEvent::Server(ServerEvent::Connected { .. } | ServerEvent::Lagged { .. })
            | ListenerEvent::ServersChanged => Some(Self::Gap),
            ListenerEvent::Server(ServerEvent::Failed(_)) => None,
        }
    }
}

/// Waits for the first event of each server, which says that it is connected or has failed. Those events are no gaps,
/// and are left out of the stream that is returned.
async fn updates_once_connected(
    mut events: BoxStream<'static, Result<ListenerEvent>>,
    mut awaited_servers: HashSet<String>,
) -> impl Stream<Item = Update> {
    let mut early_events = Vec::new();
    let connecting = async {
        while !awaited_servers.is_empty()
            && let Some(event) = events.next().await
        {
            let is_first = matches!(&event, Ok(ListenerEvent::Server(event)) if awaited_servers.remove(event.server()));
            if !is_first {
                early_events.push(event);
            }
        }
    };
    let _ = timeout(CONNECT_WAIT, connecting).await;

    stream::iter(early_events).chain(events.fuse()).filter_map(|event| ready(event.ok().and_then(Update::of)))
}

impl RequestContext {
    /// The notifications of the endpoint's servers, except for updates of resources.
    pub(super) async fn listen_to_servers(&self) -> Result<NoticeStream> {
        let Self { serving, caller, server, .. } = self;
        let events = serving.notifications.listen_for_mcp_client(caller, server.clone(), None).await?;
        let servers = match server {
            Some(server) => [server.clone()].into(),
            None => caller.permits(Use::SomeTools).iter().map(|permit| permit.server().name.to_string()).collect(),
        };

        let to_notices = |update| match update {
            Update::Notice(notice) if notice.method == Notice::UPDATED => Vec::new(),
            Update::Notice(notice) => vec![notice],
            Update::Gap => [List::Tools, List::Resources, List::Prompts].map(List::change).into(),
        };
        Ok(updates_once_connected(events, servers).await.map(to_notices).flat_map(stream::iter).boxed())
    }

    /// Subscribes to one resource. Its updates name it in the same way as the client has.
    pub(super) async fn listen_to_resource(&self, uri: &str) -> Result<NoticeStream> {
        let (server, own_uri) = self.resolve_uri(uri).await?;
        let own_uri = own_uri.into_owned();
        let was_qualified = own_uri != uri;

        let notifications = &self.serving.notifications;
        let events = notifications.listen_for_mcp_client(&self.caller, Some(server.clone()), Some(own_uri.clone()));
        let updates = updates_once_connected(events.await?, [server.clone()].into()).await;

        let to_notice = move |update| {
            let params = match update {
                Update::Notice(notice) if notice.updates(&own_uri) => notice.params,
                Update::Notice(_) => return None,
                Update::Gap => RawJson::of(&json!({"uri": own_uri})),
            };
            Some(Notice::new(Notice::UPDATED, if was_qualified { qualify_uri_of(&server, &params) } else { params }))
        };
        Ok(updates.map(to_notice).filter_map(ready).boxed())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    fn connected(server: &str) -> Result<ListenerEvent> {
        Ok(ListenerEvent::Server(ServerEvent::Connected { server: server.to_owned() }))
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_servers_later_connections_are_gaps() {
        let events = stream::iter([connected("a"), connected("a"), connected("b")]).boxed();
        let updates = updates_once_connected(events, ["a".into(), "b".into()].into()).await;
        assert!(matches!(updates.collect::<Vec<_>>().await[..], [Update::Gap]));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_server_delays_the_stream_only_so_long() {
        let started = Instant::now();
        let _updates = updates_once_connected(stream::pending().boxed(), ["a".into()].into()).await;
        assert_eq!(started.elapsed(), CONNECT_WAIT);
    }
}
