//! The one name under which a model sees a server's tool.

use crate::{Name, access};

const MAX_LENGTH: usize = 64;
const HASH_LENGTH: usize = 12;

/// Matches `[A-Za-z][A-Za-z0-9_-]{0,63}`, and depends on nothing but the two names.
///
/// The plain form splits in only one way, at its first `__`. The shortened form has no `__`, so the two never meet.
pub(crate) fn alias(server: &str, tool: &str) -> String {
    let plain = format!("{server}__{tool}");
    let starts_well = server.starts_with(|first: char| first.is_ascii_alphabetic());
    if starts_well
        && plain.len() <= MAX_LENGTH
        && plain.find("__") == Some(server.len())
        && tool.chars().all(Name::allows)
    {
        return plain;
    }
    let words = |name: &str, length| {
        let words = name.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        words.collect::<Vec<_>>().join("_").chars().take(length).collect::<String>()
    };
    let server_part = words(&format!("{}{server}", if starts_well { "" } else { "s" }), 16);
    let readable = words(&format!("{server_part}_{tool}"), MAX_LENGTH - HASH_LENGTH - 1);
    format!("{}_{}", readable.trim_end_matches('_'), &access::hash(&format!("{server}.{tool}"))[..HASH_LENGTH])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn aliases_are_safe_and_unique_and_plain_where_they_can_be() {
        assert_eq!(alias("time", "get_now"), "time__get_now");
        // Stored transcripts and clients' settings hold these, so they must never change.
        assert_eq!(alias("git", "log.short"), "git_log_short_b9db61292cf8");
        let long = "x".repeat(40);
        let pairs = [("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("s", "a.b"), ("s", "a_b"), ("1", "天気")];
        let aliases: HashSet<_> = pairs.into_iter().chain([(&*long, &*long)]).map(|(a, b)| alias(a, b)).collect();
        assert_eq!(aliases.len(), pairs.len() + 1);
        for alias in aliases {
            assert!(alias.parse::<Name>().is_ok() && alias.starts_with(char::is_alphabetic), "{alias}");
        }
    }
}
