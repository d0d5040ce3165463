//! The core of the translation. It merges all input schemas that apply to one value into a list of alternatives, and
//! writes that list as one output schema.

use std::collections::HashSet;

use serde_json::json;
use toolway_gateway::mcp::RawJson;

use super::{
    super::names::NameRegistry,
    Arguments, Keywords, UntypedReason,
    alternative::{Alternative, Form},
    annotation,
    keywords::{self, JsonType},
    literals::{self, Enums, Literal},
    objects::{self, Objects},
    refer_to,
    tree::{NodeId, ROOT, SchemaTree, is_reference},
};
use crate::component::nested_name;

/// The work budget of one schema is `BASE_BUDGET`, plus `BUDGET_PER_BYTE` for each of its bytes, up to `MAX_BUDGET`. A
/// unit is about one byte read or written. The budget is needed because references can make a short schema expand
/// without end.
const BASE_BUDGET: usize = 64 * 1024;
const BUDGET_PER_BYTE: usize = 64;
const MAX_BUDGET: usize = 16 * 1024 * 1024;
const MAX_NESTED_UNIONS: usize = 32;
/// Generated code has one nested loop per nested array, and Python limits how deeply loops may nest.
const MAX_NESTED_ARRAYS: usize = 8;

/// A set of input schemas that all apply to the same value.
#[derive(Clone, Default)]
struct SchemaSet {
    all: Vec<NodeId>,
    /// The schemas that constrain the value. Up to draft-07, a schema with a `$ref` is not among them, because its
    /// other keywords are only annotations.
    constraining: Vec<NodeId>,
    /// The unions in which no branch has been chosen yet, each as its schema and its keyword (`anyOf` or `oneOf`).
    unions: Vec<(NodeId, &'static str)>,
    /// Whether the value is a tool's arguments, which must be an object.
    is_arguments: bool,
}

/// Translates one input schema.
pub(super) struct Translator<'a> {
    pub(super) tree: &'a SchemaTree,
    pub(super) names: &'a mut NameRegistry,
    pub(super) objects: Objects,
    pub(super) enums: Enums,
    pub(super) spent: usize,
    budget: usize,
    /// The component name of the root schema.
    root_name: &'a str,
    /// The item schemas of the arrays that enclose the value being translated.
    open_arrays: Vec<Vec<NodeId>>,
    /// The number of unions that enclose the value being translated.
    open_unions: usize,
}

impl<'a> Translator<'a> {
    pub(super) fn new(tree: &'a SchemaTree, root_name: &'a str, names: &'a mut NameRegistry) -> Self {
        let budget = MAX_BUDGET.min(BASE_BUDGET + BUDGET_PER_BYTE * tree.node(ROOT).raw.as_bytes().len());
        Self {
            tree,
            names,
            objects: Objects::default(),
            enums: Enums::default(),
            spent: 0,
            budget,
            root_name,
            open_arrays: Vec::new(),
            open_unions: 0,
        }
    }

    pub(super) fn spend(&mut self, units: usize) -> Result<(), UntypedReason> {
        self.spent += units;
        if self.spent > self.budget { Err("is too complex") } else { Ok(()) }
    }

    pub(super) fn arguments(&mut self) -> Result<Arguments, UntypedReason> {
        let parts = self.include(SchemaSet { is_arguments: true, ..SchemaSet::default() }, &[ROOT])?;
        let forms = self.forms(&parts, self.root_name)?;
        let are_required = match &forms[..] {
            [] => return Err("allows no object"),
            [Alternative { form: Form::Object(_, schemas), .. }] => !objects::required(self.tree, schemas).is_empty(),
            _ => true,
        };
        Ok(Arguments { schema: self.write(&parts.all, &forms, self.root_name)?, are_required })
    }

    pub(super) fn output(&mut self) -> Result<RawJson, UntypedReason> {
        self.all_of(&[ROOT], self.root_name)
    }

    /// Returns the output schema of a value that matches all of `schemas`. New components are named after `name`,
    /// unless they come from a named definition.
    pub(super) fn all_of(&mut self, schemas: &[NodeId], name: &str) -> Result<RawJson, UntypedReason> {
        let parts = self.include(SchemaSet::default(), schemas)?;
        let forms = self.forms(&parts, name)?;
        self.write(&parts.all, &forms, name)
    }

