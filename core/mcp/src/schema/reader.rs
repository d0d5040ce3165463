//! Converts arguments to a `Value` for the validator when a plain parse would not do: they have very many values, a
//! number that a 64-bit float cannot hold, or a lone surrogate.
//!
//! The reader walks the schema and the arguments together. A value to which no subschema applies is replaced by `null`
//! without being parsed. A value that cannot be represented exactly is replaced by an approximation if that cannot
//! change the result of validation, and is rejected otherwise.

use std::collections::HashSet;

use serde_json::{Map, Number, Value};

use super::{Violation, budget};
use crate::{
    RawJson,
    raw::scan::{self, Trust},
};

const MAX_VALUES: usize = 500_000;
/// Keywords whose subschemas apply to the same value as the schema that has them.
const SAME_VALUE_KEYWORDS: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else"];
const ITEM_KEYWORDS: [&str; 5] = ["items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"];
const STRING_KEYWORDS: [&str; 5] = ["minLength", "maxLength", "pattern", "contentEncoding", "contentMediaType"];
const NAME_KEYWORDS: [&str; 6] = [
    "patternProperties",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
];
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

pub(super) fn read(schema: &Value, arguments: &RawJson) -> Result<Value, Violation> {
    let mut reader = Reader { root: schema, has_embedded_documents: has_embedded_documents(schema), values: 0 };
    let rules = reader.rules(vec![schema], &Rules::default());
    reader.value(arguments, &rules)
}

/// Whether a subschema has an `$id` of its own. References inside it are relative to it, and not to the root.
fn has_embedded_documents(schema: &Value) -> bool {
    let has_address =
        |it: &Value| ["$id", "id"].iter().any(|key| it[key].as_str().is_some_and(|id| !id.starts_with('#')));
    let is_or_has_one = |child: &Value| has_address(child) || has_embedded_documents(child);
    match schema {
        Value::Array(items) => items.iter().any(is_or_has_one),
        Value::Object(members) => members.values().any(is_or_has_one),
        _ => false,
    }
}

/// The subschemas that may apply to one value, and how exactly that value must be read.
#[derive(Default)]
struct Rules<'a> {
    schemas: Vec<&'a Value>,
    /// The value is part of one that `uniqueItems` compares, so it has to be read.
    is_compared: bool,
    /// The value must be read exactly. It is part of one that `const` or `enum` compares, or is governed by a reference
    /// that the reader cannot follow.
    needs_exactness: bool,
}

impl Rules<'_> {
    fn all(&self, keywords: &[&str]) -> impl Iterator<Item = &Value> {
        self.schemas.iter().flat_map(move |schema| keywords.iter().filter_map(move |keyword| schema.get(keyword)))
    }

    fn has(&self, keywords: &[&str]) -> bool {
        self.all(keywords).next().is_some()
    }

    fn constants(&self) -> impl Iterator<Item = &Value> {
        self.all(&["enum"]).flat_map(one_or_many).chain(self.all(&["const"]))
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn values_of(map: &Value) -> impl Iterator<Item = &Value> {
    map.as_object().into_iter().flat_map(Map::values)
}

struct Reader<'a> {
    root: &'a Value,
    has_embedded_documents: bool,
    values: usize,
}

impl<'a> Reader<'a> {
    /// Collects the rules for a member or item of the value that `parent` governs. They are the subschemas in
    /// `pending`, and all that those apply to the same value through `$ref`, `allOf` and the like.
    fn rules(&self, mut pending: Vec<&'a Value>, parent: &Rules) -> Rules<'a> {
        let mut rules = Rules {
            schemas: Vec::new(),
            is_compared: parent.is_compared || parent.has(&["uniqueItems"]),
            needs_exactness: parent.needs_exactness || parent.has(&["const", "enum"]),
        };

        let mut seen = HashSet::new();
        while let Some(schema) = pending.pop() {
            if !schema.is_object() || !seen.insert(std::ptr::from_ref(schema)) {
                continue;
            }

            rules.schemas.push(schema);
            pending.extend(SAME_VALUE_KEYWORDS.iter().filter_map(|keyword| schema.get(keyword)).flat_map(one_or_many));
            pending.extend(values_of(&schema["dependentSchemas"]).chain(values_of(&schema["dependencies"])));
            if let Some(reference) = schema["$ref"].as_str() {
                let pointer = if self.has_embedded_documents { None } else { super::pointer_of(reference) };
                let target = pointer.and_then(|pointer| self.root.pointer(&pointer));
                rules.needs_exactness |= target.is_none();
                pending.extend(target);
            }
        }

        rules.needs_exactness |= rules.has(&["$dynamicRef", "$recursiveRef"]);
        rules
    }

    fn value(&mut self, json: &RawJson, rules: &Rules<'a>) -> Result<Value, Violation> {
        budget::check();
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(Violation::at_root("the arguments have more than 500,000 values to check"));
        }
        if rules.schemas.is_empty() && !rules.is_compared && !rules.needs_exactness {
            return Ok(Value::Null);
        }

        match json.as_bytes()[0] {
            b'{' => self.object(json, rules),
            b'[' => self.array(json, rules),
            b'"' => match json.text() {
                Some(text) => Ok(text.into()),
                None if rules.needs_exactness || rules.has(&STRING_KEYWORDS) || rules.has(&["const", "enum"]) => {
                    Err(Violation::at_root("the text has half of a surrogate pair, so it cannot be checked"))
                }
                // No keyword looks at the text, so the escaped form can stand in for it.
                None => Ok(json.as_str().into()),
            },
            b'-' | b'0'..=b'9' => number(json.as_str(), rules),
            _ => Ok(json.read().unwrap_or_default()),
        }
    }

