//! What a `finish_reason` means. Servers add reasons of their own, or pass on those of the model behind them.

use crate::{Stop, error::has_any};

const SPOILED: [&str; 10] = [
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
    /// The model has asked for calls.
    Calls,
    /// The stream has ended properly, but without a reason, as that of some servers always does.
    Unstated,
    /// The turn is no answer, for this reason.
    Spoiled(String),
}

impl Ending {
    pub(super) fn read(reason: &str, native_reason: Option<&str>) -> Self {
        let given =
            native_reason.filter(|native| *native != reason).map_or(reason.into(), |it| format!("{reason}: {it}"));
        let words = given.to_lowercase();
        if has_any(&words, &REFUSED) {
            Self::Stop(Stop::Refused)
        } else if has_any(&words, &SPOILED) || words.ends_with("other") {
            Self::Spoiled(given)
        } else if has_any(&words, &CUT_SHORT) {
            Self::Stop(Stop::Length)
        } else if reason == "tool_calls" {
            Self::Calls
        } else {
            Self::Stop(Stop::Finished)
        }
    }
}
