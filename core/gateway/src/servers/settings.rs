//! A server's settings, and the checks that they pass before they are saved.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolway_mcp::{Feature, Revision};
use utoipa::ToSchema;

use super::{Auth, path_keys};
use crate::{
    Config, Error, Metadata, Result, Secret,
    access::{Caller, Patterns},
    document::{check_range, http_url},
};

pub(crate) type Secrets = BTreeMap<String, Secret>;

/// An MCP server: one of `url`, `template`, `command` and `builtin`, and how to use it.
///
/// Secrets are write-only. One that a request leaves out stays, and is set aside while the server points somewhere else.
/// Read-only fields are ignored in a request, so what GET gives can be PUT back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Server {
    /// Its name.
    #[schema(read_only)]
    pub name: String,
    /// An HTTP or HTTPS URL. Its query is a secret; end the URL with `?` to remove a stored one. A key in its path is
    /// shown as `[redacted]`, and stays when that is sent back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// With `url`: the transport. By default it is found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    /// With `url`: the credential to send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth: Option<Auth>,
    /// One of the operator's templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// With `template`: the values of its variables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<BTreeMap<String, String>>)]
    pub variables: Option<Secrets>,
    /// A program to run. Only the operator may set it, and only where commands are allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// With `command`: its arguments. No shell reads them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
    /// With `command`: its environment. It inherits only `PATH`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(write_only, value_type = Option<BTreeMap<String, String>>)]
    pub env: Option<Secrets>,
    /// With `command`: the folder to run it in, in place of the gateway's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// An in-process server, such as `demo`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin: Option<String>,
    /// Whether it is out of use.
    pub disabled: bool,
    /// Tools that are neither listed nor called.
    pub disabled_tools: Patterns,
    /// Tools that run only once an action has approved the call.
    pub require_approval: Patterns,
    /// Tools that may be sent again after a crash has left their outcome unknown.
    pub retry_safe: Patterns,
    /// Whether arguments are checked against the tool's schema. True by default.
    pub validate_arguments: Option<bool>,
    /// The time for a request, which progress restarts: up to 3,600, and 60 by default.
    pub timeout_seconds: Option<u32>,
    /// How long an unused session stays open: up to 86,400, and 300 by default.
    pub idle_seconds: Option<u32>,
    /// How long an action waits for its answer: up to 30 days, and 3 by default. A question waits at most 10 minutes.
    pub action_timeout_seconds: Option<u32>,
    /// Whether each end user has sessions of their own.
    pub session_scope: SessionScope,
    /// The MCP revision to offer, such as `2025-06-18`. By default the newest that the server speaks is found.
    pub protocol_version: Option<String>,
    /// What the server may ask of callers. Nothing else is advertised to it.
    pub client_features: Vec<ClientFeature>,
    /// The `file://` URIs of the folders that the server is to work in. They answer its `roots/list`, with no action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roots: Option<Vec<String>>,
    /// Anything of yours, up to 16 KiB.
    pub metadata: Metadata,
    /// The secrets that are stored, such as `auth.token`.
    #[schema(read_only)]
    pub secrets: Vec<String>,
    /// Whether the operator has defined it for all tenants. They are not shown where it is.
    #[schema(read_only)]
    pub shared: bool,
    /// A number that rises with every change.
    #[schema(read_only)]
    pub revision: Option<i64>,
    /// When it was made.
    #[schema(read_only)]
    pub created_at: Option<DateTime<Utc>>,
    /// When it was last changed.
    #[schema(read_only)]
    pub updated_at: Option<DateTime<Utc>>,
}

/// How a URL is spoken to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Streamable HTTP, or else HTTP+SSE.
    Auto,
    /// Streamable HTTP.
    StreamableHttp,
    /// The HTTP+SSE transport of 2024-11-05.
    Sse,
}

/// Who shares a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SessionScope {
    /// Each end user has their own.
    #[default]
    User,
    /// The tenant's users share one.
    Tenant,
}

/// Something that a server may ask of a caller.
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

