//! Lists what one server or all of a caller's servers offer, wherever their sessions are.

use std::{sync::Arc, time::Duration};

use futures_util::TryFutureExt;
use toolway_mcp::{List, RawJson};

use super::{
    Catalog, Catalogs, Deadlines, Entry, Gathered, GetTool, ListItems, ListTools, Prompt, Resource, Tool, ToolList,
    ensure_toolsets_pins_allow, instructions::combine_instructions, offered_definition,
};
use crate::{
    access::{Caller, Permit, Use},
    base::{Paging, Result, Trail, alias},
    settings::Scope,
};

/// How long a list across servers waits for each. A server that is still starting goes on, and is in the next list.
const DEADLINE: Duration = Duration::from_secs(5);

/// How long the list of one toolset waits for its sources.
const TOOLSET_DEADLINE: Duration = Duration::from_secs(10);

impl Catalogs {
    /// Runs `list` for one server, whose failure is then the error, or for all servers.
    async fn list_one_or_all<T, F>(
        &self,
        caller: &Caller,
        server: Option<&str>,
        wanted: Use<'_>,
        list: impl Fn(Permit) -> F,
    ) -> Result<Gathered<T>>
    where
        F: Future<Output = Result<Vec<T>>>,
    {
        caller.require(Scope::Call)?;
        Ok(match server {
            Some(server) => Gathered { items: list(caller.permit(server, wanted)?).await?, errors: Vec::new() },
            None => self.gather(caller.permits(wanted), DEADLINE, list).await,
        })
    }

    /// Lists the tools of one server or of all. With a `query`, it lists only those that match, the best first.
    ///
    /// # Errors
    /// The caller lacks `call`, or the one server does not exist or fails.
    pub async fn list_tools(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        query: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Tool>> {
        let mut gathered = self.permitted_tools(caller, server).await?;
        gathered.items = self.rank(gathered.items, query.unwrap_or_default()).await?;
        gathered.into_page(paging, |tool| tool)
    }

    /// Returns one tool.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such tool, or its server fails.
    pub async fn get_tool(self: &Arc<Self>, caller: &Caller, server: &str, name: &str) -> Result<Tool> {
        caller.require(Scope::Call)?;
        let permit = self.permit_for_call(caller, server, name).await?;
        let source = self.sessions.run(self, permit.clone(), GetTool { name: name.to_owned() }).await?.0;
        ensure_toolsets_pins_allow(&permit, name, &source.definition)?;
        Ok(Tool {
            server: server.to_owned(),
            name: name.to_owned(),
            alias: alias::alias(server, name),
            definition: offered_definition(&permit, &source.definition),
            known: None,
            ..source
        })
    }

    /// Lists the resources of one server or of all.
    ///
    /// # Errors
    /// The same as for [`Catalogs::list_tools`].
    pub async fn list_resources(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Resource>> {
        self.entries(caller, server, List::Resources).await?.into_page(paging, Entry::into_resource)
    }

    /// Lists the resource templates of one server or of all.
    ///
    /// # Errors
    /// The same as for [`Catalogs::list_tools`].
    pub async fn list_resource_templates(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Resource>> {
        self.entries(caller, server, List::ResourceTemplates).await?.into_page(paging, Entry::into_resource)
    }

    /// Lists the prompts of one server or of all.
    ///
    /// # Errors
    /// The same as for [`Catalogs::list_tools`].
    pub async fn list_prompts(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Prompt>> {
        self.entries(caller, server, List::Prompts).await?.into_page(paging, Entry::into_prompt)
    }

    /// The tools of one server or of all. The list of one toolset fails only if all of its sources do.
    pub(crate) async fn permitted_tools(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
    ) -> Result<Gathered<Tool>> {
        let deadlines = Deadlines::within(if server.is_some() { TOOLSET_DEADLINE } else { DEADLINE });
        let list = |permit| self.clone().tool_list(permit, deadlines).map_ok(|list| vec![list]);
        let Gathered { items, errors } =
            self.list_one_or_all(caller, server, Use::SomeTools, list).await?.without_failed_toolsets();
        match errors.first() {
            Some(error) if server.is_some() && items.is_empty() => Err(error.to_error()),
            _ => Ok(Gathered { items: items.into_iter().flat_map(|list| list.permitted).collect(), errors }),
        }
    }

    /// One server's tools and instructions.
    pub(crate) async fn tool_list(self: Arc<Self>, permit: Permit, deadlines: Deadlines) -> Result<ToolList> {
        if permit.toolset().is_some() {
            return self.list_toolset(permit, deadlines).await;
        }
        Ok(self.sessions.run(&self, permit, ListTools { deadline: deadlines.per_server }).await?.0)
    }

    /// The instructions of all the servers whose tools the caller may list, as one text. A server that fails is left
    /// out.
    pub(crate) async fn combined_instructions(self: &Arc<Self>, caller: &Caller) -> Option<String> {
        let list = |permit| self.clone().tool_list(permit, Deadlines::within(DEADLINE)).map_ok(|list| vec![list]);
        let lists = self.gather(caller.permits(Use::SomeTools), DEADLINE, list).await.items;
        combine_instructions(lists.iter().filter_map(|list| Some((&*list.server, list.instructions.as_deref()?))))
    }

    /// All items of one kind, without paging, of one server or of all.
    pub(crate) async fn entries(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        list: List,
    ) -> Result<Gathered<Entry>> {
        if list != List::Tools {
            return self.list_one_or_all(caller, server, Use::Content, |it| self.clone().entries_of(it, list)).await;
        }

        let Gathered { items, errors } = self.permitted_tools(caller, server).await?;
        let entry = |tool: Tool| {
            let may_be_changed = caller.tenant.policy.about(tool.names()).any(|rule| rule.may_change_results());
            let definition =
                if may_be_changed { without_strict_output_schema(tool.definition) } else { tool.definition };
            Entry { server: tool.server, key: tool.name, definition }
        };
        Ok(Gathered { items: items.into_iter().map(entry).collect(), errors })
    }

    async fn entries_of(self: Arc<Self>, permit: Permit, list: List) -> Result<Vec<Entry>> {
        if permit.server().has_only_tools() {
            return Ok(Vec::new());
        }

        let server = permit.server().name.to_string();
        let caller = permit.caller().clone();
        let mut items = self.sessions.run(&self, permit, ListItems(list)).await?.0;
        // Unlike the other lists, this one has a customer's data.
        if list == List::Resources
            && let Some(screen) = caller.content_screen(&server).await?
        {
            items = screen.redact(RawJson::array(items), &mut Trail::default()).await?.items();
        }

        let entry = |item: RawJson| Entry {
            server: server.clone(),
            key: item.field(list.key()).unwrap_or_default(),
            definition: item,
        };
        Ok(items.into_iter().map(entry).collect())
    }
}

/// MCP clients check a result against its tool's `outputSchema`, and drop the whole result if it does not fit. So the
/// schema is left out if `[redacted]` in place of a value might not fit it.
fn without_strict_output_schema(definition: RawJson) -> RawJson {
    let constraints =
        ["integer", "number", "format", "pattern", "enum", "const", "minLength", "maxLength", "uniqueItems"];
    let is_strict = |schema: RawJson| constraints.iter().any(|word| schema.as_str().contains(&format!("\"{word}\"")));
    if definition.get("outputSchema").is_some_and(is_strict) {
        definition.with("outputSchema", None)
    } else {
        definition
    }
}