    /// Returns the output schema of a value that matches any of `schemas`.
    pub(super) fn any_of(&mut self, schemas: &[NodeId], name: &str) -> Result<RawJson, UntypedReason> {
        let forms = self.branch_forms(&SchemaSet::default(), schemas, name)?;
        self.write(&[], &forms, name)
    }

    /// Adds `schemas` to `parts`, along with every schema that they include through `$ref` and `allOf`.
    fn include(&mut self, mut parts: SchemaSet, schemas: &[NodeId]) -> Result<SchemaSet, UntypedReason> {
        let tree = self.tree;
        let mut waiting: Vec<_> = schemas.iter().rev().copied().collect();
        while let Some(id) = waiting.pop() {
            self.spend(tree.node(id).weight + parts.all.len())?;
            if parts.all.contains(&id) {
                continue;
            }
            parts.all.push(id);
            if !(tree.is_draft_07_or_older && tree.member(id, "$ref").is_some()) {
                parts.constraining.push(id);
                let unions = ["anyOf", "oneOf"].into_iter().filter(|keyword| !tree.list(id, keyword).is_empty());
                parts.unions.extend(unions.map(|keyword| (id, keyword)));
                waiting.extend(tree.list(id, "allOf").iter().rev());
            }
            let references = tree.node(id).children.iter().filter(|it| is_reference(&tree.node(**it).key));
            waiting.extend(references.filter_map(|reference| tree.target(*reference)));
        }
        Ok(parts)
    }

    /// Returns the alternatives for a value that matches all of `parts`. The list is empty if no value can match.
    fn forms(&mut self, parts: &SchemaSet, name: &str) -> Result<Vec<Alternative>, UntypedReason> {
        let tree = self.tree;
        self.spend(parts.all.iter().map(|id| tree.node(*id).weight).sum())?;
        if parts.constraining.iter().any(|id| tree.node(*id).raw.as_bytes() == "false") {
            return Ok(Vec::new());
        }

        let mut rest = parts.clone();
        let mut forms = match rest.unions.pop() {
            Some((id, keyword)) => self.branch_forms(&rest, tree.list(id, keyword), name)?,
            None => self.leaf_forms(parts, name)?,
        };

        // `nullable` is an OpenAPI 3.0 keyword. MCP servers that wrap a REST API often pass it on.
        if !parts.is_arguments && parts.constraining.iter().any(|id| keywords::is_true(tree.value(*id, "nullable"))) {
            forms.push(Form::Inline(Some(JsonType::Null), Keywords::new()).into());
        }
        Ok(forms)
    }

    /// Returns the alternatives of a union. Each branch is merged with `common`, the schemas that apply to all
    /// branches.
    fn branch_forms(
        &mut self,
        common: &SchemaSet,
        branches: &[NodeId],
        name: &str,
    ) -> Result<Vec<Alternative>, UntypedReason> {
        if self.open_unions == MAX_NESTED_UNIONS {
            return Err("nests more than 32 unions");
        }

        self.open_unions += 1;
        let mut forms = Vec::new();
        for branch in branches {
            let parts = self.include(common.clone(), &[*branch])?;
            let mut own = self.forms(&parts, name)?;
            let schemas = outside_components(&parts.all[common.all.len()..], &own);
            if let Some(first) = own.first_mut().filter(|first| first.description.is_none()) {
                first.description = annotation::description(self.tree, &schemas, Vec::new());
            }
            forms.extend(own);
        }
        self.open_unions -= 1;
        Ok(forms)
    }

