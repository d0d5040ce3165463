//! Why there is no turn, read from the many forms in which providers say it.

mod wait;

use std::time::Duration;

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
    refusal: Option<Box<Refusal>>,
}

/// What a provider has said in turning a request down, before the model wrote anything.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The HTTP status. For an error inside a stream, the status that it stands for.
    pub(crate) status: u16,
    /// The member of the request that the provider blames, if it names one.
    pub(crate) param: String,
    /// That member, the error's codes and its message, in lower case.
    pub(crate) words: String,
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

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_deref()
    }

    pub(crate) fn lasting(detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), retryable: false, retry_after: None, network: None, refusal: None }
    }

    pub(crate) fn passing(detail: impl Into<String>) -> Self {
        Self { retryable: true, ..Self::lasting(detail) }
    }

    pub(crate) fn malformed(error: serde_json::Error) -> Self {
        Self::passing(format!("the provider's answer is not in the form of its `kind`: {error}"))
    }

    pub(crate) fn cut_off() -> Self {
        Self::passing("the provider's stream ended before the turn did")
    }

    /// A turn that has ended, but is no answer. Another try may give one.
    pub(crate) fn spoiled(reason: &str) -> Self {
        Self::passing(format!("the model's turn was spoiled: {reason}"))
    }

    pub(crate) fn lost_call() -> Self {
        Self::spoiled("it ended in order to call a tool, but has no call")
    }

    /// The reason that a repair gives after a filtered turn. It never fails a run.
    pub(crate) fn filtered() -> Self {
        Self::lasting("the provider's filter has stopped this turn, as it stopped an earlier one")
    }

    /// The same error, for a turn that the model had begun to write. Its request was not refused.
    pub(crate) fn after_output(self) -> Self {
        Self { refusal: None, ..self }
    }

    /// An error that arrives in a response which began with 200.
    pub(crate) fn in_stream(error: &Value) -> Self {
        let codes = codes(error);
        let status = match error["code"].as_u64().and_then(|code| u16::try_from(code).ok()) {
            Some(status @ 400..=599) => status,
            _ if has_any(&codes, &["authentication", "permission", "residency", "api_key"]) => 401,
            _ if has_any(&codes, &["not_found"]) && !has_any(&codes, &["image"]) => 404,
            _ if has_any(&codes, &["invalid_", "policy", "context", "image", "content_filter"]) => 400,
            _ => 502,
        };
        Self::reported(status, error, "the provider failed", None)
    }

    pub(crate) async fn from_refusal(response: Response) -> Self {
        let status = response.status().as_u16();
        let wait = wait::in_headers(|name| response.header(name));
        let should_retry = response.header("x-should-retry").and_then(|value| value.parse().ok());
        let body = response.bytes(MAX_ERROR_BYTES).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&body)));
        // Gemini wraps its error in an array.
        let body = body.get(0).unwrap_or(&body);
        let inner = body.get("error").filter(|inner| inner.is_object() || body.get("message").is_none());
        let error = inner.unwrap_or(body);
        let mut reported = Self::reported(status, error, &format!("the provider answered HTTP {status}"), wait);
        // An exhausted quota has no refusal, and is never worth another try.
        if let Some(should_retry) = should_retry.filter(|_| reported.refusal.is_some()) {
            reported.retryable = should_retry;
        }
        reported
    }

    fn reported(status: u16, error: &Value, heading: &str, wait: Option<Duration>) -> Self {
        let message = message(error);
        let param = error["param"].as_str().unwrap_or_default().to_lowercase();
        let words = format!("{param} {} {}", codes(error), message.to_lowercase());
        let retry_after = wait.or_else(|| wait::in_error(error, &words));
        let detail = format!("{heading}: {message}");
        if is_out_of_quota(status, error, &words, retry_after) {
            return Self::lasting(detail);
        }
        // Groq checks a model's calls itself, and answers 400 for one that is broken.
        if has_any(&words, &["tool_use_failed", "output_parse_failed"]) {
            return Self::passing(detail);
        }
        let retryable = matches!(status, 408 | 409 | 429 | 500..);
        Self {
            detail,
            retryable,
            retry_after,
            network: None,
            refusal: Some(Box::new(Refusal { status, param, words })),
        }
    }

    /// Takes the keys and the URL's query out, and shortens the text.
    pub(crate) fn without(mut self, keys: &[&str], url: &url::Url) -> Self {
        // More is searched than is kept, so that the final cut does not leave the start of a secret.
        self.detail.truncate(self.detail.floor_char_boundary(MAX_ERROR_BYTES));
        self.detail = mask(&self.detail, keys, url).chars().take(MAX_DETAIL_CHARS).collect();
        self.refusal = None;
        self
    }
}

pub(crate) fn has_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

fn message(error: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let message = text(error.get("message").filter(|message| message.is_string()).unwrap_or(error));
    // OpenRouter says only "Provider returned error", and has that provider's own words here.
    match &error["metadata"]["raw"] {
        Value::Null => message,
        raw => format!("{message}: {}", text(raw)),
    }
}

