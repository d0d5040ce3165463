//! Translates a description's schemas into JSON Schema 2020-12, for requests.
//!
//! A schema that is referred to is translated once, as a *definition*. A small one is then copied to where it is used.
//! A large or recursive one goes into the `$defs` of each tool that needs it.

mod keywords;
mod merge;

use std::collections::{HashMap, HashSet, VecDeque};

use indexmap::IndexMap;
use toolway_mcp::RawJson;

use self::keywords::{Keywords, annotations, declared_type, is_nullable};
pub(crate) use self::merge::Merged;
use crate::{
    document::{Defect, Document, Object, Position, position},
    names::cleaned,
};

const MAX_INLINED_BYTES: usize = 4096;
/// A schema that is nested deeper than this within one definition accepts any value.
const MAX_NESTING: usize = 24;
/// A definition that is reached through more references than this is translated later, which bounds the stack.
const MAX_OPEN_DEFINITIONS: usize = 8;
const MAX_PRODUCED_BYTES: usize = 192 * 1024 * 1024;
/// The keywords that give a schema a structure of its own, beside the one that it refers to.
const STRUCTURAL: [&str; 9] =
    ["properties", "required", "oneOf", "anyOf", "items", "enum", "const", "additionalProperties", "pattern"];

/// A translated schema.
#[derive(Clone)]
pub(crate) struct Translated {
    pub(crate) json: RawJson,
    /// The definitions that it refers to.
    pub(crate) uses: Vec<usize>,
    /// Whether the value occurs only in responses.
    is_read_only: bool,
}

struct Definition {
    name: String,
    is_read_only: bool,
    /// Only the type. It stands in where a tool has no room for the whole definition.
    outline: RawJson,
    state: State,
}

enum State {
    Waiting(Box<Merged>),
    Open,
    Done(Result<Translated, Defect>),
}

pub(crate) struct Schemas<'a> {
    document: &'a Document,
    definitions: Vec<Definition>,
    by_source: HashMap<Vec<Position>, usize>,
    names: HashSet<String>,
    open_definitions: usize,
    produced_bytes: usize,
}

impl<'a> Schemas<'a> {
    pub(crate) fn new(document: &'a Document) -> Self {
        Self {
            document,
            definitions: Vec::new(),
            by_source: HashMap::new(),
            names: HashSet::new(),
            open_definitions: 0,
            produced_bytes: 0,
        }
    }

    /// Translates the schema of a value to which all of `parts` apply.
    pub(crate) fn translate(&mut self, parts: &[RawJson]) -> Result<Translated, Defect> {
        self.translate_at(parts, 0)
    }

    /// Translates a property's schema. It is `None` if the property is `readOnly`, and so not part of a request.
    pub(crate) fn property(&mut self, parts: &[RawJson], depth: usize) -> Result<Option<Translated>, Defect> {
        if parts.iter().any(|part| part.field("readOnly") == Some(true)) {
            return Ok(None);
        }
        Ok(Some(self.translate_at(parts, depth)?).filter(|property| !property.is_read_only))
    }

    /// The `$defs` for a tool whose arguments have these `uses`. The nearest definitions get the room first.
    pub(crate) fn definitions_for(&mut self, uses: Vec<usize>, mut room: usize) -> Result<Option<RawJson>, Defect> {
        let mut waiting = VecDeque::from(uses);
        let mut included = IndexMap::new();
        while let Some(index) = waiting.pop_front() {
            if included.contains_key(&index) {
                continue;
            }
            let translated = self.finish(index).expect("no definition is open between tools")?;
            match room.checked_sub(translated.json.as_bytes().len()) {
                Some(left) => {
                    room = left;
                    waiting.extend(translated.uses);
                    included.insert(index, translated.json);
                }
                None => drop(included.insert(index, self.definitions[index].outline.clone())),
            }
        }
        let named = included.iter().map(|(index, json)| (&self.definitions[*index].name, json.clone()));
        Ok((!included.is_empty()).then(|| named.collect()))
    }

