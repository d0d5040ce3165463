//! Finds the values to redact in one text, whatever escapes they are written with.

use std::{borrow::Cow, ops::Range, time::Instant};

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{Detector, Edit, GaveUp, Redactor, card, email, escapes, json::Place, members};
use crate::masking::REDACTED;

/// A match takes about 50 bytes until the result has been written.
const MAX_MATCHES: usize = 1_000_000;
/// How many layers of escapes, JSON and base64 are undone.
const MAX_DEPTH: usize = 8;
/// The clock is read once for this many bytes of text.
const BYTES_PER_CLOCK_READ: usize = 4096;

pub(super) struct Search<'a> {
    pub(super) redactors: &'a [&'a Redactor],
    pub(super) found: Vec<bool>,
    deadline: Instant,
    bytes_since_clock_read: usize,
    matches: usize,
}

/// Which of a redactor's detectors and patterns to try.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finders {
    All,
    Detectors,
}

impl<'a> Search<'a> {
    pub(super) fn new(redactors: &'a [&'a Redactor], deadline: Instant) -> Self {
        Self { redactors, found: vec![false; redactors.len()], deadline, bytes_since_clock_read: 0, matches: 0 }
    }

    /// The edits of a text, in order. `depth` is the number of layers that have been undone to get it.
    pub(super) fn in_text(&mut self, text: &str, depth: usize) -> Result<Vec<Edit>, GaveUp> {
        if depth > MAX_DEPTH {
            return self.in_plain_text(text, Finders::All);
        }

        if is_json(text) {
            return self.in_json(text, Place::Data, depth + 1);
        }

        let mut edits = self.in_plain_text(text, Finders::All)?;
        let Cow::Owned(unescaped) = escapes::undo(text, escapes::Syntax::Any) else { return Ok(edits) };
        escapes::keep_whole(text, &mut edits);
        let mut under_escapes = self.in_text(&unescaped, depth + 1)?;
        escapes::map_back(text, escapes::Syntax::Any, &mut under_escapes);
        Ok(merge(edits, under_escapes))
    }

    /// The edits of a text that is taken as it is written.
    pub(super) fn in_plain_text(&mut self, text: &str, finders: Finders) -> Result<Vec<Edit>, GaveUp> {
        let mut edits = Vec::new();
        for (index, redactor) in self.redactors.iter().enumerate() {
            let before = edits.len();
            for detector in &redactor.detectors {
                self.count_bytes(text.len())?;
                match detector {
                    Detector::CardNumber => card::find(text, |range| self.add(&mut edits, range))?,
                    Detector::Email => email::find(text, |range| self.add(&mut edits, range))?,
                }
            }
            if finders == Finders::All {
                for pattern in &redactor.patterns {
                    self.count_bytes(text.len())?;
                    for found in pattern.engine.find_iter(text) {
                        // To find one match, the engine may have to read all the rest of the text.
                        self.count_bytes(text.len() - found.start())?;
                        if !is_within_marker(text, &found.range()) {
                            self.add(&mut edits, found.start()..members::end_of_match(text, found.range()))?;
                        }
                    }
                }
            }
            self.found[index] |= edits.len() > before;
        }
        Ok(merge(edits, Vec::new()))
    }

    fn add(&mut self, edits: &mut Vec<Edit>, range: Range<usize>) -> Result<(), GaveUp> {
        self.matches += 1;
        if self.matches > MAX_MATCHES {
            return Err(GaveUp::TooManyMatches);
        }
        edits.push(Edit { range, replacement: REDACTED.into() });
        Ok(())
    }

    pub(super) fn count_bytes(&mut self, bytes: usize) -> Result<(), GaveUp> {
        self.bytes_since_clock_read += bytes + 1;
        if self.bytes_since_clock_read >= BYTES_PER_CLOCK_READ {
            self.bytes_since_clock_read = 0;
            if Instant::now() > self.deadline {
                return Err(GaveUp::Deadline);
            }
        }
        Ok(())
    }
}

/// Whether a text is one JSON string, or JSON objects and arrays in a row, as in JSON Lines. Other values in a row are
/// prose: read as JSON, the groups of a card between two quoted words would be separate numbers.
fn is_json(text: &str) -> bool {
    if text.trim_start().starts_with('"') {
        return serde_json::from_str::<IgnoredAny>(text).is_ok();
    }
    let is_nested = |json: &str| json.starts_with(['{', '[']);
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    is_nested(text.trim_start()) && values.all(|value| value.is_ok_and(|value| is_nested(value.get())))
}

/// Whether a match is only a part of a `[redacted]` that is there already.
fn is_within_marker(text: &str, range: &Range<usize>) -> bool {
    let mut starts = range.end.saturating_sub(REDACTED.len())..=range.start;
    starts.any(|start| text.as_bytes()[start..].starts_with(REDACTED.as_bytes()))
}

/// Sorts edits, and joins those that overlap. Of two for the same range, the one in `preferred` is kept.
fn merge(mut preferred: Vec<Edit>, others: Vec<Edit>) -> Vec<Edit> {
    preferred.extend(others);
    preferred.sort_by_key(|edit| (edit.range.start, usize::MAX - edit.range.end));
    preferred.dedup_by(|later, earlier| {
        let overlaps = later.range.start < earlier.range.end;
        if overlaps && later.range.end > earlier.range.end {
            *earlier = Edit { range: earlier.range.start..later.range.end, replacement: REDACTED.into() };
        }
        overlaps
    });
    preferred
}
