//! What a restated schema says to people: its description, its default, and what had to be left out of it.

use toolway_gateway::mcp::RawJson;

use super::{
    Members,
    alternative::Alternative,
    keywords::{self, Kind},
    literals,
    source::{Id, Source, is_reference},
};

const MAX_TEXT_CHARS: usize = 10_000;
const MAX_QUOTE_BYTES: usize = 300;
const MAX_DEFAULT_BYTES: usize = 1024;
/// Keywords that constrain a value in ways that generated types cannot.
const UNTYPED: [&str; 14] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "patternProperties",
    "unevaluatedProperties",
    "unevaluatedItems",
    "contentEncoding",
];

pub(in super::super) fn excerpt(text: &str) -> String {
    let mut characters = text.chars();
    let head: String = characters.by_ref().take(MAX_TEXT_CHARS).collect();
    head + characters.next().map_or("", |_| "…")
}

/// A member of a schema, as its server wrote it.
pub(super) fn quote(source: &Source, member: Id) -> String {
    let (key, bytes) = (RawJson::of(&source.node(member).key), source.node(member).raw.as_bytes());
    let value = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_QUOTE_BYTES)]);
    let rest = if bytes.len() > MAX_QUOTE_BYTES { "…" } else { "" };
    format!("`{key}: {}{rest}`", value.replace(['\r', '\n'], ""))
}

/// The description of the first schema that has one, and then `quotes` and all else that is left out.
///
/// A `title` only stands in for it. Generators name types by their titles, and many schemas have the same.
pub(super) fn description(source: &Source, schemas: &[Id], mut quotes: Vec<String>) -> Option<String> {
    let first = |keyword| schemas.iter().find_map(|id| source.text(*id, keyword));
    for &id in schemas.iter().filter(|id| source.node(**id).raw.is_object()) {
        let members = source.node(id).children.iter().filter(|member| is_left_out(source, id, **member));
        quotes.extend(members.map(|member| quote(source, *member)));
    }
    let left_out = (!quotes.is_empty()).then(|| format!("The tool's schema also has {}.", quotes.join(", ")));
    let parts = [first("description").or_else(|| first("title")), left_out];
    parts.into_iter().flatten().map(|part| excerpt(&part)).reduce(|text, more| format!("{text}\n\n{more}"))
}

fn is_left_out(source: &Source, id: Id, member: Id) -> bool {
    let value = &source.node(member).raw;
    match source.node(member).key.as_str() {
        keyword if is_reference(keyword) => source.target(member).is_none(),
        "type" => Kind::named(value).is_none(),
        "const" => !literals::is_typed(value),
        "enum" => !value.items().iter().all(literals::is_typed),
        "propertyNames" => source.node(member).children.iter().any(|it| source.node(*it).key != "type"),
        keyword => UNTYPED.contains(&keyword) || keywords::is_unusable(source, id, keyword, value),
    }
}

/// The annotations of a value that these schemas describe, and that has one of these forms.
pub(super) fn all(source: &Source, schemas: &[Id], forms: &[Alternative], mut quotes: Vec<String>) -> Members {
    let first = |keyword| schemas.iter().find_map(|id| source.member(*id, keyword));
    let mut members = Members::new();
    let fits = |value: &RawJson| {
        value.as_bytes().len() <= MAX_DEFAULT_BYTES
            && keywords::is_plain(value)
            && forms.iter().any(|it| it.admits(value))
    };
    match first("default").map(|member| (member, &source.node(member).raw)) {
        Some((_, value)) if fits(value) => members.push(("default", value.clone())),
        misfit => quotes.extend(misfit.map(|(member, _)| quote(source, member))),
    }
    let examples = first("examples").map(|member| &source.node(member).raw);
    let examples = examples.filter(|it| Kind::of(it) == Kind::Array && keywords::is_plain(it));
    members.extend(examples.map(|examples| ("examples", examples.clone())));
    if schemas.iter().any(|id| keywords::is_true(source.value(*id, "deprecated"))) {
        members.push(("deprecated", RawJson::of(&true)));
    }
    members.extend(description(source, schemas, quotes).map(|text| ("description", RawJson::of(&text))));
    members
}
