//! Sends the requests for a service's operations and for its description.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{ACCEPT, AUTHORIZATION, ETAG, IF_NONE_MATCH, LOCATION},
};
use tokio::time::timeout;
use toolway_egress::{Client, MAX_UNCOUNTED_BYTES, Response, SendTracker, SentFlag, Target};
use toolway_mcp::{
    Arguments, CallOptions, Error, ErrorKind, Options, RawJson, excerpt,
    oauth::{Authorizer, Challenge, send_authorized},
};
use url::{Origin, Url};

use crate::{Credential, MAX_BYTES, Operation, reply::Reply, request::Request, security::Security};

const MAX_REDIRECTS: usize = 5;
const DESCRIPTION_TYPES: HeaderValue = HeaderValue::from_static("application/json, application/yaml;q=0.9, */*;q=0.8");

/// The means to call one REST API as one account. It holds no connection of its own, and no state.
pub struct Service {
    http: Client,
    /// The only origin that gets the credential and the authorizer's tokens.
    origin: Origin,
    credential: Credential,
    authorizer: Option<Arc<dyn Authorizer>>,
    /// Whether a 401 is an error, because a new credential could be stored. Otherwise it is a result like any other.
    reports_refusals: bool,
    options: Options,
}

/// The answer to a request for a description.
#[non_exhaustive]
pub struct Fetched {
    /// `None` if the description still has the ETag that was asked with.
    pub body: Option<Bytes>,
    /// The URL that has answered, after any redirects.
    pub location: Url,
    /// The description's ETag.
    pub etag: Option<HeaderValue>,
}

impl Service {
    /// Of the `options`, it uses `timeout`, `max_result_bytes` and `mask`.
    pub fn new(http: Client, origin: Origin, credential: Credential, options: Options) -> Self {
        Self { http: http.without_redirects(), origin, credential, authorizer: None, reports_refusals: false, options }
    }

    /// Takes each request's `Authorization` header from `authorizer`.
    #[must_use]
    pub fn authorized_by(self, authorizer: Arc<dyn Authorizer>) -> Self {
        Self { authorizer: Some(authorizer), ..self }
    }

    /// Makes a 401 an error with a [challenge](Error::challenge), unless the operation needs no credential.
    #[must_use]
    pub fn reporting_refusals(self) -> Self {
        Self { reports_refusals: true, ..self }
    }

    /// Masks what the service sends with `mask`.
    #[must_use]
    pub fn masked_by(mut self, mask: Arc<dyn Fn(RawJson) -> RawJson + Send + Sync>) -> Self {
        self.options.mask = Some(mask);
        self
    }

    /// Calls an operation, and returns its status and its MCP result. Of the `options`, it uses `sent` and the trace
    /// context in `meta`.
    ///
    /// # Errors
    /// There is no whole response, or the credential is refused. Any other status is a result with `isError`.
    pub async fn call(
        &self,
        operation: &Operation,
        arguments: &Arguments,
        options: CallOptions,
    ) -> Result<(StatusCode, RawJson), Error> {
        let has_credential = !self.credential.is_empty() || self.authorizer.is_some();
        if has_credential && operation.base.origin() != self.origin {
            return Err(
                ErrorKind::Unsupported("the operation is at another origin than the credential".into()).not_sent()
            );
        }
        let unsendable = |it: toolway_mcp::Violation| ErrorKind::Unsupported(format!("{}: {}", it.pointer, it.detail));
        let mut request = operation.request(arguments, &self.credential).map_err(|it| unsendable(it).not_sent())?;
        for name in ["traceparent", "tracestate"] {
            let value = options.meta.iter().find(|(key, _)| key == name).and_then(|(_, value)| value.text());
            if let Some(value) = value.and_then(|text| HeaderValue::try_from(&*text).ok()) {
                request.headers.entry(name).or_insert(value);
            }
        }

        let tracker = Tracker { own: SentFlag::default(), callers: options.sent.as_ref() };
        let limit = self.options.timeout;
        let reply = timeout(limit, self.exchange(request, &operation.security, &tracker)).await;
        let reply = reply.map_err(|_| ErrorKind::Timeout(limit).maybe_sent_if(tracker.own.is_set()))??;

        // The result has a JSON body twice, once of them escaped.
        let reservation = self.http.reserve();
        if reply.body.len() > MAX_UNCOUNTED_BYTES {
            reservation.add(3 * reply.body.len()).map_err(toolway_egress::Error::OverBudget)?;
        }
        let status = reply.status;
        let result = reply.into_result(&operation.responses.shown_headers);
        if result.as_bytes().len() > self.options.max_result_bytes {
            return Err(ErrorKind::TooLarge(self.options.max_result_bytes).maybe_sent());
        }
        Ok((status, self.options.masked(result)))
    }

