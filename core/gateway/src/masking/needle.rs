//! Searches a text for one secret: written literally, under several levels of JSON escapes or percent-encoding, or inside
//! base64.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use memchr::memmem::{self, Finder};
use wide::u8x16;

use super::{REDACTED, wrapped};

/// A shorter value, such as `true`, is not treated as a secret, because masking it would garble ordinary text.
const MIN_LENGTH: usize = 6;
/// [`Needle::mask_truncated`] finds a secret that was cut within its first this many characters.
const MAX_CUT_LENGTH: usize = 2048;
/// The longest run of backslashes that is read as one escape. Each level of JSON inside JSON doubles the run.
const MAX_BACKSLASHES: usize = 32;
/// The most levels of percent-encoding that are read. Each URL inside another adds one.
const MAX_PERCENT_LEVELS: usize = 8;
/// How many comparisons a search may make for each byte of the text. Only a contrived secret needs more than two.
const STEPS_PER_BYTE: usize = 16;
/// How much of a secret's base64 is searched for. This is enough to rule out almost every text.
const BASE64_ANCHOR_LENGTH: usize = 32;
/// The shortest word whose base64 is used as an anchor. That of a shorter word occurs in too many texts.
const MIN_BASE64_WORD_LENGTH: usize = 8;

const LENIENT: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, LENIENT);
const BASE64_URL: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, LENIENT);

/// One secret, prepared for searching. An anchor is a substring that a text almost always has if it holds the secret,
/// so a fast search for the anchor rules out most texts.
pub(super) struct Needle {
    secret: String,
    /// The secret's longest run of letters and digits, which encoders leave unchanged.
    anchor: Finder<'static>,
    /// Anchors for the secret's base64, one for each of the three alignments that it can have in longer data.
    base64_anchors: [Finder<'static>; 3],
}

fn longest_word(text: &str) -> &str {
    text.split(|it: char| !it.is_ascii_alphanumeric()).max_by_key(|word| word.len()).unwrap_or_default()
}

fn hex_number(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |number, digit| Some(16 * number + char::from(*digit).to_digit(16)?))
}

/// Whether the text writes an ASCII letter or digit as an escape, which could hide an anchor. Such escapes lie between
/// `\u0030` and `\u007a`.
fn has_escaped_alphanumeric(text: &[u8]) -> bool {
    let is_alphanumeric = |at: usize| {
        let character = text.get(at + 4..at + 6).and_then(hex_number).and_then(char::from_u32);
        character.is_some_and(|it| it.is_ascii_alphanumeric())
    };
    // The first pass is quick. The second is exact, but stops at every `\u00`, which is slow in a text full of escaped
    // accents.
    may_have_ascii_escape(text) && memmem::find_iter(text, br"\u00").any(is_alphanumeric)
}

/// Whether the text has a `u` with a `0` two bytes later, followed by a digit from 3 to 7. It looks at 16 places at once.
fn may_have_ascii_escape(text: &[u8]) -> bool {
    const WIDTH: usize = 16;
    let matches = |block: &[u8; WIDTH + 3]| {
        let from = |offset: usize| u8x16::from_array(*block[offset..].first_chunk().expect("the block is long enough"));
        let digit = from(3) - u8x16::splat(b'3');
        let is_digit_in_range = digit.min(u8x16::splat(b'7' - b'3')).simd_eq(digit);
        (from(0).simd_eq(u8x16::splat(b'u')) & from(2).simd_eq(u8x16::splat(b'0')) & is_digit_in_range).to_bitmask()
            != 0
    };

    let mut rest = text;
    while let Some(block) = rest.first_chunk() {
        if matches(block) {
            return true;
        }
        rest = &rest[WIDTH..];
    }
    let mut last = [0; WIDTH + 3];
    last[..rest.len()].copy_from_slice(rest);
    matches(&last)
}

impl Needle {
    /// `None` for a value that is too short to be a secret.
    pub(super) fn new(secret: String) -> Option<Self> {
        if secret.len() < MIN_LENGTH {
            return None;
        }

        // The secret may have been escaped before it was encoded as base64, and only its words survive escaping.
        let word = longest_word(&secret);
        let plain = if word.len() >= MIN_BASE64_WORD_LENGTH { word } else { &secret };
        let base64_anchor = |skipped: usize| {
            let whole_groups = &plain.as_bytes()[skipped..][..(plain.len() - skipped) / 3 * 3];
            let encoded = BASE64.encode(whole_groups);
            let word = longest_word(&encoded);
            Finder::new(&word[..word.len().min(BASE64_ANCHOR_LENGTH)]).into_owned()
        };
        let base64_anchors = [0, 1, 2].map(base64_anchor);

        let anchor = Finder::new(longest_word(&secret)).into_owned();
        Some(Self { secret, anchor, base64_anchors })
    }

