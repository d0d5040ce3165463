use std::time::{Duration, SystemTime};

use http::StatusCode;
use serde_json::Value;
use toolway_egress::Response;

use crate::mask::mask;

const MAX_ERROR_BYTES: usize = 64 * 1024;
const MAX_DETAIL_CHARS: usize = 1000;

/// Why there is no turn. The text may quote the provider, but never holds the key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    detail: String,
    retryable: bool,
    retry_after: Option<Duration>,
    network: Option<toolway_egress::Error>,
}

impl Error {
    /// Whether the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }

    /// How long the provider asks us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The cause, if the guard or the network stopped the request.
    pub fn network(&self) -> Option<&toolway_egress::Error> {
        self.network.as_ref()
    }

    pub(crate) fn lasting(detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), retryable: false, retry_after: None, network: None }
    }

    pub(crate) fn passing(detail: impl Into<String>) -> Self {
        Self { retryable: true, ..Self::lasting(detail) }
    }

    pub(crate) fn malformed(error: serde_json::Error) -> Self {
        Self::passing(format!("the provider's answer is not in the form of its `kind`: {error}"))
    }

    pub(crate) fn mentions(&self, word: &str) -> bool {
        self.detail.contains(word)
    }

    pub(crate) fn cut_off() -> Self {
        Self::passing("the provider's stream ended before the turn did")
    }

    /// An error that arrives in a response which began with 200.
    pub(crate) fn in_stream(error: &Value) -> Self {
        let lasting =
            ["invalid_", "policy", "context", "image", "residency", "authentication", "permission", "not_found"];
        let blames_request = is_named(error, &lasting);
        Self {
            retryable: !is_out_of_quota(error) && !blames_request,
            ..Self::lasting(format!("the provider failed: {}", reason(error)))
        }
    }

    pub(crate) async fn from_refusal(response: Response) -> Self {
        let status = response.status();
        let number = |name| response.header(name)?.trim().parse::<f64>().ok();
        let date = response.header("retry-after").and_then(|date| httpdate::parse_http_date(date).ok());
        let until_date = date.and_then(|date| date.duration_since(SystemTime::now()).ok()).map(|it| it.as_secs_f64());
        let hinted_seconds = number("retry-after-ms").map(|ms| ms / 1000.0).or(number("retry-after")).or(until_date);
        let told = response.header("x-should-retry").and_then(|value| value.parse().ok());
        let body = response.bytes(MAX_ERROR_BYTES).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&body)));
        // Gemini wraps its error in an array.
        let body = body.get(0).unwrap_or(&body);
        let error = body.get("error").unwrap_or(body);
        let may_pass = status.is_server_error()
            || [StatusCode::REQUEST_TIMEOUT, StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
        Self {
            detail: format!("the provider answered HTTP {}: {}", status.as_u16(), reason(error)),
            retryable: told.unwrap_or(may_pass) && !is_out_of_quota(error),
            retry_after: hinted_seconds
                .or_else(|| retry_delay(error))
                .filter(|seconds| *seconds > 0.0)
                .and_then(|s| Duration::try_from_secs_f64(s).ok()),
            network: None,
        }
    }

    /// Takes the keys and the URL's query out, and shortens the text.
    pub(crate) fn without(mut self, keys: &[&str], url: &url::Url) -> Self {
        // More is searched than is kept, so that the final cut does not leave the start of a secret.
        self.detail.truncate(self.detail.floor_char_boundary(MAX_ERROR_BYTES));
        self.detail = mask(&self.detail, keys, url).chars().take(MAX_DETAIL_CHARS).collect();
        self
    }
}

fn reason(error: &Value) -> String {
    error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned)
}

fn is_out_of_quota(error: &Value) -> bool {
    is_named(error, &["insufficient_quota", "billing", "credit_balance", "spend_limit"])
}

/// Whether its code or type has one of these words.
fn is_named(error: &Value, words: &[&str]) -> bool {
    ["code", "type"]
        .iter()
        .filter_map(|key| error[key].as_str())
        .any(|name| words.iter().any(|word| name.contains(word)))
}

/// Google's `RetryInfo`, such as `"retryDelay": "1.5s"`.
fn retry_delay(error: &Value) -> Option<f64> {
    error["details"]
        .as_array()?
        .iter()
        .find_map(|detail| detail["retryDelay"].as_str()?.strip_suffix('s')?.parse().ok())
}

impl From<toolway_egress::Error> for Error {
    fn from(error: toolway_egress::Error) -> Self {
        use toolway_egress::Error::{Connect, Declined, Dns, Interrupted, NoRoom};
        let retryable = matches!(error, Connect(_) | Declined(_) | Dns(_) | Interrupted(_) | NoRoom(_));
        Self { detail: error.to_string(), retryable, retry_after: None, network: Some(error) }
    }
}
