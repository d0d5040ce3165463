//! A server's JSON Schemas, restated as OpenAPI components.
//!
//! Generators understand a part of JSON Schema, and one that meets the rest may give up on the whole description. So a
//! schema is restated within that part:
//!
//! - Each object and each enum is a component with a name of its own, and nothing else is referred to.
//! - `$ref`, its neighbours and `allOf` are merged. `oneOf`, `anyOf` and a list of types become one flat `anyOf`.
//! - What cannot be restated is quoted in the description. That only ever widens a type: a client can send all that the
//!   tool takes, and the call is still checked against the server's own schema.
//! - One thing narrows a type: `properties` or `items` without a `type` is taken to mean an object or an array.
//! - Values are copied as text, so numbers keep their digits.

mod alternative;
mod annotation;
mod keywords;
mod literals;
mod objects;
mod source;
mod translator;

use serde_json::{Map, Value, json};
use toolway_gateway::mcp::RawJson;

pub(super) use self::annotation::excerpt;
use self::{source::Source, translator::Translator};
use super::names::Names;
use crate::openapi::reference;

/// The shared component for an object of which nothing is known.
const ANY_OBJECT: &str = "JsonObject";

/// The members of a schema that is being written.
type Members = Vec<(&'static str, RawJson)>;

/// Why a whole schema is left untyped.
type Excess = &'static str;

/// The schemas of one description.
pub(super) struct Components {
    names: Names,
    schemas: Vec<(String, RawJson)>,
    bytes: usize,
    work: usize,
}

pub(super) struct Arguments {
    pub(super) schema: RawJson,
    /// Whether a call needs a body.
    pub(super) are_required: bool,
}

impl Components {
    pub(super) fn new(shared: &Map<String, Value>) -> Self {
        let mut components = Self { names: Names::default(), schemas: Vec::new(), bytes: 0, work: 0 };
        for (name, schema) in shared {
            components.add(name, RawJson::of(schema));
        }
        components
    }

    /// Gives a reference to the new component.
    pub(super) fn add(&mut self, wanted_name: &str, schema: RawJson) -> RawJson {
        let name = self.names.take(wanted_name);
        let reference = RawJson::of(&reference(&name));
        self.keep(name, schema);
        reference
    }

    fn keep(&mut self, name: String, schema: RawJson) {
        self.bytes += name.len() + schema.as_bytes().len();
        self.schemas.push((name, schema));
    }

    /// Restates a tool's `inputSchema`, with components whose names begin with `name`.
    pub(super) fn arguments(&mut self, schema: Option<&RawJson>, name: &str) -> Arguments {
        let schema = schema.cloned().unwrap_or(RawJson::empty_object());
        self.translate(&schema, name, |translator| translator.arguments()).unwrap_or_else(|excess| {
            let mut untyped = reference(ANY_OBJECT);
            untyped["description"] = untyped_because(excess);
            Arguments { schema: RawJson::of(&untyped), are_required: false }
        })
    }

    /// Restates a tool's `outputSchema`, which need not be that of an object.
    pub(super) fn output(&mut self, schema: &RawJson, name: &str) -> RawJson {
        self.translate(schema, name, |translator| translator.output())
            .unwrap_or_else(|excess| RawJson::of(&json!({"description": untyped_because(excess)})))
    }

    fn translate<T>(
        &mut self,
        schema: &RawJson,
        name: &str,
        root: fn(&mut Translator) -> Result<T, Excess>,
    ) -> Result<T, Excess> {
        let source = Source::read(schema, &mut self.work)?;
        let mut translator = Translator::new(&source, name, &mut self.names);
        let translated = root(&mut translator).and_then(|root| Ok((root, translator.define_objects()?)));
        self.work += translator.spent;
        let enums = translator.enums.into_components();
        let (root, objects) = translated?;
        objects.into_iter().chain(enums).for_each(|(name, schema)| self.keep(name, schema));
        Ok(root)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// What all schemas so far have spent of their budgets.
    pub(super) fn work(&self) -> usize {
        self.work
    }

    pub(super) fn into_schemas(self) -> RawJson {
        self.schemas.into_iter().collect()
    }
}

fn untyped_because(excess: Excess) -> Value {
    format!("Not typed, because the tool's schema {excess}.").into()
}

fn refer_to(name: &str) -> Members {
    vec![("$ref", RawJson::of(&reference(name)["$ref"]))]
}
