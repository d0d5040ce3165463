//! Works out which forms a value may have under several schemas at once, and writes them as one.

use std::collections::HashSet;

use serde_json::json;
use toolway_gateway::mcp::RawJson;

use super::{
    super::names::Names,
    Arguments, Excess, Members,
    alternative::{Alternative, Form},
    annotation,
    keywords::{self, Kind},
    literals::{self, Enums, Literal},
    objects::{self, Objects},
    refer_to,
    source::{Id, ROOT, Source, is_reference},
};
use crate::openapi::nested;

/// References can make a short schema stand for an endless one. A budget's unit is about a byte read or written.
const BUDGET: usize = 64 * 1024;
const BUDGET_PER_BYTE: usize = 64;
const MAX_BUDGET: usize = 16 * 1024 * 1024;
const MAX_NESTED_UNIONS: usize = 32;
/// Generated code has a loop for each, and Python allows only so many within each other.
const MAX_NESTED_ARRAYS: usize = 8;

/// Schemas that all apply to one value.
#[derive(Clone, Default)]
struct Parts {
    all: Vec<Id>,
    /// All but those that only annotate: up to draft-07, whatever is beside a `$ref`.
    binding: Vec<Id>,
    /// The schemas and keywords of the unions in which no branch has been chosen yet.
    unions: Vec<(Id, &'static str)>,
    /// Whether the value is a tool's arguments, and so an object.
    is_arguments: bool,
}

pub(super) struct Translator<'a> {
    pub(super) source: &'a Source,
    pub(super) names: &'a mut Names,
    pub(super) objects: Objects,
    pub(super) enums: Enums,
    pub(super) spent: usize,
    budget: usize,
    /// The name of the whole schema.
    root_name: &'a str,
    /// The arrays and the number of unions that are being worked out.
    open_arrays: Vec<Vec<Id>>,
    open_unions: usize,
}

impl<'a> Translator<'a> {
    pub(super) fn new(source: &'a Source, root_name: &'a str, names: &'a mut Names) -> Self {
        let budget = MAX_BUDGET.min(BUDGET + BUDGET_PER_BYTE * source.node(ROOT).raw.as_bytes().len());
        let (objects, enums, open_arrays) = Default::default();
        Self { source, names, objects, enums, spent: 0, budget, root_name, open_arrays, open_unions: 0 }
    }

    pub(super) fn spend(&mut self, units: usize) -> Result<(), Excess> {
        self.spent += units;
        if self.spent > self.budget { Err("is too complex") } else { Ok(()) }
    }

    pub(super) fn arguments(&mut self) -> Result<Arguments, Excess> {
        let parts = self.joined(Parts { is_arguments: true, ..Parts::default() }, &[ROOT])?;
        let forms = self.forms(&parts, self.root_name)?;
        let are_required = match &forms[..] {
            [] => return Err("allows no object"),
            [Alternative { form: Form::Object(_, schemas), .. }] => !objects::required(self.source, schemas).is_empty(),
            _ => true,
        };
        Ok(Arguments { schema: self.write(&parts.all, &forms, self.root_name)?, are_required })
    }

    pub(super) fn output(&mut self) -> Result<RawJson, Excess> {
        self.all_of(&[ROOT], self.root_name)
    }

    /// The schema of a value that fits all of `schemas`. Its components are named `name`, unless they have their own.
    pub(super) fn all_of(&mut self, schemas: &[Id], name: &str) -> Result<RawJson, Excess> {
        let parts = self.joined(Parts::default(), schemas)?;
        let forms = self.forms(&parts, name)?;
        self.write(&parts.all, &forms, name)
    }

    /// The schema of a value that fits any of `schemas`.
    pub(super) fn any_of(&mut self, schemas: &[Id], name: &str) -> Result<RawJson, Excess> {
        let forms = self.branch_forms(&Parts::default(), schemas, name)?;
        self.write(&[], &forms, name)
    }

    /// Adds `schemas`, and all that they include by `$ref` and `allOf`.
    fn joined(&mut self, mut parts: Parts, schemas: &[Id]) -> Result<Parts, Excess> {
        let (source, mut waiting) = (self.source, schemas.iter().rev().copied().collect::<Vec<_>>());
        while let Some(id) = waiting.pop() {
            self.spend(source.node(id).weight + parts.all.len())?;
            if parts.all.contains(&id) {
                continue;
            }
            parts.all.push(id);
            if !(source.is_old && source.member(id, "$ref").is_some()) {
                parts.binding.push(id);
                let unions = ["anyOf", "oneOf"].into_iter().filter(|keyword| !source.list(id, keyword).is_empty());
                parts.unions.extend(unions.map(|keyword| (id, keyword)));
                waiting.extend(source.list(id, "allOf").iter().rev());
            }
            let references = source.node(id).children.iter().filter(|it| is_reference(&source.node(**it).key));
            waiting.extend(references.filter_map(|reference| source.target(*reference)));
        }
        Ok(parts)
    }

