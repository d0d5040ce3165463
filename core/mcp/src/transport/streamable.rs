//! The Streamable HTTP transport, for both eras.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, Method, StatusCode, header::CONTENT_TYPE};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use toolway_egress::Events;

use super::{
    Outgoing, ReconnectDelay, Sent,
    remote::{ErrorResponse, HttpOutcome, RemoteServer, not_mcp, read_error},
};
use crate::{
    Error, ErrorKind, RawJson, Revision, RpcError,
    headers::{Headers, PROTOCOL_VERSION, SESSION_ID},
    message,
    revision::Era,
    router::{CallResult, MessageTracker, Purpose, Router},
};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
/// The timeout of the DELETE request that ends a session.
const DELETE_TIMEOUT: Duration = Duration::from_secs(2);
const DEFAULT_RETRY: Duration = Duration::from_millis(250);
/// How many times in a row resuming a request's stream may fail before the request does.
const MAX_FAILED_RESUMES: u32 = 3;

pub(crate) struct Streamable {
    remote: RemoteServer,
    session: OnceLock<HeaderValue>,
    revision: OnceLock<Revision>,
    /// Cancelled once the connection has closed and its session, if any, has been deleted.
    pub(crate) released: CancellationToken,
}

/// What is needed to resume an event stream: the last event's id, and the delay that the server asked for.
#[derive(Default)]
struct ResumePoint {
    last_event_id: Option<HeaderValue>,
    retry: Option<Duration>,
}

impl Streamable {
    pub(crate) fn open(remote: RemoteServer, router: &Router) -> Arc<Self> {
        let http = Arc::new(Self {
            remote,
            session: OnceLock::new(),
            revision: OnceLock::new(),
            released: CancellationToken::new(),
        });

        let closing = http.clone();
        let closed = router.closed.clone();
        tokio::spawn(async move {
            let _released = closing.released.drop_guard_ref();
            closed.cancelled().await;
            if closing.session.get().is_some() {
                let delete = async {
                    closing.remote.send(Method::DELETE, closing.legacy_headers(), &Bytes::new(), &(), || true).await
                };
                let _ = Box::pin(timeout(DELETE_TIMEOUT, delete)).await;
            }
        });
        http
    }

    pub(crate) fn set_revision(&self, revision: Revision) {
        let _ = self.revision.set(revision);
    }

    pub(crate) fn has_session(&self) -> bool {
        self.session.get().is_some()
    }

    fn legacy_headers(&self) -> Headers {
        let mut headers = Vec::with_capacity(6);
        headers.extend(self.session.get().map(|id| (SESSION_ID, id.clone())));
        headers.extend(self.revision.get().map(|it| (PROTOCOL_VERSION, HeaderValue::from_static(it.as_str()))));
        headers
    }

    pub(crate) async fn send(&self, message: Outgoing, router: &Arc<Router>) -> Result<Sent, Error> {
        let Outgoing { body, id, modern_headers } = message;
        let era = if modern_headers.is_some() { Era::Modern } else { Era::Legacy };
        let headers = modern_headers.unwrap_or_else(|| self.legacy_headers());
        let tracker = MessageTracker { router, id };
        let may_have_lost_session = || self.has_session() && router.is_established();
        let response = match self.remote.post(headers, &body, &tracker, may_have_lost_session).await? {
            HttpOutcome::Accepted(response) => response,
            HttpOutcome::Refused(refusal) => return Err(self.refused(*refusal, id, era, router)),
            HttpOutcome::SessionLost => return Err(router.session_lost()),
        };

        drop(body);
        let Some(id) = id else { return Ok(Sent::Routed) };
        let is_handshake = era == Era::Legacy && self.revision.get().is_none();
        if is_handshake && let Some(session) = response.headers().get(SESSION_ID) {
            let _ = self.session.set(session.clone());
        }

        let limit = router.options.max_message_bytes();
        if response.is_event_stream() {
            return self.follow(response.events(limit), id, era, router).await.map(|()| Sent::Routed);
        }

        if response.status() == StatusCode::ACCEPTED && era == Era::Legacy && self.revision.get().is_some() {
            // Some servers put the reply on the GET stream.
            return Ok(Sent::Routed);
        }

        let is_json = response.header(CONTENT_TYPE).is_some_and(|media_type| media_type.contains("json"));
        let wrong_content_type = (!is_json).then(|| not_mcp(&response));
        let body = response.bytes(limit).await.map_err(|error| read_error(error, router))?;
        if let Some(result) = message::result_of(&body, id) {
            return Ok(Sent::Answered(result));
        }
        router.receive(&body, Some(id));
        match router.pending_call(id) {
            None => Ok(Sent::Routed),
            Some(_) => Err(wrong_content_type.unwrap_or_else(|| {
                let cause = RawJson::parse(body).err().map(|error| format!(": {error}")).unwrap_or_default();
                ErrorKind::Protocol(format!("the server's answer is not a JSON-RPC reply to the request{cause}"))
                    .maybe_sent()
            })),
        }
    }

    /// Turns an error response into the request's error. If it shows that the session is lost, the connection stops
    /// accepting requests.
    fn refused(&self, mut refusal: ErrorResponse, id: Option<u64>, era: Era, router: &Router) -> Error {
        // A modern server returns these two codes before it acts, so the request has not run. For a legacy server they
        // have no such meaning.
        let is_checked_first =
            |it: &RpcError| matches!(it.code(), RpcError::HEADER_MISMATCH | RpcError::UNSUPPORTED_VERSION);
        if era == Era::Modern
            && refusal.status == StatusCode::BAD_REQUEST
            && refusal.error.as_ref().is_some_and(is_checked_first)
        {
            // An error that counts as a reply would be reported as possibly sent.
            refusal.is_reply = false;
        }

        let call = id.and_then(|id| router.pending_call(id));
        let is_negotiating = call.is_none_or(|call| matches!(call.purpose, Purpose::EraProbe | Purpose::Handshake));
        if is_negotiating || !self.means_session_lost(&refusal) {
            return refusal.into_error();
        }
        router.session_lost()
    }

