//! Finds the numbers of payment cards, written in one piece or in groups.

use std::ops::Range;

const MIN_DIGITS: usize = 13;
const MAX_DIGITS: usize = 19;
/// What people and programs put between the groups: spaces, dots and dashes of several kinds, a form's `+`, and the end
/// of a line that was wrapped.
const SEPARATORS: [char; 14] = [
    ' ', '-', '.', '+', '\r', '\n', '\u{a0}', '\u{2009}', '\u{202f}', '\u{2010}', '\u{2011}', '\u{2013}', '\u{3000}',
    '\u{ff0d}',
];
const MAX_PHONE_DIGITS: usize = 15;

pub(super) fn find<E>(text: &str, mut report: impl FnMut(Range<usize>) -> Result<(), E>) -> Result<(), E> {
    let bytes = text.as_bytes();
    let mut searched = 0;
    while let Some(offset) = bytes[searched..].iter().position(u8::is_ascii_digit) {
        let start = searched + offset;
        // The search goes on with the next group, since a second card may begin within what looks like the first.
        searched = start + count_digits(&bytes[start..]);
        if let Some(end) = end_of_card(text, start)
            && !is_part_of_other_value(bytes, start..end)
        {
            report(start..end)?;
        }
    }
    Ok(())
}

fn count_digits(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|byte| byte.is_ascii_digit()).count()
}

/// Where the longest card number ends that begins at `start`. A grouped number begins with four digits, and goes on in
/// groups of four to six. Only its last group may be shorter.
fn end_of_card(text: &str, start: usize) -> Option<usize> {
    let mut digits = [0; MAX_DIGITS];
    let mut count = 0;
    let mut at = start;
    let mut end = None;
    // A card is wrapped only once, and only after other text. Anything else is a column of numbers.
    let max_line_breaks = usize::from(text[..start].trim_end_matches([' ', '\t']).ends_with(|it| it != '\n'));
    let mut line_breaks = 0;
    loop {
        let group = &text.as_bytes()[at..at + count_digits(&text.as_bytes()[at..])];
        if group.is_empty() || count + group.len() > MAX_DIGITS || (count > 0 && group.len() > 6) {
            return end;
        }
        digits[count..count + group.len()].copy_from_slice(group);
        count += group.len();
        at += group.len();
        if count >= MIN_DIGITS && has_issuer(&digits) && passes_luhn(&digits[..count]) {
            end = Some(at);
        }

        let may_go_on = if count == group.len() { count == 4 } else { group.len() >= 4 };
        let separator = text[at..].chars().take(3).take_while(|it| SEPARATORS.contains(it));
        let separator_bytes: usize = separator.map(char::len_utf8).sum();
        line_breaks += text[at..at + separator_bytes].matches('\n').count();
        if !may_go_on || separator_bytes == 0 || line_breaks > max_line_breaks {
            return end;
        }
        at += separator_bytes;
    }
}

/// Whether the first digits are those of a card network. A time in milliseconds, for one, begins otherwise.
fn has_issuer(digits: &[u8]) -> bool {
    matches!(
        digits,
        [b'3'..=b'6', ..] | [b'2', b'2'..=b'7', ..] | [b'8', b'1' | b'2', ..] | [b'9', b'7', b'9', b'2', ..]
    )
}

fn passes_luhn(digits: &[u8]) -> bool {
    let weighted = digits.iter().rev().enumerate().map(|(place, digit)| match (place % 2, u32::from(digit - b'0')) {
        (0, digit) => digit,
        (_, digit) if digit < 5 => 2 * digit,
        (_, digit) => 2 * digit - 9,
    });
    weighted.sum::<u32>() % 10 == 0
}

/// Whether the digits are the fraction of a decimal number, the middle of a hexadecimal hash, or a phone number.
fn is_part_of_other_value(text: &[u8], digits: Range<usize>) -> bool {
    let is_fraction = matches!(text[..digits.start], [.., b'0'..=b'9', b'.']);
    let is_in_hash = matches!(
        (&text[..digits.start], &text[digits.end..]),
        ([.., b'0'..=b'9' | b'a'..=b'f', b'a'..=b'f'], [b'a'..=b'f', b'0'..=b'9' | b'a'..=b'f', ..])
    );
    let follows_plus = match text[..digits.start] {
        [.., before, b'+'] => !before.is_ascii_alphanumeric(),
        [b'+'] => true,
        _ => false,
    };
    is_fraction || is_in_hash || (follows_plus && digits.len() <= MAX_PHONE_DIGITS)
}
