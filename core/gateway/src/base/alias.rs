//! The one name under which a model sees a server's tool.

use super::{Name, sha256_hex};

const MAX_LENGTH: usize = 64;
const HASH_LENGTH: usize = 12;

/// The alias of a tool. It matches `[A-Za-z][A-Za-z0-9_-]{0,63}`, and depends only on the two names.
///
/// The plain form is `server__tool`, and is split at its first `__`. Names that do not fit it get a shortened form that
/// ends in a hash. That form has no `__`, so it never equals a plain alias.
pub(crate) fn alias(server: &str, tool: &str) -> String {
    if is_plain(server, tool) {
        return format!("{server}__{tool}");
    }
    let readable = words(&format!("{}_{tool}", server_part(server)), MAX_LENGTH - HASH_LENGTH - 1);
    format!("{}_{}", readable.trim_end_matches('_'), &sha256_hex(&format!("{server}.{tool}"))[..HASH_LENGTH])
}

/// Whether this tool's alias is `server__tool`.
pub(crate) fn is_plain(server: &str, tool: &str) -> bool {
    let splits_after_server = !server.contains("__") && !server.ends_with('_');
    let fits = server.len() + "__".len() + tool.len() <= MAX_LENGTH;
    splits_after_server && fits && starts_well(server) && server.chars().chain(tool.chars()).all(Name::allows)
}

/// Whether `text` ends as an alias of the shortened form does.
pub(crate) fn ends_in_hash(text: &str) -> bool {
    let last_word = text.rsplit(['_', '*']).next().filter(|word| word.len() < text.len());
    last_word.is_some_and(|word| word.len() == HASH_LENGTH && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The two names in an alias of the plain form.
pub(crate) fn split(alias: &str) -> Option<(&str, &str)> {
    let is_plain = starts_well(alias) && alias.len() <= MAX_LENGTH && alias.chars().all(Name::allows);
    alias.split_once("__").filter(|_| is_plain)
}

/// Whether an alias of the shortened form may be one of this server's.
pub(crate) fn may_be_of(server: &str, alias: &str) -> bool {
    alias.strip_prefix(server_part(server).trim_end_matches('_')).is_some_and(|rest| rest.starts_with('_'))
}

fn starts_well(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic())
}

fn server_part(server: &str) -> String {
    words(&format!("{}{server}", if starts_well(server) { "" } else { "s" }), 16)
}

fn words(name: &str, length: usize) -> String {
    let words = name.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").chars().take(length).collect()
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
        assert!(pairs.iter().all(|(a, b)| split(&alias(a, b)).map_or(may_be_of(a, &alias(a, b)), |it| it == (a, b))));
        assert_eq!(aliases.len(), pairs.len() + 1);
        for alias in aliases {
            assert!(alias.parse::<Name>().is_ok() && alias.starts_with(char::is_alphabetic), "{alias}");
        }
    }
}
