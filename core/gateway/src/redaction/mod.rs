//! Replaces card numbers, email addresses and tenants' own patterns in a server's output with `[redacted]`.
//!
//! - A value is found in every string, key and number, under escapes, in JSON within text, and in text in base64.
//! - What does not match stays byte for byte, and JSON stays JSON.
//! - MCP's own words, such as a block's `type`, are not changed, so that a wide pattern cannot break a result.
//! - Redacting a second time changes nothing.
//!
//! A search collects edits of the original bytes, which are applied together at the end.

mod card;
mod email;
mod escapes;
mod json;
mod members;
mod search;

use std::{borrow::Cow, ops::Range, time::Instant};

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use self::search::Search;
use crate::base::{Error, Regex, Result};

/// What a search takes for each byte before any pattern is tried, in the unit of [`Regex::weight`].
const BASE_WEIGHT: usize = 4;

/// A kind of value that a rule can redact without a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Detector {
    /// A payment card's number: 13 to 19 digits that begin as a card's do and pass the Luhn check.
    CardNumber,
    /// An email address.
    Email,
}

/// What one rule redacts.
#[derive(Default)]
pub(crate) struct Redactor {
    detectors: Vec<Detector>,
    patterns: Vec<Regex>,
    /// Whether a pattern has a colon, as one that names a JSON key does.
    may_name_keys: bool,
}

impl Redactor {
    pub(crate) fn new(detectors: &[Detector], patterns: &[String]) -> Result<Self> {
        let compile = |(index, source): (usize, &String)| {
            let invalid = |cause: &str| Error::invalid(format!("`patterns[{index}]`: {cause}"));
            match Regex::new(source) {
                Ok(regex) if regex.matches_empty_text => Err(invalid("it must match at least one character")),
                Ok(regex) => Ok(regex),
                Err(error) => Err(invalid(&error.detail)),
            }
        };
        let may_name_keys = patterns.iter().any(|source| source.contains(':'));
        let patterns = patterns.iter().enumerate().map(compile).collect::<Result<_>>()?;
        Ok(Self { detectors: detectors.to_vec(), patterns, may_name_keys })
    }

    /// The most steps that one search takes for each byte.
    pub(crate) fn weight(&self) -> usize {
        BASE_WEIGHT + self.patterns.iter().map(|pattern| pattern.weight).sum::<usize>()
    }

    /// An estimate of the memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.patterns.iter().map(Regex::bytes).sum()
    }
}

pub(crate) struct Redacted {
    pub(crate) json: RawJson,
    /// For each redactor, whether it has found anything.
    pub(crate) found: Vec<bool>,
}

/// Why a search was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GaveUp {
    Deadline,
    TooManyMatches,
}

/// Redacts an MCP message's result, error or parameters. All redactors search the original, so that none of them
/// hides a part of a value from another.
pub(crate) fn redact(json: &RawJson, redactors: &[&Redactor], deadline: Instant) -> Result<Redacted, GaveUp> {
    let mut search = Search::new(redactors, deadline);
    let edits = search.in_json(json.as_str(), json::Place::Protocol, 0)?;
    let json = if edits.is_empty() {
        json.clone()
    } else {
        RawJson::parse_stored(apply(json.as_str(), &edits)).expect("edits keep JSON valid")
    };
    Ok(Redacted { json, found: search.found })
}

/// A part of a text, and what takes its place.
struct Edit {
    range: Range<usize>,
    replacement: Cow<'static, str>,
}

/// `edits` are in order and do not overlap.
fn apply(text: &str, edits: &[Edit]) -> String {
    let mut edited = String::with_capacity(text.len());
    let mut copied = 0;
    for Edit { range, replacement } in edits {
        edited.extend([&text[copied..range.start], replacement]);
        copied = range.end;
    }
    edited + &text[copied..]
}

#[cfg(test)]
mod tests;
