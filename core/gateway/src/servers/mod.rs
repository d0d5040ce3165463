//! A tenant's MCP servers.
//!
//! - Saving a server does not need it to be up.
//! - Its secrets are sealed, never shown again, and sent only to the place that they were stored for.
//! - Tenants run only the operator's templates, in a sandbox.

mod auth;
mod check;
mod demo;
pub(crate) mod endpoint;
mod failure;
pub mod import;
pub(crate) mod path_keys;
mod sandbox;
mod scrubber;
mod secrets;
mod settings;
mod templates;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::Value;
use toolway_mcp::RawJson;
use utoipa::IntoParams;

pub use self::{
    auth::{Auth, AuthKind},
    check::{Check, Stage},
    import::{Import, ImportOptions, ImportStatus, Imported},
    scrubber::Scrubber,
    settings::{ClientFeature, Server, SessionScope, Transport},
    templates::{Template, Templates, Variable},
};
pub(crate) use self::{check::TryServer, demo::Demo, settings::Secrets, templates::Recipe};
use crate::{
    EditOptions, Error, Gateway, Page, Paging, Result, Saved, Versioned,
    access::{Caller, Scope},
    actions::{self, Revoked},
    catalog,
    tenants::definitions::{Definition, Stored, not_own},
};

/// Which servers are meant.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ServerFilter {
    /// Only those that are disabled, or only those that are not.
    pub disabled: Option<bool>,
    /// Only those that the operator shares, or only the tenant's own.
    pub shared: Option<bool>,
}

impl ServerFilter {
    fn admits(&self, server: &LiveServer) -> bool {
        self.disabled.is_none_or(|it| it == server.settings.disabled)
            && self.shared.is_none_or(|it| it == server.is_shared)
    }
}

/// A stored server, with its secrets.
pub(crate) type LiveServer = Stored<Server>;

impl Definition for Server {
    const KIND: &'static str = "server";

    fn keeps_credentials_of(&self, old: &Self) -> bool {
        self.has_destination_of(old) && self.auth.as_ref().map(Auth::identity) == old.auth.as_ref().map(Auth::identity)
    }

    fn inheriting(self, old: &Self) -> Self {
        self.with_secrets_of(old)
    }

    /// These settings are read for each request, and never by a session.
    fn keeps_sessions_of(&self, old: &Self) -> bool {
        let Self { metadata, disabled_tools, require_approval, retry_safe, validate_arguments, .. } = old.clone();
        Self { metadata, disabled_tools, require_approval, retry_safe, validate_arguments, ..self.clone() } == *old
    }

    fn has_auth(&self) -> bool {
        self.auth.is_some()
    }

    fn client_secret(&self) -> Option<&str> {
        Some(self.auth.as_ref()?.client_secret.as_ref()?.expose())
    }

    fn supersedes_credential_of(&self, old: &Self) -> bool {
        let secrets = |server: &Self| server.auth.as_ref().map(|auth| (auth.token.clone(), auth.headers.clone()));
        secrets(self).is_some_and(|new| new != Default::default() && Some(new) != secrets(old))
    }
}

impl Versioned for Server {
    fn updated_at(&self) -> Option<DateTime<Utc>> {
        self.updated_at
    }
}

impl LiveServer {
    pub(crate) fn disables(&self, tool: &str) -> bool {
        self.settings.disabled_tools.matches_tool(&self.name, tool)
    }

    pub(crate) fn needs_approval(&self, tool: &str) -> bool {
        self.settings.require_approval.matches_tool(&self.name, tool)
    }

    pub(crate) fn is_retry_safe(&self, tool: &str) -> bool {
        self.settings.retry_safe.matches_tool(&self.name, tool)
    }

