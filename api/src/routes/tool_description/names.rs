//! Names that stay distinct in generated code.
//!
//! Generators change case and drop separators, so `get_item` and `get-item` become one function, one class or one file.

use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

/// The essences of the members that a generated Python class has of its own.
const CLASS_MEMBERS: [&str; 4] = ["todict", "fromdict", "additionalkeys", "additionalproperties"];

/// What is left of a name after any generator's changes.
pub(super) fn essence(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|character| character.to_ascii_lowercase()).collect()
}

/// The names that are taken, each with the last number that was put after it.
#[derive(Default)]
pub(super) struct Names(HashMap<String, usize>);

impl Names {
    /// Takes `wanted`, with a number after it if need be.
    pub(super) fn take(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.0.contains_key(&essence(&name)) {
            let number = self.0.entry(essence(wanted)).or_insert(1);
            *number += 1;
            name = format!("{wanted}{number}");
        }
        self.0.insert(essence(&name), 1);
        name
    }
}

/// The fields of one generated class. A single class that does not load costs a Python client all of its tools.
#[derive(Default)]
pub(super) struct Fields(HashSet<String>);

impl Fields {
    /// Takes the identifier that is made from a property's name, if it is free.
    pub(super) fn take(&mut self, property: &str) -> bool {
        let is_kept = |character: &char| character.is_alphabetic() || matches!(character, '0'..='9' | '_');
        let identifier: String = property.chars().filter(is_kept).nfkc().collect();
        // `field_` goes before a name that begins with no letter, and `_` after a reserved word.
        let unprefixed = identifier.strip_prefix("field_").filter(|rest| !rest.starts_with(char::is_alphabetic));
        is_spellable(property)
            && !CLASS_MEMBERS.contains(&essence(&identifier).as_str())
            && self.0.insert(unprefixed.unwrap_or(&identifier).trim_end_matches('_').to_owned())
    }
}

/// Whether generated code can have this text as a string. A generator may drop its control characters.
pub(super) fn is_spellable(text: &str) -> bool {
    !text.contains(char::is_control)
}

/// The aliases themselves, except that all of those with the same essence get a hash. To number them instead would let
/// a new tool take over another's function.
pub(super) fn operation_ids(aliases: &[&str]) -> Vec<String> {
    let mut seen = HashSet::new();
    let shared: HashSet<_> = aliases.iter().filter_map(|alias| seen.replace(essence(alias))).collect();
    let mut names = Names(seen.into_iter().map(|essence| (essence, 1)).collect());
    let id = |alias: &&str| match shared.contains(&essence(alias)) {
        true => names.take(&format!("{alias}_{:08x}", fnv1a(alias))),
        false => (*alias).to_owned(),
    };
    aliases.iter().map(id).collect()
}

/// The standard library's hash may change between releases, and these names must not.
fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
