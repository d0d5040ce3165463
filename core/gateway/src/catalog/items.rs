//! The items of a list, as the API shows them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::KnownTool;
use crate::base::{Code, Error, LoginNeeded, Source, alias};

/// A tool that a server offers.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tool {
    /// The name of the server that offers the tool.
    pub server: String,
    /// The tool's name at that server.
    pub name: String,
    /// The name that models see: `server__tool`, or a shortened form with a hash where that would be too long,
    /// ambiguous or not a valid name.
    pub alias: String,
    /// The MCP tool, as the server sent it. A toolset's tool has the changes that the toolset makes.
    #[schema(value_type = Object)]
    pub definition: RawJson,
    /// For a toolset's tool: its server and name in each toolset that is within that one, and then at its source.
    #[serde(skip)]
    pub(crate) sources: Vec<Source>,
    /// The tool in this node's cache, unless it has come from another node or through a toolset.
    #[serde(skip)]
    pub(super) known: Option<Arc<KnownTool>>,
}

impl Tool {
    /// The tool's server and name, followed by its `sources`.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        [(&*self.server, &*self.name)].into_iter().chain(self.sources.iter().map(|it| (&*it.server, &*it.tool)))
    }

    pub(super) fn new(server: &str, known: &Arc<KnownTool>) -> Self {
        let name = known.tool.name();
        Self {
            server: server.to_owned(),
            name: name.to_owned(),
            alias: alias::alias(server, name),
            definition: known.tool.definition().clone(),
            sources: Vec::new(),
            known: Some(known.clone()),
        }
    }

    pub(crate) fn is_for_models(&self) -> bool {
        self.known.as_ref().map_or_else(|| super::is_for_models(&self.definition), |known| known.is_for_models())
    }
}

/// A resource, or a resource template, that a server offers.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Resource {
    /// The name of the server that offers the resource.
    pub server: String,
    /// The resource's URI, or the template's URI template.
    pub uri: String,
    /// The MCP resource or template, as the server sent it.
    #[schema(value_type = Object)]
    pub definition: RawJson,
}

/// A prompt that a server offers.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Prompt {
    /// The name of the server that offers the prompt.
    pub server: String,
    /// The prompt's name at that server.
    pub name: String,
    /// The MCP prompt, as the server sent it.
    #[schema(value_type = Object)]
    pub definition: RawJson,
}

/// A server that was left out because it failed, and the reason.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ServerError {
    /// The name of the server.
    pub server: String,
    /// The kind of failure, such as `upstream_unavailable`.
    #[schema(value_type = String)]
    pub code: Code,
    /// What went wrong.
    pub detail: String,
    /// With `authorization_required` from a server that uses OAuth: the page at which to sign in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authorization_url: Option<String>,
    /// Set if storing a credential would fix the error, so that a run can wait for one.
    #[serde(skip)]
    pub(crate) login: Option<Arc<LoginNeeded>>,
}

impl ServerError {
    pub(crate) fn new(server: &str, error: &Error) -> Self {
        Self {
            server: server.to_owned(),
            code: error.code,
            detail: error.detail.clone(),
            authorization_url: error.authorization_url().map(str::to_owned),
            login: error.login.clone(),
        }
    }

    pub(crate) fn to_error(&self) -> Error {
        Error::new(self.code, &*self.detail).with_login(self.login.clone())
    }
}

/// One page of the tools, resources or prompts that servers offer.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Catalog<T> {
    /// The items, sorted by server, and for each server in the order in which it lists them.
    pub data: Vec<T>,
    /// The `cursor` of the next page, or null on the last page.
    #[schema(required)]
    pub next_cursor: Option<String>,
    /// The servers that were left out because they failed. A request for a single server's list fails as a whole
    /// instead.
    pub errors: Vec<ServerError>,
}

/// An item of any kind of list.
pub(crate) struct Entry {
    pub(crate) server: String,
    /// The item's name, URI or URI template.
    pub(crate) key: String,
    pub(crate) definition: RawJson,
}

impl Entry {
    pub(super) fn into_resource(self) -> Resource {
        Resource { server: self.server, uri: self.key, definition: self.definition }
    }

    pub(super) fn into_prompt(self) -> Prompt {
        Prompt { server: self.server, name: self.key, definition: self.definition }
    }
}
