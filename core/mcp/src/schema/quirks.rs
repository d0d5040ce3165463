//! Detects the quirks of OpenAPI and of schema generators. Read as plain JSON Schema, these would reject arguments that
//! the server accepts.

use std::collections::{HashMap, HashSet};

use super::budget;
use crate::RawJson;

pub(super) type Keywords = HashMap<String, RawJson>;

fn keywords_of(schema: &RawJson) -> Keywords {
    schema.members().into_iter().collect()
}

fn is(keywords: &Keywords, keyword: &str, json: &str) -> bool {
    keywords.get(keyword).is_some_and(|value| value.as_str() == json)
}

fn has_null_flag(keywords: &Keywords) -> bool {
    is(keywords, "nullable", "true") || is(keywords, "x-nullable", "true")
}

/// Whether any object within a schema passes `test`.
fn any_part(schema: &RawJson, test: fn(&Keywords) -> bool) -> bool {
    budget::check();
    if !schema.is_object() {
        return schema.items().iter().any(|item| any_part(item, test));
    }

    let keywords = keywords_of(schema);
    test(&keywords) || keywords.values().any(|value| any_part(value, test))
}

fn has_misread_pattern(keywords: &Keywords) -> bool {
    keywords.get("pattern").and_then(RawJson::text).is_some_and(|it| is_misread(&it))
}

/// Whether any part of a schema has a quirk, so that it must be rewritten before it is compiled.
pub(super) fn has_quirks(schema: &RawJson) -> bool {
    any_part(schema, |keywords| {
        let is_list = |value: &RawJson| value.as_bytes().starts_with(b"[");
        means_to_allow_null(keywords)
            || has_discriminator(keywords)
            || !required_only_in_responses(keywords).is_empty()
            || keywords.get("enum").is_some_and(|values| is_list(values) && values.items().is_empty())
            || has_misread_pattern(keywords)
    })
}

/// Whether any part of a schema is plainly not meant as JSON Schema.
pub(super) fn has_foreign_syntax(schema: &RawJson) -> bool {
    any_part(schema, |keywords| has_null_flag(keywords) || has_misread_pattern(keywords))
}

/// Whether a schema allows `null` in a way that JSON Schema does not recognize, such as `nullable: true`.
pub(super) fn means_to_allow_null(keywords: &Keywords) -> bool {
    let has = |keyword: &str| keywords.contains_key(keyword);
    let items = |keyword: &str| keywords.get(keyword).map(RawJson::items).unwrap_or_default();
    let branches = |keyword| items(keyword).into_iter().map(|branch| keywords_of(&branch));
    let has_null_type = is(keywords, "type", r#""null""#) || items("type").iter().any(|it| it.as_str() == r#""null""#);
    let is_typed = has("type") || has("$ref") || has("allOf");

    has_null_flag(keywords)
        || (is(keywords, "default", "null") && is_typed && !has_null_type)
        || (has_null_type && has("enum") && items("enum").iter().all(|value| value.as_str() != "null"))
        // OpenAPI 3.0 ignores the siblings of a `$ref`, so generators put `nullable` in an `allOf` branch of its own.
        || branches("allOf").any(|it| has_null_flag(&it) && !it.contains_key("type"))
        // `null` may match several branches, which `oneOf` would reject.
        || branches("oneOf").any(|it| has_null_flag(&it) || is(&it, "default", "null"))
}

/// Whether a `oneOf` has an OpenAPI discriminator. That selects the branch, so a valid value may match others too.
pub(super) fn has_discriminator(keywords: &Keywords) -> bool {
    let Some(name) = keywords.get("discriminator").and_then(|it| it.get("propertyName")) else { return false };
    name.text().is_some() && keywords.contains_key("oneOf")
}

/// The `required` properties that are `readOnly`. OpenAPI requires those only in responses, and a request omits them.
pub(super) fn required_only_in_responses(keywords: &Keywords) -> HashSet<String> {
    let required = keywords.get("required").and_then(|names| names.read::<HashSet<String>>().ok());
    let (Some(required), Some(properties)) = (required, keywords.get("properties")) else { return HashSet::new() };
    let is_left_out =
        |(name, schema): &(String, RawJson)| required.contains(name) && schema.field("readOnly") == Some(true);
    properties.members().into_iter().filter(is_left_out).map(|(name, _)| name).collect()
}

/// Whether the validator would read a pattern differently from the server, and reject text that the server accepts.
pub(super) fn is_misread(pattern: &str) -> bool {
    // A JavaScript literal such as `/^[a-z]+$/i`, which matches nothing when it is used as a pattern.
    let is_literal =
        pattern.starts_with("/^") && pattern.trim_end_matches(|it: char| it.is_ascii_lowercase()).ends_with('/');

    // A POSIX class such as `[[:alpha:]]`, which Go, Rust, Ruby and PHP support.
    let is_class_name = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase());
    let has_posix_class =
        pattern.split("[:").skip(1).any(|rest| rest.split_once(":]").is_some_and(|it| is_class_name(it.0)));

    // The validator reads `\<` and `\>` as word boundaries. JavaScript and Python read them as literal characters.
    let has_escaped_angle = pattern.contains("\\<") || pattern.contains("\\>");
    is_literal || has_posix_class || has_escaped_angle
}
