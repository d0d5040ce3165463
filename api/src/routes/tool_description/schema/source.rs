//! A schema as its server wrote it: a tree of its parts, with its references resolved.

use std::{collections::HashMap, sync::LazyLock};

use toolway_gateway::mcp::RawJson;
use url::Url;

use super::Excess;

const MAX_BYTES: usize = 1024 * 1024;
const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 100_000;
const MAX_URI_BYTES: usize = 512;
/// Keywords whose members have names that are no keywords.
const MAPS: [&str; 6] = ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"];
/// Keywords that hold no schema, whatever is in them.
const DATA: [&str; 7] = ["const", "enum", "default", "examples", "example", "required", "type"];

/// The base of a schema that has no `$id`.
static NOWHERE: LazyLock<Url> = LazyLock::new(|| Url::parse("toolway:/schema").expect("it is a URL"));

/// A node's place in its [`Source`].
pub(super) type Id = usize;

pub(super) const ROOT: Id = 0;

pub(super) struct Node {
    /// Its name or index in its parent.
    pub(super) key: String,
    pub(super) raw: RawJson,
    pub(super) children: Vec<Id>,
    /// Whether it is a member of `$defs` or `definitions`.
    pub(super) is_definition: bool,
    /// What it costs to read its keywords, without its subschemas.
    pub(super) weight: usize,
    by_key: HashMap<String, Id>,
    /// The nearest schema with an `$id`, itself included, or else the root.
    resource: Id,
}

#[derive(Default)]
pub(super) struct Source {
    nodes: Vec<Node>,
    /// Whether it is draft-07 or older.
    pub(super) is_old: bool,
    bases: HashMap<Id, Url>,
    resources: HashMap<Url, Id>,
    anchors: HashMap<(Id, String), Id>,
    /// Where each `$ref` leads, by the keyword's own node.
    targets: HashMap<Id, Id>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Schema,
    Map,
    Data,
}

impl Source {
    /// Adds its effort to `work`, also where it fails.
    pub(super) fn read(schema: &RawJson, work: &mut usize) -> Result<Self, Excess> {
        if schema.as_bytes().len() > MAX_BYTES {
            return Err("is larger than 1 MiB");
        }
        let is_old = schema.field::<String>("$schema").is_some_and(|dialect| dialect.contains("/draft-0"));
        let mut source = Self { is_old, ..Self::default() };
        source.bases.insert(ROOT, NOWHERE.clone());
        source.resources.insert(NOWHERE.clone(), ROOT);
        source.add(String::new(), schema.clone(), ROOT);
        source.descend(ROOT, Role::Schema, 0, work)?;
        let references = (0..source.nodes.len()).filter(|id| is_reference(&source.nodes[*id].key));
        let references = references.inspect(|_| *work += MAX_URI_BYTES);
        source.targets = references.filter_map(|id| Some((id, source.resolve(id)?))).collect();
        Ok(source)
    }

    fn add(&mut self, key: String, raw: RawJson, resource: Id) -> Id {
        let (children, by_key) = Default::default();
        self.nodes.push(Node { key, raw, children, is_definition: false, weight: 32, by_key, resource });
        self.nodes.len() - 1
    }

    /// A `$ref` can point anywhere, so whatever is not known to be data is taken for a schema.
    fn descend(&mut self, id: Id, role: Role, depth: usize, work: &mut usize) -> Result<(), Excess> {
        let raw = self.nodes[id].raw.clone();
        let members = match raw.as_bytes().first() {
            _ if role == Role::Data => return Ok(()),
            Some(b'{' | b'[') if depth == MAX_DEPTH => return Err("nests more than 64 deep"),
            Some(b'{') => raw.members(),
            Some(b'[') => raw.items().into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
            _ => return Ok(()),
        };
        *work += raw.as_bytes().len() / 8 + 32 * members.len();
        if self.nodes.len() + members.len() > MAX_NODES {
            return Err("has more than 100,000 parts");
        }
        for (key, value) in members {
            // Of two members with one key the last counts, as it does for the validator.
            if let Some(&earlier) = self.nodes[id].by_key.get(&key) {
                self.nodes[earlier].raw = value;
                continue;
            }
            let child = self.add(key.clone(), value, ROOT);
            self.nodes[id].by_key.insert(key, child);
            self.nodes[id].children.push(child);
        }
        if role == Role::Schema {
            self.note_names(id);
        }
        let holds_definitions = role == Role::Map && matches!(&*self.nodes[id].key, "$defs" | "definitions");
        for child in self.nodes[id].children.clone() {
            (self.nodes[child].resource, self.nodes[child].is_definition) =
                (self.nodes[id].resource, holds_definitions);
            let child_role = match self.nodes[child].key.as_str() {
                key if role == Role::Schema && DATA.contains(&key) => Role::Data,
                key if role == Role::Schema && MAPS.contains(&key) => Role::Map,
                _ => Role::Schema,
            };
            self.descend(child, child_role, depth + 1, work)?;
            let Node { key, raw, children, .. } = &self.nodes[child];
            self.nodes[id].weight +=
                key.len() + if children.is_empty() { raw.as_bytes().len() } else { children.len() };
        }
        Ok(())
    }

