//! One operation: what a request for it is made of, and the tool that stands for it.

mod body;
mod parameter;
mod tool;

use std::sync::Arc;

use http::{HeaderValue, Method};
use toolway_mcp::RawJson;
use url::Url;

use self::tool::InputSchema;
pub(crate) use self::{
    body::{Body, BodyShape, Field, Members},
    parameter::{Parameter, Style, StyleKind},
};
use crate::{
    CredentialScope,
    document::{Defect, Document, Object},
    media::{self, MediaKind},
    routes::{RouteId, Routes, Template, as_routed, has_dot_segment},
    schema::Schemas,
    security::{Schemes, Security},
    servers::Servers,
};

/// An operation of a description.
pub struct Operation {
    name: String,
    definition: RawJson,
    pub(crate) method: Method,
    pub(crate) base: Url,
    pub(crate) path: Path,
    pub(crate) route: RouteId,
    pub(crate) routes: Arc<Routes>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) body: Option<Body>,
    pub(crate) accept: HeaderValue,
    pub(crate) security: Security,
}

impl Operation {
    /// The name of its tool.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The MCP definition of its tool.
    pub fn definition(&self) -> &RawJson {
        &self.definition
    }
}

/// A key of `paths`.
pub(crate) struct Path {
    pub(crate) template: Template,
    /// Some descriptions tell operations apart by a query, as in `/objects?acl`.
    pub(crate) query: String,
}

impl Path {
    pub(crate) fn parse(key: &str) -> Result<Self, Defect> {
        // A fragment only lets a description list one path twice.
        let key = key.split('#').next().unwrap_or_default();
        let (path, query) = key.split_once('?').unwrap_or((key, ""));
        if !Template::parse(query)?.variables.is_empty() {
            return Err(Defect::new("its path has a query with a variable in it"));
        }
        if has_dot_segment(&as_routed(path)) || key.contains(|it: char| it.is_control() || it == '\\') {
            return Err(Defect::new("its path has `.` or `..` as a segment, a backslash or a control character"));
        }
        let template = Template::parse(&format!("/{}", path.strip_prefix('/').unwrap_or(path)))?;
        Ok(Self { template, query: query.to_owned() })
    }
}

/// An operation as the description has it.
pub(crate) struct Source {
    pub(crate) method: Method,
    pub(crate) path: Arc<str>,
    pub(crate) path_item: std::rc::Rc<Object>,
    pub(crate) object: Object,
}

/// Reads the operations of one description.
pub(crate) struct Reader<'a> {
    pub(crate) document: &'a Document,
    pub(crate) credential: Option<&'a CredentialScope>,
    pub(crate) servers: &'a Servers<'a>,
    pub(crate) routes: Arc<Routes>,
    pub(crate) schemes: Schemes,
    pub(crate) schemas: Schemas<'a>,
    /// How many bytes of `$defs` each tool may have.
    pub(crate) room_for_definitions: usize,
}

impl Reader<'_> {
    pub(crate) fn read(
        &mut self,
        source: &Source,
        name: &str,
        path: Path,
        route: RouteId,
    ) -> Result<Operation, Defect> {
        if source.method == Method::TRACE {
            return Err(Defect::new("TRACE is not offered, because it returns the request with its credential"));
        }
        let base = self.servers.base_of(&source.object, &source.path_item)?;
        let declared = self.declared_parameters(source)?;
        let mut input = InputSchema::default();
        let parameters = self.parameters(&declared, &path.template, &mut input)?;
        let body = self.body(source, &declared, &mut input)?;
        let input = input.finish(&mut self.schemas, self.room_for_definitions)?;

        Ok(Operation {
            name: name.to_owned(),
            definition: tool::definition(name, source, input)?,
            method: source.method.clone(),
            base,
            path,
            route,
            routes: self.routes.clone(),
            parameters,
            body,
            accept: self.accept(&source.object).unwrap_or(HeaderValue::from_static("application/json, */*;q=0.8")),
            security: self.schemes.security_of(self.document, &source.object)?,
        })
    }

    /// The `Accept` header, which prefers the type that is easiest to read. `None` if the description names no type.
    fn accept(&self, operation: &Object) -> Option<HeaderValue> {
        let document = self.document;
        let mut offered = document.texts(operation.get("produces").or(document.root.get("produces"))).ok()?;
        for (_, response) in
            document.object(operation.get("responses")).ok()?.0.iter().filter(|it| it.0.starts_with('2'))
        {
            offered.extend(document.object(document.resolved(response).ok()?.get("content")).ok()?.0.into_keys());
        }

        let offered =
            offered.iter().filter_map(|text| media::parse(text)).filter(|it| MediaKind::of(it) != MediaKind::Any);
        let best = offered.min_by_key(|it| (MediaKind::of(it), it.essence_str() != "application/json"))?;
        format!("{best}, */*;q=0.8").try_into().ok()
    }
}
