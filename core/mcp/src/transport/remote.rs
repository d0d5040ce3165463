//! HTTP requests to a server, and the reading of error responses. Both HTTP transports use this.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use toolway_egress::{Events, Header, Response, SendTracker, Target};
use url::Url;

use super::reads_as_session_lost;
use crate::{
    Error, ErrorKind, RawJson, RpcError,
    auth::{Authorizer, Challenge, send_authorized},
    error::excerpt,
    headers::{Headers, SESSION_ID},
    message::{Message, Strictness},
    router::Router,
};

const MAX_ERROR_BYTES: usize = 256 * 1024;

/// A server's URL, with the HTTP client, headers and credentials for reaching it.
#[derive(Clone)]
pub(crate) struct RemoteServer {
    pub(crate) http: toolway_egress::Client,
    pub(crate) target: Target,
    pub(crate) headers: HeaderMap,
    pub(crate) authorizer: Option<Arc<dyn Authorizer>>,
}

/// How a server has answered an HTTP request.
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one, and a box would cost each call")]
pub(crate) enum HttpOutcome {
    Accepted(Response),
    Refused(Box<ErrorResponse>),
    /// A 401 that blames the session and not the credential.
    SessionLost,
}

impl HttpOutcome {
    /// Classifies a response. `may_have_lost_session` says whether the request carried the id of a session that the
    /// server could have lost.
    async fn of(response: Response, may_have_lost_session: &impl Fn() -> bool) -> Self {
        if response.status().is_success() {
            return Self::Accepted(response);
        }

        let challenges = response.headers().get_all(WWW_AUTHENTICATE);
        let blames_token = challenges.iter().any(|it| it.to_str().is_ok_and(|it| it.contains("invalid_token")));
        let refusal = Box::pin(ErrorResponse::read(response)).await;
        let is_about_session = !blames_token && refusal.blames_session();
        if refusal.status == StatusCode::UNAUTHORIZED && is_about_session && may_have_lost_session() {
            return Self::SessionLost;
        }
        Self::Refused(Box::new(refusal))
    }

    fn challenge(&self) -> Option<Challenge> {
        if let Self::Refused(refusal) = self { refusal.challenge.clone() } else { None }
    }
}

impl RemoteServer {
    pub(crate) fn new(http: toolway_egress::Client, url: Url, headers: HeaderMap) -> Box<Self> {
        Box::new(Self { http, target: url.into(), headers, authorizer: None })
    }

    /// A copy with an empty cookie jar, so that connections never share cookies.
    pub(crate) fn for_new_connection(&self) -> Self {
        Self { http: self.http.with_cookies(self.target.url()), ..self.clone() }
    }

    pub(crate) async fn post(
        &self,
        mut headers: Headers,
        body: &RawJson,
        tracker: &impl SendTracker,
        may_have_lost_session: impl Fn() -> bool,
    ) -> Result<HttpOutcome, Error> {
        const JSON: HeaderValue = HeaderValue::from_static("application/json");
        const EITHER: HeaderValue = HeaderValue::from_static("application/json, text/event-stream");
        headers.extend([(CONTENT_TYPE, JSON), (ACCEPT, EITHER)]);
        self.send(Method::POST, headers, body.as_bytes(), tracker, may_have_lost_session).await
    }

    /// Opens an event stream with a GET request.
    pub(crate) async fn get_events(&self, mut headers: Headers, router: &Router) -> Result<Events, Error> {
        headers.push((ACCEPT, HeaderValue::from_static("text/event-stream")));
        let names_session = headers.iter().any(|(name, _)| name == SESSION_ID);
        let response = match self
            .send(Method::GET, headers, &Bytes::new(), &(), || names_session && router.is_established())
            .await?
        {
            HttpOutcome::Accepted(response) => response,
            HttpOutcome::Refused(refusal) => return Err(refusal.into_error()),
            HttpOutcome::SessionLost => return Err(ErrorKind::SessionLost.not_sent()),
        };
        if !response.is_event_stream() {
            return Err(not_mcp(&response));
        }
        Ok(response.events(router.options.max_message_bytes()))
    }

    pub(crate) async fn send(
        &self,
        method: Method,
        headers: Headers,
        body: &Bytes,
        tracker: &impl SendTracker,
        may_have_lost_session: impl Fn() -> bool,
    ) -> Result<HttpOutcome, Error> {
        let (method, headers, may_have_lost_session) = (&method, &headers, &may_have_lost_session);
        let send_with = |token: Option<HeaderValue>| async move {
            let headers = self.merge_headers(headers, token.as_ref());
            let response = self.http.send_tracked(method.clone(), &self.target, &headers, body, tracker).await?;
            Ok(HttpOutcome::of(response, may_have_lost_session).await)
        };
        let Some(authorizer) = &self.authorizer else { return send_with(None).await };
        Box::pin(send_authorized(&**authorizer, |token| send_with(Some(token)), HttpOutcome::challenge)).await
    }