    async fn exchange(&self, request: Request, security: &Security, tracker: &Tracker<'_>) -> Result<Reply, Error> {
        let Request { method, url, headers, body } = request;
        let is_public = security.is_public;
        let mut target = Target::from(url);
        let mut response = self.send(&method, &target, &headers, &body, !is_public, tracker).await?;

        for _ in 0..MAX_REDIRECTS {
            // After the other redirects, the request may have been carried out.
            let may_repeat = method.is_safe() || matches!(response.status().as_u16(), 307 | 308);
            let next = redirect(&response, target.url()).filter(|url| url.origin() == target.url().origin());
            let Some(mut url) = next.filter(|_| may_repeat) else { break };
            self.credential.placed(security).add_to_query(&mut url);
            target = url.into();
            let redirected = Box::pin(self.send(&method, &target, &headers, &body, !is_public, tracker));
            response = redirected.await.map_err(Error::into_maybe_sent)?;
        }

        let status = response.status();
        if self.reports_refusals && !is_public && status == StatusCode::UNAUTHORIZED {
            return Err(refusal(response).await);
        }
        let headers = response.headers().clone();
        let has_body = method != Method::HEAD && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let body = if has_body { read(response, self.options.max_result_bytes).await? } else { Bytes::new() };
        Ok(Reply { status, headers, body })
    }

    /// With `may_renew`, a request whose token is refused is sent once more, with a new one.
    async fn send(
        &self,
        method: &Method,
        target: &Target,
        headers: &HeaderMap,
        body: &Bytes,
        may_renew: bool,
        tracker: &impl SendTracker,
    ) -> Result<Response, Error> {
        let send_with = |token: Option<HeaderValue>| async move {
            let name = AUTHORIZATION;
            let own = headers.iter().filter(|(own, _)| token.is_none() || **own != name);
            let headers: Vec<_> = own.chain(token.as_ref().map(|token| (&name, token))).collect();
            Ok(self.http.send_tracked(method.clone(), target, &headers, body, tracker).await?)
        };
        let Some(authorizer) = self.authorizer.as_deref().filter(|_| target.url().origin() == self.origin) else {
            return send_with(None).await;
        };
        let challenge_of =
            |response: &Response| Challenge::read(response.status(), response.headers()).filter(|_| may_renew);
        Box::pin(send_authorized(authorizer, |token| send_with(Some(token)), challenge_of)).await
    }

    /// Fetches a description. It follows redirects to any origin, and the credential goes only to its own.
    ///
    /// # Errors
    /// There is no whole response, or its status is neither 2xx nor 304.
    pub async fn fetch(&self, url: &Url, etag: Option<&HeaderValue>) -> Result<Fetched, Error> {
        let limit = self.options.timeout;
        timeout(limit, self.follow(url.clone(), etag)).await.map_err(|_| ErrorKind::Timeout(limit).not_sent())?
    }

    async fn follow(&self, mut location: Url, etag: Option<&HeaderValue>) -> Result<Fetched, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let mut url = location.clone();
            let mut headers = HeaderMap::new();
            if url.origin() == self.origin {
                let placed = self.credential.placed(&Security::default());
                placed.add_to_query(&mut url);
                headers = placed.headers;
            }
            headers.insert(ACCEPT, DESCRIPTION_TYPES);
            headers.extend(etag.map(|etag| (IF_NONE_MATCH, etag.clone())));

            let response = self.send(&Method::GET, &url.into(), &headers, &Bytes::new(), true, &()).await?;
            if let Some(next) = redirect(&response, &location) {
                location = next;
                continue;
            }
            if response.status() == StatusCode::NOT_MODIFIED && etag.is_some() {
                return Ok(Fetched { body: None, location, etag: etag.cloned() });
            }
            if !response.status().is_success() {
                return Err(refusal(response).await);
            }
            let etag = response.headers().get(ETAG).cloned();
            return Ok(Fetched { body: Some(read(response, MAX_BYTES).await?), location, etag });
        }
        Err(ErrorKind::Protocol(format!("it redirects more than {MAX_REDIRECTS} times")).not_sent())
    }
}

/// Where a response redirects to, unless that is no HTTP URL or would give up TLS.
fn redirect(response: &Response, from: &Url) -> Option<Url> {
    if !matches!(response.status().as_u16(), 301..=303 | 307 | 308) {
        return None;
    }
    let url = from.join(response.header(LOCATION.as_str())?).ok()?;
    (url.scheme() == "https" || url.scheme() == from.scheme()).then_some(url)
}

async fn refusal(response: Response) -> Error {
    let status = response.status();
    let challenge = Challenge::read(status, response.headers());
    let body = response.bytes(MAX_UNCOUNTED_BYTES).await.unwrap_or_default();
    let text = if body.trim_ascii_start().starts_with(b"<") { "".into() } else { String::from_utf8_lossy(&body) };
    ErrorKind::Status(status, excerpt(&text)).not_sent().with_advice(challenge, None)
}

async fn read(response: Response, limit: usize) -> Result<Bytes, Error> {
    response.bytes(limit).await.map_err(|error| match error {
        toolway_egress::Error::TooLarge(limit) => ErrorKind::TooLarge(limit).maybe_sent(),
        other => other.into(),
    })
}

/// The caller's flag may cover earlier attempts too, so this attempt has one of its own.
struct Tracker<'a> {
    own: SentFlag,
    callers: Option<&'a SentFlag>,
}

impl SendTracker for Tracker<'_> {
    fn mark_sent(&self) -> bool {
        self.own.mark_sent() && self.callers.is_none_or(SentFlag::mark_sent)
    }

    fn mark_unsent(&self) {
        self.own.mark_unsent();
        self.callers.inspect(|flag| flag.mark_unsent());
    }
}
