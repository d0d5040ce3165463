//! Makes a stranger's text safe to show.

use std::fmt::Write;

use toolway_mcp::RawJson;

const MAX_SUMMARY_CHARS: usize = 100;
/// Beyond this, indenting would let a short result fill the memory.
const MAX_INDENTED_DEPTH: usize = 16;

/// Besides the controls, the characters that reorder a line, and so could make an approval read as another.
fn push(out: &mut String, character: char) {
    if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
        let _ = write!(out, "\\u{:04x}", u32::from(character));
    } else {
        out.push(character);
    }
}

/// Keeps tabs and line feeds, and drops carriage returns.
pub(super) fn text(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars().filter(|it| *it != '\r') {
        if matches!(character, '\n' | '\t') { out.push(character) } else { push(&mut out, character) }
    }
    out
}

pub(super) fn one_line(whole: &str) -> String {
    text(&whole.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The start of a text, on one line.
pub(crate) fn summary(whole: &str) -> String {
    let line = one_line(&whole[..whole.floor_char_boundary(16 * MAX_SUMMARY_CHARS)]);
    line.char_indices().nth(MAX_SUMMARY_CHARS).map_or_else(|| line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    Line,
    Indented,
}

/// The same value in another layout. It is never parsed, so every number keeps its digits.
pub(crate) fn json(value: &RawJson, layout: Layout) -> String {
    let mut out = String::with_capacity(value.as_bytes().len());
    let (mut characters, mut depth, mut has_opened) = (value.as_str().chars(), 0, false);
    let break_line = |out: &mut String, inner: usize, indent: usize| {
        if layout == Layout::Indented && inner <= MAX_INDENTED_DEPTH {
            out.push('\n');
            out.extend(std::iter::repeat_n("  ", indent));
        }
    };
    while let Some(character) = characters.find(|it| !it.is_ascii_whitespace()) {
        match (character, std::mem::take(&mut has_opened)) {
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
            '{' | '[' => (depth, has_opened) = (depth + 1, true),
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
        push(out, character);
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
