//! What holds for any input. A check panics where it does not, and says whether the input was well-formed.

use crate::{
    Name,
    access::ToolPatterns,
    catalog::alias::{alias, may_be_of, split},
    servers::import::{entry, file, name_for},
};

/// The input is a server, a tool and patterns, between tabs. An alias is safe and belongs to one tool, and patterns
/// match what their definition says.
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

    let list = patterns.iter().map(ToString::to_string).collect::<Vec<_>>();
    let Ok(parsed) = ToolPatterns::try_from(list) else { return false };
    let hits = |pattern: &str| {
        let (servers, tools) = pattern.split_once('.').unwrap_or((pattern, "*"));
        is_match(servers, server) && is_match(tools, tool)
    };
    let is_excepted = patterns.iter().filter_map(|pattern| pattern.strip_prefix('!')).any(hits);
    let expected = patterns.iter().any(|pattern| !pattern.starts_with('!') && hits(pattern)) && !is_excepted;
    assert_eq!(parsed.matches(server, tool), expected);
    assert!(parsed.touches(server) || !(expected || parsed.spans(server)));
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

/// A config file gives valid names, and the same servers with a byte-order mark, comments and blank lines around it.
pub fn import(input: &[u8]) -> bool {
    let read = |text: &str| {
        let server = |(source, value): (String, _)| {
            assert!(name_for(&source).parse::<Name>().is_ok());
            let (server, ignored) = entry::read(value);
            (source, server.map_err(|error| error.to_string()), ignored)
        };
        file::entries(text).ok().map(|entries| entries.into_iter().map(server).collect::<Vec<_>>())
    };
    let text = String::from_utf8_lossy(input);
    let Some(servers) = read(&text) else { return false };
    let dressed = format!("\u{feff}// servers\r\n\t/* é */{}\r\n\r\n// end", text.trim_start_matches('\u{feff}'));
    assert!(read(&dressed).as_ref() == Some(&servers));
    servers.iter().any(|(_, server, _)| server.is_ok())
}