/// The error's names for programs, in lower case.
fn codes(error: &Value) -> String {
    let codes = ["/code", "/type", "/details/error_code"].iter().filter_map(|it| error.pointer(it)?.as_str());
    codes.collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Whether it takes money or the next billing period, and not a short wait, before the provider serves us again.
fn is_out_of_quota(status: u16, error: &Value, words: &str, wait: Option<Duration>) -> bool {
    let certain = ["insufficient_quota", "exceeded_current_quota", "credit_balance", "spend_limit", "usage_limit"];
    // Gemini says "exceeded your current quota" of its limits for a minute too, but then names a wait.
    let likely = [
        "spend limit",
        "spending limit",
        "spending cap",
        "credits are depleted",
        "tokens per day",
        "requests per day",
        "usage limit",
        "credit balance",
        "available credits",
        "insufficient credits",
        "insufficient balance",
        "exceeded your current quota",
        "per-day",
    ];
    let violations = error["details"].as_array().into_iter().flatten().filter_map(|it| it["violations"].as_array());
    let is_daily = violations.flatten().any(|it| it["quotaId"].as_str().is_some_and(|id| id.contains("PerDay")));
    // An error about a schema quotes that schema.
    let words = if words.contains("schema") { "" } else { words };
    // Gemini names a wait even where the plan allows no request at all.
    let allows_none = words.contains("quota")
        && words.split("limit: 0").skip(1).any(|rest| !rest.trim_start_matches('.').starts_with(char::is_numeric));
    // OpenRouter takes a shorter prompt for the credit that is left.
    (status == 402 && !words.contains("prompt tokens limit"))
        || allows_none
        || is_daily
        || has_any(&codes(error), &["billing", "budget_exceeded"])
        || has_any(words, &certain)
        || (wait.is_none() && has_any(words, &likely))
}

impl From<toolway_egress::Error> for Error {
    fn from(error: toolway_egress::Error) -> Self {
        use toolway_egress::Error::{Connect, Declined, Dns, Interrupted, NoRoom};
        let retryable = matches!(error, Connect(_) | Declined(_) | Dns(_) | Interrupted(_) | NoRoom(_));
        Self { retryable, network: Some(error.clone()), ..Self::lasting(error.to_string()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wait_is_read_from_each_way_of_saying_it() {
        for (error, millis) in [
            (json!({"code": "rate_limit_exceeded", "message": "Limit reached. Please try again in 11.054s."}), 11_054),
            (json!({"message": "Try again in 1m2.5s. Visit the docs."}), 62_500),
            (json!({"message": "Please try again in 20ms."}), 20),
            (json!({"message": "Please retry after 26 seconds. To raise the limit, ask."}), 26_000),
            (json!({"message": "You exceeded your current quota. Please retry in 3.5s."}), 3500),
            (json!({"message": "Please wait 2 minutes before retrying."}), 120_000),
            (json!({"message": "busy", "headers": {"retry-after-ms": "750"}}), 750),
            (json!({"code": 429, "message": "Busy", "metadata": {"retry_after_seconds": 11}}), 11_000),
            (json!({"code": 429, "message": "Failed", "metadata": {"raw": "try again in 4s"}}), 4000),
        ] {
            let read = Error::in_stream(&error);
            assert_eq!((read.retry_after, read.retryable), (Some(Duration::from_millis(millis)), true), "{error}");
        }
        for message in ["Please try again in a moment.", "Retry after 3 attempts.", "try again in 1e999s"] {
            assert_eq!(Error::in_stream(&json!({"message": message})).retry_after, None);
        }
    }

    #[test]
    fn an_exhausted_quota_is_never_retryable() {
        let daily = json!([{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}, {"retryDelay": "9s"}]);
        for error in [
            json!({"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}),
            json!({"type": "rate_limit_error", "message": "This would exceed your monthly spend limit."}),
            json!({"code": "insufficient_quota"}),
            json!({"code": 429, "message": "Your team has reached its monthly spending limit."}),
            json!({"code": 429, "message": "Rate limit exceeded: free-models-per-day."}),
            json!({"code": 402, "message": "Add credits."}),
            json!({"code": 429, "message": "The project is over its monthly spending cap."}),
            json!({"code": 429, "message": "Too many tokens per day, please wait before trying again."}),
            json!({"code": 429, "message": "Quota exceeded for metric: requests, limit: 0\nPlease retry in 6s."}),
            json!({"code": 429, "message": "Failed", "metadata": {"raw": r#"{"code": "insufficient_quota"}"#}}),
            json!({"code": 429, "details": daily}),
        ] {
            assert!(!Error::in_stream(&error).retryable, "{error}");
        }
        let growing_too_fast = json!({"type": "rate_limit_error", "details": {"error_code": "ramp_limit_exceeded"}});
        assert!(Error::in_stream(&growing_too_fast).retryable);
    }
}
