//! Lists what one server or all of a caller's servers offer, wherever their sessions are.

use std::{sync::Arc, time::Duration};

use futures_util::TryFutureExt;
use toolway_mcp::List;

use super::{
    Catalog, Catalogs, Entry, Gathered, GetTool, ListItems, ListTools, Prompt, Resource, Tool, ToolList,
    instructions::combine_instructions, rank,
};
use crate::{
    access::{Caller, Permit, Use},
    base::{Paging, Result},
    settings::Scope,
};

/// How long a list across servers waits for each. A server that is still starting goes on, and is in the next list.
const DEADLINE: Duration = Duration::from_secs(5);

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
        let list = |permit| self.clone().permitted_tools(permit);
        let mut gathered = self.list_one_or_all(caller, server, Use::SomeTools, list).await?;
        gathered.items = rank(gathered.items, query.unwrap_or_default()).await?;
        gathered.into_page(paging, |tool| tool)
    }

    /// Returns one tool.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such tool, or its server fails.
    pub async fn get_tool(self: &Arc<Self>, caller: &Caller, server: &str, name: &str) -> Result<Tool> {
        caller.require(Scope::Call)?;
        let permit = caller.permit(server, Use::Tool(name))?;
        Ok(self.sessions.run(self, permit, GetTool { name: name.to_owned() }).await?.0)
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

    async fn permitted_tools(self: Arc<Self>, permit: Permit) -> Result<Vec<Tool>> {
        Ok(self.tool_list(permit, None).await?.permitted)
    }

    /// One server's tools and instructions. The `deadline` starts once the node that holds the session has been found.
    pub(crate) async fn tool_list(self: Arc<Self>, permit: Permit, deadline: Option<Duration>) -> Result<ToolList> {
        Ok(self.sessions.run(&self, permit, ListTools { deadline }).await?.0)
    }

    /// The instructions of all the servers whose tools the caller may list, as one text. A server that fails is left
    /// out.
    pub(crate) async fn combined_instructions(self: &Arc<Self>, caller: &Caller) -> Option<String> {
        let list = |permit| self.clone().tool_list(permit, None).map_ok(|list| vec![list]);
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
        let wanted = if list == List::Tools { Use::SomeTools } else { Use::Content };
        self.list_one_or_all(caller, server, wanted, |permit| self.clone().entries_of(permit, list)).await
    }

    async fn entries_of(self: Arc<Self>, permit: Permit, list: List) -> Result<Vec<Entry>> {
        let server = permit.server().name.to_string();
        let entry = |key, definition| Entry { server: server.clone(), key, definition };
        if list == List::Tools {
            let tools = self.permitted_tools(permit).await?;
            return Ok(tools.into_iter().map(|tool| entry(tool.name, tool.definition)).collect());
        }
        let items = self.sessions.run(&self, permit, ListItems(list)).await?.0;
        Ok(items.into_iter().map(|item| entry(item.field(list.key()).unwrap_or_default(), item)).collect())
    }
}
