//! Translates a tool's JSON Schemas into OpenAPI components.
//!
//! Client generators understand only a subset of JSON Schema, and may reject a whole description when they meet
//! anything else. Each schema is therefore translated into that subset:
//!
//! - Each object and each enum becomes a named component. Nothing else is the target of a `$ref`.
//! - A `$ref`, its sibling keywords and `allOf` are merged. `oneOf`, `anyOf` and a list of types become one flat
//!   `anyOf`.
//! - A keyword that cannot be translated is quoted in the schema's `description`. Leaving it out only widens the type:
//!   a client can send everything that the tool accepts, and the call is still validated against the original schema.
//! - One rule narrows a type: `properties` or `items` without a `type` is taken to mean an object or an array.
//! - Values are copied as text, so numbers keep all their digits.
//!
//! `tree` parses the input and resolves its references. `translator` then walks the tree, with help from the other
//! modules.

mod alternative;
mod annotation;
mod keywords;
mod literals;
mod objects;
mod translator;
mod tree;

use serde_json::{Map, Value, json};
use toolway_gateway::mcp::RawJson;

pub(super) use self::annotation::truncate;
use self::{translator::Translator, tree::SchemaTree};
use super::names::NameRegistry;
use crate::component::reference;

/// The name of the shared component for an object whose properties are unknown.
const ANY_OBJECT: &str = "JsonObject";

/// The keywords of an output schema, with their values, in order.
type Keywords = Vec<(&'static str, RawJson)>;

/// The reason why a whole schema is left untyped. It completes the sentence "The tool's schema …".
type UntypedReason = &'static str;

/// The schema components of one OpenAPI description.
pub(super) struct Components {
    names: NameRegistry,
    schemas: Vec<(String, RawJson)>,
    bytes: usize,
    work: usize,
}

/// The translated schema of a tool's arguments.
pub(super) struct Arguments {
    pub(super) schema: RawJson,
    /// Whether a call needs a body.
    pub(super) are_required: bool,
}

impl Components {
    pub(super) fn new(shared: &Map<String, Value>) -> Self {
        let mut components = Self { names: NameRegistry::default(), schemas: Vec::new(), bytes: 0, work: 0 };
        for (name, schema) in shared {
            components.add(name, RawJson::of(schema));
        }
        components
    }

    /// Adds a component under a free name based on `wanted_name`, and returns a reference to it.
    pub(super) fn add(&mut self, wanted_name: &str, schema: RawJson) -> RawJson {
        let name = self.names.reserve(wanted_name);
        let reference = RawJson::of(&reference(&name));
        self.insert(name, schema);
        reference
    }

    fn insert(&mut self, name: String, schema: RawJson) {
        self.bytes += name.len() + schema.as_bytes().len();
        self.schemas.push((name, schema));
    }

    /// Translates a tool's `inputSchema`. The names of the new components begin with `name`.
    pub(super) fn arguments(&mut self, schema: Option<&RawJson>, name: &str) -> Arguments {
        let schema = schema.cloned().unwrap_or(RawJson::empty_object());
        self.translate(&schema, name, |translator| translator.arguments()).unwrap_or_else(|reason| {
            let mut untyped = reference(ANY_OBJECT);
            untyped["description"] = untyped_because(reason);
            Arguments { schema: RawJson::of(&untyped), are_required: false }
        })
    }

    /// Translates a tool's `outputSchema`, which may describe any type of value.
    pub(super) fn output(&mut self, schema: &RawJson, name: &str) -> RawJson {
        self.translate(schema, name, |translator| translator.output())
            .unwrap_or_else(|reason| RawJson::of(&json!({"description": untyped_because(reason)})))
    }

    fn translate<T>(
        &mut self,
        schema: &RawJson,
        name: &str,
        root: fn(&mut Translator) -> Result<T, UntypedReason>,
    ) -> Result<T, UntypedReason> {
        let tree = SchemaTree::read(schema, &mut self.work)?;
        let mut translator = Translator::new(&tree, name, &mut self.names);
        let translated = root(&mut translator).and_then(|root| Ok((root, translator.define_objects()?)));
        self.work += translator.spent;
        let enums = translator.enums.into_components();

        let (root, objects) = translated?;
        objects.into_iter().chain(enums).for_each(|(name, schema)| self.insert(name, schema));
        Ok(root)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the work that all translations so far have taken, in the units of their budgets.
    pub(super) fn work(&self) -> usize {
        self.work
    }

    pub(super) fn into_schemas(self) -> RawJson {
        self.schemas.into_iter().collect()
    }
}

fn untyped_because(reason: UntypedReason) -> Value {
    format!("Not typed, because the tool's schema {reason}.").into()
}

fn refer_to(name: &str) -> Keywords {
    vec![("$ref", RawJson::of(&reference(name)["$ref"]))]
}