    /// Notes a schema's `$id` and anchors. Up to draft-07 an anchor is the fragment of an `$id`.
    fn note_names(&mut self, id: Id) {
        let uri = self.member(id, "$id").or_else(|| self.member(id, "id").filter(|_| self.is_old));
        // Up to draft-07 an `$id` beside a `$ref` has no effect.
        let uri = uri.filter(|_| !self.is_old || id == ROOT || self.member(id, "$ref").is_none());
        let mut anchors: Vec<_> = ["$anchor", "$dynamicAnchor"].iter().filter_map(|it| self.text(id, it)).collect();
        if let Some((uri, fragment)) = uri.and_then(|uri| self.absolute(self.nodes[id].resource, uri)) {
            if !self.resources.contains_key(&uri) {
                self.nodes[id].resource = id;
                self.bases.insert(id, uri.clone());
                self.resources.insert(uri, id);
            }
            anchors.push(fragment);
        }
        let resource = self.nodes[id].resource;
        self.anchors.extend(anchors.into_iter().map(|anchor| ((resource, anchor), id)));
    }

    /// The URI that a node holds, as a document and its decoded fragment.
    fn absolute(&self, resource: Id, holder: Id) -> Option<(Url, String)> {
        let text = self.nodes[holder].raw.read::<String>().ok()?;
        let mut uri = self.bases.get(&resource)?.join(&text).ok().filter(|it| it.as_str().len() <= MAX_URI_BYTES)?;
        let as_form = format!("={}", uri.fragment().unwrap_or_default().replace('+', "%2B").replace('&', "%26"));
        let fragment = form_urlencoded::parse(as_form.as_bytes()).map(|(_, value)| value).collect();
        uri.set_fragment(None);
        Some((uri, fragment))
    }

    fn resolve(&self, reference: Id) -> Option<Id> {
        let (uri, fragment) = self.absolute(self.nodes[reference].resource, reference)?;
        let resource = *self.resources.get(&uri)?;
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.anchors.get(&(resource, fragment)).copied();
        }
        let mut steps = fragment.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"));
        steps.try_fold(resource, |id, step| self.member(id, &step))
    }

    pub(super) fn node(&self, id: Id) -> &Node {
        &self.nodes[id]
    }

    pub(super) fn member(&self, id: Id, key: &str) -> Option<Id> {
        self.nodes[id].by_key.get(key).copied()
    }

    pub(super) fn value(&self, id: Id, key: &str) -> Option<&RawJson> {
        self.member(id, key).map(|member| &self.nodes[member].raw)
    }

    pub(super) fn text(&self, id: Id, key: &str) -> Option<String> {
        self.value(id, key)?.read().ok()
    }

    /// The subschemas of a keyword that holds an array of them.
    pub(super) fn list(&self, id: Id, key: &str) -> &[Id] {
        self.children(id, key, b"[")
    }

    /// The subschemas of a keyword that holds them by name.
    pub(super) fn map(&self, id: Id, key: &str) -> &[Id] {
        self.children(id, key, b"{")
    }

    fn children(&self, id: Id, key: &str, opening: &[u8]) -> &[Id] {
        let member = self.member(id, key).map(|member| &self.nodes[member]);
        member.filter(|it| it.raw.as_bytes().starts_with(opening)).map_or(&[], |it| &it.children)
    }

    /// Where a keyword leads, if it is a reference to something within this schema.
    pub(super) fn target(&self, keyword: Id) -> Option<Id> {
        self.targets.get(&keyword).copied()
    }
}

/// The dynamic kinds are followed to where they first lead.
pub(super) fn is_reference(keyword: &str) -> bool {
    matches!(keyword, "$ref" | "$dynamicRef" | "$recursiveRef")
}
