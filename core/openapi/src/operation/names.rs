//! What a tool's definition says about the names that its arguments have in the request.

use std::collections::{BTreeMap, HashSet};

use toolway_mcp::RawJson;

use super::Parameter;
use crate::{
    document::{Defect, Document},
    schema::Merged,
    security::{Location, folded, is_same_name},
};

pub(super) const REQUEST_KEY: &str = "toolway/request";
const PLAIN_KEY: &str = "toolway/plain_names";
const SPREAD_KEY: &str = "toolway/spread";
/// How deep alternatives are searched for members.
const MAX_DEPTH: usize = 2;

/// Tells whoever fixes an argument where else the request has a value of that name.
#[derive(Default)]
#[non_exhaustive]
pub struct ArgumentNames {
    /// The arguments that have a prefix or a suffix, such as `body_id`, `X-Id` or `id[]`, each with its name without it.
    pub plain: BTreeMap<String, String>,
    /// The objects whose members are the request's own parameters, or its body's own members. Each has those that are
    /// described.
    pub spread: BTreeMap<String, Vec<String>>,
}

impl ArgumentNames {
    /// Reads them from a tool's definition. `None` if the tool is no operation.
    pub fn of(definition: &RawJson) -> Option<Self> {
        let meta = definition.get("_meta").filter(|meta| meta.get(REQUEST_KEY).is_some())?;
        Some(Self {
            plain: meta.field(PLAIN_KEY).unwrap_or_default(),
            spread: meta.field(SPREAD_KEY).unwrap_or_default(),
        })
    }

    /// Notes that `argument` is sent as `name`, in `place`.
    pub(super) fn add(&mut self, argument: &str, name: &str, place: &str) {
        let of_header = name.strip_prefix(['X', 'x']).and_then(|it| it.strip_prefix('-')).filter(|_| place == "header");
        let plain = of_header.or(name.strip_suffix("[]")).unwrap_or(name);
        if plain != argument {
            self.plain.insert(argument.to_owned(), plain.to_owned());
        }
    }

    /// Notes that the members of `argument` are sent one by one, if its schema allows an object.
    pub(super) fn add_spread(&mut self, argument: &str, document: &Document, schema: &[RawJson]) -> Result<(), Defect> {
        self.spread.extend(members(document, schema, 0)?.map(|members| (argument.to_owned(), members)));
        Ok(())
    }

    /// A member that has another parameter's name is refused. Fixing it would make every call fail.
    pub(super) fn forget_refused_members(&mut self, parameters: &[Parameter]) {
        let others = parameters.iter().filter(|it| it.location != Location::Header);
        let taken: HashSet<String> = others.map(|it| folded(&it.name).collect()).collect();
        for parameter in parameters {
            if let Some(members) = self.spread.get_mut(&parameter.argument) {
                members.retain(|member| {
                    is_same_name(member, &parameter.name) || !taken.contains(&String::from_iter(folded(member)))
                });
            }
        }
    }

    /// The members for a definition's `_meta`.
    pub(super) fn to_meta(&self) -> [(&'static str, Option<RawJson>); 2] {
        [
            (PLAIN_KEY, (!self.plain.is_empty()).then(|| RawJson::of(&self.plain))),
            (SPREAD_KEY, (!self.spread.is_empty()).then(|| RawJson::of(&self.spread))),
        ]
    }
}

/// The members that can be sent in the objects that a schema allows. `None` if it allows no object.
fn members(document: &Document, parts: &[RawJson], depth: usize) -> Result<Option<Vec<String>>, Defect> {
    let schema = Merged::without_null(document, parts)?;
    let is_object = schema.has_type("object") || !schema.properties.is_empty();
    if !is_object && !schema.types().is_empty() {
        return Ok(None);
    }

    let mut names = (is_object || schema.alternatives.is_empty() || depth == MAX_DEPTH).then(Vec::new);
    for (name, parts) in &schema.properties {
        if !Merged::of(document, parts)?.keywords.is_set("readOnly") {
            names.get_or_insert_default().push(name.clone());
        }
    }
    for branch in schema.alternatives.iter().flatten().filter(|_| depth < MAX_DEPTH) {
        if let Some(more) = members(document, std::slice::from_ref(branch), depth + 1)? {
            names.get_or_insert_default().extend(more);
        }
    }
    Ok(names.map(|mut names| {
        names.sort();
        names.dedup();
        names
    }))
}
