//! The HTTP+SSE transport of 2024-11-05: one event stream in, and a POST for each message out.

use std::sync::Arc;

use http::StatusCode;
use toolway_egress::Events;

use super::{
    Outgoing,
    remote::{ErrorResponse, HttpOutcome, RemoteServer, read_error},
};
use crate::{
    Error, ErrorKind,
    router::{MessageTracker, Router},
};

pub(crate) struct Sse {
    /// The URL for POSTing messages, which the server named in its `endpoint` event.
    message_endpoint: RemoteServer,
}

impl Sse {
    pub(crate) async fn open(remote: RemoteServer, router: &Arc<Router>) -> Result<Self, Error> {
        let mut events = remote.get_events(Vec::new(), router).await?;
        let endpoint = loop {
            match events.next().await? {
                Some(event) if event.name.as_deref() == Some("endpoint") => break event.data,
                Some(_) => {}
                None => {
                    return Err(
                        ErrorKind::Protocol("the event stream ended without naming an endpoint".into()).maybe_sent()
                    );
                }
            }
        };

        let base = remote.target.url();
        let url = base.join(endpoint.trim()).ok().filter(|url| url.origin() == base.origin());
        let url = url.ok_or_else(|| {
            ErrorKind::Unsupported("the server names a message endpoint on another origin".into()).not_sent()
        })?;
        router.spawn(read(events, router.clone()));
        Ok(Self { message_endpoint: RemoteServer { target: url.into(), ..remote } })
    }

    pub(crate) async fn send(&self, message: Outgoing, router: &Arc<Router>) -> Result<(), Error> {
        let tracker = MessageTracker { router, id: message.id };
        match self.message_endpoint.post(Vec::new(), &message.body, &tracker, || router.is_established()).await? {
            HttpOutcome::Accepted(response) => {
                // Some servers reply here as well as on the stream. The router takes whichever comes first.
                let body = response.bytes(router.options.max_message_bytes()).await;
                router.receive(&body.map_err(|error| read_error(error, router))?, message.id);
                Ok(())
            }
            HttpOutcome::Refused(refusal) if !means_session_lost(&refusal) => Err(refusal.into_error()),
            HttpOutcome::Refused(_) | HttpOutcome::SessionLost => Err(router.session_lost()),
        }
    }
}

fn means_session_lost(refusal: &ErrorResponse) -> bool {
    match refusal.status {
        StatusCode::NOT_FOUND | StatusCode::GONE => !refusal.is_reply || refusal.blames_session(),
        StatusCode::BAD_REQUEST => refusal.blames_session(),
        _ => false,
    }
}

/// Passes the stream's messages to the router, and closes the connection when the stream ends.
async fn read(mut events: Events, router: Arc<Router>) {
    loop {
        match events.next().await {
            Ok(Some(event)) => drop(router.receive(&event.data.into(), None)),
            Ok(None) => return router.close(ErrorKind::Closed("the server ended its event stream".into())),
            Err(toolway_egress::Error::TooLarge(_)) => return router.close_for_oversized_message(),
            Err(error) => return router.close(ErrorKind::Closed(error.to_string())),
        }
    }
}
