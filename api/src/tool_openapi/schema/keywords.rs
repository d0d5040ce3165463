//! JSON types, and the constraint keywords that are copied to the output if their values are valid.

use serde_json::Value;
use toolway_gateway::mcp::{RawJson, Schema};

use super::{
    Keywords,
    tree::{NodeId, SchemaTree},
};

const MAX_NUMBER_LENGTH: usize = 400;
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_DATA_DEPTH: usize = 16;
/// Generators write an array whose `minItems` equals its `maxItems` as a tuple, item by item. Above this length,
/// `maxItems` is dropped to prevent that.
const MAX_TUPLE_LENGTH: f64 = 100.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum JsonType {
    Object,
    Array,
    String,
    Number,
    Integer,
    Boolean,
    Null,
}

impl JsonType {
    pub(super) const ALL: [Self; 7] =
        [Self::Object, Self::Array, Self::String, Self::Number, Self::Integer, Self::Boolean, Self::Null];

    pub(super) fn of(value: &RawJson) -> Self {
        match &value.as_bytes()[..] {
            [b'{', ..] => Self::Object,
            [b'[', ..] => Self::Array,
            [b'"', ..] => Self::String,
            [b't' | b'f', ..] => Self::Boolean,
            [b'n', ..] => Self::Null,
            number if number.iter().any(|byte| b".eE".contains(byte)) => Self::Number,
            _ => Self::Integer,
        }
    }

    /// Parses the value of a `type` keyword into the types that it allows. Returns `None` if the value is invalid.
    pub(super) fn named(value: &RawJson) -> Option<Vec<Self>> {
        let names: Vec<String> = value.read().or_else(|_| value.read().map(|name| vec![name])).ok()?;
        let kinds = names.iter().map(|name| Self::ALL.into_iter().find(|kind| kind.name() == name));
        let kinds = kinds.collect::<Option<Vec<_>>>().filter(|kinds| !kinds.is_empty())?;
        Some(Self::ALL.into_iter().filter(|kind| kinds.iter().any(|named| named.includes(*kind))).collect())
    }

    pub(super) fn includes(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Number, Self::Integer)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Object => "object",
            Self::Array => "array",
            Self::String => "string",
            Self::Number => "number",
            Self::Integer => "integer",
            Self::Boolean => "boolean",
            Self::Null => "null",
        }
    }
}

/// A keyword, the type of value that it constrains, and a function that checks the keyword's own value.
type Constraint = (&'static str, JsonType, fn(&RawJson) -> bool);

const CONSTRAINTS: [Constraint; 15] = [
    ("format", JsonType::String, is_format),
    ("format", JsonType::Number, is_format),
    ("minLength", JsonType::String, is_count),
    ("maxLength", JsonType::String, is_count),
    ("pattern", JsonType::String, is_pattern),
    ("minimum", JsonType::Number, is_number),
    ("maximum", JsonType::Number, is_number),
    ("exclusiveMinimum", JsonType::Number, is_number),
    ("exclusiveMaximum", JsonType::Number, is_number),
    ("multipleOf", JsonType::Number, |value| number(value).is_some_and(|it| it > 0.0)),
    ("minItems", JsonType::Array, is_count),
    ("maxItems", JsonType::Array, is_count),
    ("uniqueItems", JsonType::Array, |value| JsonType::of(value) == JsonType::Boolean),
    ("minProperties", JsonType::Object, is_count),
    ("maxProperties", JsonType::Object, is_count),
];

pub(super) fn number(value: &RawJson) -> Option<f64> {
    if value.as_bytes().len() > MAX_NUMBER_LENGTH {
        return None;
    }
    value.as_str().parse().ok()
}

fn is_number(value: &RawJson) -> bool {
    number(value).is_some()
}

fn is_count(value: &RawJson) -> bool {
    value.read::<u64>().is_ok()
}

/// Any format is accepted except `binary`, for which generators expect a file. JSON cannot carry one.
fn is_format(value: &RawJson) -> bool {
    value.read::<String>().is_ok_and(|format| format != "binary")
}

fn is_pattern(value: &RawJson) -> bool {
    value.as_bytes().len() <= MAX_PATTERN_BYTES && value.read::<String>().is_ok_and(|it| Schema::is_pattern(&it))
}

pub(super) fn is_true(value: Option<&RawJson>) -> bool {
    value.is_some_and(|value| value.as_bytes() == "true")
}

/// Whether a keyword of this schema is a constraint that cannot be copied.
pub(super) fn is_unusable(tree: &SchemaTree, id: NodeId, keyword: &str, value: &RawJson) -> bool {
    let is_old_flag = keyword.starts_with("exclusive") && JsonType::of(value) == JsonType::Boolean;
    let is_long_tuple = keyword == "maxItems" && is_long_tuple(Some(value), tree.value(id, "minItems"));
    is_long_tuple
        || (!is_old_flag && CONSTRAINTS.iter().any(|(name, _, is_valid)| *name == keyword && !is_valid(value)))
}

fn is_long_tuple(most: Option<&RawJson>, least: Option<&RawJson>) -> bool {
    most == least && most.and_then(number).is_some_and(|length| length > MAX_TUPLE_LENGTH)
}

pub(super) fn get<'a>(members: &'a Keywords, keyword: &str) -> Option<&'a RawJson> {
    members.iter().find(|(name, _)| *name == keyword).map(|(_, value)| value)
}

/// Returns the constraints that `schemas` put on values of one type, or of any type if `kind` is `None`. If two schemas
/// set the same keyword, the first wins.
pub(super) fn constraints(tree: &SchemaTree, schemas: &[NodeId], kind: Option<JsonType>) -> Keywords {
    let mut members = Keywords::new();
    for (keyword, _, is_valid) in CONSTRAINTS.iter().filter(|(_, of, _)| kind.is_none_or(|kind| of.includes(kind))) {
        for id in schemas {
            // In draft-04, `exclusiveMinimum` and `exclusiveMaximum` are booleans that modify `minimum` and `maximum`.
            let output_keyword = match *keyword {
                "minimum" if is_true(tree.value(*id, "exclusiveMinimum")) => "exclusiveMinimum",
                "maximum" if is_true(tree.value(*id, "exclusiveMaximum")) => "exclusiveMaximum",
                keyword => keyword,
            };
            if let Some(value) = tree.value(*id, keyword)
                && get(&members, output_keyword).is_none()
                && is_valid(value)
            {
                members.push((output_keyword, value.clone()));
            }
        }
    }
    if is_long_tuple(get(&members, "maxItems"), get(&members, "minItems")) {
        members.retain(|(keyword, _)| *keyword != "maxItems");
    }
    members
}

/// Whether this value is safe to copy into the description as data. It must not be deeply nested or have a key that
/// starts with `$`, because some tools follow a `$ref` wherever it appears, even to another host.
pub(super) fn is_safe_data(data: &RawJson) -> bool {
    fn within(value: &Value, depth: usize) -> bool {
        match value {
            Value::Array(items) => depth > 0 && items.iter().all(|item| within(item, depth - 1)),
            Value::Object(members) => {
                depth > 0 && members.iter().all(|(key, value)| !key.starts_with('$') && within(value, depth - 1))
            }
            _ => true,
        }
    }
    data.read().is_ok_and(|value| within(&value, MAX_DATA_DEPTH))
}