impl Server {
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
        self.auth.as_ref().is_some_and(|auth| auth.per_user)
            || self.template.as_ref().is_some_and(|template| config.templates.is_per_user(template))
    }

    pub(super) fn revision_to_offer(&self) -> Result<Option<Revision>> {
        let revision = self.protocol_version.as_deref().map(str::parse).transpose();
        revision.map_err(|error| Error::invalid(format!("protocol_version: {error}")))
    }

    /// Checks the settings, and gives them the one form in which equal ones compare equal.
    pub(super) fn checked(mut self, caller: &Caller, config: &Config) -> Result<Self> {
        self.check_shape()?;
        check_range("timeout_seconds", self.timeout_seconds, 1..=3600)?;
        check_range("idle_seconds", self.idle_seconds, 1..=86_400)?;
        check_range("action_timeout_seconds", self.action_timeout_seconds, 1..=30 * 86_400)?;
        if self.revision_to_offer()?.is_some_and(Revision::is_modern) && self.transport == Some(Transport::Sse) {
            return Err(Error::invalid("the transport `sse` carries only the revisions up to 2025-11-25"));
        }
        if let Some(url) = &mut self.url {
            let mut parsed = http_url("url", url)?;
            path_keys::check_whole("url", &parsed)?;
            if parsed.query() == Some("") {
                parsed.set_query(None);
            }
            self.auth.iter_mut().try_for_each(|auth| auth.check(&parsed))?;
            *url = parsed.into();
            self.transport.get_or_insert(Transport::Auto);
        }
        if self.command.is_some() {
            self.check_command(caller, config)?;
        }
        if let Some(template) = &self.template {
            config.templates.get(template, caller.tenant())?.check(self.variables.as_ref())?;
        }
        if self.session_scope == SessionScope::Tenant && self.is_per_user(config) {
            return Err(Error::invalid(
                "users who bring their own credentials cannot share a session: drop `session_scope`",
            ));
        }
        if let Some(builtin) = self.builtin.as_ref().filter(|name| !config.builtins.contains_key(*name)) {
            let known = config.builtins.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format!("there is no built-in server `{builtin}`; there are: {known}")));
        }
        if self.roots.iter().flatten().any(|root| !root.starts_with("file://")) {
            return Err(Error::invalid("each of `roots` must be a file:// URI"));
        }
        self.client_features.sort();
        self.client_features.dedup();
        Ok(Self {
            name: String::new(),
            secrets: Vec::new(),
            shared: false,
            revision: None,
            created_at: None,
            updated_at: None,
            ..self
        })
    }

    fn check_shape(&self) -> Result<()> {
        if [&self.url, &self.template, &self.command, &self.builtin].into_iter().flatten().count() != 1 {
            return Err(Error::invalid("a server has exactly one of `url`, `template`, `command` and `builtin`"));
        }
        let companions = [
            ("transport", self.transport.is_some(), "url", &self.url),
            ("auth", self.auth.is_some(), "url", &self.url),
            ("variables", self.variables.is_some(), "template", &self.template),
            ("args", self.args.is_some(), "command", &self.command),
            ("env", self.env.is_some(), "command", &self.command),
            ("cwd", self.cwd.is_some(), "command", &self.command),
        ];
        match companions.into_iter().find(|(_, is_set, _, owner)| *is_set && owner.is_none()) {
            Some((field, _, owner, _)) => Err(Error::invalid(format!("`{field}` goes only with `{owner}`"))),
            None => Ok(()),
        }
    }

    fn check_command(&self, caller: &Caller, config: &Config) -> Result<()> {
        if !config.allow_commands {
            return Err(commands_are_off());
        }
        if !caller.is_operator() {
            return Err(Error::forbidden("only the operator's token may save a `command`; tenants pick a `template`"));
        }
        let env = || self.env.iter().flatten();
        let words = self.command.iter().chain(&self.cwd).chain(self.args.iter().flatten()).map(String::as_str);
        if words.chain(env().flat_map(|(name, value)| [name, value.expose()])).any(|word| word.contains('\0')) {
            return Err(Error::invalid("`command`, `args`, `cwd` and `env` cannot hold a NUL character"));
        }
        if self.command.as_deref() == Some("") || env().any(|(name, _)| name.is_empty() || name.contains('=')) {
            return Err(Error::invalid("`command` cannot be empty, and a name in `env` cannot be empty or hold `=`"));
        }
        Ok(())
    }
}

pub(super) fn commands_are_off() -> Error {
    Error::forbidden("commands are off; the operator can write a template, or set TOOLWAY_ALLOW_COMMANDS=true")
}
