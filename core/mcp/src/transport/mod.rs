//! The client's transports. Each sends messages to a server, and passes those that it receives to the [`Router`].

mod endpoint;
mod in_process;
mod process;
mod remote;
mod session_wording;
mod sse;
mod stdio;
mod streamable;

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;
use toolway_egress::Backoff;

pub use self::endpoint::Endpoint;
pub(crate) use self::session_wording::reads_as_session_lost;
use self::{endpoint::EndpointKind, in_process::InProcess, sse::Sse, stdio::Stdio, streamable::Streamable};
use crate::{
    Error, RawJson, Revision, Transport,
    headers::Headers,
    router::{CallResult, Router},
};

/// A serialized message that is ready to send.
pub(crate) struct Outgoing {
    pub(crate) body: RawJson,
    /// The id, if this is a request.
    pub(crate) id: Option<u64>,
    /// The headers that mirror the body, if this is a modern request over HTTP.
    pub(crate) modern_headers: Option<Headers>,
}

/// Where the reply to a message that has been sent is.
pub(crate) enum Sent {
    /// The HTTP response was the request's result and nothing else, so there is nothing to route.
    Answered(RawJson),
    /// Any reply goes through the router.
    Routed,
}

/// An open transport of any kind.
pub(crate) enum OpenTransport {
    Streamable(Arc<Streamable>),
    Sse(Box<Sse>),
    Stdio(Stdio),
    InProcess(InProcess),
}

impl OpenTransport {
    pub(crate) async fn open(endpoint: &Endpoint, kind: Transport, router: &Arc<Router>) -> Result<Self, Error> {
        Ok(match &endpoint.0 {
            EndpointKind::Url(remote, _) if kind == Transport::Sse => {
                Self::Sse(Box::new(Sse::open(remote.for_new_connection(), router).await?))
            }
            EndpointKind::Url(remote, _) => Self::Streamable(Streamable::open(remote.for_new_connection(), router)),
            EndpointKind::Command(program) => Self::Stdio(Stdio::open(program, router).await?),
            EndpointKind::InProcess(handler) => Self::InProcess(InProcess::new(handler.clone())),
        })
    }

    pub(crate) fn kind(&self) -> Transport {
        match self {
            Self::Streamable(_) => Transport::StreamableHttp,
            Self::Sse(_) => Transport::Sse,
            Self::Stdio(_) => Transport::Stdio,
            Self::InProcess(_) => Transport::InProcess,
        }
    }

    pub(crate) fn is_streamable_http(&self) -> bool {
        matches!(self, Self::Streamable(_))
    }

    /// Whether requests carry a session id. The server can lose such a session while it keeps answering HTTP requests.
    pub(crate) fn has_session(&self) -> bool {
        matches!(self, Self::Streamable(http) if http.has_session())
    }

    /// Whether requests are independent of each other, so that the client cannot notice when the server is replaced.
    pub(crate) fn is_sessionless(&self) -> bool {
        matches!(self, Self::Streamable(http) if !http.has_session())
    }

    /// Sends a message. If the reply comes on a channel of its own, such as an HTTP response, this also reads that.
    pub(crate) async fn send(&self, message: Outgoing, router: &Arc<Router>) -> Result<Sent, Error> {
        match self {
            Self::Streamable(http) => return http.send(message, router).await,
            Self::Sse(sse) => Box::pin(sse.send(message, router)).await?,
            Self::Stdio(stdio) => stdio.send(message).await?,
            Self::InProcess(in_process) => Box::pin(in_process.send(message, router)).await?,
        }
        Ok(Sent::Routed)
    }

    /// Records the revision that `initialize` agreed on.
    pub(crate) fn set_revision(&self, revision: Revision) {
        if let Self::Streamable(http) = self {
            http.set_revision(revision);
        }
    }

    /// Receives a legacy server's messages that belong to no request, on the transports that need a separate stream for
    /// them. `opened` is dropped once the server has answered the request for that stream.
    pub(crate) async fn listen(&self, router: &Arc<Router>, opened: oneshot::Sender<CallResult>) {
        match self {
            Self::Streamable(http) => http.listen(router, opened).await,
            Self::InProcess(in_process) => in_process.listen(router, opened).await,
            Self::Sse(_) | Self::Stdio(_) => {}
        }
    }

    /// Resolves once a closed connection has ended its HTTP session or stopped its processes.
    pub(crate) async fn released(&self) {
        match self {
            Self::Streamable(http) => http.released.cancelled().await,
            Self::Stdio(stdio) => stdio.released.cancelled().await,
            Self::Sse(_) | Self::InProcess(_) => {}
        }
    }
}

/// The delay before a stream is opened again. It grows while streams keep ending early.
#[derive(Default)]
pub(crate) struct ReconnectDelay {
    /// How many streams in a row have ended early.
    failures: u32,
}

impl ReconnectDelay {
    const BACKOFF: Backoff = Backoff::new(Duration::from_millis(125), Duration::from_secs(32));
    /// A stream that has lasted longer than this was healthy, and resets the delay.
    const HEALTHY_AFTER: Duration = Duration::from_secs(10);

    /// The delay after a stream that was open for `lasted`.
    pub(crate) fn after(&mut self, lasted: Duration) -> Duration {
        self.failures = if lasted > Self::HEALTHY_AFTER { 0 } else { self.failures.saturating_add(1) };
        Self::BACKOFF.delay(self.failures)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reconnect_delay_grows_until_a_stream_lasts() {
        let mut delay = ReconnectDelay::default();
        let delays: Vec<_> = (0..9).map(|_| delay.after(Duration::ZERO).as_millis()).collect();
        assert_eq!(delays, [250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 32_000]);
        assert_eq!(delay.after(Duration::from_secs(11)), Duration::from_millis(125));
    }
}
