//! Decides whether the official clients can compile a tool's `outputSchema`.
//!
//! Version 1 of the TypeScript SDK compiles all output schemas of a list with one instance of the Ajv validator, and
//! fails the whole list if one throws. The other SDKs fail each call of that tool. So a schema must be valid JSON
//! Schema, refer only to itself, and avoid what Ajv rejects.

use std::{
    collections::{HashMap, HashSet},
    ptr,
};

use serde_json::{Map, Value};
use url::Url;

use crate::{RawJson, schema::pointer_of};

const MAX_BYTES: usize = 1024 * 1024;
/// This limit and the next protect Ajv's stack. It recurses into subschemas, along references, and from each branch of
/// a union to the next.
const MAX_DEPTH: usize = 128;
const MAX_BRANCHES: usize = 500;
const MAX_ADDRESS_BYTES: usize = 1024;
const MAX_PATTERN_BYTES: usize = 8 * 1024;
/// The base URL for a schema that has no `$id`.
const UNNAMED: &str = "https://unnamed.invalid/unnamed/unnamed";
const TYPES: [&str; 7] = ["null", "boolean", "object", "array", "number", "string", "integer"];

/// The `$id`s that a list's schemas have used so far, since Ajv confuses schemas that share one. The value is the
/// schema if the `$id` is on its root, and `None` if it is on a subschema.
pub(super) type UsedIds = HashMap<Url, Option<RawJson>>;

/// Whether every official client can compile `schema`. If so, its `$id`s are added to `taken`.
pub(super) fn is_portable(schema: &RawJson, taken: &mut UsedIds) -> bool {
    if schema.as_bytes().len() > MAX_BYTES {
        return false;
    }

    let Ok(root) = schema.read::<Value>() else { return false };
    let Ok(unnamed) = Url::parse(UNNAMED) else { return false };
    let Some(mut document) = Document::read(&root, &unnamed) else { return false };
    if !document.is_valid(&root) {
        return false;
    }

    let own = document.targets.iter().filter(|(address, _)| address.fragment().is_none() && **address != unnamed);
    let own: UsedIds =
        own.map(|(address, part)| (address.clone(), ptr::eq(*part, &root).then(|| schema.clone()))).collect();
    let is_free = own.iter().all(|(address, holder)| taken.get(address).is_none_or(|earlier| earlier == holder));
    if is_free {
        taken.extend(own);
    }
    is_free
}

#[derive(Default)]
struct Document<'a> {
    is_before_2020: bool,
    /// The subschema that each `$id` and anchor identifies.
    targets: HashMap<Url, &'a Value>,
    /// The resolved `$ref` of each object that has one, by the object's address in memory.
    references: HashMap<*const Value, Url>,
    seen: HashSet<*const Value>,
    /// Definitions still to be checked. Ajv reaches them only through references, so their depth starts again at zero.
    deferred: Vec<&'a Value>,
}

impl<'a> Document<'a> {
    fn read(root: &'a Value, unnamed: &Url) -> Option<Self> {
        let dialect =
            root.get("$schema").map_or(Some("https://json-schema.org/draft/2020-12/schema"), Value::as_str)?;
        let is_before_2020 = match dialect.trim_end_matches('#').split_once("://json-schema.org/")? {
            ("http" | "https", "draft/2020-12/schema") => false,
            ("http" | "https", "draft/2019-09/schema" | "draft-07/schema" | "draft-06/schema") => true,
            _ => return None,
        };
        let mut document = Self { is_before_2020, targets: [(unnamed.clone(), root)].into(), ..Self::default() };
        document.index(root, unnamed)?;

        // Ajv cannot resolve an anchor that is on the root.
        document.targets.retain(|address, part| address.fragment().is_none() || !ptr::eq(*part, root));
        Some(document)
    }

