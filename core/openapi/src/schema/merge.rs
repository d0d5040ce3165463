//! Merges a schema with all that it takes in through `$ref` and `allOf`.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use toolway_mcp::RawJson;

use crate::document::{Defect, Document, Object, Position, position, text_of};

const MAX_DEPTH: usize = 32;

/// One schema that stands for several which all apply. Where they disagree, the later one wins.
#[derive(Default)]
pub(crate) struct Merged {
    /// The keywords that have no field of their own.
    pub(crate) keywords: Object,
    /// Each property with all the schemas that apply to it.
    pub(crate) properties: IndexMap<String, Vec<RawJson>>,
    pub(crate) required: IndexSet<String>,
    /// The branches of each `oneOf` and `anyOf`.
    pub(crate) alternatives: Vec<Vec<RawJson>>,
}

impl Merged {
    pub(crate) fn of(document: &Document, parts: &[RawJson]) -> Result<Self, Defect> {
        let mut merger = Merger { document, merged: Self::default(), seen: HashSet::new() };
        for part in parts {
            merger.add(part, 0, false)?;
        }
        Ok(merger.merged)
    }

    /// Like [`Merged::of`], and reads "this or `null`" as "this".
    pub(crate) fn without_null(document: &Document, parts: &[RawJson]) -> Result<Self, Defect> {
        let merged = Self::of(document, parts)?;
        let [branches] = &merged.alternatives[..] else { return Ok(merged) };
        let is_null = |branch: &&RawJson| branch.field::<String>("type").as_deref() == Some("null");
        let [sole] = branches.iter().filter(|branch| !is_null(branch)).collect::<Vec<_>>()[..] else {
            return Ok(merged);
        };

        let mut merger = Merger { document, merged: Self::default(), seen: HashSet::new() };
        merger.add(sole, 0, false)?;
        let alternatives = merger.merged.alternatives.clone();
        for part in parts {
            merger.add(part, 0, false)?;
        }
        Ok(Self { alternatives, ..merger.merged })
    }

    /// The names in `type`, in lower case.
    pub(crate) fn types(&self) -> Vec<String> {
        let Some(declared) = self.keywords.get("type") else { return Vec::new() };
        declared.items().iter().chain([declared]).filter_map(text_of).map(|name| name.to_lowercase()).collect()
    }

    pub(crate) fn has_type(&self, name: &str) -> bool {
        self.types().iter().any(|declared| declared == name)
    }

    /// Whether the value is a file's bytes.
    pub(crate) fn is_file(&self) -> bool {
        self.has_type("file")
            || self.keywords.text("format").is_some_and(|format| format == "binary")
            || (self.keywords.has("contentMediaType") && !self.keywords.has("contentEncoding"))
    }
}

struct Merger<'a> {
    document: &'a Document,
    merged: Merged,
    seen: HashSet<Position>,
}

impl Merger<'_> {
    /// `is_parent` says that an `allOf` has led to the schema.
    fn add(&mut self, schema: &RawJson, depth: usize, is_parent: bool) -> Result<(), Defect> {
        if depth > MAX_DEPTH {
            return Err(Defect(format!("a schema inherits through more than {MAX_DEPTH} levels")));
        }
        if !self.seen.insert(position(schema)) {
            return Ok(());
        }

        let document = self.document;
        let object = document.object(schema)?;
        if let Some(reference) = object.text("$ref") {
            self.add(&document.target(&reference)?, depth + 1, is_parent)?;
        }
        let branches = document.items(object.get("allOf"))?;
        let is_wrapper = branches.len() == 1 && !object.has("properties");
        for branch in &branches {
            self.add(branch, depth + 1, is_parent || !is_wrapper)?;
        }

        // The alternatives of a parent with a discriminator are its children, which would lead back here.
        let lists_children = is_parent && object.has("discriminator");
        for (keyword, value) in object.0 {
            match keyword.as_str() {
                "$ref" | "allOf" => {}
                "oneOf" | "anyOf" if lists_children => {}
                "oneOf" | "anyOf" => {
                    self.merged.alternatives.extend(Some(document.items(Some(&value))?).filter(|it| !it.is_empty()));
                }
                "required" => self.merged.required.extend(document.texts(Some(&value))?),
                "properties" => {
                    for (name, property) in document.object(&value)?.0 {
                        self.merged.properties.entry(name).or_default().push(property);
                    }
                }
                _ => drop(self.merged.keywords.0.insert(keyword, value)),
            }
        }
        Ok(())
    }
}
