//! JSON as CEL's values. Objects and arrays are taken apart only when a condition looks into them.
//!
//! A number is a `double`, as CEL's specification says for JSON. An integer that a `double` cannot hold is an `int` or
//! a `uint`. What cannot be read without doubt gets a type of its own, on which operations fail.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use cel::{
    ExecutionError,
    common::{
        traits::{self, Container, Indexer, Iterable, Sizer},
        types::{self, CelBool, CelDouble, CelInt, CelNull, CelString, CelUInt, Kind, Type},
        value::{CowVal, StaticVal, Val},
    },
};
use serde::de::IgnoredAny;
use toolway_mcp::RawJson;

use super::{operators::Number, work};
use crate::base::json::{MAX_EXACT_INTEGER, differ_only_in_case};

/// The function that [`doubt`] names in its errors.
pub(super) const DOUBT: &str = "doubt";

/// The error for a value that a server could read differently. `why` is shown to the caller.
pub(super) fn doubt(why: &str) -> ExecutionError {
    ExecutionError::function_error(DOUBT, why)
}

pub(super) fn of_json(json: RawJson) -> Box<dyn Val> {
    let text = json.as_str();
    match text.as_bytes()[0] {
        // A key with half of a surrogate pair would be passed over.
        b'{' if text.contains(r"\u") && json.read::<HashMap<String, IgnoredAny>>().is_err() => Box::new(Unclear(None)),
        b'{' | b'[' => Box::new(Nested(Arc::new(Lazy { json, parts: OnceLock::new() }))),
        b'"' => match json.text() {
            Some(text) => Box::new(CelString::from(text.into_owned())),
            None => Box::new(Unclear(None)),
        },
        b'n' => Box::new(CelNull),
        b't' | b'f' => Box::new(CelBool::from(text == "true")),
        _ => of_number(text),
    }
}

fn of_number(text: &str) -> Box<dyn Val> {
    let Some(float) = text.parse().ok().filter(|it: &f64| it.is_finite()) else { return Box::new(Unclear(None)) };
    if float.abs() >= MAX_EXACT_INTEGER {
        if let Ok(integer) = text.parse::<i64>() {
            return Box::new(CelInt::from(integer));
        }
        if let Ok(integer) = text.parse::<u64>() {
            return Box::new(CelUInt::from(integer));
        }
    }

    let is_short = text.len() <= f64::DIGITS as usize && !text.contains(['e', 'E']);
    if is_short || significant_digits(text) == significant_digits(&format!("{float:e}")) {
        Box::new(CelDouble::from(float))
    } else {
        Box::new(Unclear(Some(float)))
    }
}

fn significant_digits(number: &str) -> String {
    let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
    mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
}

/// The length of a value's JSON, if it is an object or array from JSON.
pub(super) fn json_bytes(value: &dyn Val) -> usize {
    value.downcast_ref::<Nested>().map_or(0, |nested| nested.0.json.as_bytes().len())
}

/// A value that parsers read differently: text that is not Unicode, or a number that a `double` cannot hold. It has the
/// nearest `double`, if there is one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unclear(pub(super) Option<f64>);

static UNCLEAR_TYPE: Type = Type::simple_type(Kind::Opaque, "unclear");

impl StaticVal for Unclear {}

impl Val for Unclear {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &UNCLEAR_TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(*self)
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

/// An object or an array. Clones share what has been taken apart.
#[derive(Clone, Debug)]
struct Nested(Arc<Lazy>);

#[derive(Debug)]
struct Lazy {
    json: RawJson,
    parts: OnceLock<Parts>,
}

#[derive(Debug, Default)]
struct Parts {
    /// Empty for an array.
    keys: Vec<CelString<'static>>,
    values: Vec<Box<dyn Val>>,
}

impl Nested {
    fn is_object(&self) -> bool {
        self.0.json.is_object()
    }