    /// Records every `$id`, anchor and `$ref`. Like Ajv, it looks under every keyword that is not known to hold data.
    fn index(&mut self, part: &'a Value, base: &Url) -> Option<()> {
        let Some(keywords) = part.as_object() else {
            return part.as_array().into_iter().flatten().try_for_each(|item| self.index(item, base));
        };

        let own = match part["$id"].as_str() {
            Some(id) => Some(self.name(part, address(base, id)?)?),
            None => None,
        };
        let base = own.as_ref().filter(|own| own.fragment().is_none()).unwrap_or(base);

        for anchor in ["$anchor", "$dynamicAnchor"].iter().filter_map(|keyword| part[keyword].as_str()) {
            let is_name = anchor.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
                && anchor.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
            if !is_name {
                return None;
            }
            self.name(part, address(base, &format!("#{anchor}"))?)?;
        }

        if let Some(target) = part["$ref"].as_str().and_then(|reference| address(base, reference)) {
            self.references.insert(part, target);
        }

        keywords.iter().try_for_each(|(keyword, value)| match (keyword.as_str(), value) {
            ("const" | "enum" | "default" | "examples", _) => Some(()),
            ("$defs" | "definitions" | "properties" | "patternProperties" | "dependencies", Value::Object(named)) => {
                named.values().try_for_each(|schema| self.index(schema, base))
            }
            _ => self.index(value, base),
        })
    }

    /// Registers `part` under `address`. Fails if that is already taken, or belongs to json-schema.org.
    fn name(&mut self, part: &'a Value, address: Url) -> Option<Url> {
        let is_free =
            address.host_str() != Some("json-schema.org") && self.targets.insert(address.clone(), part).is_none();
        is_free.then_some(address)
    }

    fn target_of(&self, schema: &Value) -> Option<&'a Value> {
        let mut address = self.references.get(&ptr::from_ref(schema))?.clone();
        let Some(pointer) = pointer_of(&format!("#{}", address.fragment().unwrap_or_default())) else {
            return self.targets.get(&address).copied();
        };
        address.set_fragment(None);
        self.targets.get(&address)?.pointer(&pointer)
    }

    fn is_valid(&mut self, root: &'a Value) -> bool {
        self.deferred.push(root);
        while let Some(schema) = self.deferred.pop() {
            if !self.is_schema(schema, 0) {
                return false;
            }
        }
        true
    }

    fn is_schema(&mut self, schema: &'a Value, depth: usize) -> bool {
        let Some(keywords) = schema.as_object() else { return schema.is_boolean() };
        if !self.seen.insert(schema) {
            return true;
        }
        depth <= MAX_DEPTH
            && keywords.iter().all(|(keyword, value)| match keyword.as_str() {
                "$ref" => self.is_reference(schema, depth + 1),
                keyword => self.has_schemas(keyword, value, depth + 1) && self.has_form(keyword, value, keywords),
            })
    }

    /// Whether the `$ref` in `schema` leads to a valid schema. A cycle of nothing but references is invalid.
    fn is_reference(&mut self, schema: &'a Value, depth: usize) -> bool {
        let ends = std::iter::successors(Some(schema), |it| self.target_of(it)).nth(MAX_DEPTH).is_none();
        ends && self.target_of(schema).is_some_and(|target| self.is_schema(target, depth))
    }

    /// Whether the keyword's subschemas, if it takes any, are valid.
    fn has_schemas(&mut self, keyword: &str, value: &'a Value, depth: usize) -> bool {
        let is_tuple = keyword == "items" && value.is_array() && self.is_before_2020;
        match keyword {
            "$defs" | "definitions" => {
                let Some(named) = value.as_object() else { return false };
                self.deferred.extend(named.values());
                true
            }
            "properties" | "patternProperties" | "dependentSchemas" | "dependencies" => {
                value.as_object().is_some_and(|named| {
                    named
                        .values()
                        .all(|it| (keyword == "dependencies" && is_unique_strings(it)) || self.is_schema(it, depth))
                })
            }
            _ if is_tuple || matches!(keyword, "allOf" | "anyOf" | "oneOf" | "prefixItems") => {
                value.as_array().is_some_and(|all| {
                    (1..=MAX_BRANCHES).contains(&all.len()) && all.iter().all(|it| self.is_schema(it, depth))
                })
            }
            "items"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains"
            | "additionalProperties"
            | "unevaluatedProperties"
            | "propertyNames"
            | "not"
            | "if"
            | "then"
            | "else"
            | "contentSchema" => self.is_schema(value, depth),
            _ => true,
        }
    }

    /// Whether the keyword's value has the right type and form, apart from its subschemas.
    fn has_form(&self, keyword: &str, value: &Value, siblings: &Map<String, Value>) -> bool {
        let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
        let has_items = value.as_array().is_some_and(|items| !items.is_empty());
        match keyword {
            "type" if has_items => is_unique_strings(value) && value.as_array().into_iter().flatten().all(is_type),
            "type" => is_type(value),
            "enum" => has_items,
            "examples" => value.is_array(),
            "required" => is_unique_strings(value),
            "dependentRequired" => value.as_object().is_some_and(|named| named.values().all(is_unique_strings)),
            "pattern" => value.as_str().is_some_and(is_pattern),
            "patternProperties" => value.as_object().is_some_and(|named| named.keys().all(|name| is_pattern(name))),
            "multipleOf" => value.as_f64().is_some_and(|number| number > 0.0),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minContains" | "maxContains" | "minProperties"
            | "maxProperties" => value.as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0),
            "uniqueItems" | "readOnly" | "writeOnly" | "deprecated" => value.is_boolean(),
            "title" | "description" | "format" | "contentEncoding" | "contentMediaType" | "$comment" | "$schema"
            | "$anchor" | "$dynamicAnchor" => value.is_string(),
            "$id" => value.as_str().is_some_and(|id| self.is_before_2020 || !id.trim_end_matches('#').contains('#')),
            "$dynamicRef" | "$recursiveRef" => value.as_str().is_some_and(|reference| reference.starts_with('#')),
            // The rest are Ajv's own rules.
            "nullable" => siblings.get("type").is_some_and(|types| {
                let has_null = types == "null" || types.as_array().is_some_and(|all| all.iter().any(|it| it == "null"));
                value.as_bool().is_some_and(|is_nullable| is_nullable || !has_null)
            }),
            "id"
            | "$async"
            | "formatMinimum"
            | "formatMaximum"
            | "formatExclusiveMinimum"
            | "formatExclusiveMaximum" => false,
            _ => true,
        }
    }
}

