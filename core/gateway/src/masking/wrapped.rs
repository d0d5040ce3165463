//! Handles base64 that is wrapped into lines, as in MIME and PEM, where a line break can fall inside a secret.

use memchr::{memchr_iter, memmem};

/// Encoders write lines of 60, 64 or 76 characters.
const MIN_LINE_LENGTH: usize = 60;
/// [`may_be_in_json`] first tests samples of this many bytes for whether they look like base64.
const SAMPLE_LENGTH: usize = 16;
/// The longest distance between samples at which every full line still contains a whole sample.
const SAMPLE_STEP: usize = MIN_LINE_LENGTH - SAMPLE_LENGTH + 1;

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(byte)
}

/// Whether the JSON may hold wrapped base64: an escaped line break follows what may be a full line of it.
pub(super) fn may_be_in_json(json: &[u8]) -> bool {
    let may_be_base64 = |part: &[u8]| part.iter().rev().all(|byte| is_base64(byte) || *byte == b'\\');
    let follows_full_line = |at: usize| at >= MIN_LINE_LENGTH && may_be_base64(&json[at - MIN_LINE_LENGTH..at]);
    // Sample first. In a text of short lines, that is ten times as fast as stopping at each line break.
    json.windows(SAMPLE_LENGTH).step_by(SAMPLE_STEP).any(may_be_base64)
        && memmem::find_iter(json, br"\n").any(follows_full_line)
}

/// Passes each block of wrapped base64 to `mask_joined`, without its line breaks. A block that it changes is written
/// back as one line, and other blocks keep their line breaks. Returns `None` if nothing has changed.
pub(super) fn mask(text: &[u8], mask_joined: impl Fn(&[u8]) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let mut masked = Vec::new();
    let mut copied = 0;
    let mut searched = 0;
    for at in memchr_iter(b'\n', text) {
        let Some(before) = text.get(searched..at) else { continue };
        let before = before.strip_suffix(b"\r").unwrap_or(before);
        let line_length = before.iter().rev().take_while(|byte| is_base64(byte)).count();
        if line_length < MIN_LINE_LENGTH {
            continue;
        }

        let start = searched + before.len() - line_length;
        let (joined, block_length) = join_lines(&text[start..]);
        searched = start + block_length;
        if let Some(changed) = mask_joined(&joined) {
            masked.extend([&text[copied..start], &changed].concat());
            copied = searched;
        }
    }
    (copied > 0).then(|| [&masked, &text[copied..]].concat())
}

/// The block of base64 at the start of `text` without its line breaks, and the block's length with them.
fn join_lines(text: &[u8]) -> (Vec<u8>, usize) {
    let mut joined = Vec::new();
    let mut line_start = 0;
    let mut end = 0;
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        let (encoded, rest) = line.split_at(line.iter().take_while(|byte| is_base64(byte)).count());
        if !encoded.is_empty() {
            joined.extend_from_slice(encoded);
            end = line_start + encoded.len();
        }
        if encoded.len() < MIN_LINE_LENGTH || !matches!(rest, b"\n" | b"\r\n") {
            break;
        }
        line_start += line.len();
    }
    (joined, end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_line_is_noticed_at_any_offset_and_a_shorter_one_is_not() {
        for offset in 0..2 * MIN_LINE_LENGTH {
            let json = |length: usize| format!(r#""{}{}\n""#, " ".repeat(offset), "A".repeat(length));
            assert!(may_be_in_json(json(MIN_LINE_LENGTH).as_bytes()), "{offset}");
            assert!(!may_be_in_json(json(MIN_LINE_LENGTH - 1).as_bytes()), "{offset}");
        }
    }
}