    /// Whether the response clearly says that the session is lost. A 404 with any other text may come from a tool, so
    /// the client confirms that with a probe.
    fn means_session_lost(&self, refusal: &ErrorResponse) -> bool {
        let code = if refusal.is_reply { None } else { refusal.error.as_ref().map(RpcError::code) };
        match refusal.status {
            StatusCode::NOT_FOUND | StatusCode::GONE => {
                self.has_session() && (refusal.text.is_empty() || code.is_some() || refusal.blames_session())
            }
            // On a connection without a session, these errors mean that the server has changed its era.
            StatusCode::BAD_REQUEST => {
                refusal.blames_session() || matches!(code, Some(-32000 | RpcError::UNSUPPORTED_VERSION))
            }
            _ => false,
        }
    }

    /// Reads a request's stream up to its reply, resuming it where the revision and the server allow.
    fn follow<'a>(
        &'a self,
        events: Events,
        id: u64,
        era: Era,
        router: &'a Arc<Router>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let mut position = ResumePoint::default();
            let mut failures = 0;
            let mut stream: Result<Events, Error> = Ok(events);

            loop {
                let resumed_at = position.last_event_id.clone();
                let error = match stream {
                    Ok(events) => match read(events, Some(id), &mut position, router).await {
                        Ok(()) => return Ok(()),
                        Err(error) => error,
                    },
                    // The GET that resumes may not have been sent, but the request itself was.
                    Err(error) => error.into_maybe_sent(),
                };
                let was_cut = matches!(error.kind(), ErrorKind::Network(_) | ErrorKind::Closed(_));

                // A server that sent a `retry` field closes streams on purpose, and expects the client to poll.
                let is_polling = position.retry.is_some() && matches!(error.kind(), ErrorKind::Closed(_));
                failures = if position.last_event_id == resumed_at && !is_polling { failures + 1 } else { 0 };
                if era == Era::Modern || !was_cut || position.last_event_id.is_none() || failures >= MAX_FAILED_RESUMES
                {
                    let is_refused_resume =
                        resumed_at.is_some() && matches!(error.kind(), ErrorKind::Status(..) | ErrorKind::Rpc(_));
                    return Err(if is_refused_resume { ended_early() } else { error });
                }

                sleep(position.retry.map_or(DEFAULT_RETRY, |retry| retry.max(Duration::from_millis(50)))).await;
                stream = self.resume(&position, router).await;
            }
        })
    }

    async fn resume(&self, position: &ResumePoint, router: &Router) -> Result<Events, Error> {
        let mut headers = self.legacy_headers();
        headers.extend(position.last_event_id.clone().map(|id| (LAST_EVENT_ID, id)));
        self.remote.get_events(headers, router).await
    }

    /// Keeps the legacy GET stream open, reconnecting when it ends. Returns if the server offers no such stream.
    pub(crate) async fn listen(&self, router: &Arc<Router>, opened: oneshot::Sender<CallResult>) {
        let mut position = ResumePoint::default();
        let mut reconnect_delay = ReconnectDelay::default();
        let mut opened = Some(opened);
        let mut has_been_open = false;

        loop {
            let started = Instant::now();
            let stream = self.resume(&position, router).await;
            drop(opened.take());
            match stream {
                Ok(events) => {
                    has_been_open = true;
                    if let Err(error) = read(events, None, &mut position, router).await
                        && matches!(error.kind(), ErrorKind::TooLarge(_))
                    {
                        // Do not resume from here: the server would send the same oversized event again.
                        position.last_event_id = None;
                    }
                }
                Err(error) => match error.kind() {
                    ErrorKind::Network(_) | ErrorKind::Credential(_) => {}
                    ErrorKind::SessionLost if has_been_open => return router.drain(),
                    // 409 means that the server has not yet noticed the end of the last stream.
                    ErrorKind::Status(status, _)
                        if status.is_server_error() || matches!(status.as_u16(), 409 | 429) => {}
                    // The server may have refused only to resume, so try again from the start.
                    _ if position.last_event_id.is_some() => position.last_event_id = None,
                    _ if has_been_open && self.session.get().is_some() => return router.drain(),
                    _ => return,
                },
            }
            sleep(reconnect_delay.after(started.elapsed()).max(position.retry.unwrap_or_default())).await;
        }
    }
}

fn ended_early() -> Error {
    ErrorKind::Closed("the server ended the stream before the result".into()).maybe_sent()
}

/// Passes a stream's messages to the router. Succeeds once the request `origin` has its reply, and fails if the stream
/// ends before that.
async fn read(
    mut events: Events,
    origin: Option<u64>,
    position: &mut ResumePoint,
    router: &Arc<Router>,
) -> Result<(), Error> {
    while let Some(event) = events.next().await.map_err(|error| read_error(error, router))? {
        position.retry = event.retry.or(position.retry);
        if let Some(id) = event.id {
            position.last_event_id = HeaderValue::try_from(id).ok().filter(|id| !id.is_empty());
        }

        if event.name.as_deref() == Some("endpoint") {
            return Err(ErrorKind::Protocol("the server speaks HTTP+SSE, and not Streamable HTTP".into()).maybe_sent());
        }

        router.receive(&event.data.into(), origin);
        if origin.is_some_and(|id| router.pending_call(id).is_none()) {
            events.drain();
            return Ok(());
        }
    }
    Err(ended_early())
}
