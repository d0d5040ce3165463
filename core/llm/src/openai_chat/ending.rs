//! Interprets a `finish_reason`. Compatible servers add reasons of their own, or pass on those of the model behind
//! them.

use crate::{Stop, error::has_any};

const UNUSABLE: [&str; 10] = [
    "malformed",
    "function_call_filter",
    "unexpected_tool_call",
    "too_many_tool_calls",
    "missing_thought_signature",
    "error",
    "abort",
    "cancel",
    "timeout",
    "insufficient_system_resource",
];
const REFUSED: [&str; 13] = [
    "content_filter",
    "safety",
    "recitation",
    "language",
    "blocklist",
    "prohibited",
    "spii",
    "escalation",
    "pup_limited",
    "model_armor",
    "sensitive",
    "refusal",
    "guardrail",
];
const CUT_SHORT: [&str; 4] = ["length", "max_tokens", "context_window", "continuation"];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Stop(Stop),
    /// The model stopped in order to call tools.
    Calls,
    /// The stream ended with `[DONE]` but gave no reason. Some servers never give one.
    Unstated,
    /// The turn cannot be used, for this reason.
    Unusable(String),
}

impl Ending {
    /// `native_reason` is the reason of the provider behind a router, if the router passes it on.
    pub(super) fn read(reason: &str, native_reason: Option<&str>) -> Self {
        let given = match native_reason {
            Some(native) if native != reason => format!("{reason}: {native}"),
            _ => reason.to_owned(),
        };

        let text = given.to_lowercase();
        if has_any(&text, &REFUSED) {
            Self::Stop(Stop::Refused)
        } else if has_any(&text, &UNUSABLE) || text.ends_with("other") {
            Self::Unusable(given)
        } else if has_any(&text, &CUT_SHORT) {
            Self::Stop(Stop::Length)
        } else if reason == "tool_calls" {
            Self::Calls
        } else {
            Self::Stop(Stop::Finished)
        }
    }
}
