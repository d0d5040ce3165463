use std::{fmt, sync::Arc};

use bytes::Bytes;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

use crate::RawJson;

/// A tool's arguments: a JSON object that can be read in only one way. What is sent is the text as it was written.
#[derive(Clone, Debug)]
pub struct Arguments {
    raw: RawJson,
    value: Arc<Value>,
}

impl Arguments {
    /// Reads arguments. No text at all means `{}`.
    ///
    /// # Errors
    /// They are not a JSON object, nest more than 127 deep, or repeat a key: a validator and a server could then
    /// each read another value.
    pub fn parse(text: impl Into<Bytes>) -> serde_json::Result<Self> {
        let text = text.into();
        let text = match text.trim_ascii() {
            [] => RawJson::empty_object().as_bytes().clone(),
            _ => text,
        };
        let Unambiguous(value) = serde_json::from_slice(&text)?;
        if !value.is_object() {
            return Err(de::Error::custom("the arguments must be a JSON object"));
        }
        Ok(Self { raw: RawJson::trusted(text.slice_ref(text.trim_ascii())), value: Arc::new(value) })
    }

    /// The text.
    pub fn as_json(&self) -> &RawJson {
        &self.raw
    }

    pub(crate) fn value(&self) -> &Value {
        &self.value
    }
}

struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Unambiguous(item)) = sequence.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            if object.contains_key(&key) {
                return Err(de::Error::custom(format!("duplicate key `{}`", crate::error::excerpt(&key))));
            }
            object.insert(key, map.next_value::<Unambiguous>()?.0);
        }
        Ok(object.into())
    }
}
