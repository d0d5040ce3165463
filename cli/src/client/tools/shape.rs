//! Decides from a property's schema how its value is written on the command line.

use serde_json::Value;
use toolway_mcp::RawJson;

/// Limits how many subschemas are visited, because references can form a cycle and alternatives can double at each
/// level.
const MAX_SUBSCHEMAS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// A single scalar.
    One(Scalar),
    /// An array of scalars. The flag is repeated for each item.
    Many(Scalar),
    /// An array of objects. The JSON flag takes either one item at a time or the whole array.
    Objects,
    /// Anything else. It can be given only as JSON.
    Json,
}

/// The scalar types that a property accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Scalar {
    text: bool,
    number: bool,
    boolean: bool,
}

impl Scalar {
    const TEXT: Self = Self { text: true, number: false, boolean: false };
    const ANY: Self = Self { text: true, number: true, boolean: true };

    fn from_types(types: &[&str]) -> Option<Self> {
        let has = |name| types.contains(&name);
        let scalar = Self { text: has("string"), number: has("number") || has("integer"), boolean: has("boolean") };
        if scalar == Self::default() { None } else { Some(scalar) }
    }

    pub(super) fn is_switch(self) -> bool {
        self.boolean && !self.text && !self.number
    }

    pub(super) fn label(self) -> String {
        let labels = [(self.number, "NUMBER"), (self.boolean, "BOOL"), (self.text, "TEXT")];
        labels.iter().filter(|(is_allowed, _)| *is_allowed).map(|(_, label)| *label).collect::<Vec<_>>().join("|")
    }

    /// Converts a command-line argument into JSON. A number keeps exactly the digits that were typed.
    pub(super) fn read(self, word: &str) -> Result<RawJson, String> {
        let is_number = word.starts_with(|it: char| it == '-' || it.is_ascii_digit()) && word.trim_end() == word;
        let is_literal = (self.number && is_number) || (self.boolean && matches!(word, "true" | "false"));
        if is_literal && let Ok(literal) = RawJson::parse(word.to_owned()) {
            Ok(literal)
        } else if self.text {
            Ok(RawJson::of(word))
        } else if self.number {
            Err(format!("`{word}` is not a number such as 7, -0.5 or 1e6"))
        } else {
            Err(format!("`{word}` is neither true nor false"))
        }
    }
}

/// Resolves a schema's `$ref` within the same document. External references are never fetched.
pub(super) fn resolve_ref<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// Flattens a schema into alternatives, each of which has a `type`, `enum` or `const`. Returns `None` if the types
/// cannot be determined.
fn alternatives<'a>(root: &'a Value, schema: &'a Value, budget: &mut usize) -> Option<Vec<&'a Value>> {
    *budget = budget.checked_sub(1)?;
    if ["type", "enum", "const"].iter().any(|key| schema.get(key).is_some()) {
        return Some(vec![schema]);
    }
    if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        let each: Option<Vec<_>> = options.iter().map(|option| alternatives(root, option, budget)).collect();
        return Some(each?.concat());
    }
    let mut parts = resolve_ref(root, schema).into_iter().chain(schema["allOf"].as_array().into_iter().flatten());
    parts.find_map(|part| alternatives(root, part, budget))
}

fn options<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let mut budget = MAX_SUBSCHEMAS;
    alternatives(root, schema, &mut budget).unwrap_or_default()
}

fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

/// Returns the JSON types that these alternatives allow. `null` is left out, because it is given through `--NAME-json`.
fn types<'a>(options: &[&'a Value]) -> Vec<&'a str> {
    let of_value = |value: &Value| match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let of_schema = |schema: &&'a Value| match &schema["type"] {
        Value::String(name) => vec![name.as_str()],
        Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
        _ => listed_values(schema).map(of_value).collect(),
    };
    options.iter().flat_map(of_schema).filter(|name| *name != "null").collect()
}

/// Whether a schema has only annotations and so accepts any value, like that of an untyped Python parameter.
fn is_unconstrained(schema: &Value) -> bool {
    let describes = |key: &String| ["title", "description", "default", "examples"].contains(&key.as_str());
    *schema == true || schema.as_object().is_some_and(|it| it.keys().all(describes))
}

/// Returns the shape of a property, and the values that its `enum` or `const` lists.
pub(super) fn of<'a>(root: &'a Value, schema: &'a Value) -> (Shape, Vec<&'a Value>) {
    let choices =
        |options: &[&'a Value]| options.iter().copied().flat_map(listed_values).filter(|it| !it.is_null()).collect();
    if is_unconstrained(schema) {
        return (Shape::One(Scalar::ANY), Vec::new());
    }

    let outer = options(root, schema);
    if let Some(scalar) = Scalar::from_types(&types(&outer)) {
        return (Shape::One(scalar), choices(&outer));
    }

    if types(&outer).len() != 1 {
        return (Shape::Json, Vec::new());
    }
    let array = outer.iter().find(|option| types(&[option]) == ["array"]);
    let Some(array) = array.filter(|it| it.get("prefixItems").is_none()) else { return (Shape::Json, Vec::new()) };

    let inner = options(root, &array["items"]);
    let shape = match (Scalar::from_types(&types(&inner)), types(&inner)) {
        (Some(scalar), _) => Shape::Many(scalar),
        _ if array.get("items").is_none_or(is_unconstrained) => Shape::Many(Scalar::TEXT),
        (None, types) if !types.is_empty() && types.iter().all(|it| *it == "object") => Shape::Objects,
        _ => Shape::Json,
    };
    (shape, choices(&inner))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn looks_through_references_and_nullable_wrappers_and_gives_up_on_circles() {
        let root = json!({"$defs": {
            "n": {"type": "integer"},
            "circle": {"anyOf": [{"$ref": "#/$defs/circle"}, {"$ref": "#/$defs/circle"}]},
        }});
        let number = Scalar { number: true, ..Scalar::default() };
        for (schema, shape) in [
            (json!({"allOf": [{"$ref": "#/$defs/n"}]}), Shape::One(number)),
            (json!({"enum": [1, "auto", null]}), Shape::One(Scalar { text: true, ..number })),
            (
                json!({"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/n"}}, {"type": "null"}]}),
                Shape::Many(number),
            ),
            (json!({"type": ["array", "null"], "items": {"type": "object"}}), Shape::Objects),
            (json!({"type": "array", "items": {"type": "array"}}), Shape::Json),
            (json!({"type": "array", "items": [{"type": "string"}]}), Shape::Json),
            (json!({"$ref": "#/$defs/circle"}), Shape::Json),
            (json!(true), Shape::One(Scalar::ANY)),
        ] {
            assert_eq!(of(&root, &schema).0, shape, "{schema}");
        }
    }
}
