//! Finds the patterns in one item of a list, which may have been pasted with blanks, commas, quotes or invisible
//! characters.

use super::{
    Purpose,
    spellings::{self, Reading, Scope},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Include,
    Except,
    /// Its author may have meant either, as with `b` in the item `"!a, b"`.
    Unclear,
}

/// One pattern.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Rule {
    /// The index of the list's item that holds it.
    pub(super) item: usize,
    /// The pattern, without its `!`.
    pub(super) text: String,
    effect: Effect,
    readings: Vec<Reading>,
}

impl Rule {
    /// An unclear pattern has whichever effect lets less through.
    pub(super) fn effect_for(&self, purpose: Purpose) -> Effect {
        match (self.effect, purpose) {
            (Effect::Unclear, Purpose::Allow) => Effect::Except,
            (Effect::Unclear, Purpose::Restrict) => Effect::Include,
            (effect, _) => effect,
        }
    }

    pub(super) fn readings(&self, with_doubtful: bool) -> impl Iterator<Item = &Reading> {
        self.readings.iter().filter(move |reading| with_doubtful || reading.is_sure)
    }

    /// Whether it names every tool of `server`.
    pub(super) fn spans(&self, server: &str, with_doubtful: bool) -> bool {
        self.readings(with_doubtful).any(|reading| reading.spans(server))
    }
}

/// The item's literal text comes first, because a tool's name can hold any character. If the item has anything to trim
/// or to split at, the patterns that this gives follow.
pub(super) fn parse(item: usize, written: &str, scope: Scope) -> Vec<Rule> {
    let rule = |effect, text: &str| Rule { item, text: text.into(), effect, readings: spellings::read(text, scope) };
    let literal = written.strip_prefix('!').map_or((Effect::Include, written), |text| (Effect::Except, text));
    let mut rules = vec![rule(literal.0, literal.1)];
    let mut follows_exception = false;
    for part in split(written) {
        let text = part.trim_start_matches(|it: char| it == '!' || is_padding(it));
        let effect = match part[..part.len() - text.len()].matches('!').count() {
            0 if !follows_exception => Effect::Include,
            1 => Effect::Except,
            _ => Effect::Unclear,
        };
        follows_exception |= effect != Effect::Include;
        let text = without_blanks_at_separators(text.trim_end_matches(is_padding));
        if !text.is_empty() && (effect, text.as_str()) != literal {
            rules.push(rule(effect, &text));
        }
    }
    rules
}

/// What surrounds a pattern that was copied from a list in code or from a page.
fn is_padding(character: char) -> bool {
    character.is_whitespace() || "\"'`“”‘’[]".contains(character)
}

/// Splits at commas, semicolons, line breaks and tabs, and at a blank before `!`. Drops invisible characters.
fn split(written: &str) -> Vec<String> {
    let visible = written.replace([';', '\n', '\r', '\t'], ",").replace(is_invisible, "");
    let mut parts = Vec::new();
    for between_commas in visible.split(',') {
        let mut part = String::new();
        for character in between_commas.chars() {
            if character == '!' && part.ends_with(char::is_whitespace) {
                parts.push(std::mem::take(&mut part));
            }
            part.push(character);
        }
        parts.push(part);
    }
    parts
}

/// Trims the text, and both sides of the dot after a server or the slash after a provider.
fn without_blanks_at_separators(text: &str) -> String {
    match text.find(['.', '/']) {
        Some(at) => [text[..at].trim(), &text[at..=at], text[at + 1..].trim()].concat(),
        None => text.trim().to_owned(),
    }
}

/// Control characters, and those that Unicode says to draw as nothing (`Default_Ignorable_Code_Point`).
pub(super) fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(
            u32::from(character),
            0xAD | 0x34F | 0x61C | 0x115F..=0x1160 | 0x17B4..=0x17B5 | 0x180B..=0x180F | 0x200B..=0x200F
                | 0x202A..=0x202E | 0x2060..=0x206F | 0x3164 | 0xFE00..=0xFE0F | 0xFEFF | 0xFFA0 | 0xFFF0..=0xFFF8
                | 0x1BCA0..=0x1BCA3 | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF
        )
}
