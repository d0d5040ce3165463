//! The annotations of an output schema: its description, default and examples, and quotes of the keywords that could
//! not be translated.

use toolway_gateway::mcp::RawJson;

use super::{
    Keywords,
    alternative::Alternative,
    keywords::{self, JsonType},
    literals,
    tree::{NodeId, SchemaTree, is_reference},
};

const MAX_TEXT_CHARS: usize = 10_000;
const MAX_QUOTE_BYTES: usize = 300;
const MAX_DEFAULT_BYTES: usize = 1024;
/// Keywords that constrain a value in ways that generated types cannot.
const UNTRANSLATABLE: [&str; 14] = [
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

/// Cuts `text` to `MAX_TEXT_CHARS` characters, and marks a cut with an ellipsis.
pub(in super::super) fn truncate(text: &str) -> String {
    let mut characters = text.chars();
    let head: String = characters.by_ref().take(MAX_TEXT_CHARS).collect();
    head + characters.next().map_or("", |_| "…")
}

/// Quotes one keyword of the input schema and its value, for use in a description. A long value is cut short.
pub(super) fn quote(tree: &SchemaTree, member: NodeId) -> String {
    let key = RawJson::of(&tree.node(member).key);
    let bytes = tree.node(member).raw.as_bytes();
    let value = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_QUOTE_BYTES)]);
    let rest = if bytes.len() > MAX_QUOTE_BYTES { "…" } else { "" };
    format!("`{key}: {}{rest}`", value.replace(['\r', '\n'], ""))
}

/// Builds a description from that of the first schema that has one, followed by `quotes` and by quotes of all keywords
/// that could not be translated.
///
/// A `title` is used only in place of a missing description, and is never copied as a title. Generators name types
/// after their titles, and many schemas share the same one.
pub(super) fn description(tree: &SchemaTree, schemas: &[NodeId], mut quotes: Vec<String>) -> Option<String> {
    let first = |keyword| schemas.iter().find_map(|id| tree.text(*id, keyword));
    for &id in schemas.iter().filter(|id| tree.node(**id).raw.is_object()) {
        let members = tree.node(id).children.iter().filter(|member| is_left_out(tree, id, **member));
        quotes.extend(members.map(|member| quote(tree, *member)));
    }
    let left_out = (!quotes.is_empty()).then(|| format!("The tool's schema also has {}.", quotes.join(", ")));
    let parts = [first("description").or_else(|| first("title")), left_out];
    parts.into_iter().flatten().map(|part| truncate(&part)).reduce(|text, more| format!("{text}\n\n{more}"))
}

fn is_left_out(tree: &SchemaTree, id: NodeId, member: NodeId) -> bool {
    let value = &tree.node(member).raw;
    match tree.node(member).key.as_str() {
        keyword if is_reference(keyword) => tree.target(member).is_none(),
        "type" => JsonType::named(value).is_none(),
        "const" => !literals::is_expressible(value),
        "enum" => !value.items().iter().all(literals::is_expressible),
        "propertyNames" => tree.node(member).children.iter().any(|it| tree.node(*it).key != "type"),
        keyword => UNTRANSLATABLE.contains(&keyword) || keywords::is_unusable(tree, id, keyword, value),
    }
}

/// Returns the annotation keywords for a value that `schemas` describe. A default is kept only if one of `forms`
/// certainly accepts it, and is quoted otherwise.
pub(super) fn annotations(
    tree: &SchemaTree,
    schemas: &[NodeId],
    forms: &[Alternative],
    mut quotes: Vec<String>,
) -> Keywords {
    let first = |keyword| schemas.iter().find_map(|id| tree.member(*id, keyword));
    let mut members = Keywords::new();
    let fits = |value: &RawJson| {
        value.as_bytes().len() <= MAX_DEFAULT_BYTES
            && keywords::is_safe_data(value)
            && forms.iter().any(|it| it.accepts(value))
    };
    if let Some(default) = first("default") {
        let value = &tree.node(default).raw;
        if fits(value) {
            members.push(("default", value.clone()));
        } else {
            quotes.push(quote(tree, default));
        }
    }

    let examples = first("examples").map(|member| &tree.node(member).raw);
    let examples = examples.filter(|it| JsonType::of(it) == JsonType::Array && keywords::is_safe_data(it));
    members.extend(examples.map(|examples| ("examples", examples.clone())));
    if schemas.iter().any(|id| keywords::is_true(tree.value(*id, "deprecated"))) {
        members.push(("deprecated", RawJson::of(&true)));
    }
    members.extend(description(tree, schemas, quotes).map(|text| ("description", RawJson::of(&text))));
    members
}
