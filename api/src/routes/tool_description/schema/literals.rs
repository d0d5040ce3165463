//! Enums. A generator takes only those of strings alone or of integers alone.

use std::collections::{HashMap, HashSet};

use toolway_gateway::mcp::RawJson;

use super::{
    super::names::{Names, essence, is_spellable},
    keywords::{self, Kind},
    source::Id,
};
use crate::openapi::nested;

pub(super) struct Literal<'a> {
    pub(super) value: &'a RawJson,
    pub(super) description: Option<&'a str>,
    /// The schema that lists it.
    pub(super) holder: Id,
}

/// Whether a type can demand exactly this value. For any other, it demands the value's kind.
pub(super) fn is_typed(value: &RawJson) -> bool {
    match Kind::of(value) {
        Kind::Object | Kind::Array | Kind::Number => false,
        Kind::String => value.read::<String>().is_ok_and(|text| is_spellable(&text)),
        Kind::Integer | Kind::Boolean | Kind::Null => keywords::is_plain(value),
    }
}

/// The enums of one schema.
#[derive(Default)]
pub(super) struct Enums {
    /// By the first schema that lists a value, and the component's text.
    names: HashMap<(Id, String), String>,
    components: Vec<(String, RawJson)>,
}

impl Enums {
    /// Gives the name of the component for these literals, which are of one kind and all differ.
    pub(super) fn add(&mut self, kind: Kind, literals: &[Literal], wanted_name: &str, names: &mut Names) -> String {
        let values: Vec<_> = literals.iter().map(|literal| literal.value).collect();
        let mut members = vec![("type", RawJson::of(kind.name())), ("enum", RawJson::of(&values))];
        members.extend(member_names(&values).map(|names| ("x-enum-varnames", RawJson::of(&names))));
        if literals.iter().any(|literal| literal.description.is_some()) {
            let descriptions: Vec<_> = literals.iter().map(|it| it.description.unwrap_or_default()).collect();
            members.push(("x-enum-descriptions", RawJson::of(&descriptions)));
        }
        let schema = RawJson::from_iter(members);
        let key = (literals.first().map(|literal| literal.holder).unwrap_or_default(), schema.to_string());
        let name = self.names.entry(key).or_insert_with(|| {
            let name = names.take(wanted_name);
            self.components.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    pub(super) fn into_components(self) -> Vec<(String, RawJson)> {
        self.components
    }
}

/// Names for the members, where those that a generator makes from the strings could clash: `C`, `C++` and `C#`.
fn member_names(values: &[&RawJson]) -> Option<Vec<String>> {
    let texts: Vec<String> = values.iter().map(|value| value.read().ok()).collect::<Option<_>>()?;
    // A string that does not begin with a letter is named by its place.
    let made = |(place, text): (usize, &String)| match text.starts_with(char::is_alphabetic) {
        true => essence(text),
        false => format!("value{place}"),
    };
    let distinct: HashSet<_> = texts.iter().enumerate().map(made).collect();
    let could_clash = distinct.len() < texts.len() || !texts.iter().all(|text| text.is_ascii());
    could_clash.then(|| texts.iter().enumerate().map(|(place, text)| nested(&format!("Value{place}_"), text)).collect())
}
