//! Splits one item of a list into patterns. An item may have been pasted with spaces, commas, quotes or invisible
//! characters in it.

use super::{
    Purpose,
    interpretation::{self, Interpretation, ListScope},
};

/// Whether a pattern adds to its list's matches, or is an exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Include,
    Except,
    /// The author may have meant either, as with `b` in the item `"!a, b"`.
    Unclear,
}

/// Which interpretations of a pattern count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leniency {
    /// Only those that the pattern certainly has.
    CertainOnly,
    /// Also the guesses at what its author may have meant.
    WithGuesses,
}

/// One parsed pattern.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Pattern {
    /// The index of the list's item that this pattern comes from.
    pub(super) item: usize,
    /// The pattern, without its `!`.
    pub(super) text: String,
    effect: Effect,
    interpretations: Vec<Interpretation>,
}

impl Pattern {
    /// The pattern's effect in a list with this purpose. An unclear pattern gets the effect that permits less.
    pub(super) fn effect_for(&self, purpose: Purpose) -> Effect {
        match (self.effect, purpose) {
            (Effect::Unclear, Purpose::Allow) => Effect::Except,
            (Effect::Unclear, Purpose::Restrict) => Effect::Include,
            (effect, _) => effect,
        }
    }

    pub(super) fn interpretations(&self, leniency: Leniency) -> impl Iterator<Item = &Interpretation> {
        self.interpretations
            .iter()
            .filter(move |interpretation| interpretation.is_certain || leniency == Leniency::WithGuesses)
    }

    pub(super) fn matches_all_tools_of(&self, server: &str, leniency: Leniency) -> bool {
        self.interpretations(leniency).any(|interpretation| interpretation.matches_all_tools_of(server))
    }
}

/// The patterns of one item. The first is the item's literal text, because a tool's name can hold any character. If the
/// item has anything to trim or to split at, the resulting patterns follow.
pub(super) fn parse(item: usize, written: &str, scope: ListScope) -> Vec<Pattern> {
    let pattern = |effect, text: &str| Pattern {
        item,
        text: text.into(),
        effect,
        interpretations: interpretation::interpret(text, scope),
    };
    let (literal_effect, literal_text) = match written.strip_prefix('!') {
        Some(text) => (Effect::Except, text),
        None => (Effect::Include, written),
    };
    let mut patterns = vec![pattern(literal_effect, literal_text)];

    let mut follows_exception = false;
    for part in split(written) {
        let text = part.trim_start_matches(|it: char| it == '!' || is_padding(it));
        let effect = match part[..part.len() - text.len()].matches('!').count() {
            0 if !follows_exception => Effect::Include,
            1 => Effect::Except,
            _ => Effect::Unclear,
        };
        follows_exception |= effect != Effect::Include;

        let text = trim_around_separator(text.trim_end_matches(is_padding));
        let repeats_literal = effect == literal_effect && text == literal_text;
        if !text.is_empty() && !repeats_literal {
            patterns.push(pattern(effect, &text));
        }
    }
    patterns
}

/// Whether the character is white space, a quote or a bracket, which surround a pattern that was copied from code or
/// from a web page.
fn is_padding(character: char) -> bool {
    character.is_whitespace() || "\"'`“”‘’[]".contains(character)
}

/// Splits at commas, semicolons, line breaks and tabs, and at a space before `!`. Drops invisible characters.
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

/// Trims the text, and the white space on both sides of the dot after a server or the slash after a provider.
fn trim_around_separator(text: &str) -> String {
    match text.find(['.', '/']) {
        Some(at) => [text[..at].trim(), &text[at..=at], text[at + 1..].trim()].concat(),
        None => text.trim().to_owned(),
    }
}

/// Whether this is a control character, or one that Unicode says to draw as nothing (`Default_Ignorable_Code_Point`).
pub(super) fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(
            u32::from(character),
            0xAD | 0x34F | 0x61C | 0x115F..=0x1160 | 0x17B4..=0x17B5 | 0x180B..=0x180F | 0x200B..=0x200F
                | 0x202A..=0x202E | 0x2060..=0x206F | 0x3164 | 0xFE00..=0xFE0F | 0xFEFF | 0xFFA0 | 0xFFF0..=0xFFF8
                | 0x1BCA0..=0x1BCA3 | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF
        )
}
