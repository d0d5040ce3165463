//! Tells from a property's schema how its value is written on a command line.

use serde_json::Value;
use toolway_mcp::RawJson;

/// References can go in a circle, and alternatives can double at each level.
const MAX_SUBSCHEMAS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    One(Scalar),
    /// An array, with a flag for each item.
    Many(Scalar),
    /// An array of objects, with JSON for each or for all.
    Objects,
    Json,
}

/// The kinds of plain value that a property takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Scalar {
    text: bool,
    number: bool,
    boolean: bool,
}

impl Scalar {
    const TEXT: Self = Self { text: true, number: false, boolean: false };
    const ANY: Self = Self { text: true, number: true, boolean: true };

    fn among(types: &[&str]) -> Option<Self> {
        let has = |name| types.contains(&name);
        let scalar = Self { text: has("string"), number: has("number") || has("integer"), boolean: has("boolean") };
        Some(scalar).filter(|it| *it != Self::default())
    }

    pub(super) fn is_switch(self) -> bool {
        self.boolean && !self.text && !self.number
    }

    pub(super) fn label(self) -> String {
        let labels = [(self.number, "NUMBER"), (self.boolean, "BOOL"), (self.text, "TEXT")];
        labels.iter().filter(|(is_taken, _)| *is_taken).map(|(_, label)| *label).collect::<Vec<_>>().join("|")
    }

    /// A number keeps the digits that were typed.
    pub(super) fn read(self, word: &str) -> Result<RawJson, String> {
        let is_number = word.starts_with(|it: char| it == '-' || it.is_ascii_digit()) && word.trim_end() == word;
        let is_literal = (self.number && is_number) || (self.boolean && matches!(word, "true" | "false"));
        match is_literal.then(|| RawJson::parse(word.to_owned()).ok()).flatten() {
            Some(literal) => Ok(literal),
            None if self.text => Ok(RawJson::of(word)),
            None if self.number => Err(format!("`{word}` is not a number such as 7, -0.5 or 1e6")),
            None => Err(format!("`{word}` is neither true nor false")),
        }
    }
}

/// Follows a reference within the document. No other is ever fetched.
pub(super) fn referent<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The schemas of which a value has to match one, each of which names its types. `None` is anything at all.
fn alternatives<'a>(root: &'a Value, schema: &'a Value, budget: &mut usize) -> Option<Vec<&'a Value>> {
    *budget = budget.checked_sub(1)?;
    if ["type", "enum", "const"].iter().any(|key| schema.get(key).is_some()) {
        return Some(vec![schema]);
    }
    if let Some(options) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        let each: Option<Vec<_>> = options.iter().map(|option| alternatives(root, option, budget)).collect();
        return Some(each?.concat());
    }
    let mut parts = referent(root, schema).into_iter().chain(schema["allOf"].as_array().into_iter().flatten());
    parts.find_map(|part| alternatives(root, part, budget))
}

fn options<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    alternatives(root, schema, &mut MAX_SUBSCHEMAS.clone()).unwrap_or_default()
}

fn listed(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

/// Without `null`, which `--NAME-json` gives.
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
        _ => listed(schema).map(of_value).collect(),
    };
    options.iter().flat_map(of_schema).filter(|name| *name != "null").collect()
}

/// Whether it only describes its value, as for a Python parameter without a type.
fn is_open(schema: &Value) -> bool {
    let describes = |key: &String| ["title", "description", "default", "examples"].contains(&key.as_str());
    *schema == true || schema.as_object().is_some_and(|it| it.keys().all(describes))
}

/// The shape, and the values that its schema lists.
pub(super) fn of<'a>(root: &'a Value, schema: &'a Value) -> (Shape, Vec<&'a Value>) {
    let choices = |options: &[&'a Value]| options.iter().copied().flat_map(listed).filter(|it| !it.is_null()).collect();
    if is_open(schema) {
        return (Shape::One(Scalar::ANY), Vec::new());
    }
    let outer = options(root, schema);
    if let Some(scalar) = Scalar::among(&types(&outer)) {
        return (Shape::One(scalar), choices(&outer));
    }
    let array = outer.iter().find(|option| types(&[option]) == ["array"]).filter(|_| types(&outer).len() == 1);
    let Some(array) = array.filter(|it| it.get("prefixItems").is_none()) else { return (Shape::Json, Vec::new()) };
    let inner = options(root, &array["items"]);
    let shape = match (Scalar::among(&types(&inner)), types(&inner)) {
        (Some(scalar), _) => Shape::Many(scalar),
        _ if array.get("items").is_none_or(is_open) => Shape::Many(Scalar::TEXT),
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
