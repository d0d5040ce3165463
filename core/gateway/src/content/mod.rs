//! Reading resources, getting prompts and completing their arguments.
//!
//! - These requests change nothing, so one that loses its connection is retried.
//! - Results are passed on as the server wrote them.
//! - Only a tool call can wait for an action. If the server asks a question during one of these requests, it is
//!   declined, unless the request came from an MCP client that can be asked.

mod download;
mod fetch;

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::json;
use toolway_mcp::{RawJson, RpcError};
use utoipa::ToSchema;

pub use self::download::Download;
pub(crate) use self::fetch::Fetch;
use crate::{
    access::{Caller, Use},
    base::{Code, Error, Paging, Result},
    catalog::Catalogs,
    sessions::Sessions,
    settings::Scope,
};

/// The parameters of MCP's `completion/complete`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CompletionRequest {
    /// The prompt or resource template whose argument is to be completed: `{"type": "ref/prompt", "name": …}` or
    /// `{"type": "ref/resource", "uri": …}`.
    #[serde(rename = "ref")]
    #[schema(value_type = Object)]
    pub reference: RawJson,
    /// The argument's name, and what has been typed of its value so far: `{"name": …, "value": …}`.
    #[schema(value_type = Object)]
    pub argument: RawJson,
    /// The arguments that have been chosen already: `{"arguments": {…}}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub context: Option<RawJson>,
}

/// The operations on servers' resources and prompts.
pub struct Content {
    sessions: Arc<Sessions>,
    catalogs: Arc<Catalogs>,
}

impl Content {
    pub(crate) fn new(sessions: Arc<Sessions>, catalogs: Arc<Catalogs>) -> Arc<Self> {
        Arc::new(Self { sessions, catalogs })
    }

    /// Returns the result of MCP's `resources/read`.
    ///
    /// # Errors
    /// The caller may not use the server's resources, there is no such resource, or the server fails.
    pub async fn read_resource(self: &Arc<Self>, caller: &Caller, server: &str, uri: &str) -> Result<RawJson> {
        let read = self.fetch(caller, server, Fetch::Resource(RawJson::of(&json!({"uri": uri})))).await;
        read.map_err(|error| match error.upstream.as_ref().and_then(|upstream| upstream.field("code")) {
            Some(RpcError::RESOURCE_NOT_FOUND | RpcError::INVALID_PARAMS) => error.with_code(Code::NotFound),
            _ => error,
        })
    }

    /// Returns a resource's bytes.
    ///
    /// # Errors
    /// The same as for [`Content::read_resource`], or the resource is not exactly one text or blob.
    pub async fn download_resource(self: &Arc<Self>, caller: &Caller, server: &str, uri: &str) -> Result<Download> {
        Download::from_result(&self.read_resource(caller, server, uri).await?, server, uri)
    }

    /// Returns the result of MCP's `prompts/get`.
    ///
    /// # Errors
    /// The caller may not use the server's prompts, or the server refuses or fails.
    pub async fn get_prompt(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        name: &str,
        arguments: &BTreeMap<String, String>,
    ) -> Result<RawJson> {
        let params = RawJson::of(&json!({"name": name, "arguments": arguments}));
        let refusal = match self.fetch(caller, server, Fetch::Prompt(params)).await {
            Err(error) if error.upstream.is_some() => error,
            outcome => return outcome,
        };

        // MCP has the same error code for an unknown prompt and for wrong arguments. The list tells them apart.
        match self.catalogs.list_prompts(caller, Some(server), &Paging::default()).await {
            Ok(prompts) if prompts.data.iter().all(|prompt| prompt.name != name) => {
                Err(Error::not_found("prompt", name))
            }
            _ => Err(refusal),
        }
    }

    /// Returns the result of MCP's `completion/complete`.
    ///
    /// # Errors
    /// The caller may not use the server's resources and prompts, or the server refuses or fails.
    pub async fn complete(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        request: &CompletionRequest,
    ) -> Result<RawJson> {
        self.fetch(caller, server, Fetch::Completion(RawJson::of(request))).await
    }

    async fn fetch(self: &Arc<Self>, caller: &Caller, server: &str, fetch: Fetch) -> Result<RawJson> {
        caller.require(Scope::Call)?;
        self.sessions.run(self, caller.permit(server, Use::Content)?, fetch).await
    }
}
