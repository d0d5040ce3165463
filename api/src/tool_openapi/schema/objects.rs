//! Translates objects. An object gets its component name when it is first seen and its definition later, which allows
//! it to contain itself.

use std::collections::{HashMap, HashSet, VecDeque};

use toolway_gateway::mcp::RawJson;

use super::{
    super::names::FieldNames,
    ANY_OBJECT, Keywords, UntypedReason,
    alternative::Form,
    annotation,
    keywords::{self, JsonType},
    translator::Translator,
    tree::{NodeId, SchemaTree},
};
use crate::component::nested_name;

/// Limits the objects in one schema, because generators follow references recursively and can overflow their stack.
const MAX_OBJECTS: usize = 500;
const KEYWORDS: [&str; 6] =
    ["properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"];

/// The object components of one input schema.
#[derive(Default)]
pub(super) struct Objects {
    /// The component names, keyed by the sorted input schemas that each object is built from.
    names: HashMap<Vec<NodeId>, String>,
    /// The objects that have a name but no definition yet.
    undefined: VecDeque<(String, Vec<NodeId>)>,
}

/// Returns the schemas that have a keyword about an object's properties.
pub(super) fn object_schemas(tree: &SchemaTree, schemas: &[NodeId]) -> Vec<NodeId> {
    let describes = |id: &&NodeId| KEYWORDS.iter().any(|keyword| tree.member(**id, keyword).is_some());
    schemas.iter().filter(describes).copied().collect()
}

pub(super) fn required(tree: &SchemaTree, schemas: &[NodeId]) -> Vec<String> {
    let lists = schemas.iter().filter_map(|id| tree.value(*id, "required")?.read::<Vec<String>>().ok());
    let mut seen = HashSet::new();
    lists.flatten().filter(|name| seen.insert(name.clone())).collect()
}

/// Returns each property, in order, with all the schemas that describe it. A property that appears only in `required`
/// has no schemas.
fn properties<'a>(tree: &'a SchemaTree, schemas: &[NodeId], required: &'a [String]) -> Vec<(&'a str, Vec<NodeId>)> {
    let declared = schemas.iter().flat_map(|id| tree.map(*id, "properties"));
    let declared = declared.map(|id| (tree.node(*id).key.as_str(), Some(*id)));

    let mut properties: Vec<(_, Vec<_>)> = Vec::new();
    let mut indexes = HashMap::new();
    for (name, schema) in declared.chain(required.iter().map(|name| (name.as_str(), None))) {
        let index = *indexes.entry(name).or_insert(properties.len());
        if index == properties.len() {
            properties.push((name, Vec::new()));
        }
        properties[index].1.extend(schema);
    }
    properties
}

impl Translator<'_> {
    pub(super) fn object(&mut self, schemas: Vec<NodeId>, wanted_name: &str) -> Result<Form, UntypedReason> {
        if schemas.is_empty() {
            return Ok(Form::Object(ANY_OBJECT.to_owned(), schemas));
        }
        let mut key = schemas.clone();
        key.sort_unstable();
        let name = self.objects.names.entry(key).or_insert_with(|| {
            let name = self.names.reserve(wanted_name);
            self.objects.undefined.push_back((name.clone(), schemas.clone()));
            name
        });
        let form = Form::Object(name.clone(), schemas);
        if self.objects.names.len() > MAX_OBJECTS { Err("has more than 500 kinds of object") } else { Ok(form) }
    }

    /// Returns the components of all objects seen so far, and of the objects nested in them.
    pub(super) fn define_objects(&mut self) -> Result<Vec<(String, RawJson)>, UntypedReason> {
        let mut components = Vec::new();
        while let Some((name, schemas)) = self.objects.undefined.pop_front() {
            let schema = RawJson::from_iter(self.define(&schemas, &name)?);
            self.spend(schema.as_bytes().len())?;
            components.push((name, schema));
        }
        Ok(components)
    }

    fn define(&mut self, schemas: &[NodeId], name: &str) -> Result<Keywords, UntypedReason> {
        let tree = self.tree;
        let mut required = required(tree, schemas);
        let all_required = required.clone();

        let mut typed = Vec::new();
        let mut fields = FieldNames::default();
        let mut quotes = Vec::new();
        let mut clashing = HashSet::new();
        for (property, own) in properties(tree, schemas, &all_required) {
            self.spend(property.len())?;
            // Names such as `@type` and `type` become the same field of a generated class. The later one is left to
            // `additionalProperties`.
            if fields.reserve(property) {
                typed.push((property, self.all_of(&own, &nested_name(name, property))?));
            } else {
                clashing.insert(property);
                quotes.extend(own.first().map(|id| annotation::quote(tree, *id)));
            }
        }
        required.retain(|property| !clashing.contains(property.as_str()));

        let mut members = vec![("type", RawJson::of(JsonType::Object.name()))];
        if !typed.is_empty() {
            members.push(("properties", typed.into_iter().collect()));
        }
        if !required.is_empty() {
            members.push(("required", RawJson::of(&required)));
        }
        let others =
            if clashing.is_empty() { self.additional_properties(schemas, name)? } else { Some(RawJson::of(&true)) };
        members.extend(others.map(|others| ("additionalProperties", others)));
        members.extend(keywords::constraints(tree, schemas, Some(JsonType::Object)));
        members.extend(annotation::annotations(tree, schemas, &[], quotes));
        Ok(members)
    }

    /// Returns the output's `additionalProperties`. It also has to accept the properties that `patternProperties`
    /// describes.
    fn additional_properties(&mut self, schemas: &[NodeId], name: &str) -> Result<Option<RawJson>, UntypedReason> {
        let tree = self.tree;
        let name = nested_name(name, "Value");
        let stated = schemas.iter().find_map(|id| Some((*id, tree.member(*id, "additionalProperties")?)));
        let Some((id, others)) = stated else {
            let has_patterns = schemas.iter().any(|id| !tree.map(*id, "patternProperties").is_empty());
            return Ok(has_patterns.then(|| RawJson::of(&true)));
        };
        Ok(Some(match (tree.map(id, "patternProperties"), &tree.node(others).raw) {
            ([], flag) if JsonType::of(flag) == JsonType::Boolean => flag.clone(),
            ([], _) => self.all_of(&[others], &name)?,
            (patterns, _) => self.any_of(&[patterns, &[others]].concat(), &name)?,
        }))
    }
}
