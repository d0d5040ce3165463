//! Chooses names that stay distinct in generated code.
//!
//! Client generators change case and drop separators, so `get_item` and `get-item` would become the same function,
//! class or file.

use std::collections::{HashMap, HashSet};

use unicode_normalization::UnicodeNormalization;

/// The normalized names of the members that every generated Python class already has.
const CLASS_MEMBERS: [&str; 4] = ["todict", "fromdict", "additionalkeys", "additionalproperties"];

/// Reduces a name to its lowercase ASCII letters and digits. Names that differ in this form stay distinct in any
/// generator.
pub(super) fn normalize(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|character| character.to_ascii_lowercase()).collect()
}

/// The normalized names that are in use, each with the last numeric suffix that was tried for it.
#[derive(Default)]
pub(super) struct NameRegistry(HashMap<String, usize>);

impl NameRegistry {
    /// Reserves and returns `wanted`. If that name is in use, a number is appended to it.
    pub(super) fn reserve(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.0.contains_key(&normalize(&name)) {
            let number = self.0.entry(normalize(wanted)).or_insert(1);
            *number += 1;
            name = format!("{wanted}{number}");
        }
        self.0.insert(normalize(&name), 1);
        name
    }
}

/// The field names of one generated class. Clashes must be avoided, because one class that fails to load breaks the
/// whole Python client.
#[derive(Default)]
pub(super) struct FieldNames(HashSet<String>);

impl FieldNames {
    /// Reserves the identifier that a generator derives from a property's name. Returns false if it is in use or
    /// unusable.
    pub(super) fn reserve(&mut self, property: &str) -> bool {
        let is_kept = |character: &char| character.is_alphabetic() || matches!(character, '0'..='9' | '_');
        let identifier: String = property.chars().filter(is_kept).nfkc().collect();
        // The Python generator prefixes `field_` to a name that does not start with a letter, and appends `_` to a
        // reserved word. Both are removed before names are compared.
        let unprefixed = identifier.strip_prefix("field_").filter(|rest| !rest.starts_with(char::is_alphabetic));
        is_printable(property)
            && !CLASS_MEMBERS.contains(&normalize(&identifier).as_str())
            && self.0.insert(unprefixed.unwrap_or(&identifier).trim_end_matches('_').to_owned())
    }
}

/// Whether this text survives as a string literal in generated code. Generators may drop control characters.
pub(super) fn is_printable(text: &str) -> bool {
    !text.contains(char::is_control)
}

/// Returns an operation id for each alias. The id is the alias itself, unless several aliases have the same normalized
/// form. Each of those gets its own hash as a suffix. With numbers as suffixes, a new tool could take over the function
/// name of an existing one.
pub(super) fn operation_ids(aliases: &[&str]) -> Vec<String> {
    let mut seen = HashSet::new();
    let clashing: HashSet<_> = aliases.iter().filter_map(|alias| seen.replace(normalize(alias))).collect();
    let mut names = NameRegistry(seen.into_iter().map(|name| (name, 1)).collect());
    let id = |alias: &&str| {
        if clashing.contains(&normalize(alias)) {
            names.reserve(&format!("{alias}_{:08x}", fnv1a(alias)))
        } else {
            (*alias).to_owned()
        }
    };
    aliases.iter().map(id).collect()
}

/// The FNV-1a hash. Operation ids must be stable, and the standard library's hash may change between Rust releases.
fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
