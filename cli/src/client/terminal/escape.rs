//! Makes untrusted text safe to print on a terminal.

use std::fmt::Write;

use toolway_mcp::RawJson;

const MAX_SUMMARY_CHARS: usize = 100;
/// JSON is not indented beyond this depth. Otherwise a small but deeply nested result could fill the memory with
/// spaces.
const MAX_INDENTED_DEPTH: usize = 16;

/// Appends a character, as a `\uXXXX` escape if it is a control character or a bidirectional formatting character. The
/// latter reorder a line, and could make an approval prompt show something other than what is approved.
fn push_escaped(out: &mut String, character: char) {
    if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
        let _ = write!(out, "\\u{:04x}", u32::from(character));
    } else {
        out.push(character);
    }
}

/// Escapes control characters, except that tabs and line feeds are kept and carriage returns are dropped.
pub(super) fn text(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars().filter(|it| *it != '\r') {
        if matches!(character, '\n' | '\t') { out.push(character) } else { push_escaped(&mut out, character) }
    }
    out
}

pub(super) fn one_line(input: &str) -> String {
    text(&input.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Returns the start of a text, escaped and on one line.
pub(crate) fn summary(input: &str) -> String {
    let line = one_line(&input[..input.floor_char_boundary(16 * MAX_SUMMARY_CHARS)]);
    line.char_indices().nth(MAX_SUMMARY_CHARS).map_or_else(|| line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    Line,
    Indented,
}

/// Formats JSON in the given layout. The text is not parsed into values, so every number keeps its digits.
pub(crate) fn json(value: &RawJson, layout: Layout) -> String {
    let mut out = String::with_capacity(value.as_bytes().len());
    let mut characters = value.as_str().chars();
    let mut depth = 0;
    let mut just_opened = false;
    let break_line = |out: &mut String, inner: usize, indent: usize| {
        if layout == Layout::Indented && inner <= MAX_INDENTED_DEPTH {
            out.push('\n');
            out.extend(std::iter::repeat_n("  ", indent));
        }
    };

    while let Some(character) = characters.find(|it| !it.is_ascii_whitespace()) {
        match (character, std::mem::take(&mut just_opened)) {
            ('}' | ']', is_empty) => {
                depth -= 1;
                if !is_empty {
                    break_line(&mut out, depth + 1, depth);
                }
            }
            (_, true) => break_line(&mut out, depth, depth),
            _ => {}
        }
        out.push(character);
        match character {
            '{' | '[' => {
                depth += 1;
                just_opened = true;
            }
            ',' => break_line(&mut out, depth, depth),
            ':' if layout == Layout::Indented => out.push(' '),
            '"' => copy_string(&mut characters, &mut out),
            _ => {}
        }
    }
    out
}

fn copy_string(characters: &mut impl Iterator<Item = char>, out: &mut String) {
    while let Some(character) = characters.next() {
        push_escaped(out, character);
        match character {
            '\\' => out.extend(characters.next()),
            '"' => return,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_changes_its_layout_and_no_value() {
        let value = RawJson::parse("{ \"a\" :\r\n[1.10, {}, [ ]], \"b\\\\\": \" {\\\", \u{9b}\" }").unwrap();
        assert_eq!(json(&value, Layout::Line), r#"{"a":[1.10,{},[]],"b\\":" {\", \u009b"}"#);
        let indented = "{\n  \"a\": [\n    1.10,\n    {},\n    []\n  ],\n  \"b\\\\\": \" {\\\", \\u009b\"\n}";
        assert_eq!(json(&value, Layout::Indented), indented);
    }

    #[test]
    fn deep_json_does_not_grow_with_its_depth() {
        let deep = RawJson::parse("[".repeat(10_000) + &"]".repeat(10_000)).unwrap();
        assert!(json(&deep, Layout::Indented).len() < 21_000);
    }
}
