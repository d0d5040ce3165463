//! The HTTP+SSE transport of 2024-11-05: one event stream in, and a POST for each message out.

use std::sync::Arc;

use http::StatusCode;
use toolway_egress::Events;

use super::{
    Outgoing,
    remote::{Refusal, Remote, read_error},
};
use crate::{Error, ErrorKind, client::router::Router};

pub(crate) struct Sse {
    /// Where the server takes messages.
    inbox: Remote,
}

impl Sse {
    pub(crate) async fn open(remote: &Remote, router: &Arc<Router>) -> Result<Self, Error> {
        let mut events = remote.get_events(Vec::new(), router).await?;
        let endpoint = loop {
            match events.next().await? {
                Some(event) if event.name.as_deref() == Some("endpoint") => break event.data,
                Some(_) => {}
                None => return Err(Error::protocol("the event stream ended without naming an endpoint")),
            }
        };
        let base = remote.target.url();
        let url = base.join(endpoint.trim()).ok().filter(|url| url.origin() == base.origin());
        let url = url.ok_or_else(|| {
            ErrorKind::Unsupported("the server names a message endpoint on another origin".into()).dispatched(false)
        })?;
        router.spawn(read(events, router.clone()));
        Ok(Self { inbox: Remote { target: url.into(), ..remote.clone() } })
    }

    pub(crate) async fn send(&self, message: Outgoing, router: &Arc<Router>) -> Result<(), Error> {
        if message.id.is_some_and(|id| !router.mark_sent(id)) {
            return Ok(());
        }
        let response = self.inbox.post(Vec::new(), &message.body).await?;
        if response.status().is_success() {
            // Some servers reply here as well as on the stream. The router takes whichever comes first.
            let body = response.bytes(router.options.max_message_bytes()).await;
            router.receive(&body.map_err(|error| read_error(error, router))?, message.id);
            return Ok(());
        }
        let refusal = Refusal::read(response).await;
        let is_unknown = refusal.status == StatusCode::NOT_FOUND && !refusal.is_reply;
        if is_unknown || (matches!(refusal.status.as_u16(), 400 | 404) && refusal.blames_session()) {
            router.retire();
            return Err(ErrorKind::SessionLost.dispatched(false));
        }
        Err(refusal.into_error())
    }
}

async fn read(mut events: Events, router: Arc<Router>) {
    loop {
        match events.next().await {
            Ok(Some(event)) => drop(router.receive(&event.data.into(), None)),
            Ok(None) => return router.close(ErrorKind::Closed("the server ended its event stream".into())),
            Err(toolway_egress::Error::TooLarge(_)) => return router.close_over_size(),
            Err(error) => return router.close(ErrorKind::Closed(error.to_string())),
        }
    }
}
