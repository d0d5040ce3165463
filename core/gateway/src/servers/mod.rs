//! A tenant's MCP servers.
//!
//! - Saving a server does not need it to be up.
//! - Its secrets are sealed, never shown again, and sent only to the place that they were stored for.
//! - Tenants run only the operator's templates, in a sandbox.

mod check;
mod demo;
pub(crate) mod endpoint;
mod failure;
mod import;
mod sandbox;
mod secrets;
mod settings;
mod templates;

use std::sync::Arc;

use serde_json::Value;

pub(crate) use self::demo::Demo;
pub use self::{
    check::{Check, Stage},
    import::{Import, ImportStatus, Imported},
    settings::{Auth, AuthKind, ClientFeature, Server, SessionScope, Transport},
    templates::{Template, Templates, Variable},
};
use crate::{
    Error, Gateway, Page, Paging, Result, Saved,
    access::{Caller, Scope},
    tenants::definitions::{Definition, Stored},
};

/// A stored server, with its secrets.
pub(crate) type LiveServer = Stored<Server>;

impl Definition for Server {
    const KIND: &'static str = "server";
}

impl LiveServer {
    fn shown(&self) -> Server {
        Server {
            name: self.name.to_string(),
            revision: Some(self.revision),
            created_at: Some(self.created_at),
            updated_at: Some(self.updated_at),
            ..self.settings.redacted()
        }
    }
}

impl Gateway {
    /// Makes or replaces a server. Calls under way finish on the old settings.
    ///
    /// # Errors
    /// The caller lacks `manage`, or a setting is not valid or not allowed.
    pub async fn put_server(self: &Arc<Self>, caller: &Caller, name: &str, server: Server) -> Result<Saved<Server>> {
        let change = |old: Option<&Server>| match old {
            Some(old) => server.inheriting(old).checked(caller, &self.config),
            None => server.checked(caller, &self.config),
        };
        let saved = self.save_definition(caller, &name.parse()?, change).await?;
        Ok(Saved { value: saved.value.shown(), created: saved.created })
    }

    /// Changes a server by a JSON merge patch.
    ///
    /// # Errors
    /// As [`Gateway::put_server`], or there is no such server.
    pub async fn patch_server(self: &Arc<Self>, caller: &Caller, name: &str, patch: &Value) -> Result<Server> {
        let change = |old: Option<&Server>| {
            old.ok_or_else(|| Error::not_found("server", name))?.patched(patch)?.checked(caller, &self.config)
        };
        Ok(self.save_definition(caller, &name.parse()?, change).await?.value.shown())
    }

    /// Gives one server, without its secrets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub fn get_server(&self, caller: &Caller, name: &str) -> Result<Server> {
        caller.require(Scope::Manage)?;
        caller.tenant.servers.get(name).map(|server| server.shown()).ok_or_else(|| Error::not_found("server", name))
    }

    /// Lists servers by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list_servers(&self, caller: &Caller, paging: &Paging) -> Result<Page<Server>> {
        caller.require(Scope::Manage)?;
        let servers = caller.tenant.servers.values().filter(|server| paging.admits(&server.name));
        paging.page(servers.map(|server| server.shown()), |server| server.name.clone())
    }

    /// Deletes a server and closes its sessions.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub async fn delete_server(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<()> {
        self.delete_definition::<Server>(caller, name).await
    }
}