    /// Returns the alternatives for `parts` once a branch has been chosen in each of its unions.
    fn leaf_forms(&mut self, parts: &SchemaSet, name: &str) -> Result<Vec<Alternative>, UntypedReason> {
        let tree = self.tree;
        let schemas = &parts.constraining;
        let types: Vec<_> = schemas.iter().filter_map(|id| JsonType::named(tree.value(*id, "type")?)).collect();
        let allows = |kind: &JsonType| {
            types.iter().all(|kinds| kinds.contains(kind)) && (*kind == JsonType::Object || !parts.is_arguments)
        };
        let has = |keywords: &[&str]| schemas.iter().any(|id| keywords.iter().any(|it| tree.member(*id, it).is_some()));

        let mut forms = Vec::new();
        let mut kinds = if let Some((listed_in, values)) = listed_values(tree, schemas) {
            self.spend(32 * values.len())?;
            let mut kinds = Vec::new();
            // `1.0` is an integer too.
            let fits = |it: &RawJson| {
                allows(&JsonType::of(it)) || (JsonType::of(it) == JsonType::Number && allows(&JsonType::Integer))
            };
            for value in values.into_iter().filter(fits) {
                match JsonType::of(&value) {
                    kind if kind == JsonType::Null || !literals::is_expressible(&value) => kinds.push(kind),
                    JsonType::Boolean => forms.push(Form::Inline(Some(JsonType::Boolean), vec![("const", value)])),
                    _ => forms.push(Form::Literal(value, listed_in)),
                }
            }
            JsonType::ALL.into_iter().filter(|kind| kinds.contains(kind)).collect()
        } else if !types.is_empty() || parts.is_arguments {
            JsonType::ALL.into_iter().filter(allows).collect()
        } else if has(&["properties", "additionalProperties"]) {
            vec![JsonType::Object]
        } else if has(&["items", "prefixItems"]) {
            vec![JsonType::Array]
        } else {
            return Ok(vec![Form::Inline(None, keywords::constraints(tree, schemas, None)).into()]);
        };
        if kinds.contains(&JsonType::Number) {
            kinds.retain(|kind| *kind != JsonType::Integer);
        }

        for kind in kinds {
            forms.push(match kind {
                JsonType::Object => {
                    let schemas = objects::object_schemas(tree, schemas);
                    let is_whole = parts.all.first() == Some(&ROOT) && self.open_unions == 0;
                    let name = if is_whole { name.to_owned() } else { self.component_name(&schemas, name) };
                    self.object(schemas, &name)?
                }
                JsonType::Array => Form::Inline(Some(kind), self.array(schemas, name)?),
                _ => Form::Inline(Some(kind), keywords::constraints(tree, schemas, Some(kind))),
            });
        }
        Ok(forms.into_iter().map(Alternative::from).collect())
    }

    /// Names a component. One that is built from a single entry of `$defs` is named after that entry.
    fn component_name(&self, schemas: &[NodeId], fallback: &str) -> String {
        match schemas {
            [id] if self.tree.node(*id).is_definition => nested_name(self.root_name, &self.tree.node(*id).key),
            _ => fallback.to_owned(),
        }
    }

    fn array(&mut self, schemas: &[NodeId], name: &str) -> Result<Keywords, UntypedReason> {
        let tree = self.tree;
        let name = nested_name(name, "Item");
        let mut members = keywords::constraints(tree, schemas, Some(JsonType::Array));

        // Before draft 2020-12, a tuple is written as an array in `items`. The schema of the items after a tuple is
        // taken from the same schema as the tuple, because it has no meaning without it.
        let tuple = schemas.iter().find_map(|id| match (tree.list(*id, "items"), tree.list(*id, "prefixItems")) {
            ([], []) => None,
            ([], _) if tree.is_draft_07_or_older => None,
            ([], first) => Some((first, tree.member(*id, "items"))),
            (first, _) => Some((first, tree.member(*id, "additionalItems"))),
        });
        let (first, rest): (_, Vec<_>) = match tuple {
            Some((first, rest)) => (first, rest.into_iter().collect()),
            None => (&[][..], schemas.iter().filter_map(|id| tree.member(*id, "items")).collect()),
        };

        // In generated code, only an object can contain itself. An array that contains itself therefore gets untyped
        // items.
        let identity = [first, &rest].concat();
        if identity.is_empty() || self.open_arrays.contains(&identity) || self.open_arrays.len() == MAX_NESTED_ARRAYS {
            members.push(("items", RawJson::empty_object()));
            return Ok(members);
        }

        self.open_arrays.push(identity);
        if !first.is_empty() {
            let first = first.iter().map(|id| self.all_of(&[*id], &name)).collect::<Result<Vec<_>, _>>()?;
            members.push(("prefixItems", RawJson::of(&first)));
        }
        let is_closed = !first.is_empty() && rest.iter().any(|id| tree.node(*id).raw.as_bytes() == "false");
        if is_closed {
            members.retain(|(keyword, _)| *keyword != "maxItems");
            members.push(("maxItems", RawJson::of(&first.len())));
        } else if !rest.is_empty() {
            members.push(("items", self.all_of(&rest, &name)?));
        }
        self.open_arrays.pop();
        Ok(members)
    }

