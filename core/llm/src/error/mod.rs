//! The error type, and the parsing of the many formats in which providers report errors.

mod wait;

use std::time::Duration;

use serde_json::Value;
use toolway_egress::Response;

use crate::mask::mask;

const MAX_ERROR_BYTES: usize = 64 * 1024;
const MAX_DETAIL_CHARS: usize = 1000;

/// Why a request to a provider failed. The message may quote the provider, but never contains the key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    detail: String,
    cause: Cause,
    retryable: bool,
    retry_after: Option<Duration>,
    network: Option<toolway_egress::Error>,
    refusal: Option<Box<Refusal>>,
    status: Option<u16>,
}

/// What kept a provider from giving a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The provider is down or overloaded, or has broken off.
    Outage,
    /// The provider has sent nothing for as long as its timeout.
    Silence,
    /// The account's quota or credit is used up.
    Quota,
    /// The prompt is longer than the model's context.
    TooLong,
    /// The provider refuses one of the caller's parameters.
    Parameter,
    /// The provider refuses an attachment of the user's latest message.
    Attachment,
    /// The provider refuses something else in the prompt.
    Content,
    /// Anything else, such as a wrong key or a spoiled turn.
    Other,
}

/// The details of a request that the provider refused before the model wrote anything. Repairs are chosen from them.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The HTTP status. For an error inside a stream, the status that its codes correspond to.
    pub(crate) status: u16,
    /// The request parameter that the provider blames. Empty if it names none.
    pub(crate) param: String,
    /// The parameter, the error's codes and its message, joined and in lower case, to search for phrases in.
    pub(crate) text: String,
}

impl Error {
    /// Whether the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }

    /// What kept the provider from giving a turn.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    pub(crate) fn because(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// How long the provider asks us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The cause, if the request failed in the egress guard or on the network.
    pub fn network(&self) -> Option<&toolway_egress::Error> {
        self.network.as_ref()
    }

    /// The HTTP status of an error that the provider has reported. For one inside a stream, it follows from its codes.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// Drops the provider's own words, which follow the first colon. They may quote the prompt.
    pub(crate) fn without_quotation(mut self) -> Self {
        if let Some((heading, _)) = self.detail.split_once(": ").filter(|_| self.network.is_none()) {
            self.detail = format!("{heading}; the rest is not shown to this caller");
        }
        self
    }

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_deref()
    }

    /// An error that a retry would only repeat.
    pub(crate) fn permanent(detail: impl Into<String>) -> Self {
        Self {
            detail: detail.into(),
            cause: Cause::Other,
            retryable: false,
            retry_after: None,
            network: None,
            refusal: None,
            status: None,
        }
    }

    /// An error after which a retry may succeed.
    pub(crate) fn transient(detail: impl Into<String>) -> Self {
        Self { retryable: true, cause: Cause::Outage, ..Self::permanent(detail) }
    }

    pub(crate) fn malformed(error: serde_json::Error) -> Self {
        Self::transient(format!("the provider's answer is not in the form of its `kind`: {error}"))
    }

    pub(crate) fn cut_off() -> Self {
        Self::transient("the provider's stream ended before the turn did")
    }

    /// The turn ended, but cannot be used. A retry may give a usable one.
    pub(crate) fn unusable_turn(reason: &str) -> Self {
        Self::transient(format!("the model's turn was spoiled: {reason}")).because(Cause::Other)
    }

    pub(crate) fn missing_call() -> Self {
        Self::unusable_turn("it ended in order to call a tool, but has no call")
    }

    /// The reason that is recorded with the repairs after a content filter has stopped a turn. It is never returned as
    /// an error.
    pub(crate) fn filtered() -> Self {
        Self::permanent("the provider's filter has stopped this turn, as it stopped an earlier one")
    }

    /// Marks an error that came after the model began to write. The request itself was accepted, so there is nothing to
    /// repair.
    pub(crate) fn after_output(self) -> Self {
        Self { refusal: None, ..self }
    }

    /// Parses an error object that arrives in the body of a 200 response.
    pub(crate) fn in_stream(error: &Value) -> Self {
        let codes = codes(error);
        let status = match error["code"].as_u64().and_then(|code| u16::try_from(code).ok()) {
            Some(status @ 400..=599) => status,
            _ if has_any(&codes, &["authentication", "permission", "residency", "api_key"]) => 401,
            _ if has_any(&codes, &["not_found"]) && !has_any(&codes, &["image"]) => 404,
            _ if has_any(&codes, &["invalid_", "policy", "context", "image", "content_filter"]) => 400,
            _ => 502,
        };
        Self::from_error_object(status, error, "the provider failed", None)
    }

    /// Reads and parses a response with an error status.
    pub(crate) async fn from_response(response: Response) -> Self {
        let status = response.status().as_u16();
        let wait = wait::in_headers(|name| response.header(name));
        let should_retry = response.header("x-should-retry").and_then(|value| value.parse().ok());

        let body = response.bytes(MAX_ERROR_BYTES).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&body)));
        // Gemini wraps its error in an array.
        let body = body.get(0).unwrap_or(&body);
        let inner = body.get("error").filter(|inner| inner.is_object() || body.get("message").is_none());
        let error = inner.unwrap_or(body);

        let mut reported =
            Self::from_error_object(status, error, &format!("the provider answered HTTP {status}"), wait);
        // The provider's `x-should-retry` header overrides our guess from the status. It does not apply to errors
        // without a `Refusal`: an exhausted quota, for one, is never worth a retry.
        if let Some(should_retry) = should_retry
            && reported.refusal.is_some()
        {
            reported.retryable = should_retry;
        }
        reported
    }

    /// Classifies a provider's error object. `heading` starts the message, and `wait` is the delay from the response's
    /// headers.
    fn from_error_object(status: u16, error: &Value, heading: &str, wait: Option<Duration>) -> Self {
        let message = message(error);
        let param = error["param"].as_str().unwrap_or_default().to_lowercase();
        let text = format!("{param} {} {}", codes(error), message.to_lowercase());
        let retry_after = wait.or_else(|| wait::in_error(error, &text));
        let detail = format!("{heading}: {message}");

        if is_out_of_quota(status, error, &text, retry_after) {
            return Self { status: Some(status), ..Self::permanent(detail).because(Cause::Quota) };
        }
        // Groq validates the model's calls itself, and answers 400 for a broken one. The model may do better on a
        // retry.
        if has_any(&text, &["tool_use_failed", "output_parse_failed"]) {
            return Self { status: Some(status), ..Self::transient(detail).because(Cause::Other) };
        }

        let retryable = matches!(status, 408 | 409 | 429 | 500..);
        let cause = if retryable { Cause::Outage } else { Cause::Other };
        let refusal = Some(Box::new(Refusal { status, param, text }));
        Self { detail, cause, retryable, retry_after, network: None, refusal, status: Some(status) }
    }

    /// Masks the keys and the URL's query in the message, and shortens it.
    pub(crate) fn redacted(mut self, keys: &[&str], url: &url::Url) -> Self {
        // Mask before cutting to the final length. Otherwise the cut could leave the start of a secret that is no
        // longer recognised.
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
    // OpenRouter's message is only "Provider returned error". The message of the provider behind it is in
    // `metadata.raw`.
    match &error["metadata"]["raw"] {
        Value::Null => message,
        raw => format!("{message}: {}", text(raw)),
    }
}