    fn array(&mut self, json: &RawJson, rules: &Rules<'a>) -> Result<Value, Violation> {
        let keywords = rules.schemas.iter().flat_map(|&schema| ITEM_KEYWORDS.iter().filter_map(|it| schema.get(it)));
        let rules = self.rules(keywords.flat_map(one_or_many).collect(), rules);
        let mut items = Vec::new();
        let mut outcome = Ok(());
        scan::items(json.as_bytes(), Trust::Valid, |item| {
            if outcome.is_ok() {
                let read = self.value(&RawJson::from_part(json.as_bytes(), item), &rules);
                outcome = read.map_err(|it| it.under(&items.len().to_string())).map(|item| items.push(item));
            }
        });
        outcome.map(|()| items.into())
    }

    fn object(&mut self, json: &RawJson, rules: &Rules<'a>) -> Result<Value, Violation> {
        let mut members = Map::new();
        let mut outcome = Ok(());
        scan::members(json.as_bytes(), Trust::Valid, |name, value| {
            if outcome.is_ok() {
                let read = self.member(name, &RawJson::from_part(json.as_bytes(), value), rules);
                outcome = read.map(|member| members.extend(member));
            }
        });
        outcome.map(|()| members.into())
    }

    /// Reads one member. Returns `None` if its name has a lone surrogate and no keyword depends on the name.
    fn member(&mut self, name: &[u8], json: &RawJson, rules: &Rules<'a>) -> Result<Option<(String, Value)>, Violation> {
        let Some(name) = scan::text(name) else {
            let matters = rules.needs_exactness
                || rules.is_compared
                || rules.has(&["const", "enum"])
                || rules.all(&NAME_KEYWORDS).any(|value| *value != true);
            let detail = "a name has half of a surrogate pair, so it cannot be checked";
            return if matters { Err(Violation::at_root(detail)) } else { Ok(None) };
        };

        let mut applying = Vec::new();
        for &schema in &rules.schemas {
            match schema["properties"].get(&*name) {
                Some(own) => applying.push(own),
                None => {
                    applying.extend(schema.get("additionalProperties"));
                    applying.extend(schema.get("unevaluatedProperties"));
                }
            }
            applying.extend(values_of(&schema["patternProperties"]));
        }

        let rules = self.rules(applying, rules);
        let value = self.value(json, &rules).map_err(|violation| violation.under(&name))?;
        Ok(Some((name.into_owned(), value)))
    }
}

/// Reads a number, rounding it only if that cannot change the result of validation.
fn number(text: &str, rules: &Rules) -> Result<Value, Violation> {
    if let Ok(integer) = text.parse::<i64>().map(Value::from).or_else(|_| text.parse::<u64>().map(Value::from)) {
        return Ok(integer);
    }

    let rounded: f64 = text.parse().unwrap_or(f64::INFINITY);
    let Some(stand_in) = Number::from_f64(rounded.clamp(f64::MIN, f64::MAX)) else { return Ok(Value::Null) };
    let exact = Decimal::of(text);

    // Programs print a float in its shortest form or with 17 digits. Either means exactly that float.
    let is_float = || [format!("{rounded:e}"), format!("{rounded:.16e}")].iter().any(|it| Decimal::of(it) == exact);
    if rounded.is_finite() && is_float() {
        return Ok(stand_in.into());
    }

    // Rounding can move a number onto a bound but never past it, so only equality with a bound is in doubt.
    let meets_limit = rules.all(&BOUNDS).chain(rules.constants()).any(|it| it.as_f64() == Some(rounded));
    let needs_integer = rules.all(&["type"]).flat_map(one_or_many).any(|name| name == "integer");
    let becomes_integer = exact.exponent < 0 && stand_in.as_f64().is_some_and(|it| it.fract() == 0.0);
    if rules.needs_exactness
        || rules.has(&["multipleOf"])
        || meets_limit
        || (needs_integer && becomes_integer)
        || (rounded.is_infinite() && rules.has(&BOUNDS))
    {
        return Err(Violation::at_root("the number is too large or too precise to be checked"));
    }
    Ok(stand_in.into())
}

/// The magnitude of a number: `digits` times ten to the power of `exponent`, with no zero at either end of `digits`.
#[derive(Default, PartialEq, Eq)]
struct Decimal {
    digits: String,
    exponent: i64,
}

impl Decimal {
    fn of(number: &str) -> Self {
        let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
        let (whole, fraction) = mantissa.trim_start_matches('-').split_once('.').unwrap_or((mantissa, ""));
        let all = format!("{}{fraction}", whole.trim_start_matches('-'));
        let digits = all.trim_end_matches('0');
        if digits.is_empty() {
            return Self::default();
        }

        let overflow = if exponent.starts_with('-') { i64::MIN } else { i64::MAX };
        let shift = (all.len() - digits.len()) as i64 - fraction.len() as i64;
        let exponent = exponent.parse().unwrap_or(overflow).saturating_add(shift);
        Self { digits: digits.trim_start_matches('0').to_owned(), exponent }
    }
}
