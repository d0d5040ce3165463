//! What OpenAPI and schema generators write, and JSON Schema would read more strictly than their servers do.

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

/// Whether some part of a schema has to be restated before it is compiled.
pub(super) fn is_used_in(schema: &RawJson) -> bool {
    budget::spend();
    if !schema.is_object() {
        return schema.items().iter().any(is_used_in);
    }
    let keywords = keywords_of(schema);
    let is_list = |value: &RawJson| value.as_bytes().starts_with(b"[");
    means_to_allow_null(&keywords)
        || has_discriminator(&keywords)
        || !required_only_in_responses(&keywords).is_empty()
        || keywords.get("enum").is_some_and(|values| is_list(values) && values.items().is_empty())
        || keywords.get("pattern").and_then(RawJson::text).is_some_and(|it| is_misread(&it))
        || keywords.values().any(is_used_in)
}

/// Whether a schema says that it takes `null`, in a way that JSON Schema does not read so.
pub(super) fn means_to_allow_null(keywords: &Keywords) -> bool {
    let has = |keyword: &str| keywords.contains_key(keyword);
    let items = |keyword: &str| keywords.get(keyword).map(RawJson::items).unwrap_or_default();
    let branches = |keyword| items(keyword).into_iter().map(|branch| keywords_of(&branch));
    let has_null_type = is(keywords, "type", r#""null""#) || items("type").iter().any(|it| it.as_str() == r#""null""#);
    let is_typed = has("type") || has("$ref") || has("allOf");

    has_null_flag(keywords)
        || (is(keywords, "default", "null") && is_typed && !has_null_type)
        || (has_null_type && has("enum") && items("enum").iter().all(|value| value.as_str() != "null"))
        // OpenAPI 3.0 ignores the neighbours of a `$ref`, so the flag gets a branch of its own.
        || branches("allOf").any(|it| has_null_flag(&it) && !it.contains_key("type"))
        // `null` may fit several branches.
        || branches("oneOf").any(|it| has_null_flag(&it) || is(&it, "default", "null"))
}

/// The discriminator picks the branch of a `oneOf`, so the value may fit other branches too.
pub(super) fn has_discriminator(keywords: &Keywords) -> bool {
    let Some(name) = keywords.get("discriminator").and_then(|it| it.get("propertyName")) else { return false };
    name.text().is_some() && keywords.contains_key("oneOf")
}

/// The `required` properties that are `readOnly`, which a request leaves out.
pub(super) fn required_only_in_responses(keywords: &Keywords) -> HashSet<String> {
    let required = keywords.get("required").and_then(|names| names.read::<HashSet<String>>().ok());
    let (Some(required), Some(properties)) = (required, keywords.get("properties")) else { return HashSet::new() };
    let is_left_out =
        |(name, schema): &(String, RawJson)| required.contains(name) && schema.field("readOnly") == Some(true);
    properties.members().into_iter().filter(is_left_out).map(|(name, _)| name).collect()
}

/// Whether the validator would read a pattern otherwise than its server, and refuse what that takes.
pub(super) fn is_misread(pattern: &str) -> bool {
    // Such as `/^[a-z]+$/i`, which as a pattern matches nothing.
    let is_literal =
        pattern.starts_with("/^") && pattern.trim_end_matches(|it: char| it.is_ascii_lowercase()).ends_with('/');
    // Such as `[[:alpha:]]`, which Go, Rust, Ruby and PHP know.
    let is_class_name = |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase());
    let has_posix_class =
        pattern.split("[:").skip(1).any(|rest| rest.split_once(":]").is_some_and(|it| is_class_name(it.0)));
    // The validator takes these for the edges of a word, and JavaScript and Python for the characters.
    let has_escaped_angle = pattern.contains("\\<") || pattern.contains("\\>");
    is_literal || has_posix_class || has_escaped_angle
}