    pub(super) fn secret(&self) -> &str {
        &self.secret
    }

    /// A quick test that returns false for almost all JSON that does not hold the secret.
    pub(super) fn may_be_in(&self, text: &[u8]) -> bool {
        self.may_be_escaped_in(text) || self.may_be_base64_in(text) || wrapped::may_be_in_json(text)
    }

    fn may_be_escaped_in(&self, text: &[u8]) -> bool {
        self.anchor.find(text).is_some() || has_escaped_alphanumeric(text)
    }

    fn may_be_base64_in(&self, text: &[u8]) -> bool {
        self.base64_anchors.iter().any(|anchor| anchor.find(text).is_some())
    }

    /// The text with each occurrence of the secret masked, or `None` if there is none.
    pub(super) fn mask(&self, text: &[u8]) -> Option<Vec<u8>> {
        let spelled = self.mask_escaped(text);
        // Base64 that spans several lines is masked first, as a whole. Re-encoding one of its lines alone could leave
        // padding in the middle.
        let masked = wrapped::mask(spelled.as_deref().unwrap_or(text), |joined| self.mask_base64(joined)).or(spelled);
        self.mask_base64(masked.as_deref().unwrap_or(text)).or(masked)
    }

    /// Masks the secret where it is written literally, escaped or percent-encoded.
    fn mask_escaped(&self, text: &[u8]) -> Option<Vec<u8>> {
        if !self.may_be_escaped_in(text) {
            return None;
        }

        let first = self.secret.as_bytes()[0];
        let mut masked = Vec::new();
        let mut copied = 0;
        let mut steps = 0;
        for at in memchr::memchr3_iter(first, b'\\', b'%', text) {
            if at < copied {
                continue;
            }
            if let Some(length) = self.match_length(&text[at..], &mut steps) {
                masked.extend([&text[copied..at], REDACTED.as_bytes()].concat());
                copied = at + length;
            } else if steps > STEPS_PER_BYTE * text.len() {
                // The search is taking too long. Fail closed, and mask the whole text.
                return Some(REDACTED.into());
            }
        }
        (copied > 0).then(|| [&masked, &text[copied..]].concat())
    }

    /// If `text` starts with the secret in any spelling, how many bytes that takes. Adds the comparisons made to
    /// `steps`.
    fn match_length(&self, text: &[u8], steps: &mut usize) -> Option<usize> {
        let common = self.secret.bytes().zip(text).take_while(|(ours, theirs)| ours == *theirs).count();
        *steps += common;
        if common == self.secret.len() {
            return Some(common);
        }

        // A backslash that escapes nothing, as in a Windows path, is not part of the secret.
        if text[0] == b'\\'
            && text[1..].starts_with(self.secret.as_bytes())
            && self.secret.starts_with(char::is_alphanumeric)
        {
            return None;
        }

        let length = self.secret.char_indices().try_fold(0, |length, (at, character)| {
            *steps += 1;
            // After a `%`, the secret's own `25` must not be taken for another level of encoding.
            let levels = if self.secret[at..].starts_with("%25") { 1 } else { MAX_PERCENT_LEVELS };
            Some(length + character_match_length(character, &text[length..], levels)?)
        });
        length.filter(|length| *length >= MIN_LENGTH)
    }

