//! Makes JSON readable whose strings hold half an emoji, as they do where JavaScript or Python has cut a text.

use std::{borrow::Cow, ops::RangeInclusive};

const FIRST_HALVES: RangeInclusive<u16> = 0xD800..=0xDBFF;
const SECOND_HALVES: RangeInclusive<u16> = 0xDC00..=0xDFFF;
const ESCAPE_BYTES: usize = r"\ud83d".len();

/// The same JSON, with `\ufffd` for each unpaired surrogate. All other bytes stay as they are.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    mend(json, |_, _| {})
}

/// Mends the events of a stream, in which one may end with the first half of a pair and the next begin with the second.
#[derive(Debug, Default)]
pub struct PairJoiner {
    held: Option<u16>,
}

impl PairJoiner {
    /// Mends the next event. A first half at the end of one of its strings is held back for the event after it.
    pub fn mend<'a>(&mut self, event: &'a str) -> Cow<'a, str> {
        let earlier = self.held.take();
        mend(event, |row, after| {
            if let Some(first) = earlier.filter(|_| SECOND_HALVES.contains(&row[0])) {
                row.insert(0, first);
            }
            if after.starts_with('"') {
                self.held = row.pop_if(|last| FIRST_HALVES.contains(last));
            }
        })
    }
}

/// Replaces the unpaired surrogates in each row of escaped ones. `adjust` gets the row first, with the JSON after it.
fn mend(json: &str, mut adjust: impl FnMut(&mut Vec<u16>, &str)) -> Cow<'_, str> {
    if !json.contains(r"\ud") && !json.contains(r"\uD") {
        return json.into();
    }
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(start) = rest.find('\\') {
        mended.push_str(&rest[..start]);
        rest = &rest[start..];
        let escapes = (0..).step_by(ESCAPE_BYTES).map(|at| rest.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u"));
        let units = escapes.map_while(|digits| u16::from_str_radix(digits?, 16).ok());
        let row: Vec<_> = units.take_while(|it| FIRST_HALVES.contains(it) || SECOND_HALVES.contains(it)).collect();
        if row.is_empty() {
            // An escaped backslash begins no escape.
            let (escape, after) = rest.split_at(if rest.starts_with(r"\\") { 2 } else { 1 });
            mended.push_str(escape);
            rest = after;
        } else {
            let (written, after) = rest.split_at(ESCAPE_BYTES * row.len());
            let mut adjusted = row.clone();
            adjust(&mut adjusted, after);
            let paired: Vec<_> = String::from_utf16_lossy(&adjusted).encode_utf16().collect();
            if paired == row {
                mended.push_str(written);
            } else {
                mended.extend(paired.iter().map(|unit| format!(r"\u{unit:04x}")));
            }
            rest = after;
        }
    }
    (mended + rest).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unpaired_surrogate_is_replaced() {
        let mended = replace_lone_surrogates(r#""\uD83D\ude00 \ud83d \\ud83d \u00e9\n\ude00\uD83D"\é\"#);
        assert_eq!(mended, r#""\uD83D\ude00 \ufffd \\ud83d \u00e9\n\ufffd\ufffd"\é\"#);
    }

    #[test]
    fn a_pair_that_spans_two_events_is_joined() {
        let mut joiner = PairJoiner::default();
        let events = [r#""a\ud83d""#, r#""\ude00b""#, r#""\ude00""#].map(|event| joiner.mend(event));
        assert_eq!(events, [r#""a""#, r#""\ud83d\ude00b""#, r#""\ufffd""#]);
    }
}
