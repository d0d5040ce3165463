//! Parses an input schema into a tree of nodes, and resolves the references between them.

use std::{collections::HashMap, sync::LazyLock};

use toolway_gateway::mcp::RawJson;
use url::Url;

use super::UntypedReason;

const MAX_BYTES: usize = 1024 * 1024;
const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 100_000;
const MAX_URI_BYTES: usize = 512;
/// Keywords whose value is a map, in which the keys are arbitrary names rather than keywords.
const MAP_KEYWORDS: [&str; 6] =
    ["properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"];
/// Keywords whose value is data. It is never treated as a schema, even if it looks like one.
const DATA_KEYWORDS: [&str; 7] = ["const", "enum", "default", "examples", "example", "required", "type"];

/// The base URI of a schema that has no `$id`.
static DEFAULT_BASE: LazyLock<Url> = LazyLock::new(|| Url::parse("toolway:/schema").expect("it is a URL"));

/// The index of a node in its [`SchemaTree`].
pub(super) type NodeId = usize;

pub(super) const ROOT: NodeId = 0;

pub(super) struct Node {
    /// The node's key or array index in its parent.
    pub(super) key: String,
    pub(super) raw: RawJson,
    pub(super) children: Vec<NodeId>,
    /// Whether the node is a member of `$defs` or `definitions`.
    pub(super) is_definition: bool,
    /// The work that reading this node's keywords is charged, not counting its subschemas.
    pub(super) weight: usize,
    by_key: HashMap<String, NodeId>,
    /// The closest enclosing schema that has an `$id`, which may be this node. The root, if there is none.
    resource: NodeId,
}

#[derive(Default)]
pub(super) struct SchemaTree {
    nodes: Vec<Node>,
    /// Whether `$schema` names draft-07 or an older dialect, in which several keywords work differently.
    pub(super) is_draft_07_or_older: bool,
    bases: HashMap<NodeId, Url>,
    resources: HashMap<Url, NodeId>,
    anchors: HashMap<(NodeId, String), NodeId>,
    /// Maps the node of each `$ref` keyword to the node that it refers to.
    targets: HashMap<NodeId, NodeId>,
}

/// How the members of a node are to be read.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Schema,
    Map,
    Data,
}

impl SchemaTree {
    /// Parses `schema`. The cost of parsing is added to `work`, even if parsing fails.
    pub(super) fn read(schema: &RawJson, work: &mut usize) -> Result<Self, UntypedReason> {
        if schema.as_bytes().len() > MAX_BYTES {
            return Err("is larger than 1 MiB");
        }

        let is_draft_07_or_older =
            schema.field::<String>("$schema").is_some_and(|dialect| dialect.contains("/draft-0"));
        let mut tree = Self { is_draft_07_or_older, ..Self::default() };
        tree.bases.insert(ROOT, DEFAULT_BASE.clone());
        tree.resources.insert(DEFAULT_BASE.clone(), ROOT);
        tree.add(String::new(), schema.clone(), ROOT);
        tree.descend(ROOT, Role::Schema, 0, work)?;

        for id in 0..tree.nodes.len() {
            if is_reference(&tree.nodes[id].key) {
                *work += MAX_URI_BYTES;
                if let Some(target) = tree.resolve(id) {
                    tree.targets.insert(id, target);
                }
            }
        }
        Ok(tree)
    }

    fn add(&mut self, key: String, raw: RawJson, resource: NodeId) -> NodeId {
        self.nodes.push(Node {
            key,
            raw,
            children: Vec::new(),
            is_definition: false,
            weight: 32,
            by_key: HashMap::new(),
            resource,
        });
        self.nodes.len() - 1
    }

    /// Adds the descendants of a node to the tree. A `$ref` can point anywhere, so everything that is not known to be
    /// data is treated as a schema.
    fn descend(&mut self, id: NodeId, role: Role, depth: usize, work: &mut usize) -> Result<(), UntypedReason> {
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
            // If a key appears twice, the last value wins, as it does in the validator.
            if let Some(&earlier) = self.nodes[id].by_key.get(&key) {
                self.nodes[earlier].raw = value;
                continue;
            }
            let child = self.add(key.clone(), value, ROOT);
            self.nodes[id].by_key.insert(key, child);
            self.nodes[id].children.push(child);
        }
        if role == Role::Schema {
            self.register_ids(id);
        }

