//! A server's settings, as the API takes and shows them.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::{Feature, Revision};
use utoipa::ToSchema;

use super::{
    Auth, AuthKind, Config, OpenApi, Secrets, ServerHealth, ServerKind, Toolset, ToolsetEntry, openapi::OpenApiSource,
};
use crate::base::{Error, Metadata, Patterns, Result, Versioned};

/// A server of tools. It has exactly one of `url`, `openapi`, `template`, `command`, `builtin` and `tools`, and
/// settings for how it is used. Only `openapi` and `url` can go together.
///
/// Secrets are write-only. A secret that a request leaves out is kept, but it is not used while the server points to a
/// different destination. Read-only fields are ignored in a request, so the response to a GET can be sent back in a
/// PUT.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Server {
    /// The server's name.
    #[schema(read_only)]
    pub name: String,
    /// The server's HTTP or HTTPS URL. Its query is a secret; end the URL with `?` to remove a stored query. A key in
    /// its path is shown as `[redacted]`, and is kept if `[redacted]` is sent back. With `openapi`, it is the base URL,
    /// in place of the description's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The description of a REST API, whose operations become the tools: its URL, the document as an object, or its
    /// JSON or YAML text. It may have 32 MiB. A URL's query is a secret. In place of a document, responses have an
    /// object with its `digest`; send that back to keep the document.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<OpenApiSource>, example = "https://shop.example.com/openapi.json")]
    pub openapi: Option<OpenApi>,
    /// With `url`: the transport. By default it is detected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    /// With `url` or `openapi`: the credential to send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<Auth>,
    /// The name of one of the operator's templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// With `template`: the values of the template's variables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<BTreeMap<String, String>>)]
    pub variables: Option<Secrets>,
    /// A program to run. Only the operator may set it, and only on a gateway that allows commands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// With `command`: the program's arguments. They do not pass through a shell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// With `command`: the program's environment variables. It inherits only `PATH` from the gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Secrets>,
    /// With `command`: the program's working directory. By default it is the gateway's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The name of an in-process server, such as `demo`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin: Option<String>,

    /// The tools of other servers that this one offers, which makes it a toolset. Their own servers' credentials,
    /// sessions, pins, approvals and rules all apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<ToolsetEntry>>,
    /// With `tools`: advice to a model on how to use them, of up to 16 KiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// Whether the server is switched off. It can then be checked, but not used.
    pub disabled: bool,
    /// Tools that are neither listed nor called.
    pub disabled_tools: Patterns,
    /// Tools whose calls are sent only after they have been approved.
    pub require_approval: Patterns,
    /// Tools whose calls may be sent again after a crash has left their outcome unknown.
    pub retry_safe: Patterns,
    /// Whether arguments are checked against the tool's schema. True by default.
    pub validate_arguments: Option<bool>,
    /// How long a request may take: up to 3,600, and 60 by default. A progress notification restarts the timer.
    pub timeout_seconds: Option<u32>,
    /// How long an unused session stays open: up to 86,400, and 300 by default.
    pub idle_seconds: Option<u32>,
    /// How long an action waits for its answer: up to 30 days, and 3 days by default. A server's question waits at most
    /// 10 minutes.
    pub action_timeout_seconds: Option<u32>,
    /// Whether each end user has sessions of their own, or all share one.
    pub session_scope: SessionScope,
    /// The MCP revision to offer, such as `2025-06-18`. By default the newest one that the server speaks is used.
    pub protocol_version: Option<String>,
    /// What the server may ask of callers. No other client capability is advertised to it.
    pub client_features: Vec<ClientFeature>,
    /// The `file://` URIs of the folders that the server should work in. Toolway answers the server's `roots/list` with
    /// them, without creating an action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roots: Option<Vec<String>>,
    /// Any JSON object of your own, up to 16 KiB.
    pub metadata: Metadata,
    /// For a shared server: the tenants that get it. By default all do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Patterns>,
    /// The names of the secrets that are stored, such as `auth.token`.
    #[schema(read_only)]
    pub secrets: Vec<String>,
    /// Whether the operator has defined the server for all tenants. Tenants cannot see the URL or command of a shared
    /// server.
    #[schema(read_only)]
    pub shared: bool,
    /// Whether the server works. For a shared server, it is what this tenant's requests have shown. A toolset has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(read_only)]
    pub health: Option<ServerHealth>,
    /// A number that rises with every change to the server.
    #[schema(read_only)]
    pub revision: Option<i64>,
    /// When the server was created.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When the server was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// The MCP transport of a server that has a URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Streamable HTTP, falling back to HTTP+SSE.
    Auto,
    /// Streamable HTTP.
    StreamableHttp,
    /// The HTTP+SSE transport of 2024-11-05.
    Sse,
}

/// Who shares a session with a server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SessionScope {
    /// Each end user has their own session.
    #[default]
    User,
    /// The tenant's users share one session.
    Tenant,
}

/// A kind of request that a server may send to a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ClientFeature {
    /// Input from the user.
    Elicitation,
    /// A completion from a model.
    Sampling,
    /// The folders to work in.
    Roots,
}

impl Versioned for Server {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl Server {
    pub(crate) fn toolset(&self) -> Option<Toolset<'_>> {
        self.tools.as_deref().map(Toolset)
    }

    /// Whether the server is told who is calling.
    pub(crate) fn gets_identity(&self) -> bool {
        self.auth.as_ref().is_some_and(|auth| auth.kind == AuthKind::Identity)
    }

    pub(crate) fn features(&self) -> Vec<Feature> {
        let feature = |feature: &ClientFeature| match feature {
            ClientFeature::Elicitation => Feature::Elicitation,
            ClientFeature::Sampling => Feature::Sampling,
            ClientFeature::Roots => Feature::Roots,
        };
        self.client_features.iter().map(feature).collect()
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.unwrap_or(60).into())
    }

    pub(crate) fn idle_time(&self) -> Duration {
        Duration::from_secs(self.idle_seconds.unwrap_or(300).into())
    }

    pub(crate) fn action_timeout(&self) -> Duration {
        Duration::from_secs(self.action_timeout_seconds.unwrap_or(3 * 86_400).into())
    }

    /// Whether each end user brings a credential of their own.
    pub(crate) fn is_per_user(&self, config: &Config) -> bool {
        match self.kind() {
            Ok(ServerKind::Url { auth, .. } | ServerKind::OpenApi { auth }) => auth.is_some_and(|auth| auth.per_user),
            Ok(ServerKind::Template { name, .. }) => config.templates.has_per_user_variables(name),
            Ok(ServerKind::Command { .. } | ServerKind::Builtin(_) | ServerKind::Toolset) | Err(_) => false,
        }
    }

    pub(crate) fn revision_to_offer(&self) -> Result<Option<Revision>> {
        let revision = self.protocol_version.as_deref().map(str::parse).transpose();
        revision.map_err(|error| Error::invalid(format!("protocol_version: {error}")))
    }

    #[cfg(test)]
    pub(crate) fn from_json(settings: serde_json::Value) -> Self {
        serde_json::from_value(settings).expect("the settings of a server")
    }
}
