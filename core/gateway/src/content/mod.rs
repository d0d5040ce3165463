//! Reading resources, getting prompts and completing their arguments.
//!
//! These change nothing, so one that loses its connection is made again. Results pass through as the server wrote
//! them. Only a tool call can wait for an action, so a question that one of these raises is declined,
//! unless an MCP client is there to be asked.

use std::{collections::BTreeMap, sync::Arc};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use toolway_mcp::{CallOptions, RawJson, RpcError};
use utoipa::ToSchema;

use crate::{
    Code, Error, Gateway, Result,
    access::{Caller, Permit, Scope, Use},
    cluster::hop::Errand,
    sessions::{Connection, Hold},
};

/// A resource's content.
#[derive(Debug)]
#[non_exhaustive]
pub struct Download {
    /// The media type that the server gave. It is a stranger's word.
    pub media_type: Option<String>,
    /// The bytes.
    pub bytes: Vec<u8>,
}

/// The parameters of MCP's `completion/complete`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CompletionRequest {
    /// `{"type": "ref/prompt", "name": …}` or `{"type": "ref/resource", "uri": …}`.
    #[serde(rename = "ref")]
    #[schema(value_type = Object)]
    pub reference: RawJson,
    /// `{"name": …, "value": …}`: the argument, and what has been typed of it.
    #[schema(value_type = Object)]
    pub argument: RawJson,
    /// `{"arguments": {…}}`: the arguments that are already chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub context: Option<RawJson>,
}

#[derive(Deserialize)]
struct Contents {
    contents: Vec<Content>,
}

#[derive(Deserialize)]
struct Content {
    uri: Option<String>,
    #[serde(rename = "mimeType")]
    media_type: Option<String>,
    text: Option<String>,
    blob: Option<String>,
}

impl Gateway {
    /// Gives the result of MCP's `resources/read`.
    ///
    /// # Errors
    /// The caller may not, the server has no such resource, or it fails.
    pub async fn read_resource(self: &Arc<Self>, caller: &Caller, server: &str, uri: &str) -> Result<RawJson> {
        let read = self.fetch(caller, server, Fetch::Resource(RawJson::of(&json!({"uri": uri})))).await;
        read.map_err(|error| match error.upstream.as_ref().and_then(|upstream| upstream.field("code")) {
            Some(RpcError::RESOURCE_NOT_FOUND | RpcError::INVALID_PARAMS) => error.with(|it| it.code = Code::NotFound),
            _ => error,
        })
    }

    /// Gives a resource's bytes.
    ///
    /// # Errors
    /// As [`Gateway::read_resource`], or the resource is not one text or blob.
    pub async fn download_resource(self: &Arc<Self>, caller: &Caller, server: &str, uri: &str) -> Result<Download> {
        let unusable = |why: &str| Error::new(Code::UpstreamError, format!("server `{server}`: the resource {why}"));
        let read = self.read_resource(caller, server, uri).await?.read::<Contents>();
        let mut contents = read.map_err(|_| unusable("is not a list of `contents`"))?.contents;
        if contents.len() > 1 {
            contents.retain(|content| content.uri.as_deref() == Some(uri));
        }
        let Ok([content]) = <[Content; 1]>::try_from(contents) else {
            return Err(Error::new(Code::Conflict, "the resource does not have exactly one part; use resources/read"));
        };
        let lenient = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let bytes = match (content.blob, content.text) {
            (Some(mut blob), _) => {
                // MIME's base64 has line breaks.
                blob.retain(|character| !character.is_ascii_whitespace());
                GeneralPurpose::new(&alphabet::STANDARD, lenient).decode(blob).map_err(|_| unusable("is not base64"))?
            }
            (None, text) => text.ok_or_else(|| unusable("has neither `text` nor `blob`"))?.into_bytes(),
        };
        Ok(Download { media_type: content.media_type, bytes })
    }

    /// Gives the result of MCP's `prompts/get`.
    ///
    /// # Errors
    /// The caller may not, or the server refuses or fails.
    pub async fn get_prompt(
        self: &Arc<Self>,
        caller: &Caller,
        server: &str,
        name: &str,
        arguments: &BTreeMap<String, String>,
    ) -> Result<RawJson> {
        let params = RawJson::of(&json!({"name": name, "arguments": arguments}));
        let error = match self.fetch(caller, server, Fetch::Prompt(params)).await {
            Err(error) if error.upstream.is_some() => error,
            settled => return settled,
        };
        // The protocol has one code for an unknown prompt and for wrong arguments.
        let prompts = self.list_prompts(caller, Some(server), &crate::Paging::default()).await;
        match prompts.map(|prompts| prompts.data.iter().any(|prompt| prompt.name == name)) {
            Ok(false) => Err(Error::not_found("prompt", name)),
            _ => Err(error),
        }
    }

    /// Gives the result of MCP's `completion/complete`.
    ///
    /// # Errors
    /// The caller may not, or the server refuses or fails.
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
        self.on_session(caller.permit(server, Use::Content)?, fetch).await
    }
}

/// A request, by its parameters.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fetch {
    Resource(RawJson),
    Prompt(RawJson),
    Completion(RawJson),
}

impl Errand for Fetch {
    const NAME: &str = "fetch";
    type Output = RawJson;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, _: Permit, session: Hold) -> Result<RawJson> {
        self.send(&session, &CallOptions::default()).await
    }
}

impl Fetch {
    pub(crate) async fn send(&self, session: &Hold, options: &CallOptions) -> Result<RawJson> {
        let (method, params, prompt) = match self {
            Self::Resource(params) => ("resources/read", params, None),
            Self::Prompt(params) => ("prompts/get", params, params.field::<String>("name")),
            Self::Completion(params) => ("completion/complete", params, None),
        };
        let request = |it: Arc<Connection>, options| async move { it.client.request(method, params, options).await };
        Ok(session.read_with(method, prompt.as_deref(), options, request).await?)
    }
}