    /// There are no parts if the evaluation is out of work. Its value is then not used.
    fn parts(&self) -> &Parts {
        let json = &self.0.json;
        self.0.parts.get_or_init(|| {
            let cost = work::spend(json.as_bytes().len() * work::COPY);
            if cost.and_then(|()| work::spend(json.count() * work::STEP * work::COPY)).is_err() {
                return Parts::default();
            }
            if !json.is_object() {
                return Parts { keys: Vec::new(), values: json.items().into_iter().map(of_json).collect() };
            }
            let (keys, values) = json.members().into_iter().map(|(key, value)| (key.into(), of_json(value))).unzip();
            Parts { keys, values }
        })
    }

    /// A server that ignores the case of keys could read another member in place of this one, which is an error.
    fn member(&self, key: &dyn Val) -> Result<Option<&(dyn Val + 'static)>, ExecutionError> {
        let wanted = key.downcast_ref::<CelString>().ok_or_else(|| doubt("a key is not a string"))?;
        let Parts { keys, values } = self.parts();
        let mut found = None;
        for (key, value) in keys.iter().zip(values) {
            work::spend(if key.is_ascii() && wanted.is_ascii() {
                4
            } else {
                work::STEP + 16 * (key.len() + wanted.len())
            })?;
            if key == wanted {
                found = Some(value.as_ref());
            } else if differ_only_in_case(key, wanted) {
                return Err(doubt("a key is written in another case than the rule expects"));
            }
        }
        Ok(found)
    }

    fn item(&self, index: &dyn Val) -> Result<&(dyn Val + 'static), ExecutionError> {
        let index = Number::of(index).and_then(Number::integer).and_then(|index| usize::try_from(index).ok());
        let item = self.parts().values.get(index.ok_or_else(|| doubt("an index is not a position in a list"))?);
        item.map(AsRef::as_ref).ok_or(ExecutionError::IndexOutOfBounds(cel::Value::Null))
    }
}

impl StaticVal for Nested {}

impl Val for Nested {
    fn get_type(&self) -> &Type {
        if self.is_object() { &types::MAP_TYPE } else { &types::LIST_TYPE }
    }

    fn cel_type() -> &'static Type {
        &types::DYN_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        self.is_object().then_some(self)
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)> {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)> {
        Some(self)
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        Some(self)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl Container for Nested {
    fn contains(&self, key: &dyn Val) -> Result<bool, ExecutionError> {
        Ok(self.member(key)?.is_some())
    }
}

impl Indexer for Nested {
    fn get<'b, 'v>(&'b self, index: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        Ok(CowVal::Borrowed(if self.is_object() {
            self.member(index)?.ok_or_else(|| {
                ExecutionError::no_such_key(index.downcast_ref::<CelString>().map_or("", |key| key.inner()))
            })?
        } else {
            self.item(index)?
        }))
    }

    fn steal<'v>(self: Box<Self>, index: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        self.get(index).map(CowVal::into_owned)
    }
}

impl Sizer for Nested {
    fn size(&self) -> CelInt {
        (self.parts().values.len() as i64).into()
    }
}

/// A loop goes over an object's keys, or over an array's items.
impl Iterable for Nested {
    fn iter<'b, 'v>(&'b self) -> Box<dyn traits::Iterator<'b, 'v> + 'b>
    where
        Self: 'v,
    {
        Box::new(Cursor { parts: self.parts(), is_object: self.is_object(), next: 0 })
    }
}

struct Cursor<'b> {
    parts: &'b Parts,
    is_object: bool,
    next: usize,
}

impl<'b, 'v> traits::Iterator<'b, 'v> for Cursor<'b> {
    fn next(&mut self) -> Option<&'b (dyn Val + 'v)> {
        let index = self.next;
        self.next += 1;
        if self.is_object { Some(self.parts.keys.get(index)?) } else { Some(self.parts.values.get(index)?.as_ref()) }
    }
}