/// The error's machine-readable codes, joined and in lower case.
fn codes(error: &Value) -> String {
    let codes = ["/code", "/type", "/details/error_code"].iter().filter_map(|pointer| error.pointer(pointer)?.as_str());
    codes.collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Whether the account's quota or credit is used up. That takes a payment or the next billing period to fix, so a retry
/// is pointless.
fn is_out_of_quota(status: u16, error: &Value, text: &str, wait: Option<Duration>) -> bool {
    let certain = ["insufficient_quota", "exceeded_current_quota", "credit_balance", "spend_limit", "usage_limit"];
    // These count only if the error names no delay. Gemini also says "exceeded your current quota" about its per-minute
    // limits, but then it names one.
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

    let violations =
        error["details"].as_array().into_iter().flatten().filter_map(|detail| detail["violations"].as_array());
    let is_daily =
        violations.flatten().any(|violation| violation["quotaId"].as_str().is_some_and(|id| id.contains("PerDay")));

    // An error about a schema quotes that schema, which could contain any of these phrases.
    let text = if text.contains("schema") { "" } else { text };
    // Gemini names a delay even if the plan allows no requests at all ("limit: 0").
    let allows_none = text.contains("quota")
        && text.split("limit: 0").skip(1).any(|rest| !rest.trim_start_matches('.').starts_with(char::is_numeric));

    // 402 means that the credit is used up, except where OpenRouter says that it still covers a shorter prompt.
    (status == 402 && !text.contains("prompt tokens limit"))
        || allows_none
        || is_daily
        || has_any(&codes(error), &["billing", "budget_exceeded"])
        || has_any(text, &certain)
        || (wait.is_none() && has_any(text, &likely))
}

impl From<toolway_egress::Error> for Error {
    fn from(error: toolway_egress::Error) -> Self {
        use toolway_egress::Error::{Connect, Declined, Dns, Interrupted, OverBudget};
        let retryable = matches!(error, Connect(_) | Declined(_) | Dns(_) | Interrupted(_) | OverBudget(_));
        let cause = if retryable { Cause::Outage } else { Cause::Other };
        Self { cause, retryable, network: Some(error.clone()), ..Self::permanent(error.to_string()) }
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