    /// Masks the secret inside base64. Each run that may hold it is decoded, masked and encoded again, so that it stays
    /// valid base64.
    fn mask_base64(&self, text: &[u8]) -> Option<Vec<u8>> {
        if !self.may_be_base64_in(text) {
            return None;
        }

        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
        let mut masked = Vec::with_capacity(text.len());
        let mut rest = text;
        let mut is_changed = false;
        while let Some(start) = rest.iter().position(is_base64) {
            let digits = rest[start..].iter().take_while(|byte| is_base64(byte)).count();
            let end = start + digits + rest[start + digits..].iter().take(2).take_while(|byte| **byte == b'=').count();
            let run = &rest[start..end];

            let recode = |engine: GeneralPurpose| Some(engine.encode(self.mask_escaped(&engine.decode(run).ok()?)?));
            let recoded = if self.may_be_base64_in(run) { recode(BASE64).or_else(|| recode(BASE64_URL)) } else { None };

            is_changed |= recoded.is_some();
            masked.extend_from_slice(&rest[..start]);
            masked.extend_from_slice(recoded.as_ref().map_or(run, |it| it.as_bytes()));
            rest = &rest[end..];
        }
        is_changed.then(|| [&masked, rest].concat())
    }

    /// Masks a start of the secret that `…` follows, and an end that follows `…`. That character marks where an excerpt
    /// was cut.
    pub(super) fn mask_truncated(&self, text: String) -> String {
        if !text.contains('…') {
            return text;
        }

        let secret = &self.secret;
        let (heads, tails): (Vec<_>, Vec<_>) =
            secret.char_indices().take(MAX_CUT_LENGTH).map(|(at, _)| secret.split_at(at)).unzip();
        let parts =
            heads.iter().rev().map(|head| format!("{head}…")).chain(tails.iter().map(|tail| format!("…{tail}")));
        parts.filter(|part| part.len() >= MIN_LENGTH).fold(text, |text, part| text.replace(&part, REDACTED))
    }
}

/// If `text` starts with `character`, written literally, escaped or percent-encoded, how many bytes that takes.
fn character_match_length(character: char, text: &[u8], levels: usize) -> Option<usize> {
    let backslashes = count_backslashes(text);
    let rest = &text[backslashes..];
    let mut buffer = [0; 4];
    let bytes = character.encode_utf8(&mut buffer).as_bytes();
    let percent_encoded = |bytes: &[u8]| {
        bytes.iter().try_fold(0, |length, byte| Some(length + percent_encoded_length(*byte, &rest[length..], levels)?))
    };
    let short_escape = [('\n', b'n'), ('\r', b'r'), ('\t', b't')].contains(&(character, *rest.first().unwrap_or(&0)));
    match character {
        _ if let Some(length) = percent_encoded(bytes) => Some(backslashes + length),
        _ if backslashes > 0 && short_escape => Some(backslashes + 1),
        _ if let Some(length) = unicode_escape_length(character, text) => Some(length),
        // A backslash in the secret takes no bytes here, because the next character's match skips it.
        '\\' => Some(0),
        ' ' if rest.starts_with(b"+") => Some(backslashes + 1),
        ' ' if let Some(length) = percent_encoded(b"+") => Some(backslashes + length),
        _ => rest.starts_with(bytes).then_some(backslashes + bytes.len()),
    }
}

/// A `+` is `%2B` in a URL, and `%252B` when that URL is a parameter of another.
fn percent_encoded_length(byte: u8, text: &[u8], levels: usize) -> Option<usize> {
    let digits = text.strip_prefix(b"%")?.as_chunks::<2>().0;
    let outer = digits.iter().take(levels - 1).take_while(|pair| *pair == b"25").count();
    let own = (0..=outer).rev().find(|level| digits.get(*level).and_then(|it| hex_number(it)) == Some(byte.into()))?;
    Some(3 + 2 * own)
}

fn unicode_escape_length(character: char, text: &[u8]) -> Option<usize> {
    character.encode_utf16(&mut [0; 2]).iter().try_fold(0, |length, unit| {
        let backslashes = count_backslashes(&text[length..]);
        let digits = text[length + backslashes..].strip_prefix(b"u")?.get(..4)?;
        (backslashes > 0 && hex_number(digits)? == u32::from(*unit)).then_some(length + backslashes + 5)
    })
}

fn count_backslashes(text: &[u8]) -> usize {
    text.iter().take(MAX_BACKSLASHES).take_while(|byte| **byte == b'\\').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escaped_letter_is_noticed_at_every_place() {
        for before in 0..40 {
            for after in 0..20 {
                let text = |escape| format!("{}{escape}{}", "u".repeat(before), " ".repeat(after));
                let found = [r"\u0030", r"\u007a", r"\u00e9", r"\u002f"]
                    .map(|it| has_escaped_alphanumeric(text(it).as_bytes()));
                assert_eq!(found, [true, true, false, false]);
            }
        }
    }
}
