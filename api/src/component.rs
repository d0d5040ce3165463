//! Names of OpenAPI schema components, and references to them.

use serde_json::{Value, json};

/// Client generators use a component's name as a file name, so its length is limited.
const MAX_NAME_LENGTH: usize = 100;

/// Returns a schema that is a `$ref` to the component called `name`.
pub(crate) fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

/// Names a component that is part of another: `parent`, followed by the words of `child` in PascalCase.
pub(crate) fn nested_name(parent: &str, child: &str) -> String {
    let capitalized = child.split(|character: char| !character.is_ascii_alphanumeric()).flat_map(|word| {
        word.chars().enumerate().map(|(index, letter)| if index == 0 { letter.to_ascii_uppercase() } else { letter })
    });
    parent.chars().chain(capitalized).take(MAX_NAME_LENGTH).collect()
}