    /// Writes the output schema for `forms`, with the annotations of `schemas`.
    fn write(&mut self, schemas: &[NodeId], forms: &[Alternative], name: &str) -> Result<RawJson, UntypedReason> {
        let mut choices = self.choices(forms, name)?;
        let (mut members, inner_description) = match choices.len() {
            0 => (vec![("not", RawJson::of(&json!({})))], None),
            1 => choices.remove(0),
            _ => {
                let described = |(mut members, description): (Keywords, Option<&str>)| {
                    members.extend(description.map(|text| ("description", RawJson::of(text))));
                    RawJson::from_iter(members)
                };
                (vec![("anyOf", RawJson::of(&choices.into_iter().map(described).collect::<Vec<_>>()))], None)
            }
        };

        members.extend(annotation::annotations(self.tree, &outside_components(schemas, forms), forms, Vec::new()));
        if keywords::get(&members, "description").is_none() {
            members.extend(inner_description.map(|text| ("description", RawJson::of(text))));
        }
        let schema = RawJson::from_iter(members);
        self.spend(schema.as_bytes().len())?;
        Ok(schema)
    }

    /// Returns the keywords and the description of each distinct alternative. All literals of one type are combined
    /// into one enum.
    fn choices<'f>(
        &mut self,
        forms: &'f [Alternative],
        name: &str,
    ) -> Result<Vec<(Keywords, Option<&'f str>)>, UntypedReason> {
        let typed = |kind: JsonType| vec![("type", RawJson::of(kind.name()))];
        let mut choices = Vec::new();
        let mut literals = Vec::new();
        let mut seen = HashSet::new();
        for Alternative { form, description } in forms {
            let description = description.as_deref();
            let members = match form {
                Form::Inline(None, members) if forms.len() == 1 => members.clone(),
                Form::Inline(None, _) => return Ok(vec![(Keywords::new(), description)]),
                Form::Inline(Some(kind), members) => [typed(*kind), members.clone()].concat(),
                Form::Object(name, _) => refer_to(name),
                Form::Literal(value, _) if forms.len() == 1 => {
                    [typed(JsonType::of(value)), vec![("const", value.clone())]].concat()
                }
                Form::Literal(value, listed_in) => {
                    if seen.insert(value.to_string()) {
                        literals.push(Literal { value, description, listed_in: *listed_in });
                    }
                    continue;
                }
            };
            if seen.insert(RawJson::from_iter(members.clone()).to_string()) {
                choices.push((members, description));
            }
        }
        self.spend(seen.iter().map(String::len).sum())?;

        let (strings, integers): (Vec<_>, _) =
            literals.into_iter().partition(|it| JsonType::of(it.value) == JsonType::String);
        for (kind, literals) in [(JsonType::Integer, integers), (JsonType::String, strings)] {
            if let Some(first) = literals.first() {
                let name = self.component_name(&[first.listed_in], name);
                choices.insert(0, (refer_to(&self.enums.add(kind, &literals, &name, self.names)), None));
            }
        }
        Ok(choices)
    }
}

/// Finds the first `const` in `schemas`, or else the first `enum`. Returns the schema that has it, and its values.
fn listed_values(tree: &SchemaTree, schemas: &[NodeId]) -> Option<(NodeId, Vec<RawJson>)> {
    let constant = schemas.iter().find_map(|id| Some((*id, vec![tree.value(*id, "const")?.clone()])));
    let enumeration = |id: &NodeId| Some((*id, tree.value(*id, "enum")?.items())).filter(|(_, all)| !all.is_empty());
    constant.or_else(|| schemas.iter().find_map(enumeration))
}

/// Returns the schemas whose annotations still have to be written, because the component that `forms` refers to does
/// not already carry them.
fn outside_components(schemas: &[NodeId], forms: &[Alternative]) -> Vec<NodeId> {
    let inside = match forms {
        [Alternative { form: Form::Object(_, inside), .. }] => &inside[..],
        _ => &[],
    };
    schemas.iter().filter(|id| !inside.contains(id)).copied().collect()
}
