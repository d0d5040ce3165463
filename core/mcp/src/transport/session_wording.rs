//! Recognizes the words with which servers report a lost session.

/// Phrases that report a lost session when the text also has the word "session".
const SESSION_PHRASES: [&str; 17] = [
    "required",
    "not found",
    "not exist",
    "not find",
    "no such",
    "no valid",
    "no active",
    "no session",
    "no transport",
    "no longer",
    "unknown",
    "invalid",
    "missing",
    "expired",
    "terminated",
    "closed",
    "stale",
];

/// Phrases that report a missing handshake. Some servers create a new session for an unknown id, and then complain that
/// it is not initialized.
const HANDSHAKE_PHRASES: [&str; 6] = [
    "not initialized",
    "uninitialized",
    "before initializ",
    "session initialization",
    "expect initialize",
    "initialize first",
];

/// Whether an error's text reads like a report of a lost session.
pub(crate) fn reads_as_session_lost(text: &str) -> bool {
    let text = text.to_ascii_lowercase().replace(['_', '-'], " ");
    let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    (text.contains("session") && has_any(&SESSION_PHRASES)) || has_any(&HANDSHAKE_PHRASES)
}
