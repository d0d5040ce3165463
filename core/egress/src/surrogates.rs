//! Repairs JSON whose strings hold an unpaired UTF-16 surrogate, such as `"\ud83d"`, which serde_json refuses.
//! JavaScript and Python write these when a text has been cut in the middle of an emoji.

use std::{borrow::Cow, ops::RangeInclusive};

const HIGH_SURROGATES: RangeInclusive<u16> = 0xD800..=0xDBFF;
const LOW_SURROGATES: RangeInclusive<u16> = 0xDC00..=0xDFFF;
const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Replaces each unpaired surrogate with `\ufffd`. All other bytes stay as they are.
pub fn replace_lone_surrogates(json: &str) -> Cow<'_, str> {
    replace_in_runs(json, |_, _| {})
}

/// Like [`replace_lone_surrogates`], for the events of a stream. A surrogate pair that is split between two events is
/// joined again.
#[derive(Debug, Default)]
pub struct SurrogateJoiner {
    /// The high surrogate that ended a string in the previous event.
    held: Option<u16>,
}

impl SurrogateJoiner {
    /// Repairs the next event. A high surrogate at the end of one of its strings is removed, and kept for the next
    /// event.
    pub fn mend<'a>(&mut self, event: &'a str) -> Cow<'a, str> {
        let earlier = self.held.take();
        replace_in_runs(event, |run, after| {
            if let Some(high) = earlier
                && LOW_SURROGATES.contains(&run[0])
            {
                run.insert(0, high);
            }
            if after.starts_with('"') {
                self.held = run.pop_if(|last| HIGH_SURROGATES.contains(last));
            }
        })
    }
}

/// Finds each run of consecutive escaped surrogates, and replaces the unpaired ones in it. `adjust` may change the run
/// first, and is also given the JSON that follows the run.
fn replace_in_runs(json: &str, mut adjust: impl FnMut(&mut Vec<u16>, &str)) -> Cow<'_, str> {
    if !json.contains(r"\ud") && !json.contains(r"\uD") {
        return json.into();
    }

    let mut repaired = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(start) = rest.find('\\') {
        repaired.push_str(&rest[..start]);
        rest = &rest[start..];

        let run = leading_surrogates(rest);
        if run.is_empty() {
            // Skip both characters of an escaped backslash, so that the second is not taken for the start of an escape.
            let (escape, after) = rest.split_at(if rest.starts_with(r"\\") { 2 } else { 1 });
            repaired.push_str(escape);
            rest = after;
        } else {
            let (written, after) = rest.split_at(ESCAPE_BYTES * run.len());
            let mut adjusted = run.clone();
            adjust(&mut adjusted, after);
            let paired: Vec<_> = String::from_utf16_lossy(&adjusted).encode_utf16().collect();
            if paired == run {
                repaired.push_str(written);
            } else {
                repaired.extend(paired.iter().map(|unit| format!(r"\u{unit:04x}")));
            }
            rest = after;
        }
    }
    (repaired + rest).into()
}

/// The surrogates that are escaped, one after another, at the start of `json`.
fn leading_surrogates(json: &str) -> Vec<u16> {
    let escapes = (0..).step_by(ESCAPE_BYTES).map(|at| json.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u"));
    let units = escapes.map_while(|digits| u16::from_str_radix(digits?, 16).ok());
    units.take_while(|unit| HIGH_SURROGATES.contains(unit) || LOW_SURROGATES.contains(unit)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unpaired_surrogate_is_replaced() {
        let repaired = replace_lone_surrogates(r#""\uD83D\ude00 \ud83d \\ud83d \u00e9\n\ude00\uD83D"\é\"#);
        assert_eq!(repaired, r#""\uD83D\ude00 \ufffd \\ud83d \u00e9\n\ufffd\ufffd"\é\"#);
    }

    #[test]
    fn a_pair_that_spans_two_events_is_joined() {
        let mut joiner = SurrogateJoiner::default();
        let events = [r#""a\ud83d""#, r#""\ude00b""#, r#""\ude00""#].map(|event| joiner.mend(event));
        assert_eq!(events, [r#""a""#, r#""\ud83d\ude00b""#, r#""\ufffd""#]);
    }
}
