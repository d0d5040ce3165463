//! Sends HTTP requests to an authorization server, and reads its error responses.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::ACCEPT};
use url::Url;

use super::{Error, TIMEOUT, document::Document};
use crate::error::excerpt;

const MAX_BODY_BYTES: usize = 256 * 1024;
const MAX_REDIRECTS: usize = 5;

pub(super) struct HttpResponse {
    pub(super) status: StatusCode,
    location: Option<String>,
    body: Bytes,
}

/// Sends one request: a POST if `body` is not empty, and a GET otherwise. A timeout, 408, 429 or 5xx becomes
/// [`Error::Unavailable`].
pub(super) async fn send(
    http: &toolway_egress::Client,
    url: &Url,
    mut headers: HeaderMap,
    body: Bytes,
) -> Result<HttpResponse, Error> {
    headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
    let exchange = async {
        let method = if body.is_empty() { Method::GET } else { Method::POST };
        let response = http.send(method, url.clone(), headers, body).await?;
        let status = response.status();
        let location = response.header("location").map(str::to_owned);
        Ok::<_, Error>(HttpResponse { status, location, body: response.bytes(MAX_BODY_BYTES).await? })
    };

    let unavailable = |why: String| Error::Unavailable(format!("{} {why}", url.authority()));
    let reply = tokio::time::timeout(TIMEOUT, exchange).await;
    let reply = reply.map_err(|_| unavailable(format!("did not answer within {TIMEOUT:?}")))??;
    if reply.status.is_server_error() || matches!(reply.status.as_u16(), 408 | 429) {
        return Err(unavailable(format!("answered HTTP {}", reply.status)));
    }
    Ok(reply)
}

/// Fetches a JSON object, following redirects within the origin. `None` means that there is none at this URL.
async fn get(http: &toolway_egress::Client, mut url: Url) -> Result<Option<Document>, Error> {
    for _ in 0..=MAX_REDIRECTS {
        let reply = match send(http, &url, HeaderMap::new(), Bytes::new()).await {
            // An oversized body is not metadata: many sites answer an unknown path with a long web page.
            Err(Error::Network(toolway_egress::Error::TooLarge(_))) => break,
            outcome => outcome?,
        };
        if reply.status.is_success() {
            return Ok(Document::from_json(&reply.body));
        }

        match reply.location.and_then(|location| url.join(&location).ok()) {
            Some(next) if reply.status.is_redirection() && next.has_host() && next.origin() == url.origin() => {
                url = next;
            }
            _ => break,
        }
    }
    Ok(None)
}

/// Fetches each URL in turn until `read` accepts a document. If it accepts none, the first error is returned, if there
/// was one.
pub(super) async fn first_document<T>(
    http: &toolway_egress::Client,
    urls: &[Url],
    read: impl Fn(Document) -> Result<Option<T>, Error>,
) -> Result<Option<T>, Error> {
    let mut failure = None;
    for (index, url) in urls.iter().enumerate() {
        if urls[..index].contains(url) {
            continue;
        }
        match get(http, url.clone()).await.and_then(|document| document.map_or(Ok(None), &read)) {
            Ok(Some(found)) => return Ok(Some(found)),
            Ok(None) => {}
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(None), Err)
}

impl HttpResponse {
    #[cfg(test)]
    pub(super) fn new(status: u16, body: &str) -> Self {
        Self { status: status.try_into().unwrap(), location: None, body: body.to_owned().into() }
    }

    /// Reads the response to a POST. It is a success only if it has the member `expected`. An error response may quote
    /// the request, so `secrets` are masked in the error.
    pub(super) fn read(&self, expected: &str, secrets: &[String]) -> Result<Document, Error> {
        let answer = Document::from_json(&self.body).unwrap_or_else(|| Document::from_form(self.body.trim_ascii()));
        if self.status.is_success() && answer.identifier(expected).is_some() {
            return Ok(answer);
        }

        // Besides RFC 6749's error format, accept Okta's, and an `error` that is an object.
        let nested = answer.object("error").unwrap_or_default();
        let code = answer.text("error").or(answer.text("errorCode")).or(nested.text("code"));
        let description = ["error_description", "errorSummary", "message"].iter().find_map(|name| answer.text(name));
        let masked = |text: &str| {
            let secrets = secrets.iter().filter(|secret| !secret.is_empty());
            secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]"))
        };
        let description = masked(description.or(nested.text("message")).unwrap_or_default());

        // The error code counts for more than the status, because GitHub and Slack send errors with a 200.
        Err(match (code, self.status.as_u16()) {
            (Some(code @ ("server_error" | "temporarily_unavailable" | "slow_down")), _) => {
                Error::Unavailable(format!("the authorization server answered `{code}`"))
            }
            (Some(code), _) => Error::refused(&masked(code), &description),
            (None, status @ (400 | 401)) => Error::refused(&format!("http_{status}"), &description),
            (None, _) => {
                let said = if description.is_empty() { String::new() } else { format!(": {}", excerpt(&description)) };
                Error::Invalid(format!(
                    "the authorization server answered HTTP {} with no `{expected}`{said}",
                    self.status
                ))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(status: u16, body: &str) -> String {
        HttpResponse::new(status, body).read("access_token", &["s3cret".into()]).err().unwrap().to_string()
    }

    #[test]
    fn a_refusal_is_read_in_each_form_that_servers_use() {
        for (status, body, expected) in [
            (400, r#"{"error": "invalid_grant", "error_description": "used"}"#, "`invalid_grant`: used"),
            (400, r#"{"error": "invalid_grant", "error_description": null}"#, "`invalid_grant`"),
            (200, r#"{"ok": false, "error": "invalid_code"}"#, "`invalid_code`"),
            (200, "error=bad_refresh_token&error_description=too+old", "`bad_refresh_token`: too old"),
            (401, r#"{"errorCode": "invalid_client", "errorSummary": "unknown"}"#, "`invalid_client`: unknown"),
            (400, r#"{"error": {"code": "invalid_grant", "message": "used"}}"#, "`invalid_grant`: used"),
            (401, r#"{"message": "not s3cret"}"#, "`http_401`: not [redacted]"),
            (400, "Bad Request", "`http_400`"),
            (200, "<html>Maintenance</html>", "HTTP 200 OK with no `access_token`"),
            (403, r#"{"access_token": "a", "message": "blocked"}"#, "403 Forbidden with no `access_token`: blocked"),
        ] {
            assert!(refusal(status, body).ends_with(expected), "{}", refusal(status, body));
        }
    }
}