    fn shown(&self, caller: &Caller) -> Server {
        let mut shown = Server {
            name: self.name.to_string(),
            shared: self.is_shared,
            revision: Some(self.revision),
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings.redacted()
        };
        // Only the operator saves a command, so a credential among its arguments is the operator's.
        if let Some(args) = shown.args.as_mut().filter(|_| !caller.is_operator()) {
            *args = self.settings.scrubber().mask_result(RawJson::of(args)).read().unwrap_or_default();
        }
        if !self.is_shared || caller.tenant.id.is_shared() {
            return shown;
        }
        // A path or an argument can be a secret too.
        shown.auth = shown.auth.map(Auth::without_overrides);
        Server { url: None, command: None, args: None, cwd: None, metadata: Default::default(), ..shown }
    }
}

fn is_shared(caller: &Caller, name: &str) -> bool {
    caller.tenant.servers.get(name).is_some_and(|server| server.is_shared)
}

impl Gateway {
    /// A run that waits for the tenant's credential tries again once the settings have a new secret.
    async fn save_server(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        change: impl FnOnce(Option<&Server>) -> Result<Server>,
    ) -> Result<Saved<Server>> {
        let mut has_new_secret = false;
        let change = |old: Option<&Server>| {
            let new = change(old)?;
            has_new_secret = old.is_some_and(|old| !old.has_secrets_of(&new) || !new.keeps_credentials_of(old));
            Ok(new)
        };
        let saved = self.save_definition(caller, &name.parse()?, options, change).await?;
        if has_new_secret && !options.dry_run {
            // If this fails, the action can still be answered by hand.
            let _ = actions::retry_logins(self, Some(&caller.tenant.id).filter(|id| !id.is_shared()), name).await;
        }
        Ok(Saved { value: saved.value.shown(caller), created: saved.created })
    }

    /// Makes or replaces a server. Calls under way finish on the old settings. Without settings it leaves an
    /// existing server as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, or a setting is not valid or not allowed.
    pub async fn put_server(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        server: Option<Server>,
        options: &EditOptions,
    ) -> Result<Saved<Server>> {
        let change = |old: Option<&Server>| match (server, old) {
            (None, Some(old)) => Ok(old.clone()),
            (Some(new), Some(old)) => new.inheriting(old).checked(caller, &self.config),
            (new, None) => new.unwrap_or_default().checked(caller, &self.config),
        };
        self.save_server(caller, name, options, change).await
    }

    /// Changes a server by a JSON merge patch.
    ///
    /// # Errors
    /// As [`Gateway::put_server`], or there is no such server.
    pub async fn patch_server(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        patch: &Value,
        options: &EditOptions,
    ) -> Result<Server> {
        let change = |old: Option<&Server>| {
            let old = old.ok_or_else(|| not_own::<Server>(name, is_shared(caller, name)))?;
            old.patched(patch)?.checked(caller, &self.config)
        };
        Ok(self.save_server(caller, name, options, change).await?.value)
    }

    /// Gives one server, without its secrets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub fn get_server(&self, caller: &Caller, name: &str) -> Result<Server> {
        caller.require(Scope::Manage)?;
        caller
            .tenant
            .servers
            .get(name)
            .map(|server| server.shown(caller))
            .ok_or_else(|| Error::not_found("server", name))
    }

    /// Lists servers by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list_servers(&self, caller: &Caller, filter: &ServerFilter, paging: &Paging) -> Result<Page<Server>> {
        caller.require(Scope::Manage)?;
        let servers =
            caller.tenant.servers.values().filter(|server| paging.admits(&server.name) && filter.admits(server));
        paging.page(servers.map(|server| server.shown(caller)), |server| server.name.clone())
    }

    /// Deletes a server with its credentials and its pin, and closes its sessions.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub async fn delete_server(self: &Arc<Self>, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        catalog::unpin(&mut tx, name).await?;
        self.delete_definition::<Server>(tx, caller, name, options, is_shared(caller, name)).await?;
        if !options.dry_run {
            actions::cancel_impossible_approvals(self, &caller.tenant.id, Revoked::Server(name)).await;
        }
        Ok(())
    }
}
