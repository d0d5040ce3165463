//! Reads a whole description.

use std::{rc::Rc, sync::Arc};

use indexmap::IndexMap;
use toolway_mcp::RawJson;
use url::Url;

use crate::{
    CredentialScope, OAuth, Operation, ReadError,
    document::{Defect, Document},
    names::{self, Unnamed},
    operation::{Path, Reader, Source},
    routes::Routes,
    schema::Schemas,
    security::Schemes,
    servers::Servers,
};

const METHODS: [&str; 9] = ["GET", "PUT", "POST", "DELETE", "OPTIONS", "HEAD", "PATCH", "TRACE", "QUERY"];
const MAX_OPERATIONS: usize = 50_000;
/// The limit on the definitions of all tools together.
const MAX_TOOL_BYTES: usize = 64 * 1024 * 1024;
/// The room for one tool's `$defs`. With thousands of operations it is less, so that all of them fit.
const MAX_DEFS_BYTES: usize = 64 * 1024;
/// The memory that an operation takes beside its tool's definition.
const OPERATION_OVERHEAD_BYTES: usize = 1024;

/// What is known about a service beside its description.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The base URL to use in place of the description's.
    pub base: Option<Url>,
    /// The URL that the description was fetched from. A relative base URL is resolved against it.
    pub location: Option<Url>,
    /// The credential that calls will carry, if any.
    pub credential: Option<CredentialScope>,
}

/// A REST API, as tools.
#[non_exhaustive]
pub struct Api {
    /// The `title` in the description's `info`.
    pub title: Option<String>,
    /// The `version` in the description's `info`.
    pub version: Option<String>,
    /// The URL that the operations' paths are added to.
    pub base: Url,
    /// The operations that can be called, in the description's order.
    pub operations: Vec<Arc<Operation>>,
    /// The operations that cannot be offered.
    pub skipped: Vec<Skipped>,
    /// The OAuth endpoints of its security schemes.
    pub oauth: OAuth,
    /// An estimate of the memory that all this takes.
    pub bytes: usize,
}

/// An operation that cannot be offered as a tool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Skipped {
    /// Its method and path, such as `GET /pets`. It is only a path if that path's operations cannot be read.
    pub operation: String,
    /// The name that its tool would have.
    pub name: Option<String>,
    /// Why it cannot be offered.
    pub reason: String,
}

impl Api {
    /// Reads a [parsed](crate::parse) description. That takes a tenth of a second for a large one, so call it where
    /// blocking is allowed.
    ///
    /// # Errors
    /// It is no description, has too many operations, or has no base URL that may be used.
    pub fn read(description: &RawJson, options: &ReadOptions) -> Result<Self, ReadError> {
        let document = Document::new(description)?;
        let mut skipped = Vec::new();
        let sources = list_operations(&document, &mut skipped)?;
        let servers = Servers::read(&document, options, sources.iter().map(|it| [&it.object, &*it.path_item]))?;
        let names = name_operations(&sources);

        // An operation that is skipped has a route too, so that no other operation's arguments can reach it.
        let mut routes = Routes::new();
        let mut add_route = |source: &Source| {
            let path = Path::read(&document, source)?;
            Ok((routes.insert(source.method.as_str(), &path.template, &source.path), path))
        };
        let paths: Vec<Result<_, Defect>> = sources.iter().map(&mut add_route).collect();

        let mut reader = Reader {
            document: &document,
            credential: options.credential.as_ref(),
            servers: &servers,
            routes: Arc::new(routes),
            schemes: Schemes::read(&document, &servers.base),
            schemas: Schemas::new(&document),
            // In steps, so that one more operation seldom changes the other tools' definitions.
            room_for_definitions: MAX_DEFS_BYTES.min(MAX_TOOL_BYTES / 2 / sources.len().next_power_of_two()),
        };
        let mut operations = Vec::new();
        let mut tool_bytes = 0;
        for ((source, name), path) in sources.iter().zip(names).zip(paths) {
            let read = match path {
                _ if tool_bytes > MAX_TOOL_BYTES => Err(Defect::new("the tools before it have 64 MiB of definitions")),
                path => path.and_then(|(route, path)| reader.read(source, &name, path, route)),
            };
            match read {
                Ok(operation) => {
                    tool_bytes += operation.definition().as_bytes().len();
                    operations.push(Arc::new(operation));
                }
                Err(Defect(reason)) => {
                    let operation = format!("{} {:.300}", source.method, source.path);
                    skipped.push(Skipped { operation, name: Some(name), reason });
                }
            }
        }

        let info = document.object(document.root.get("info")).unwrap_or_default();
        let [title, version] = ["title", "version"].map(|key| info.text(key).map(|text| format!("{text:.200}")));
        Ok(Self {
            title,
            version,
            base: servers.base.clone(),
            bytes: tool_bytes + OPERATION_OVERHEAD_BYTES * (operations.len() + skipped.len()) + reader.routes.bytes(),
            operations,
            skipped,
            oauth: reader.schemes.into_oauth(),
        })
    }
}

/// A path may be listed twice, each time with some of its operations.
fn list_operations(document: &Document, skipped: &mut Vec<Skipped>) -> Result<Vec<Source>, ReadError> {
    let Some(paths) = document.root.get("paths").filter(|paths| paths.is_object()) else {
        return Err(ReadError::Invalid("the description has no object `paths`, and so no operations".into()));
    };

    let mut sources = IndexMap::new();
    for (path, item) in paths.members().into_iter().filter(|(path, _)| !path.starts_with("x-")) {
        let path: Arc<str> = path.into();
        let mut skip = |operation: String, Defect(reason)| skipped.push(Skipped { operation, name: None, reason });
        let path_item = Rc::new(document.resolved(&item).unwrap_or_else(|defect| {
            skip(format!("{path:.300}"), defect);
            Default::default()
        }));

        for (key, operation) in &path_item.0 {
            let Some(method) = METHODS.into_iter().find(|method| method.eq_ignore_ascii_case(key)) else { continue };
            let not_an_object = || Err(Defect::new("it is not an object"));
            let read = if operation.is_object() { document.resolved(operation) } else { not_an_object() };
            let added = read.and_then(|object| {
                let parsed = method.parse().expect("these methods are valid");
                let source = Source { method: parsed, path: path.clone(), path_item: path_item.clone(), object };
                let earlier = sources.insert((method, path.clone()), source);
                earlier.map_or(Ok(()), |_| Err(Defect::new("it is described twice, and only the later one is offered")))
            });
            added.unwrap_or_else(|defect| skip(format!("{method} {path:.300}"), defect));
        }
        if sources.len() + skipped.len() > MAX_OPERATIONS {
            return Err(ReadError::TooLarge("50,000 operations"));
        }
    }
    Ok(sources.into_values().collect())
}

fn name_operations(sources: &[Source]) -> Vec<String> {
    let ids: Vec<_> =
        sources.iter().map(|source| Some(format!("{:.1000}", source.object.text("operationId")?))).collect();
    let unnamed = sources.iter().zip(&ids).map(|(source, id)| Unnamed {
        id: id.as_deref(),
        method: source.method.as_str(),
        path: &source.path,
    });
    names::assign(&unnamed.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests;
