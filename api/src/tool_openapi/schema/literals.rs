//! Translates `enum` and `const`. Generators support only enums whose values are all strings or all integers.

use std::collections::{HashMap, HashSet};

use toolway_gateway::mcp::RawJson;

use super::{
    super::names::{NameRegistry, is_printable, normalize},
    keywords::{self, JsonType},
    tree::NodeId,
};
use crate::component::nested_name;

pub(super) struct Literal<'a> {
    pub(super) value: &'a RawJson,
    pub(super) description: Option<&'a str>,
    /// The input schema whose `enum` or `const` lists the value.
    pub(super) listed_in: NodeId,
}

/// Whether a generated type can require exactly this value. If not, the output requires only the value's JSON type.
pub(super) fn is_expressible(value: &RawJson) -> bool {
    match JsonType::of(value) {
        JsonType::Object | JsonType::Array | JsonType::Number => false,
        JsonType::String => value.read::<String>().is_ok_and(|text| is_printable(&text)),
        JsonType::Integer | JsonType::Boolean | JsonType::Null => keywords::is_safe_data(value),
    }
}

/// The enum components of one input schema.
#[derive(Default)]
pub(super) struct Enums {
    /// The component names, keyed by the input schema that lists the first value and by the component's JSON text.
    names: HashMap<(NodeId, String), String>,
    components: Vec<(String, RawJson)>,
}

impl Enums {
    /// Returns the name of the enum component for these literals, and adds the component if it is new. The literals
    /// must be distinct and of one type.
    pub(super) fn add(
        &mut self,
        kind: JsonType,
        literals: &[Literal],
        wanted_name: &str,
        names: &mut NameRegistry,
    ) -> String {
        let values: Vec<_> = literals.iter().map(|literal| literal.value).collect();
        let mut members = vec![("type", RawJson::of(kind.name())), ("enum", RawJson::of(&values))];
        members.extend(member_names(&values).map(|names| ("x-enum-varnames", RawJson::of(&names))));
        if literals.iter().any(|literal| literal.description.is_some()) {
            let descriptions: Vec<_> = literals.iter().map(|it| it.description.unwrap_or_default()).collect();
            members.push(("x-enum-descriptions", RawJson::of(&descriptions)));
        }

        let schema = RawJson::from_iter(members);
        let key = (literals.first().map(|literal| literal.listed_in).unwrap_or_default(), schema.to_string());
        let name = self.names.entry(key).or_insert_with(|| {
            let name = names.reserve(wanted_name);
            self.components.push((name.clone(), schema));
            name
        });
        name.clone()
    }

    pub(super) fn into_components(self) -> Vec<(String, RawJson)> {
        self.components
    }
}

/// Returns explicit names for an enum's members if the names that a generator derives from the strings could clash, as
/// for `C`, `C++` and `C#`.
fn member_names(values: &[&RawJson]) -> Option<Vec<String>> {
    let texts: Vec<String> = values.iter().map(|value| value.read().ok()).collect::<Option<_>>()?;
    // Generators name a string that does not start with a letter after its index.
    let generated_name = |(index, text): (usize, &String)| {
        if text.starts_with(char::is_alphabetic) { normalize(text) } else { format!("value{index}") }
    };
    let distinct: HashSet<_> = texts.iter().enumerate().map(generated_name).collect();
    let could_clash = distinct.len() < texts.len() || !texts.iter().all(|text| text.is_ascii());
    could_clash
        .then(|| texts.iter().enumerate().map(|(index, text)| nested_name(&format!("Value{index}_"), text)).collect())
}