    fn forms(&mut self, parts: &Parts, name: &str) -> Result<Vec<Alternative>, Excess> {
        let source = self.source;
        self.spend(parts.all.iter().map(|id| source.node(*id).weight).sum())?;
        if parts.binding.iter().any(|id| source.node(*id).raw.as_bytes() == "false") {
            return Ok(Vec::new());
        }
        let mut rest = parts.clone();
        let mut forms = match rest.unions.pop() {
            Some((id, keyword)) => self.branch_forms(&rest, source.list(id, keyword), name)?,
            None => self.own_forms(parts, name)?,
        };
        // OpenAPI 3.0's keyword, which servers that wrap an API pass on.
        if !parts.is_arguments && parts.binding.iter().any(|id| keywords::is_true(source.value(*id, "nullable"))) {
            forms.push(Form::Inline(Some(Kind::Null), Members::new()).into());
        }
        Ok(forms)
    }

    /// Each branch is merged with what holds for all of them.
    fn branch_forms(&mut self, common: &Parts, branches: &[Id], name: &str) -> Result<Vec<Alternative>, Excess> {
        if self.open_unions == MAX_NESTED_UNIONS {
            return Err("nests more than 32 unions");
        }
        self.open_unions += 1;
        let mut forms = Vec::new();
        for branch in branches {
            let parts = self.joined(common.clone(), &[*branch])?;
            let mut own = self.forms(&parts, name)?;
            let schemas = outside_components(&parts.all[common.all.len()..], &own);
            if let Some(first) = own.first_mut().filter(|first| first.description.is_none()) {
                first.description = annotation::description(self.source, &schemas, Vec::new());
            }
            forms.extend(own);
        }
        self.open_unions -= 1;
        Ok(forms)
    }

    /// The forms of a value with no union left.
    fn own_forms(&mut self, parts: &Parts, name: &str) -> Result<Vec<Alternative>, Excess> {
        let (source, schemas) = (self.source, &parts.binding);
        let types: Vec<_> = schemas.iter().filter_map(|id| Kind::named(source.value(*id, "type")?)).collect();
        let allows = |kind: &Kind| {
            types.iter().all(|kinds| kinds.contains(kind)) && (*kind == Kind::Object || !parts.is_arguments)
        };
        let has =
            |keywords: &[&str]| schemas.iter().any(|id| keywords.iter().any(|it| source.member(*id, it).is_some()));
        let mut forms = Vec::new();
        let mut kinds = if let Some((holder, values)) = listed_values(source, schemas) {
            self.spend(32 * values.len())?;
            let mut kinds = Vec::new();
            // `1.0` is an integer too.
            let fits = |it: &RawJson| allows(&Kind::of(it)) || (Kind::of(it) == Kind::Number && allows(&Kind::Integer));
            for value in values.into_iter().filter(fits) {
                match Kind::of(&value) {
                    kind if kind == Kind::Null || !literals::is_typed(&value) => kinds.push(kind),
                    Kind::Boolean => forms.push(Form::Inline(Some(Kind::Boolean), vec![("const", value)])),
                    _ => forms.push(Form::Literal(value, holder)),
                }
            }
            Kind::ALL.into_iter().filter(|kind| kinds.contains(kind)).collect()
        } else if !types.is_empty() || parts.is_arguments {
            Kind::ALL.into_iter().filter(allows).collect()
        } else if has(&["properties", "additionalProperties"]) {
            vec![Kind::Object]
        } else if has(&["items", "prefixItems"]) {
            vec![Kind::Array]
        } else {
            return Ok(vec![Form::Inline(None, keywords::constraints(source, schemas, None)).into()]);
        };
        if kinds.contains(&Kind::Number) {
            kinds.retain(|kind| *kind != Kind::Integer);
        }
        for kind in kinds {
            forms.push(match kind {
                Kind::Object => {
                    let schemas = objects::describing(source, schemas);
                    let is_whole = parts.all.first() == Some(&ROOT) && self.open_unions == 0;
                    let name = if is_whole { name.to_owned() } else { self.name_of(&schemas, name) };
                    self.object(schemas, &name)?
                }
                Kind::Array => Form::Inline(Some(kind), self.array(schemas, name)?),
                _ => Form::Inline(Some(kind), keywords::constraints(source, schemas, Some(kind))),
            });
        }
        Ok(forms.into_iter().map(Alternative::from).collect())
    }

    /// What is made from one of the `$defs` is named after it.
    fn name_of(&self, schemas: &[Id], otherwise: &str) -> String {
        match schemas {
            [id] if self.source.node(*id).is_definition => nested(self.root_name, &self.source.node(*id).key),
            _ => otherwise.to_owned(),
        }
    }

