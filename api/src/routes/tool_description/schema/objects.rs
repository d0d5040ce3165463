//! Objects. Each is named when it is first met and defined later, so it may contain itself.

use std::collections::{HashMap, HashSet, VecDeque};

use toolway_gateway::mcp::RawJson;

use super::{
    super::names::Fields,
    ANY_OBJECT, Excess, Members,
    alternative::Form,
    annotation,
    keywords::{self, Kind},
    source::{Id, Source},
    translator::Translator,
};
use crate::openapi::nested;

/// Generators follow a chain of references by recursion.
const MAX_OBJECTS: usize = 500;
const KEYWORDS: [&str; 6] =
    ["properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"];

/// The objects of one schema.
#[derive(Default)]
pub(super) struct Objects {
    /// By the schemas that each is made from, sorted.
    names: HashMap<Vec<Id>, String>,
    undefined: VecDeque<(String, Vec<Id>)>,
}

/// Those of `schemas` that say something of an object's members.
pub(super) fn describing(source: &Source, schemas: &[Id]) -> Vec<Id> {
    let describes = |id: &&Id| KEYWORDS.iter().any(|keyword| source.member(**id, keyword).is_some());
    schemas.iter().filter(describes).copied().collect()
}

pub(super) fn required(source: &Source, schemas: &[Id]) -> Vec<String> {
    let lists = schemas.iter().filter_map(|id| source.value(*id, "required")?.read::<Vec<String>>().ok());
    let mut seen = HashSet::new();
    lists.flatten().filter(|name| seen.insert(name.clone())).collect()
}

/// Each property in its order, with all of its schemas. One that is only `required` has none.
fn properties<'a>(source: &'a Source, schemas: &[Id], required: &'a [String]) -> Vec<(&'a str, Vec<Id>)> {
    let declared = schemas.iter().flat_map(|id| source.map(*id, "properties"));
    let declared = declared.map(|id| (source.node(*id).key.as_str(), Some(*id)));
    let (mut properties, mut places) = (Vec::<(_, Vec<_>)>::new(), HashMap::new());
    for (name, schema) in declared.chain(required.iter().map(|name| (name.as_str(), None))) {
        let place = *places.entry(name).or_insert(properties.len());
        if place == properties.len() {
            properties.push((name, Vec::new()));
        }
        properties[place].1.extend(schema);
    }
    properties
}

impl Translator<'_> {
    pub(super) fn object(&mut self, schemas: Vec<Id>, wanted_name: &str) -> Result<Form, Excess> {
        if schemas.is_empty() {
            return Ok(Form::Object(ANY_OBJECT.to_owned(), schemas));
        }
        let mut key = schemas.clone();
        key.sort_unstable();
        let name = self.objects.names.entry(key).or_insert_with(|| {
            let name = self.names.take(wanted_name);
            self.objects.undefined.push_back((name.clone(), schemas.clone()));
            name
        });
        let form = Form::Object(name.clone(), schemas);
        if self.objects.names.len() > MAX_OBJECTS { Err("has more than 500 kinds of object") } else { Ok(form) }
    }

    /// The components of all objects that have been met, and of those within them.
    pub(super) fn define_objects(&mut self) -> Result<Vec<(String, RawJson)>, Excess> {
        let mut components = Vec::new();
        while let Some((name, schemas)) = self.objects.undefined.pop_front() {
            let schema = RawJson::from_iter(self.define(&schemas, &name)?);
            self.spend(schema.as_bytes().len())?;
            components.push((name, schema));
        }
        Ok(components)
    }

    fn define(&mut self, schemas: &[Id], name: &str) -> Result<Members, Excess> {
        let source = self.source;
        let mut required = required(source, schemas);
        let (mut typed, mut fields, mut quotes) = (Vec::new(), Fields::default(), Vec::new());
        let (mut clashing, all_required) = (HashSet::new(), required.clone());
        for (property, own) in properties(source, schemas, &all_required) {
            self.spend(property.len())?;
            // A class cannot have both `@type` and `type`, so the later one is among its additional properties.
            if fields.take(property) {
                typed.push((property, self.all_of(&own, &nested(name, property))?));
            } else {
                clashing.insert(property);
                quotes.extend(own.first().map(|id| annotation::quote(source, *id)));
            }
        }
        required.retain(|property| !clashing.contains(property.as_str()));

        let mut members = vec![("type", RawJson::of(Kind::Object.name()))];
        members.extend((!typed.is_empty()).then(|| ("properties", typed.into_iter().collect())));
        members.extend((!required.is_empty()).then(|| ("required", RawJson::of(&required))));
        let others = if clashing.is_empty() { self.other_properties(schemas, name)? } else { Some(RawJson::of(&true)) };
        members.extend(others.map(|others| ("additionalProperties", others)));
        members.extend(keywords::constraints(source, schemas, Some(Kind::Object)));
        members.extend(annotation::all(source, schemas, &[], quotes));
        Ok(members)
    }

    /// The schema of the properties that are not named. It covers those that `patternProperties` describes.
    fn other_properties(&mut self, schemas: &[Id], name: &str) -> Result<Option<RawJson>, Excess> {
        let (source, name) = (self.source, nested(name, "Value"));
        let stated = schemas.iter().find_map(|id| Some((*id, source.member(*id, "additionalProperties")?)));
        let Some((id, others)) = stated else {
            let has_patterns = schemas.iter().any(|id| !source.map(*id, "patternProperties").is_empty());
            return Ok(has_patterns.then(|| RawJson::of(&true)));
        };
        Ok(Some(match (source.map(id, "patternProperties"), &source.node(others).raw) {
            ([], flag) if Kind::of(flag) == Kind::Boolean => flag.clone(),
            ([], _) => self.all_of(&[others], &name)?,
            (patterns, _) => self.any_of(&[patterns, &[others]].concat(), &name)?,
        }))
    }
}
