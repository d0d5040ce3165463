//! The operations that manage a tenant's agents. An agent is the options of a run, stored under a name.
//!
//! Only a caller that manages the whole tenant sees an agent's settings.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    access::Caller,
    base::{Code, EditOptions, Error, Name, Page, Paging, Result, Saved, document},
    definitions::{Definitions, not_owned},
    runs,
    settings::{Agent, Definition},
    store::Db,
};

/// The agents of all tenants.
pub struct Agents {
    db: Arc<Db>,
    definitions: Arc<Definitions>,
}

impl Agents {
    pub(crate) fn new(db: Arc<Db>, definitions: Arc<Definitions>) -> Arc<Self> {
        Arc::new(Self { db, definitions })
    }

    /// Creates or replaces an agent. If `agent` is `None`, an existing one stays as it is, and a new one has no options.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or an option is not valid.
    pub async fn put(
        &self,
        caller: &Caller,
        name: &str,
        agent: Option<Agent>,
        options: &EditOptions,
    ) -> Result<Saved<Agent>> {
        let edit = |old: Option<&Agent>| Ok(agent.as_ref().or(old).cloned().unwrap_or_default());
        self.save(caller, name, options, edit).await
    }

    /// Changes an agent by a JSON merge patch.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, it has no such agent, or the result is not valid.
    pub async fn patch(&self, caller: &Caller, name: &str, patch: &Value, options: &EditOptions) -> Result<Agent> {
        let edit = |old: Option<&Agent>| {
            document::patched(old.ok_or_else(|| not_owned(name, caller.tenant.agents.get(name)))?, patch)
        };
        Ok(self.save(caller, name, options, edit).await?.value)
    }

    /// Compiling schemas is too slow to do under the tenant's lock. So those of a preview are checked first.
    async fn save(
        &self,
        caller: &Caller,
        name: &str,
        options: &EditOptions,
        edit: impl Fn(Option<&Agent>) -> Result<Agent>,
    ) -> Result<Saved<Agent>> {
        caller.require_whole_tenant("agents")?;
        let name: Name = name.parse()?;
        let draft = self.definitions.preview(caller, &name, options, |old| edit(old)?.checked(caller.into())).await?;
        runs::check_schemas(draft.output_schema.as_ref(), draft.tools.as_deref()).await?;

        let edit_as_checked = |old: Option<&Agent>| {
            let agent = edit(old)?.checked(caller.into())?;
            if (&agent.output_schema, &agent.tools) != (&draft.output_schema, &draft.tools) {
                return Err(Error::new(Code::Conflict, "the agent was changed at the same time; try again"));
            }
            if old != Some(&agent) {
                runs::check_agent(caller, &agent)?;
            }
            Ok(agent)
        };
        let saved = self.definitions.save(caller, &name, options, edit_as_checked).await?;
        Ok(Saved { value: saved.value.shown(caller), created: saved.created })
    }

    /// Returns one agent.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or there is no such agent.
    pub fn get(&self, caller: &Caller, name: &str) -> Result<Agent> {
        caller.require_whole_tenant("agents")?;
        Ok(caller.tenant.agents.get(name).ok_or_else(|| Error::not_found(Agent::KIND, name))?.shown(caller))
    }

    /// Lists agents by name, with the shared ones that the tenant gets.
    ///
    /// # Errors
    /// The caller lacks `manage`, or sees only part of its tenant.
    pub fn list(&self, caller: &Caller, paging: &Paging) -> Result<Page<Agent>> {
        caller.require_whole_tenant("agents")?;
        let agents = caller.tenant.agents.values().filter(|agent| paging.admits(&agent.name));
        paging.page(agents.map(|agent| agent.shown(caller)), |agent| agent.name.clone())
    }

    /// Deletes an agent. Its runs that are under way go on.
    ///
    /// # Errors
    /// The caller lacks `manage` or sees only part of its tenant, or it has no such agent.
    pub async fn delete(&self, caller: &Caller, name: &str, options: &EditOptions) -> Result<()> {
        caller.require_whole_tenant("agents")?;
        let tx = self.db.begin(caller).await?;
        self.definitions.delete(tx, caller, name, options, caller.tenant.agents.get(name)).await
    }
}