/// Resolves `reference` against `base`. Returns `None` if it is invalid, or parses only because the URL parser repairs
/// it, which Ajv's does not.
fn address(base: &Url, reference: &str) -> Option<Url> {
    let is_escape = |rest: &str| rest.get(..2).is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let is_clean = reference.trim() == reference && !reference.contains(|it: char| it.is_control() || it == '\\');
    if !is_clean || !reference.split('%').skip(1).all(is_escape) {
        return None;
    }

    let mut address = base.join(reference).ok().filter(|address| address.as_str().len() <= MAX_ADDRESS_BYTES)?;
    // Ajv has its own rules for URNs, and throws on one that breaks them.
    if address.scheme() == "urn" && !is_plain_urn(address.path()) {
        return None;
    }

    if address.fragment() == Some("") {
        address.set_fragment(None);
    }
    Some(address)
}

fn is_plain_urn(path: &str) -> bool {
    path.split_once(':').is_some_and(|(namespace, name)| {
        let is_word = (1..=32).contains(&namespace.len()) && namespace.bytes().all(|it| it.is_ascii_alphanumeric());
        is_word && !name.is_empty() && !namespace.eq_ignore_ascii_case("uuid")
    })
}

fn is_unique_strings(value: &Value) -> bool {
    let mut seen = HashSet::new();
    value.as_array().is_some_and(|items| items.iter().all(|item| item.as_str().is_some_and(|text| seen.insert(text))))
}

/// Whether every client can compile a pattern. Ajv uses JavaScript's `u` flag, under which a needless escape such as
/// `\_` is an error.
fn is_pattern(pattern: &str) -> bool {
    pattern.len() <= MAX_PATTERN_BYTES
        && regress::backends::try_parse(pattern.chars().map(u32::from), "u".into()).is_ok()
        && !is_refused_by_node_22(pattern)
        && !is_refused_by_python(pattern)
}

/// Python's `re` has no Unicode properties, and spells named groups in another way.
fn is_refused_by_python(pattern: &str) -> bool {
    let pattern = pattern.replace(r"\\", "");
    let has_named_group = pattern.split("(?<").skip(1).any(|rest| !rest.starts_with(['=', '!']));
    has_named_group || [r"\p", r"\P", r"\u{", r"\c", "[^]"].iter().any(|syntax| pattern.contains(syntax))
}

/// Detects syntax that `regress` accepts and Node 22 does not: inline flags, and a quantifier on a word boundary.
fn is_refused_by_node_22(pattern: &str) -> bool {
    let after = |start| pattern.split(start).skip(1);
    after("(?").any(|rest| rest.starts_with(['i', 'm', 's', '-']))
        || after("\\b").chain(after("\\B")).any(|rest| rest.starts_with(['*', '+', '?', '{']))
}