    fn translate_at(&mut self, parts: &[RawJson], depth: usize) -> Result<Translated, Defect> {
        let schema = match parts {
            [schema] if depth <= MAX_NESTING => schema,
            [_, _, ..] => return self.refer_to(parts, "Merged"),
            _ => return Ok(Translated::of(RawJson::empty_object())),
        };
        let object = self.document.object(schema)?;
        if !object.has("$ref") && !object.has("allOf") {
            return self.translate_merged(&Merged::of(self.document, parts)?, depth);
        }
        let Some(reference) = self.sole_reference(&object)? else { return self.refer_to(parts, "Merged") };

        let name = reference.rsplit('/').next().unwrap_or_default();
        let mut target = self.refer_to(&[self.document.target(&reference)?], name)?;
        if is_nullable(&object) {
            target.json = or_null(target.json);
        }
        for (keyword, value) in annotations(&object) {
            target.json = target.json.with(keyword, Some(value));
        }
        target.is_read_only |= object.is_set("readOnly");
        Ok(target)
    }

    /// The reference of a schema that only annotates another. Before OpenAPI 3.1, that takes an `allOf` around it.
    fn sole_reference(&self, schema: &Object) -> Result<Option<String>, Defect> {
        if STRUCTURAL.iter().any(|keyword| schema.has(keyword)) {
            return Ok(None);
        }
        Ok(match (schema.text("$ref"), &self.document.items(schema.get("allOf"))?[..]) {
            (Some(reference), []) => Some(reference),
            (None, [branch]) => {
                Some(self.document.object(branch)?).filter(|it| it.0.len() == 1).and_then(|it| it.text("$ref"))
            }
            _ => None,
        })
    }

    /// The definition of `parts` if it can be copied, and otherwise a reference to it.
    fn refer_to(&mut self, parts: &[RawJson], name: &str) -> Result<Translated, Defect> {
        let index = self.register(parts, name)?;
        let finished =
            if self.open_definitions < MAX_OPEN_DEFINITIONS { self.finish(index).transpose()? } else { None };
        if let Some(small) = finished.filter(|it| it.uses.is_empty() && it.json.as_bytes().len() <= MAX_INLINED_BYTES) {
            self.count(&small.json)?;
            return Ok(small);
        }

        let Definition { name, is_read_only, .. } = &self.definitions[index];
        let json = [("$ref", RawJson::of(&format!("#/$defs/{name}")))].into_iter().collect();
        Ok(Translated { json, uses: vec![index], is_read_only: *is_read_only })
    }

    fn register(&mut self, parts: &[RawJson], name: &str) -> Result<usize, Defect> {
        let source: Vec<_> = parts.iter().map(position).collect();
        if let Some(index) = self.by_source.get(&source) {
            return Ok(*index);
        }

        let merged = Merged::of(self.document, parts)?;
        let index = self.definitions.len();
        let mut name = format!("{:.100}", cleaned(name));
        while name.is_empty() || !self.names.insert(name.clone()) {
            name = format!("{name}_{index}");
        }
        self.by_source.insert(source, index);
        self.definitions.push(Definition {
            name,
            is_read_only: merged.keywords.is_set("readOnly"),
            outline: declared_type(&merged).map(|declared| ("type", declared)).into_iter().collect(),
            state: State::Waiting(Box::new(merged)),
        });
        Ok(index)
    }

    /// Translates a definition, unless that has been done. It is `None` while the definition is open, which means that
    /// it is recursive.
    fn finish(&mut self, index: usize) -> Option<Result<Translated, Defect>> {
        let outcome = match std::mem::replace(&mut self.definitions[index].state, State::Open) {
            State::Open => return None,
            State::Done(outcome) => outcome,
            State::Waiting(merged) => {
                self.open_definitions += 1;
                let outcome = self.translate_merged(&merged, 0).and_then(|it| self.count(&it.json).map(|()| it));
                self.open_definitions -= 1;
                outcome
            }
        };
        self.definitions[index].state = State::Done(outcome.clone());
        Some(outcome)
    }

