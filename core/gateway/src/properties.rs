//! What holds for any input. A check panics where it does not, and says whether the input was well-formed.

use crate::{
    base::{
        Name, ToolPatterns,
        alias::{alias, may_be_of, split},
    },
    import::{Entry, entries, refuse_variable},
};

/// The input is a server, a tool and patterns, between tabs. An alias is safe and belongs to one tool. As a
/// pattern it names that tool alone, and no second reading of a pattern weakens an exception.
pub fn names(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let [server, tool, patterns @ ..] = &text.split('\t').collect::<Vec<_>>()[..] else { return false };
    if server.parse::<Name>().is_err() {
        return false;
    }
    let own = alias(server, tool);
    assert!(own.len() <= 64 && own.starts_with(|it: char| it.is_ascii_alphabetic()) && own.chars().all(Name::allows));
    assert!(split(&own).map_or_else(|| may_be_of(server, &own), |names| names == (server, tool)));
    // The tools most likely to share it are those whose names are the same letters, divided elsewhere.
    let joined = format!("{server}__{tool}");
    for (at, _) in joined.match_indices('_').filter(|(at, _)| *at != server.len() && joined[*at..].starts_with("__")) {
        assert_ne!(alias(&joined[..at], &joined[at + 2..]), own);
    }

    let parse = |list: &[&str]| ToolPatterns::try_from(list.iter().map(ToString::to_string).collect::<Vec<_>>());
    let Ok(parsed) = parse(patterns) else { return false };
    assert_eq!(serde_json::json!(parsed), serde_json::json!(patterns), "a list is shown as it was written");
    let hits = |pattern: &str| match pattern.split_once('.') {
        Some((servers, tools)) => is_match(servers, server) && is_match(tools, tool),
        None => pattern == "*",
    };
    let is_excepted = patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(hits);
    let is_included = patterns.iter().any(|pattern| !pattern.starts_with('!') && hits(pattern));
    let is_allowed = parsed.matches(server, tool);
    assert!(!(is_excepted && is_allowed), "an exception holds for what it names literally");
    assert!(!is_allowed || parsed.restricts(server, tool), "doubt never allows more than it restricts");
    assert!(parsed.may_allow_tool_of(server) || !(is_allowed || parsed.allows_server(server)));
    // Without a second dot, an underscore, a capital or anything to trim, a pattern has only its literal reading.
    let has_one_reading = |pattern: &&str| {
        let text = pattern.strip_prefix('!').unwrap_or(pattern);
        text.matches('.').count() <= 1 && text.chars().all(|it| it.is_ascii_alphanumeric() || "*.-".contains(it))
    };
    if patterns.iter().all(has_one_reading) && text == text.to_lowercase() {
        assert_eq!([is_allowed, parsed.restricts(server, tool)], [is_included && !is_excepted; 2]);
    }

    for spelling in [own.clone(), format!("*.{own}"), format!(" {own}\u{200b},")] {
        let alone = parse(&[&spelling]).expect("an alias is a pattern");
        assert!(alone.matches(server, tool) && alone.restricts(server, tool) && alone.may_allow_tool_of(server));
        assert!(!parse(&["*", &format!("!{spelling}")]).expect("it can be excepted").matches(server, tool));
    }
    let by_alias = parse(&[&own]).expect("an alias is a pattern");
    let other = format!("{server}_");
    assert!([tool, own.as_str(), joined.as_str()].iter().all(|tool| !by_alias.matches(&other, tool)));
    true
}

/// The slow and obvious way: after each byte of the pattern, which beginnings of the name it matches.
fn is_match(pattern: &str, name: &str) -> bool {
    let mut matched: Vec<_> = (0..=name.len()).map(|length| length == 0).collect();
    for byte in pattern.bytes() {
        let next = |length: usize| match byte {
            b'*' => matched[..=length].contains(&true),
            _ => length > 0 && matched[length - 1] && name.as_bytes()[length - 1] == byte,
        };
        matched = (0..=name.len()).map(next).collect();
    }
    matched[name.len()]
}

/// A config file gives valid names, and the same servers with a byte-order mark and blank lines around it. A server
/// that the command line writes out again reads as the same.
pub fn import(input: &[u8]) -> bool {
    let read = |text: &str, is_literal: bool| {
        let server = |entry: &Entry| {
            assert!(entry.name.parse::<Name>().is_ok());
            (entry.name.clone(), entry.convert(&refuse_variable, is_literal).map_err(|error| error.to_string()))
        };
        entries(text).ok().map(|entries| entries.iter().map(server).collect::<Vec<_>>())
    };
    let text = String::from_utf8_lossy(input);
    let Some(servers) = read(&text, false) else { return false };
    let dressed = format!("\u{feff}\r\n\t{}\r\n\r\n", text.trim_start_matches('\u{feff}'));
    assert!(read(&dressed, false).as_ref() == Some(&servers));
    let converted: Vec<_> = servers.iter().filter_map(|(_, converted)| converted.as_ref().ok()).collect();
    for first in converted.iter().filter(|it| it.server.url.as_ref().is_some_and(|url| !url.is_empty())) {
        let again = read(&serde_json::json!({"servers": {"s": first.to_entry()}}).to_string(), true);
        if let Some((_, Ok(second))) = again.expect("it is a config file").pop() {
            assert!(
                second.server.url == first.server.url && second.server.auth.is_some() == first.server.auth.is_some()
            );
        }
    }
    !converted.is_empty()
}