        let holds_definitions = role == Role::Map && matches!(&*self.nodes[id].key, "$defs" | "definitions");
        for child in self.nodes[id].children.clone() {
            self.nodes[child].resource = self.nodes[id].resource;
            self.nodes[child].is_definition = holds_definitions;
            let child_role = match self.nodes[child].key.as_str() {
                key if role == Role::Schema && DATA_KEYWORDS.contains(&key) => Role::Data,
                key if role == Role::Schema && MAP_KEYWORDS.contains(&key) => Role::Map,
                _ => Role::Schema,
            };
            self.descend(child, child_role, depth + 1, work)?;

            let Node { key, raw, children, .. } = &self.nodes[child];
            self.nodes[id].weight +=
                key.len() + if children.is_empty() { raw.as_bytes().len() } else { children.len() };
        }
        Ok(())
    }

    /// Registers a schema's `$id` and anchors as targets for references. Up to draft-07, an anchor is written as the
    /// fragment of an `$id`.
    fn register_ids(&mut self, id: NodeId) {
        let mut uri = self.member(id, "$id");
        if self.is_draft_07_or_older {
            // Draft-04 spells the keyword `id`. Up to draft-07, it has no effect beside a `$ref`.
            let is_ignored = id != ROOT && self.member(id, "$ref").is_some();
            uri = if is_ignored { None } else { uri.or_else(|| self.member(id, "id")) };
        }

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

    /// Resolves the URI in `uri_node` against the base URI of `resource`. Returns the document's URI and the decoded
    /// fragment.
    fn absolute(&self, resource: NodeId, uri_node: NodeId) -> Option<(Url, String)> {
        let text = self.nodes[uri_node].raw.read::<String>().ok()?;
        let mut uri = self.bases.get(&resource)?.join(&text).ok().filter(|it| it.as_str().len() <= MAX_URI_BYTES)?;
        let as_form = format!("={}", uri.fragment().unwrap_or_default().replace('+', "%2B").replace('&', "%26"));
        let fragment = form_urlencoded::parse(as_form.as_bytes()).map(|(_, value)| value).collect();
        uri.set_fragment(None);
        Some((uri, fragment))
    }

    fn resolve(&self, reference: NodeId) -> Option<NodeId> {
        let (uri, fragment) = self.absolute(self.nodes[reference].resource, reference)?;
        let resource = *self.resources.get(&uri)?;
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.anchors.get(&(resource, fragment)).copied();
        }
        let mut steps = fragment.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"));
        steps.try_fold(resource, |id, step| self.member(id, &step))
    }

    pub(super) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    pub(super) fn member(&self, id: NodeId, key: &str) -> Option<NodeId> {
        self.nodes[id].by_key.get(key).copied()
    }

    pub(super) fn value(&self, id: NodeId, key: &str) -> Option<&RawJson> {
        self.member(id, key).map(|member| &self.nodes[member].raw)
    }

    pub(super) fn text(&self, id: NodeId, key: &str) -> Option<String> {
        self.value(id, key)?.read().ok()
    }

    /// Returns the subschemas of a keyword whose value is an array, such as `anyOf`.
    pub(super) fn list(&self, id: NodeId, key: &str) -> &[NodeId] {
        self.children(id, key, b"[")
    }

    /// Returns the subschemas of a keyword whose value is a map, such as `properties`.
    pub(super) fn map(&self, id: NodeId, key: &str) -> &[NodeId] {
        self.children(id, key, b"{")
    }

    fn children(&self, id: NodeId, key: &str, opening: &[u8]) -> &[NodeId] {
        let member = self.member(id, key).map(|member| &self.nodes[member]);
        member.filter(|it| it.raw.as_bytes().starts_with(opening)).map_or(&[], |it| &it.children)
    }

    /// Returns the node that `keyword` refers to, if it is a reference to something within this schema.
    pub(super) fn target(&self, keyword: NodeId) -> Option<NodeId> {
        self.targets.get(&keyword).copied()
    }
}

/// Whether a keyword is a reference. Dynamic references are treated as static ones to their initial target.
pub(super) fn is_reference(keyword: &str) -> bool {
    matches!(keyword, "$ref" | "$dynamicRef" | "$recursiveRef")
}