    fn count(&mut self, produced: &RawJson) -> Result<(), Defect> {
        self.produced_bytes += produced.as_bytes().len();
        if self.produced_bytes > MAX_PRODUCED_BYTES {
            return Err(Defect::new("the description's schemas grow too large when their references are filled in"));
        }
        Ok(())
    }

    fn translate_merged(&mut self, schema: &Merged, depth: usize) -> Result<Translated, Defect> {
        let mut keywords = keywords::translate(schema);
        let mut uses = Vec::new();
        self.add_properties(schema, depth + 1, &mut keywords, &mut uses)?;

        let mut nested = |schemas: &mut Self, part: &RawJson| {
            let translated = schemas.translate_at(std::slice::from_ref(part), depth + 1)?;
            uses.extend(translated.uses);
            Ok::<_, Defect>(translated.json)
        };
        // Beside these two, the other keyword applies only to the rest, which would be lost without them.
        for (keyword, limited_by) in [("items", "prefixItems"), ("additionalProperties", "patternProperties")] {
            match schema.keywords.get(keyword).filter(|_| !schema.keywords.has(limited_by)) {
                Some(part) if part.is_object() => drop(keywords.insert(keyword, nested(self, part)?)),
                Some(flag) if keyword != "items" && flag.read::<bool>().is_ok() => {
                    drop(keywords.insert(keyword, flag.clone()))
                }
                _ => {}
            }
        }
        let leading = self.document.items(schema.keywords.get("prefixItems"))?;
        if !leading.is_empty() {
            let items: Result<Vec<_>, _> = leading.iter().map(|item| nested(self, item)).collect();
            keywords.insert("prefixItems", RawJson::array(items?));
        }

        // A `oneOf` becomes an `anyOf`, because in real descriptions a valid value often fits several branches.
        let mut choices = Vec::new();
        for branches in &schema.alternatives {
            let mut branches = branches.iter().map(|branch| nested(self, branch)).collect::<Result<Vec<_>, _>>()?;
            branches.extend(is_nullable(&schema.keywords).then(null_schema));
            choices.push(RawJson::array(branches));
        }
        keywords.extend(choices.pop().map(|branches| ("anyOf", branches)));
        if !choices.is_empty() {
            keywords.insert("allOf", RawJson::array(choices.into_iter().map(any_of)));
        }

        uses.sort_unstable_by_key(|index| &self.definitions[*index].name);
        uses.dedup();
        Ok(Translated { json: keywords.into_iter().collect(), uses, is_read_only: schema.keywords.is_set("readOnly") })
    }

    fn add_properties(
        &mut self,
        schema: &Merged,
        depth: usize,
        keywords: &mut Keywords,
        uses: &mut Vec<usize>,
    ) -> Result<(), Defect> {
        let mut properties = IndexMap::new();
        for (name, parts) in &schema.properties {
            if let Some(property) = self.property(parts, depth)? {
                uses.extend(property.uses);
                properties.insert(name, property.json);
            }
        }

        let is_writable = |name: &&String| properties.contains_key(*name) || !schema.properties.contains_key(*name);
        let required: Vec<_> = schema.required.iter().filter(is_writable).collect();
        if !properties.is_empty() {
            keywords.insert("properties", properties.into_iter().collect());
        }
        if !required.is_empty() {
            keywords.insert("required", RawJson::of(&required));
        }
        Ok(())
    }
}

impl Translated {
    pub(crate) fn of(json: RawJson) -> Self {
        Self { json, uses: Vec::new(), is_read_only: false }
    }
}

fn null_schema() -> RawJson {
    [("type", RawJson::of("null"))].into_iter().collect()
}

fn any_of(branches: RawJson) -> RawJson {
    [("anyOf", branches)].into_iter().collect()
}

fn or_null(schema: RawJson) -> RawJson {
    any_of(RawJson::array([schema, null_schema()]))
}
