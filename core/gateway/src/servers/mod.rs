//! The operations that manage a tenant's MCP servers.
//!
//! - A server does not have to be reachable to be saved.
//! - Its secrets are sealed, never shown again, and sent only to the destination that they were stored for.
//! - Tenants can run only the operator's templates, in a sandbox.

mod import;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use toolway_mcp::RawJson;
use utoipa::IntoParams;

pub use self::import::{Import, ImportOptions, ImportStatus, Imported};
use crate::{
    access::Caller,
    base::{AsyncPublisher, EditOptions, Error, Page, Paging, Result, Saved, TenantId},
    catalog::Catalogs,
    definitions::{Definitions, not_owned},
    descriptions::{Descriptions, InlineChange},
    health::{self, Health},
    settings::{Config, Definition, OpenApi, Scope, Server, ServerHealth, StoredServer, Template, ToolsetEntry},
    store::Db,
    tenants::store::pins,
};

/// Which servers to list.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ServerFilter {
    /// With `true`, list only the disabled servers. With `false`, list only the others.
    pub disabled: Option<bool>,
    /// With `true`, list only the servers that the operator shares. With `false`, list only the tenant's own.
    pub shared: Option<bool>,
}

impl ServerFilter {
    fn matches(&self, server: &StoredServer) -> bool {
        self.disabled.is_none_or(|disabled| disabled == server.settings.disabled)
            && self.shared.is_none_or(|shared| shared == server.is_shared)
    }
}

/// A committed edit that affects what is waiting on a server.
pub(crate) enum ServerChange {
    /// The server has other secrets or credentials now, so whatever waits for the tenant's credential can try again.
    /// `tenant` is `None` for a shared server, which affects every tenant.
    SecretReplaced { tenant: Option<TenantId>, server: String },
    /// The server is gone, so the calls that wait for approval cannot be sent any more.
    Deleted { tenant: TenantId, server: String },
}

/// The MCP servers of all tenants.
pub struct Servers {
    config: Arc<Config>,
    db: Arc<Db>,
    definitions: Arc<Definitions>,
    descriptions: Arc<Descriptions>,
    health: Arc<Health>,
    catalogs: Arc<Catalogs>,
    pub(crate) events: AsyncPublisher<ServerChange>,
}

impl Servers {
    pub(crate) fn new(
        config: Arc<Config>,
        db: Arc<Db>,
        definitions: Arc<Definitions>,
        descriptions: Arc<Descriptions>,
        health: Arc<Health>,
        catalogs: Arc<Catalogs>,
    ) -> Arc<Self> {
        Arc::new(Self { config, db, definitions, descriptions, health, catalogs, events: AsyncPublisher::new() })
    }

    /// Creates or replaces a server. Calls that are under way finish with the old settings. If `server` is `None`, an
    /// existing server stays as it is.
    ///
    /// # Errors
    /// The caller lacks `manage`, or a setting is not valid or not allowed.
    pub async fn put(
        &self,
        caller: &Caller,
        name: &str,
        mut server: Option<Server>,
        options: &EditOptions,
    ) -> Result<Saved<Server>> {
        self.ensure_distinct_names(caller, name, server.as_ref().and_then(|server| server.tools.clone())).await?;
        let inline = match &mut server {
            Some(server) => self.prepare_description(caller, &mut server.openapi).await?,
            None => InlineChange::Keep,
        };
        let edit = |old: Option<&Server>| match (server, old) {
            (None, Some(old)) => Ok(old.clone()),
            (Some(new), Some(old)) => new.with_secrets_of(old).checked(caller, &self.config),
            (new, None) => new.unwrap_or_default().checked(caller, &self.config),
        };
        self.save(caller, name, options, &inline, edit).await
    }

    /// Changes a server by a JSON merge patch. A description is never merged, so a new one is given as `openapi`, and
    /// the patch can only remove it.
    ///
    /// # Errors
    /// As for [`Servers::put`], or there is no such server.
    pub async fn patch(
        &self,
        caller: &Caller,
        name: &str,
        mut patch: Value,
        mut openapi: Option<OpenApi>,
        options: &EditOptions,
    ) -> Result<Server> {
        self.ensure_distinct_names(caller, name, serde_json::from_value(patch["tools"].clone()).ok()).await?;
        let mut inline = InlineChange::Keep;
        if let Some(members) =
            patch.as_object_mut().filter(|members| openapi.is_some() || members.contains_key("openapi"))
        {
            if members.get("openapi").is_some_and(|value| !value.is_null()) {
                return Err(Error::invalid("a description cannot be merged; give it apart from the patch"));
            }
            inline = self.prepare_description(caller, &mut openapi).await?;
            members.insert("openapi".into(), serde_json::to_value(openapi).map_err(Error::internal)?);
        }

        let edit = |old: Option<&Server>| {
            let old = old.ok_or_else(|| not_owned(name, caller.tenant.servers.get(name)))?;
            old.patched(&patch)?.checked(caller, &self.config)
        };
        Ok(self.save(caller, name, options, &inline, edit).await?.value)
    }

    /// This reads a whole description, so it comes before the edit takes the tenant's lock.
    async fn prepare_description(&self, caller: &Caller, openapi: &mut Option<OpenApi>) -> Result<InlineChange> {
        caller.require(Scope::Manage)?;
        self.descriptions.prepare(&caller.tenant, openapi).await
    }

