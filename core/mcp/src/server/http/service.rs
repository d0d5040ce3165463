//! One handler as a tower service.

use std::{
    convert::Infallible,
    error::Error,
    net::IpAddr,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use http::{
    HeaderMap, Method, Request, Response, StatusCode,
    header::{HOST, ORIGIN},
    uri::Authority,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::time::timeout;

use super::{
    Body, ClientIdentity, IncomingRequest, Reply, Server, header, legacy, notifications,
    reply::{self, Accepts},
    session::Session,
};
use crate::server::SharedHandler;

const MAX_BODY_BYTES: usize = 8 * 1024 * 1024;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves HTTP+SSE at paths that end in `/sse` and `/message`, and Streamable HTTP at any other.
///
/// It checks no credentials. It refuses a request with an `Origin` header, as web pages send, unless the request [is
/// local](is_local).
#[derive(Clone)]
pub struct Service {
    server: Server,
    handler: SharedHandler,
}

/// Whether a request's `Host` is a loopback name, and its `Origin`, if it has one, is that same host. The check of
/// `Host` stops DNS rebinding, in which a web page points its own name at this machine.
pub fn is_local(headers: &HeaderMap) -> bool {
    let host = header(headers, &HOST).unwrap_or_default();
    let is_loopback = host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    });
    let is_own = |origin: &http::HeaderValue| {
        origin.to_str().ok().and_then(|it| it.split_once("://")).is_some_and(|it| it.1 == host)
    };
    is_loopback && headers.get_all(ORIGIN).iter().all(is_own)
}

impl<B> tower_service::Service<Request<B>> for Service
where
    B: http_body::Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let service = self.clone();
        let (head, body) = request.into_parts();
        let body = timeout(READ_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect().boxed());
        Box::pin(async move {
            let (status, detail) = match body.await {
                Ok(Ok(body)) => return Ok(service.answer(&head, &body.to_bytes()).await),
                Ok(Err(error)) if error.is::<LengthLimitError>() => {
                    (StatusCode::PAYLOAD_TOO_LARGE, "the body is larger than 8 MiB")
                }
                _ => (StatusCode::BAD_REQUEST, "the body broke off, or took more than a minute"),
            };
            Ok(Reply::invalid(status, detail).into())
        })
    }
}

/// Ends an HTTP+SSE session when dropped.
struct SessionGuard {
    server: Server,
    session: Arc<Session>,
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.server.0.sessions.end(&self.session);
    }
}

impl Service {
    pub(super) fn new(server: Server, handler: SharedHandler) -> Self {
        Self { server, handler }
    }

    async fn answer(&self, head: &http::request::Parts, body: &Bytes) -> Response<Body> {
        if head.headers.contains_key(ORIGIN) && !is_local(&head.headers) {
            return Reply::invalid(StatusCode::FORBIDDEN, "pages of this Origin may not use this server").into();
        }

        let body = &body.slice_ref(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let reply = match (&head.method, head.uri.path().rsplit_once('/').unwrap_or_default()) {
            (&Method::GET, (folder, "sse")) => return self.open_stream(folder),
            (&Method::POST, (_, "message")) => self.accept_message(head.uri.query(), body).unwrap_or_else(|it| it),
            _ => {
                let handler = self.handler.clone();
                let identity = ClientIdentity::default();
                IncomingRequest::new(&self.server, handler, identity, &head.headers).answer(&head.method, body).await
            }
        };
        reply.into()
    }

    /// Starts an HTTP+SSE session, which lasts as long as its event stream.
    fn open_stream(&self, folder: &str) -> Response<Body> {
        let session = self.server.0.sessions.begin(self.server.new_id(), ClientIdentity::default());
        let endpoint = format!("event: endpoint\ndata: {folder}/message?sessionId={}\n\n", session.id);
        let messages = notifications::messages(&session, &self.handler);
        let guard = SessionGuard { server: self.server.clone(), session };
        // The closure owns the guard, so the session ends when the stream is dropped.
        reply::event_stream(endpoint.into(), messages.inspect(move |_| _ = &guard))
    }

    /// Accepts a POST of an HTTP+SSE session. The replies are sent on that session's event stream.
    fn accept_message(&self, query: Option<&str>, body: &Bytes) -> Result<Reply, Reply> {
        let mut query = url::form_urlencoded::parse(query.unwrap_or_default().as_bytes());
        let missing = || {
            Reply::invalid(StatusCode::BAD_REQUEST, "POST to the `endpoint` that GET /sse gives, with its sessionId")
        };
        let (_, id) = query.find(|(name, _)| name == "sessionId").ok_or_else(missing)?;
        let session = self.server.0.sessions.find(&id, &ClientIdentity::default())?;
        let sender = session.state().notifications.as_ref().map(|stream| stream.sender.clone()).ok_or_else(missing)?;

        // Refuse a client that keeps posting without reading its stream, or its replies would pile up in memory.
        if sender.capacity() == 0 && sender.strong_count() > legacy::MAX_REQUESTS {
            return Err(Reply::invalid(StatusCode::TOO_MANY_REQUESTS, "read the replies on the stream first"));
        }

        for mut messages in legacy::start_all(&session, &self.handler, super::read(body)?, Accepts::EventStream)? {
            let sender = sender.clone();
            tokio::spawn(async move {
                while let Some(out) = messages.next().await {
                    let _ = sender.send(out.message()).await;
                }
            });
        }
        Ok(Reply::empty(StatusCode::ACCEPTED))
    }
}
