//! The kinds of JSON value, and the keywords that are copied where their own value is valid.

use serde_json::Value;
use toolway_gateway::mcp::{RawJson, Schema};

use super::{
    Members,
    source::{Id, Source},
};

const MAX_NUMBER_LENGTH: usize = 400;
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_DATA_DEPTH: usize = 16;
/// A generator writes an array of one exact length as a tuple, item by item.
const MAX_TUPLE_LENGTH: f64 = 100.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Object,
    Array,
    String,
    Number,
    Integer,
    Boolean,
    Null,
}

impl Kind {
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

    /// The kinds that the value of a `type` allows, if it is valid.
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

/// A keyword, the kind of value that it constrains, and whether its own value is valid.
type Constraint = (&'static str, Kind, fn(&RawJson) -> bool);

const CONSTRAINTS: [Constraint; 15] = [
    ("format", Kind::String, is_format),
    ("format", Kind::Number, is_format),
    ("minLength", Kind::String, is_count),
    ("maxLength", Kind::String, is_count),
    ("pattern", Kind::String, is_pattern),
    ("minimum", Kind::Number, is_number),
    ("maximum", Kind::Number, is_number),
    ("exclusiveMinimum", Kind::Number, is_number),
    ("exclusiveMaximum", Kind::Number, is_number),
    ("multipleOf", Kind::Number, |value| number(value).is_some_and(|it| it > 0.0)),
    ("minItems", Kind::Array, is_count),
    ("maxItems", Kind::Array, is_count),
    ("uniqueItems", Kind::Array, |value| Kind::of(value) == Kind::Boolean),
    ("minProperties", Kind::Object, is_count),
    ("maxProperties", Kind::Object, is_count),
];

pub(super) fn number(value: &RawJson) -> Option<f64> {
    (value.as_bytes().len() <= MAX_NUMBER_LENGTH).then(|| value.as_str().parse().ok())?
}

fn is_number(value: &RawJson) -> bool {
    number(value).is_some()
}

fn is_count(value: &RawJson) -> bool {
    value.read::<u64>().is_ok()
}

/// For `binary` a generator takes a file, which JSON cannot carry.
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
pub(super) fn is_unusable(source: &Source, id: Id, keyword: &str, value: &RawJson) -> bool {
    let is_old_flag = keyword.starts_with("exclusive") && Kind::of(value) == Kind::Boolean;
    let is_long_tuple = keyword == "maxItems" && is_long_tuple(Some(value), source.value(id, "minItems"));
    is_long_tuple
        || (!is_old_flag && CONSTRAINTS.iter().any(|(name, _, is_valid)| *name == keyword && !is_valid(value)))
}

fn is_long_tuple(most: Option<&RawJson>, least: Option<&RawJson>) -> bool {
    most == least && most.and_then(number).is_some_and(|length| length > MAX_TUPLE_LENGTH)
}

pub(super) fn get<'a>(members: &'a Members, keyword: &str) -> Option<&'a RawJson> {
    members.iter().find(|(name, _)| *name == keyword).map(|(_, value)| value)
}

/// What these schemas demand of one kind of value, or of any. Where two set one keyword, the first counts.
pub(super) fn constraints(source: &Source, schemas: &[Id], kind: Option<Kind>) -> Members {
    let mut members = Members::new();
    for (keyword, _, is_valid) in CONSTRAINTS.iter().filter(|(_, of, _)| kind.is_none_or(|kind| of.includes(kind))) {
        for id in schemas {
            // In draft-04 a flag makes the bound beside it exclusive.
            let keyword_now = match *keyword {
                "minimum" if is_true(source.value(*id, "exclusiveMinimum")) => "exclusiveMinimum",
                "maximum" if is_true(source.value(*id, "exclusiveMaximum")) => "exclusiveMaximum",
                keyword => keyword,
            };
            let value = source.value(*id, keyword).filter(|it| get(&members, keyword_now).is_none() && is_valid(it));
            members.extend(value.map(|value| (keyword_now, value.clone())));
        }
    }
    if is_long_tuple(get(&members, "maxItems"), get(&members, "minItems")) {
        members.retain(|(keyword, _)| *keyword != "maxItems");
    }
    members
}

/// Whether any program can read this value as data. Some follow a `$ref` wherever it stands, even to another host.
pub(super) fn is_plain(data: &RawJson) -> bool {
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
