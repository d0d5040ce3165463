//! Undoes one layer of escapes, and maps positions in the result back to the text as it was written.

use std::borrow::Cow;

use memchr::memchr;

use super::Edit;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    /// The escapes of a JSON string.
    Json,
    /// Those, the escapes of URLs, HTML and Python, and full-width digits.
    Any,
}

struct Escape {
    start: usize,
    length: usize,
    character: char,
}

fn escapes(text: &str, syntax: Syntax) -> impl Iterator<Item = Escape> {
    let bytes = text.as_bytes();
    let mut searched = 0;
    std::iter::from_fn(move || {
        loop {
            let rest = &bytes[searched..];
            let start = searched
                + match syntax {
                    Syntax::Json => memchr(b'\\', rest),
                    Syntax::Any => rest.iter().position(|byte| matches!(byte, b'\\' | b'%' | b'&' | 0xef)),
                }?;
            let escape = read_escape(&bytes[start..]);
            searched = start + escape.map_or(1, |(length, _)| length);
            if let Some((length, character)) = escape {
                return Some(Escape { start, length, character });
            }
        }
    })
}

/// The length and the meaning of the escape that `bytes` begin with.
fn read_escape(bytes: &[u8]) -> Option<(usize, char)> {
    let hex =
        |digits: &[u8]| digits.iter().try_fold(0, |value, digit| Some(value * 16 + char::from(*digit).to_digit(16)?));
    match bytes {
        [b'%', ..] => Some((3, char::from_u32(hex(bytes.get(1..3)?)?).filter(char::is_ascii)?)),
        [b'&', ..] => read_entity(bytes),
        [0xef, 0xbc, digit @ 0x90..=0x99, ..] => Some((3, char::from(digit - 0x90 + b'0'))),
        [0xef, ..] => None,
        [_, b'x', ..] => Some((4, char::from_u32(hex(bytes.get(2..4)?)?)?)),
        [_, b'u', ..] => {
            let unit = |at: usize| Some(hex(bytes.get(at..at + 6)?.strip_prefix(br"\u")?)? as u16);
            let units = [unit(0)?].into_iter().chain(unit(6));
            let character = char::decode_utf16(units).next()?.unwrap_or(char::REPLACEMENT_CHARACTER);
            Some((6 * character.len_utf16(), character))
        }
        [_, b'n', ..] => Some((2, '\n')),
        [_, b'r', ..] => Some((2, '\r')),
        [_, b't', ..] => Some((2, '\t')),
        [_, b'b', ..] => Some((2, '\u{8}')),
        [_, b'f', ..] => Some((2, '\u{c}')),
        [_, literal @ (b'"' | b'\\' | b'/'), ..] => Some((2, char::from(*literal))),
        _ => None,
    }
}

/// Reads a numeric character reference of HTML, or a named one that can be part of a card number or an address.
fn read_entity(bytes: &[u8]) -> Option<(usize, char)> {
    let end = bytes.iter().take(12).position(|byte| *byte == b';')?;
    let character = match str::from_utf8(&bytes[1..end]).ok()? {
        "amp" => '&',
        "nbsp" => '\u{a0}',
        "thinsp" => '\u{2009}',
        "ndash" => '\u{2013}',
        "commat" => '@',
        "period" => '.',
        name => {
            let number = name.strip_prefix('#')?;
            let code =
                number.strip_prefix(['x', 'X']).map_or_else(|| number.parse(), |hex| u32::from_str_radix(hex, 16));
            char::from_u32(code.ok()?)?
        }
    };
    Some((end + 1, character))
}

/// Moves the start of each edit out of a backslash's escape, such as the `n` of `\n` before an address. The edits have
/// to be in order.
pub(super) fn keep_whole(text: &str, edits: &mut Vec<Edit>) {
    let mut escapes = escapes(text, Syntax::Json).peekable();
    edits.retain_mut(|Edit { range, .. }| {
        while let Some(escape) = escapes.next_if(|escape| escape.start < range.start) {
            range.start = range.start.max(escape.start + escape.length);
        }
        range.start < range.end
    });
}

/// The text without its escapes. It is borrowed if it has none.
pub(super) fn undo(text: &str, syntax: Syntax) -> Cow<'_, str> {
    let mut plain = String::new();
    let mut copied = 0;
    for escape in escapes(text, syntax) {
        plain.push_str(&text[copied..escape.start]);
        plain.push(escape.character);
        copied = escape.start + escape.length;
    }
    if copied == 0 { text.into() } else { (plain + &text[copied..]).into() }
}

/// Turns the edits of what [`undo`] has returned into edits of `text`. They have to be in order.
pub(super) fn map_back(text: &str, syntax: Syntax, edits: &mut [Edit]) {
    let mut escapes = escapes(text, syntax).peekable();
    // How many bytes longer the text is than its unescaped form, up to the current position.
    let mut shift = 0;
    for edit in edits {
        for position in [&mut edit.range.start, &mut edit.range.end] {
            while let Some(escape) = escapes.next_if(|escape| escape.start < *position + shift) {
                shift += escape.length - escape.character.len_utf8();
            }
            *position += shift;
        }
        if edit.replacement.contains(['"', '\\']) {
            edit.replacement = edit.replacement.replace('\\', r"\\").replace('"', r#"\""#).into();
        }
    }
}