    /// Merges a request's MCP headers with the endpoint's configured headers. The MCP headers take precedence.
    fn merge_headers<'a>(&'a self, headers: &'a Headers, token: Option<&'a HeaderValue>) -> Vec<Header<'a>> {
        static TOKEN_HEADER: HeaderName = AUTHORIZATION;
        let mut all = Vec::with_capacity(1 + headers.len() + self.headers.len());
        all.extend(token.map(|token| (&TOKEN_HEADER, token)));
        for (name, value) in headers.iter().map(|(name, value)| (name, value)).chain(&self.headers) {
            if all.iter().all(|(earlier, _)| *earlier != name) {
                all.push((name, value));
            }
        }
        all
    }
}

/// The error for a successful response whose content type is not one that MCP uses.
pub(crate) fn not_mcp(response: &Response) -> Error {
    let media_type = excerpt(response.header("content-type").unwrap_or("no content type"));
    ErrorKind::Protocol(format!("the server answered HTTP {} with {media_type}, and not with MCP", response.status()))
        .maybe_sent()
}

/// Converts an error from reading a response. A size error reports the result limit that the caller configured, and not
/// the reader's own limit, which has extra room for the JSON-RPC envelope.
pub(crate) fn read_error(error: toolway_egress::Error, router: &Router) -> Error {
    match error {
        toolway_egress::Error::TooLarge(_) => ErrorKind::TooLarge(router.options.max_result_bytes).maybe_sent(),
        other => other.into(),
    }
}

/// A response with a status other than 2xx.
pub(crate) struct ErrorResponse {
    pub(crate) status: StatusCode,
    pub(crate) error: Option<RpcError>,
    /// Whether `error` came with a request id, which shows that the server has read the request.
    pub(crate) is_reply: bool,
    pub(crate) text: String,
    challenge: Option<Challenge>,
    retry_after: Option<u16>,
}

impl ErrorResponse {
    async fn read(response: Response) -> Self {
        let status = response.status();
        let challenge = Challenge::read(response.status(), response.headers());
        let retry_after = match status.as_u16() {
            429 | 503 => response.header("retry-after").and_then(|seconds| seconds.parse().ok()),
            _ => None,
        };

        if status.is_redirection()
            && let Some(target) = response.header("location")
        {
            let target = excerpt(target.split(['?', '#']).next().unwrap_or_default());
            let text = format!("it redirects to {target}; only 307 and 308 within one origin are followed");
            return Self { status, error: None, is_reply: false, text, challenge, retry_after };
        }

        let is_html = response.header("content-type").is_some_and(|media_type| media_type.contains("html"));
        let body = response.bytes(MAX_ERROR_BYTES).await.unwrap_or_default();
        let (error, is_reply) = match Message::parse(&body, Strictness::Lenient).and_then(|mut messages| messages.pop())
        {
            Some(Message::Reply { id, outcome: Err(error) }) if error.code() != 0 => (Some(error), id.is_some()),
            _ => (None, false),
        };

        // Keep the body unless it is a web page. The content type does not tell: Express labels plain text as HTML too.
        let is_page = is_html && body.contains(&b'<');
        let text = if is_page { String::new() } else { excerpt(&String::from_utf8_lossy(&body)) };
        Self { status, error, is_reply, text, challenge, retry_after }
    }

    /// Whether the response says that the session is unknown. An error with a request id may come from a tool, so for
    /// those only the exact messages of the official SDKs count.
    pub(crate) fn blames_session(&self) -> bool {
        let error = match &self.error {
            Some(error) if self.is_reply => error,
            _ => return reads_as_session_lost(&self.text),
        };
        let message = error.message().to_ascii_lowercase();
        let wordings = ["no valid session id", "session not found", "invalid session id", "missing session id"];
        wordings.iter().any(|wording| {
            message.trim_start_matches("bad request: ").trim_start_matches("unauthorized: ").starts_with(wording)
        })
    }

    pub(crate) fn into_error(self) -> Error {
        // A proxy can answer 408, 499 or 5xx while the server is working on the request, and a 302 or 303 can follow a
        // POST that was processed.
        let may_have_run = self.status.is_server_error() || matches!(self.status.as_u16(), 302 | 303 | 408 | 499);
        match self.error {
            Some(error) if !matches!(self.status.as_u16(), 401 | 403 | 429) => {
                ErrorKind::Rpc(error).maybe_sent_if(self.is_reply || may_have_run)
            }
            _ => ErrorKind::Status(self.status, self.text)
                .maybe_sent_if(may_have_run)
                .with_advice(self.challenge, self.retry_after),
        }
    }
}
