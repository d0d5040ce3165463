//! Rewrites a schema that cannot be compiled, or has [quirks], into one that keeps every constraint that
//! can be evaluated.
//!
//! The result is in the 2020-12 dialect, and accepts everything that the original was meant to accept. Dropping a
//! constraint inside `not`, `if` or `oneOf` could reject valid arguments, so those keywords are weakened too when one
//! of their subschemas is.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{budget, quirks};
use crate::RawJson;

/// Subschemas beyond this number are dropped.
const MAX_SUBSCHEMAS: usize = 20_000;
/// The limit on the total size of the keywords that hold data, such as `enum`.
const MAX_DATA_BYTES: usize = 4 * 1024 * 1024;
const TYPES: [&str; 7] = ["null", "boolean", "object", "array", "number", "string", "integer"];

/// Rewrites `root`, dropping the subschemas that are nested deeper than `max_depth`.
pub(super) fn salvage(root: &RawJson, max_depth: usize) -> Value {
    let mut salvager = Salvager {
        root,
        max_depth,
        children: HashMap::new(),
        targets: HashMap::new(),
        definitions: Map::new(),
        subschemas: 0,
        data_bytes: 0,
        losses: 0,
    };
    let mut schema = salvager.schema(root, 0);

    // Arguments are always an object. So the root's `type` is either redundant or a mistake that would reject every
    // call.
    if let Value::Object(keywords) = &mut schema {
        keywords.shift_remove("type");
    }
    json!({"allOf": [schema], "$defs": salvager.definitions})
}

struct Salvager<'a> {
    root: &'a RawJson,
    max_depth: usize,
    /// A cache for resolving references: the members or items of each value visited, by that value's JSON Pointer.
    children: HashMap<String, HashMap<String, RawJson>>,
    /// For each reference: the name of its target in `definitions`, and whether the target has lost a constraint.
    targets: HashMap<String, (String, bool)>,
    definitions: Map<String, Value>,
    subschemas: usize,
    data_bytes: usize,
    /// How many constraints have been dropped so far. A subschema is intact if rewriting it does not raise this count.
    losses: usize,
}

