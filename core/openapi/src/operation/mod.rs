//! One operation: what a request for it is made of, and the tool that stands for it.

mod body;
mod names;
mod parameter;
mod responses;
mod tool;

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use toolway_mcp::RawJson;
use url::Url;

pub use self::names::ArgumentNames;
use self::tool::InputSchema;
pub(crate) use self::{
    body::{Body, BodyShape, Field, Members},
    parameter::{Parameter, Style, StyleKind},
    responses::Responses,
};
use crate::{
    CredentialScope,
    document::{Defect, Document, Object},
    routes::{RouteId, Routes, Template, as_routed, has_dot_segment},
    schema::Schemas,
    security::{Schemes, Security},
    servers::Servers,
};

/// An operation of a description.
pub struct Operation {
    name: String,
    definition: RawJson,
    digest: Arc<str>,
    pub(crate) method: Method,
    pub(crate) base: Url,
    pub(crate) path: Path,
    pub(crate) route: RouteId,
    pub(crate) routes: Arc<Routes>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) body: Option<Body>,
    pub(crate) responses: Responses,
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

    /// A digest of what decides the request for given arguments: its method, its URL, and where and how each argument is written. It
    /// leaves out a base URL that was given in place of the description's.
    pub fn digest(&self) -> &Arc<str> {
        &self.digest
    }
}

/// A key of `paths`.
pub(crate) struct Path {
    pub(crate) template: Template,
    /// Some descriptions tell operations apart by a query, as in `/objects?acl`.
    pub(crate) query: String,
}

impl Path {
    pub(crate) fn read(document: &Document, source: &Source) -> Result<Self, Defect> {
        // A fragment only lets a description list one path twice.
        let mut key = source.path.split('#').next().unwrap_or_default().to_owned();
        // Routers write a variable as `:id`, and authors copy that. But some APIs have such a segment literally.
        if key.contains("/:") {
            let declared = source.declared_parameters(document).unwrap_or_default();
            let is_variable = |name: &&str| declared.iter().any(|it| it.place == "path" && it.name == *name);
            let braced = |segment: &str| {
                segment.strip_prefix(':').filter(is_variable).map_or(segment.to_owned(), |name| format!("{{{name}}}"))
            };
            key = key.split('/').map(braced).collect::<Vec<_>>().join("/");
        }
        let (path, query) = key.split_once('?').unwrap_or((&key, ""));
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
        let base = self.servers.base_of([&source.object, &source.path_item])?;
        let declared = source.declared_parameters(self.document)?;
        let mut input = InputSchema::default();
        let parameters = self.parameters(&declared, &path.template, &mut input)?;
        let body = self.body(source, &declared, &mut input)?;
        let described_base = self.servers.described_part(&base);
        let security = self.schemes.security_of(self.document, &source.object)?;
        let digest = request_digest(source, described_base, &parameters, body.as_ref(), &security);
        let definition = tool::definition(name, source, &digest, input, &mut self.schemas, self.room_for_definitions)?;

        Ok(Operation {
            name: name.to_owned(),
            definition,
            digest: digest.into(),
            method: source.method.clone(),
            base,
            path,
            route,
            routes: self.routes.clone(),
            parameters,
            body,
            responses: Responses::read(self.document, &source.object).unwrap_or_default(),
            security,
        })
    }
}

/// Pins and waiting calls store it, so the way it is computed must not change.
fn request_digest(
    source: &Source,
    base: &str,
    parameters: &[Parameter],
    body: Option<&Body>,
    security: &Security,
) -> String {
    let key = security.token_place.as_ref().map(|key| [key.location.as_str(), &key.name]);
    let media_type = body.map(|body| body.media_type.as_ref());
    let mut parts = vec![json!([source.method.as_str(), base.trim_end_matches('/'), &*source.path, media_type, key])];
    parts.extend(parameters.iter().map(|it| json!([it.argument, it.location.as_str(), it.name, it.style.to_string()])));
    if let Some(BodyShape::Members(members)) = body.map(|body| &body.shape) {
        let unusual =
            members.fields.iter().filter(|(argument, field)| **argument != field.name || field.style.is_some());
        parts.extend(
            unusual
                .map(|(argument, field)| json!([argument, "body", field.name, field.style.map(|it| it.to_string())])),
        );
    }
    let mut lines: Vec<_> = parts.iter().map(Value::to_string).collect();
    lines.sort();
    hex::encode(&Sha256::digest(lines.join("\n"))[..12])
}