    fn array(&mut self, schemas: &[Id], name: &str) -> Result<Members, Excess> {
        let (source, name) = (self.source, nested(name, "Item"));
        let mut members = keywords::constraints(source, schemas, Some(Kind::Array));
        // Before 2020-12 a tuple is an array in `items`. What follows a tuple has meaning only beside it.
        let tuple = schemas.iter().find_map(|id| match (source.list(*id, "items"), source.list(*id, "prefixItems")) {
            ([], []) => None,
            ([], first) => (!source.is_old).then(|| (first, source.member(*id, "items"))),
            (first, _) => Some((first, source.member(*id, "additionalItems"))),
        });
        let (first, rest): (_, Vec<_>) = match tuple {
            Some((first, rest)) => (first, rest.into_iter().collect()),
            None => (&[][..], schemas.iter().filter_map(|id| source.member(*id, "items")).collect()),
        };
        // Only an object can contain itself in generated code, so an array within itself has untyped items.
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
        let is_closed = !first.is_empty() && rest.iter().any(|id| source.node(*id).raw.as_bytes() == "false");
        if is_closed {
            members.retain(|(keyword, _)| *keyword != "maxItems");
            members.push(("maxItems", RawJson::of(&first.len())));
        } else if !rest.is_empty() {
            members.push(("items", self.all_of(&rest, &name)?));
        }
        self.open_arrays.pop();
        Ok(members)
    }

    /// Writes the schema of a value that `schemas` describe, and that has one of `forms`.
    fn write(&mut self, schemas: &[Id], forms: &[Alternative], name: &str) -> Result<RawJson, Excess> {
        let mut choices = self.choices(forms, name)?;
        let (mut members, inner_description) = match choices.len() {
            0 => (vec![("not", RawJson::of(&json!({})))], None),
            1 => choices.remove(0),
            _ => {
                let described = |(mut members, description): (Members, Option<&str>)| {
                    members.extend(description.map(|text| ("description", RawJson::of(text))));
                    RawJson::from_iter(members)
                };
                (vec![("anyOf", RawJson::of(&choices.into_iter().map(described).collect::<Vec<_>>()))], None)
            }
        };
        members.extend(annotation::all(self.source, &outside_components(schemas, forms), forms, Vec::new()));
        if keywords::get(&members, "description").is_none() {
            members.extend(inner_description.map(|text| ("description", RawJson::of(text))));
        }
        let schema = RawJson::from_iter(members);
        self.spend(schema.as_bytes().len()).map(|()| schema)
    }

    /// The distinct forms with their descriptions, and with all literals of a kind as one enum.
    fn choices<'f>(&mut self, forms: &'f [Alternative], name: &str) -> Result<Vec<(Members, Option<&'f str>)>, Excess> {
        let typed = |kind: Kind| vec![("type", RawJson::of(kind.name()))];
        let (mut choices, mut literals, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for Alternative { form, description } in forms {
            let description = description.as_deref();
            let members = match form {
                Form::Inline(None, members) if forms.len() == 1 => members.clone(),
                Form::Inline(None, _) => return Ok(vec![(Members::new(), description)]),
                Form::Inline(Some(kind), members) => [typed(*kind), members.clone()].concat(),
                Form::Object(name, _) => refer_to(name),
                Form::Literal(value, _) if forms.len() == 1 => {
                    [typed(Kind::of(value)), vec![("const", value.clone())]].concat()
                }
                Form::Literal(value, holder) => {
                    let is_new = seen.insert(value.to_string());
                    literals.extend(is_new.then_some(Literal { value, description, holder: *holder }));
                    continue;
                }
            };
            if seen.insert(RawJson::from_iter(members.clone()).to_string()) {
                choices.push((members, description));
            }
        }
        self.spend(seen.iter().map(String::len).sum())?;
        let (strings, integers): (Vec<_>, _) = literals.into_iter().partition(|it| Kind::of(it.value) == Kind::String);
        for (kind, literals) in [(Kind::Integer, integers), (Kind::String, strings)] {
            if let Some(first) = literals.first() {
                let name = self.name_of(&[first.holder], name);
                choices.insert(0, (refer_to(&self.enums.add(kind, &literals, &name, self.names)), None));
            }
        }
        Ok(choices)
    }
}

/// The values of the first `const`, or else of the first `enum`, and the schema that has it.
fn listed_values(source: &Source, schemas: &[Id]) -> Option<(Id, Vec<RawJson>)> {
    let constant = schemas.iter().find_map(|id| Some((*id, vec![source.value(*id, "const")?.clone()])));
    let enumeration = |id: &Id| Some((*id, source.value(*id, "enum")?.items())).filter(|(_, all)| !all.is_empty());
    constant.or_else(|| schemas.iter().find_map(enumeration))
}

/// Those of `schemas` whose annotations are not in the component that `forms` refers to.
fn outside_components(schemas: &[Id], forms: &[Alternative]) -> Vec<Id> {
    let inside = match forms {
        [Alternative { form: Form::Object(_, inside), .. }] => &inside[..],
        _ => &[],
    };
    schemas.iter().filter(|id| !inside.contains(id)).copied().collect()
}