impl Salvager<'_> {
    fn schema(&mut self, schema: &RawJson, depth: usize) -> Value {
        budget::check();
        self.subschemas += 1;
        if let Ok(boolean) = schema.read::<bool>() {
            return boolean.into();
        }

        if !schema.is_object() || depth > self.max_depth || self.subschemas > MAX_SUBSCHEMAS {
            self.losses += 1;
            return true.into();
        }

        let losses_before = self.losses;
        let mut kept = Map::new();
        let keywords: HashMap<_, _> = schema.members().into_iter().collect();

        for (keyword, value) in schema.members() {
            if value.as_str() != "null" || keyword == "const" {
                self.keyword(&keyword, &value, &keywords, depth + 1, &mut kept);
            }
        }

        // `unevaluated*` applies to whatever its siblings do not cover, so dropping a sibling would make it stricter.
        if self.losses > losses_before {
            kept.retain(|keyword, _| !matches!(keyword.as_str(), "unevaluatedProperties" | "unevaluatedItems"));
        }

        if kept.shift_remove(LOST_PROPERTIES).is_some() {
            kept.shift_remove("additionalProperties");
        }

        if let Some(Value::Array(required)) = kept.get_mut("required") {
            let left_out = quirks::required_only_in_responses(&keywords);
            required.retain(|name| name.as_str().is_none_or(|name| !left_out.contains(name)));
        }

        // `if`/`else`, because `anyOf` would hide where in the value a violation is, and why.
        if quirks::means_to_allow_null(&keywords) { json!({"if": {"type": "null"}, "else": kept}) } else { kept.into() }
    }

    /// Rewrites a subschema, and returns whether it kept all of its constraints.
    fn part(&mut self, schema: &RawJson, depth: usize) -> (Value, bool) {
        let losses_before = self.losses;
        let rewritten = self.schema(schema, depth);
        (rewritten, self.losses == losses_before)
    }

    fn list(&mut self, schemas: &RawJson, depth: usize) -> Vec<Value> {
        schemas.items().iter().map(|schema| self.schema(schema, depth)).collect()
    }

    /// Adds what can be kept of one keyword to `kept`.
    fn keyword(
        &mut self,
        keyword: &str,
        value: &RawJson,
        siblings: &HashMap<String, RawJson>,
        depth: usize,
        kept: &mut Map<String, Value>,
    ) {
        let is_list = |value: &RawJson| value.as_bytes()[0] == b'[';
        let is_tuple = siblings.get("items").is_some_and(is_list);
        let losses_before = self.losses;
        match keyword {
            "$ref" => match self.reference(value, depth) {
                Some(name) => drop(kept.insert("$ref".into(), format!("#/$defs/{name}").into())),
                None => self.losses += 1,
            },
            "$dynamicRef" | "$recursiveRef" => self.losses += 1,
            "allOf" | "anyOf" | "oneOf" => {
                let branches = self.list(value, depth);
                // Once branches have lost the constraints that told them apart, a valid value may match several.
                let may_overlap = self.losses > losses_before || quirks::has_discriminator(siblings);
                let keyword = if keyword == "oneOf" && may_overlap { "anyOf" } else { keyword };
                if branches.is_empty() {
                    self.losses += 1;
                } else {
                    require(kept, json!({keyword: branches}));
                }
            }
            "not" => {
                if let (schema, true) = self.part(value, depth) {
                    kept.insert("not".into(), schema);
                }
            }
            "if" => {
                let (condition, is_intact) = self.part(value, depth);
                let [then, otherwise] =
                    ["then", "else"].map(|name| siblings.get(name).map_or(true.into(), |it| self.schema(it, depth)));
                if is_intact {
                    require(kept, json!({"if": condition, "then": then, "else": otherwise}));
                } else {
                    require(kept, json!({"anyOf": [then, otherwise]}));
                }
            }
            "contains" => {
                let (schema, is_intact) = self.part(value, depth);
                let count = |name: &str| siblings.get(name).and_then(|it| it.read::<u64>().ok());
                let mut contains = json!({"contains": schema, "minContains": count("minContains").unwrap_or(1)});
                if is_intact && let Some(most) = count("maxContains") {
                    contains["maxContains"] = most.into();
                }
                require(kept, contains);
            }
            "items" | "prefixItems" if is_list(value) => {
                let schemas = self.list(value, depth);
                if !schemas.is_empty() {
                    kept.insert("prefixItems".into(), schemas.into());
                }
            }
            "additionalItems" if is_tuple => drop(kept.insert("items".into(), self.schema(value, depth))),
            "items" | "additionalProperties" | "propertyNames" | "unevaluatedProperties" | "unevaluatedItems" => {
                kept.insert(keyword.into(), self.schema(value, depth));
            }
            "properties" | "patternProperties" => {
                let mut members = value.members();
                let mut schemas = Map::new();
                let count = members.len();
                members.retain(|(name, _)| keyword == "properties" || is_usable_pattern(name));
                if members.len() < count || !value.is_object() {
                    self.losses += 1;
                    kept.insert(LOST_PROPERTIES.into(), true.into());
                }
                schemas.extend(members.into_iter().map(|(name, schema)| (name, self.schema(&schema, depth))));
                kept.insert(keyword.into(), schemas.into());
            }
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                for (name, needed) in value.members() {
                    let needed = if is_list(&needed) { RawJson::from_iter([("required", needed)]) } else { needed };
                    require(kept, json!({"dependentSchemas": {name: self.schema(&needed, depth)}}));
                }
            }
            _ => self.assertion(keyword, value, siblings, kept),
        }
    }

    /// Keeps a keyword that has no subschema, if its value has the right form. Annotations are dropped.
    fn assertion(
        &mut self,
        keyword: &str,
        value: &RawJson,
        siblings: &HashMap<String, RawJson>,
        kept: &mut Map<String, Value>,
    ) {
        let is_count = |value: &Value| value.as_f64().is_some_and(|it| it >= 0.0 && it.fract() == 0.0);
        let is_type = |value: &Value| value.as_str().is_some_and(|name| TYPES.contains(&name));
        let is_usable: &dyn Fn(&Value) -> bool = match keyword {
            "const" => &|_| true,
            // An empty `enum` is a generator's mistake, and would reject every value.
            "enum" => &|it| it.as_array().is_some_and(|all| !all.is_empty()),
            "required" => &Value::is_array,
            "type" => &|it| is_type(it) || it.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(is_type)),
            "pattern" => &|it| it.as_str().is_some_and(is_usable_pattern),
            "uniqueItems" => &Value::is_boolean,
            "multipleOf" => &|it| it.as_f64().is_some_and(|it| it > 0.0),
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => &Value::is_number,
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => &is_count,
            _ => return,
        };

        let value = match (keyword, value.as_str()) {
            // In draft 4 these two are booleans that make the sibling `minimum` or `maximum` exclusive.
            ("exclusiveMinimum", "true") => siblings.get("minimum").unwrap_or(value),
            ("exclusiveMaximum", "true") => siblings.get("maximum").unwrap_or(value),
            _ => value,
        };
        let has_room = self.data_bytes + value.as_bytes().len() <= MAX_DATA_BYTES;
        let data = if has_room { value.read::<Value>().ok() } else { None };
        let Some(mut data) = data.filter(is_usable) else {
            self.losses += 1;
            return;
        };

        self.data_bytes += value.as_bytes().len();
        if let ("required" | "type", Value::Array(names)) = (keyword, &mut data) {
            names.retain(Value::is_string);
            names.sort_by(|a, b| a.as_str().cmp(&b.as_str()));
            names.dedup();
        }
        kept.insert(keyword.into(), data);
    }

    /// Rewrites a reference's target into `definitions`, and returns its name there. Returns `None` if the target is
    /// not in this document.
    fn reference(&mut self, reference: &RawJson, depth: usize) -> Option<String> {
        let reference = reference.text()?.into_owned();
        if let Some((name, is_damaged)) = self.targets.get(&reference) {
            self.losses += usize::from(*is_damaged);
            return Some(name.clone());
        }

        let target = self.resolve(&reference)?;
        let name = self.targets.len().to_string();
        self.targets.insert(reference.clone(), (name.clone(), false));
        let (schema, is_intact) = self.part(&target, depth);
        self.targets.insert(reference, (name.clone(), !is_intact));
        self.definitions.insert(name.clone(), schema);
        Some(name)
    }

    /// Follows a JSON Pointer, or finds a definition by its `$anchor` or `$id`.
    fn resolve(&mut self, reference: &str) -> Option<RawJson> {
        budget::check();
        let own_id = self.child("", self.root, "$id").and_then(|id| id.read::<String>().ok()).unwrap_or_default();
        let local = reference.strip_prefix(own_id.trim_end_matches('#')).unwrap_or(reference);
        let Some(pointer) = super::pointer_of(local) else {
            let definitions = ["$defs", "definitions"].map(|name| self.child("", self.root, name));
            let mut definitions = definitions.iter().flatten().flat_map(RawJson::members).map(|(_, schema)| schema);
            return definitions.find(|schema| {
                let anchor = schema.field::<String>("$anchor").map(|name| format!("#{name}"));
                [anchor, schema.field("$id")].iter().flatten().any(|name| name == local)
            });
        };

        let mut target = self.root.clone();
        let mut path = String::new();
        for step in pointer.split('/').skip(1) {
            target = self.child(&path, &target, &step.replace("~1", "/").replace("~0", "~"))?;
            path = format!("{path}/{step}");
        }
        Some(target)
    }

    fn child(&mut self, path: &str, parent: &RawJson, name: &str) -> Option<RawJson> {
        let children = self.children.entry(path.to_owned()).or_insert_with(|| {
            let items = parent.items().into_iter().enumerate().map(|(index, item)| (index.to_string(), item));
            parent.members().into_iter().chain(items).collect()
        });
        children.get(name).cloned()
    }
}

/// A temporary key that marks a subschema which has lost some of its `properties` or `patternProperties`. Its
/// `additionalProperties` would then apply to too many names, and is dropped.
const LOST_PROPERTIES: &str = "lost names";

/// Adds `schema` to the `allOf` of `kept`.
fn require(kept: &mut Map<String, Value>, schema: Value) {
    if let Value::Array(all) = kept.entry("allOf").or_insert(json!([])) {
        all.push(schema);
    }
}

fn is_usable_pattern(pattern: &str) -> bool {
    !quirks::is_misread(pattern) && super::options().build(&json!({"pattern": pattern})).is_ok()
}
