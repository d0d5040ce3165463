//! Path templates, and the table that says which of them a path belongs to.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use percent_encoding::percent_decode_str;

use crate::document::Defect;

const MAX_TEMPLATE_BYTES: usize = 1024;

/// A text with `{variables}` in it.
pub(crate) struct Template {
    /// The text around the variables, so there is one more of these.
    pub(crate) literals: Vec<String>,
    pub(crate) variables: Vec<String>,
}

impl Template {
    pub(crate) fn parse(text: &str) -> Result<Self, Defect> {
        if text.len() > MAX_TEMPLATE_BYTES {
            return Err(Defect(format!("its path or server is longer than {MAX_TEMPLATE_BYTES} bytes")));
        }
        let unbalanced = || Defect(format!("the braces in `{text:.200}` do not match"));
        let mut pieces = text.split('{');
        let mut literals = vec![pieces.next().unwrap_or_default().to_owned()];
        let mut variables = Vec::new();
        for piece in pieces {
            let (variable, literal) = piece.split_once('}').ok_or_else(unbalanced)?;
            variables.push(variable.to_owned());
            literals.push(literal.to_owned());
        }
        if literals.iter().any(|literal| literal.contains('}')) {
            return Err(unbalanced());
        }
        Ok(Self { literals, variables })
    }

    pub(crate) fn fill<E>(&self, mut value_of: impl FnMut(&str) -> Result<String, E>) -> Result<String, E> {
        let mut text = self.literals[0].clone();
        for (variable, literal) in self.variables.iter().zip(&self.literals[1..]) {
            text.push_str(&value_of(variable)?);
            text.push_str(literal);
        }
        Ok(text)
    }
}

/// A path as the most lenient server would route it: decoded, in lower case, and with `\` read as `/`.
pub(crate) fn as_routed(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().to_lowercase().replace('\\', "/")
}

/// Whether a [routed](as_routed) path has `.` or `..` as a segment. Java's servers ignore what follows a `;`.
pub(crate) fn has_dot_segment(routed: &str) -> bool {
    routed.split('/').any(|segment| matches!(segment.split(';').next(), Some("." | "..")))
}

/// Identifies the templates that have the same method and differ at most in their variables' names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RouteId(usize);

/// All of a description's paths, as a tree of segments whose first level is the method.
pub(crate) struct Routes(Vec<Node>);

#[derive(Default)]
struct Node {
    by_literal: HashMap<String, usize>,
    /// By the text around their variables. The segment with the most text comes first.
    by_pattern: BTreeMap<(Reverse<usize>, Vec<String>), usize>,
    /// If a route ends here: its key in `paths`.
    route: Option<Arc<str>>,
}

/// Stands for a variable. A routed path has no capitals, so it cannot occur in one.
const VARIABLE: &str = "V";

impl Routes {
    pub(crate) fn new() -> Self {
        Self(vec![Node::default()])
    }

    pub(crate) fn insert(&mut self, method: &str, path: &Template, key: &Arc<str>) -> RouteId {
        let path = path.literals.iter().map(|literal| as_routed(literal)).collect::<Vec<_>>().join(VARIABLE);
        let mut at = 0;
        for segment in segments(&method.to_lowercase(), &path) {
            let next = self.0.len();
            at = if segment.contains(VARIABLE) {
                let literals: Vec<_> = segment.split(VARIABLE).map(str::to_owned).collect();
                *self.0[at].by_pattern.entry((Reverse(literals.concat().len()), literals)).or_insert(next)
            } else {
                *self.0[at].by_literal.entry(segment.to_owned()).or_insert(next)
            };
            if at == next {
                self.0.push(Node::default());
            }
        }
        self.0[at].route.get_or_insert_with(|| key.clone());
        RouteId(at)
    }

    /// The route of a [routed](as_routed) path. As OpenAPI has it, a literal segment wins over a variable.
    pub(crate) fn find(&self, method: &str, routed: &str) -> Option<RouteId> {
        self.find_below(0, &segments(&method.to_lowercase(), routed))
    }

    fn find_below(&self, at: usize, segments: &[&str]) -> Option<RouteId> {
        let node = &self.0[at];
        let Some((segment, rest)) = segments.split_first() else { return node.route.is_some().then_some(RouteId(at)) };
        let by_pattern = node.by_pattern.iter().filter(|((_, literals), _)| fits(literals, segment));
        let mut children = node.by_literal.get(*segment).into_iter().chain(by_pattern.map(|(_, child)| child));
        children.find_map(|child| self.find_below(*child, rest))
    }

    pub(crate) fn key_of(&self, route: RouteId) -> &str {
        self.0[route.0].route.as_deref().unwrap_or_default()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.len() * 256
    }
}

fn segments<'a>(method: &'a str, path: &'a str) -> Vec<&'a str> {
    [method].into_iter().chain(path.split('/').filter(|segment| !segment.is_empty())).collect()
}

fn fits(literals: &[String], segment: &str) -> bool {
    let [first, middle @ .., last] = literals else { return false };
    let Some(inner) = segment.strip_prefix(first).and_then(|rest| rest.strip_suffix(last)) else { return false };
    middle.iter().try_fold(inner, |rest, literal| Some(rest.split_once(literal)?.1)).is_some()
}