    /// Returns the inline description of an OpenAPI service, as JSON.
    ///
    /// # Errors
    /// The caller lacks `manage`, or has no server of that name with an inline description.
    pub async fn description(&self, caller: &Caller, name: &str) -> Result<RawJson> {
        caller.require(Scope::Manage)?;
        let server = caller.tenant.servers.get(name).ok_or_else(|| Error::not_found("server", name))?;
        match server.shown(caller).stored_description() {
            Some(stored) => self.descriptions.document(&caller.tenant, name, &stored.digest).await,
            None => Err(Error::not_found("inline description of the server", name)),
        }
    }

    /// This asks a toolset's sources, so it comes before the edit takes the tenant's lock.
    async fn ensure_distinct_names(&self, caller: &Caller, name: &str, tools: Option<Vec<ToolsetEntry>>) -> Result<()> {
        if tools.is_none() {
            return Ok(());
        }
        caller.require(Scope::Manage)?;
        let toolset = Server { tools, ..Server::default() }.checked(caller, &self.config)?;
        self.catalogs.ensure_distinct_names(caller, name, toolset).await
    }

    /// Returns one server, without its secrets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub async fn get(&self, caller: &Caller, name: &str) -> Result<Server> {
        caller.require(Scope::Manage)?;
        let server = caller.tenant.servers.get(name).ok_or_else(|| Error::not_found("server", name))?;
        Ok(self.shown(caller, &[server]).await?.remove(0))
    }

    /// Lists servers by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub async fn list(&self, caller: &Caller, filter: &ServerFilter, paging: &Paging) -> Result<Page<Server>> {
        caller.require(Scope::Manage)?;
        let servers = caller.tenant.servers.values();
        let listed = servers.filter(|server| paging.admits(&server.name) && filter.matches(server));
        let page = paging.page(listed.map(Arc::as_ref), |server| server.name.to_string())?;
        Ok(Page { data: self.shown(caller, &page.data).await?, next_cursor: page.next_cursor })
    }

    /// The servers without their secrets, and with their health.
    async fn shown(&self, caller: &Caller, servers: &[&StoredServer]) -> Result<Vec<Server>> {
        let healths = self.health.read(caller, servers).await?;
        let shown = servers.iter().zip(healths).map(|(server, health)| with_health(server.shown(caller), Some(health)));
        Ok(shown.collect())
    }

    /// Deletes a server with its credentials and its pin, and closes its sessions.
    ///
    /// # Errors
    /// The caller lacks `manage`, or there is no such server.
    pub async fn delete(&self, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require(Scope::Manage)?;
        let mut tx = self.db.begin(caller).await?;
        InlineChange::Remove.write(&mut tx, &caller.tenant, name).await?;
        pins::delete(&mut tx, name).await?;
        health::delete(&mut tx, name).await?;
        self.definitions.delete(tx, caller, name, options, caller.tenant.servers.get(name)).await?;

        if !options.dry_run {
            let tenant = caller.tenant.id.clone();
            self.events.publish(ServerChange::Deleted { tenant, server: name.to_owned() }).await;
        }
        Ok(())
    }

    /// Lists the templates that the caller's tenant may use, by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list_templates(&self, caller: &Caller, paging: &Paging) -> Result<Page<Template>> {
        caller.require(Scope::Manage)?;
        let templates = self.config.templates.available_to(caller.tenant());
        paging.page(templates.filter(|template| paging.admits(&template.name)), |template| template.name.clone())
    }

    /// Saves the settings that `edit` returns, and publishes the change if the server's secrets are different now.
    async fn save(
        &self,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        inline: &InlineChange,
        edit: impl FnOnce(Option<&Server>) -> Result<Server>,
    ) -> Result<Saved<Server>> {
        let mut has_new_secret = false;
        let edit_and_compare = |old: Option<&Server>| {
            let new = edit(old)?;
            if new.stored_description() != inline.applied_to(old.and_then(Server::stored_description)) {
                return Err(Error::invalid(
                    "`openapi` names a description that the server does not have; send the description itself",
                ));
            }
            if let Some(toolset) = new.toolset() {
                caller.check_toolset(name, toolset)?;
            }
            // A token's audience is the URL, so a restricted key could otherwise call any server that trusts the tenant.
            if new.gets_identity()
                && !old.is_some_and(|old| old.gets_identity() && old.url == new.url && old.openapi == new.openapi)
                && caller.has_allowed_tools()
            {
                return Err(Error::forbidden(
                    "only a key without `allowed_tools` can send identity tokens to a new URL",
                ));
            }
            has_new_secret = old.is_some_and(|old| !old.has_secrets_of(&new) || !new.keeps_credentials_of(old));
            Ok(new)
        };
        let name_to_save = name.parse()?;
        let mut tx = self.db.begin(caller).await?;
        if !options.dry_run {
            inline.write(&mut tx, &caller.tenant, name).await?;
        }
        let saved = self.definitions.save_in(tx, caller, &name_to_save, options, edit_and_compare).await?;

        if has_new_secret && !options.dry_run {
            let tenant = Some(caller.tenant.id.clone()).filter(|id| !id.is_shared());
            self.events.publish(ServerChange::SecretReplaced { tenant, server: name.to_owned() }).await;
        }
        // The edit has been committed, so failing to read the health must not look like a refusal.
        let health = self.health.read(caller, &[&saved.value]).await.ok().and_then(|mut healths| healths.pop());
        Ok(Saved { value: with_health(saved.value.shown(caller), health), created: saved.created })
    }
}

/// A toolset has no health of its own.
fn with_health(server: Server, health: Option<ServerHealth>) -> Server {
    if server.tools.is_some() { server } else { Server { health, ..server } }
}
