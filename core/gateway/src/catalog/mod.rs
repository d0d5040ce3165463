//! What servers offer: tools, resources and prompts.
//!
//! - A list is cached with the connection that fetched it, so it is never seen under another credential.
//! - It is fetched again when its server says that it has changed, when it expires, or when a tool is not in it.
//! - Across servers, one that fails or is slow costs only its own entries, and is named in `errors`.
//! - A pinned server's tool is listed and called only while its definition is the pinned one. The same holds for
//!   its instructions.

pub(crate) mod alias;
mod cached;
mod changes;
pub(crate) mod digest;
mod errands;
mod instructions;
mod pins;
mod search;
mod visibility;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::join_all};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use toolway_mcp::{List, RawJson};
use utoipa::ToSchema;

pub use self::pins::{InstructionsDifference, NewPin, Pin, ToolDifference};
pub(crate) use self::{
    cached::{Age, Catalogs, Generations, KnownTool},
    errands::{GetTool, ListAnew, ListItems, ListTools, ToolList},
    instructions::{Instructions, combine_instructions, instruction_paragraphs},
    pins::{Pins, unpin},
    search::rank,
    visibility::{is_for_apps, is_for_models},
};
use crate::{
    Code, Error, Gateway, Page, Paging, Result,
    access::{Caller, Permit, Scope, Use},
    credentials::Need,
    sessions::Hold,
};

/// How long a list across servers waits for each. A server that is still starting goes on, and is in the next list.
const DEADLINE: Duration = Duration::from_secs(5);

/// Fewer than the sessions that a user may have.
const MAX_AT_ONCE: usize = 64;

/// A tool.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Tool {
    /// Its server.
    pub server: String,
    /// Its name there.
    pub name: String,
    /// The name that models see: `server__tool`, or a shortened form with a hash where that would not do.
    pub alias: String,
    /// The MCP tool, as the server sent it.
    #[schema(value_type = Object)]
    pub definition: RawJson,
}

/// A resource, or a template of resources.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Resource {
    /// Its server.
    pub server: String,
    /// Its URI, or its URI template.
    pub uri: String,
    /// The MCP resource or template, as the server sent it.
    #[schema(value_type = Object)]
    pub definition: RawJson,
}

/// A prompt.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Prompt {
    /// Its server.
    pub server: String,
    /// Its name there.
    pub name: String,
    /// The MCP prompt, as the server sent it.
    #[schema(value_type = Object)]
    pub definition: RawJson,
}

/// A server that was left out, and why.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ServerError {
    /// The server.
    pub server: String,
    /// The kind of failure.
    #[schema(value_type = String)]
    pub code: Code,
    /// The cause.
    pub detail: String,
    /// With `authorization_required`, where OAuth applies: the page at which to sign in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authorization_url: Option<String>,
    #[serde(skip)]
    pub(crate) need: Option<Arc<Need>>,
}

impl ServerError {
    pub(crate) fn new(server: &str, error: &Error) -> Self {
        let (authorization_url, need) = (error.authorization_url.clone(), error.need.clone());
        Self { server: server.to_owned(), code: error.code, detail: error.detail.clone(), authorization_url, need }
    }
}

/// One page of what servers offer.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Catalog<T> {
    /// The items, by server and then in the server's order.
    pub data: Vec<T>,
    /// The `cursor` of the next page, or null after the last.
    #[schema(required)]
    pub next_cursor: Option<String>,
    /// The servers that were left out. A list of one server fails as a whole instead.
    pub errors: Vec<ServerError>,
}

/// An item of any list.
pub(crate) struct Entry {
    pub(crate) server: String,
    /// Its name, URI or URI template.
    pub(crate) key: String,
    pub(crate) definition: RawJson,
}

pub(crate) struct Gathered<T> {
    pub(crate) items: Vec<T>,
    pub(crate) errors: Vec<ServerError>,
}

impl<T> Gathered<T> {
    fn page<U>(self, paging: &Paging, item: fn(T) -> U) -> Result<Catalog<U>> {
        let Page { data, next_cursor } = paging.slice(self.items.into_iter().map(item))?;
        Ok(Catalog { data, next_cursor, errors: self.errors })
    }
}

/// Asks all servers together. Each is asked by a task of its own, which goes on after the deadline and fills the cache.
pub(crate) async fn gather<T, F>(permits: Vec<Permit>, deadline: Duration, list: impl Fn(Permit) -> F) -> Gathered<T>
where
    T: Send + 'static,
    F: Future<Output = Result<Vec<T>>> + Send + 'static,
{
    let turns = Arc::new(Semaphore::new(MAX_AT_ONCE));
    let ask = |permit: &Permit| {
        let (turns, listing) = (turns.clone(), list(permit.clone()));
        let task = tokio::spawn(async move { turns.acquire().then(async |_turn| listing.await).await });
        timeout(deadline, task.map(|joined| joined.map_err(Error::internal)?))
    };
    let lists = join_all(permits.iter().map(ask).collect::<Vec<_>>()).await;
    let mut gathered = Gathered { items: Vec::new(), errors: Vec::new() };
    for (permit, listed) in permits.iter().zip(lists) {
        let server = &permit.server().name;
        match listed.unwrap_or_else(|_| Err(too_slow(server, deadline))) {
            Ok(items) => gathered.items.extend(items),
            Err(error) => gathered.errors.push(ServerError::new(server, &error)),
        }
    }
    gathered
}

pub(crate) fn too_slow(server: &str, deadline: Duration) -> Error {
    Error::new(Code::Timeout, format!("server `{server}`: it did not answer within {deadline:?}"))
}

/// Asks one server, whose failure is then the whole answer, or all of them.
async fn ask<T, F>(
    caller: &Caller,
    server: Option<&str>,
    wanted: Use<'_>,
    list: impl Fn(Permit) -> F,
) -> Result<Gathered<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<Vec<T>>> + Send + 'static,
{
    caller.require(Scope::Call)?;
    Ok(match server {
        Some(server) => Gathered { items: list(caller.permit(server, wanted)?).await?, errors: Vec::new() },
        None => gather(caller.permits(wanted), DEADLINE, list).await,
    })
}

impl Resource {
    fn new(Entry { server, key, definition }: Entry) -> Self {
        Self { server, uri: key, definition }
    }
}

impl Tool {
    fn new(server: &str, known: &KnownTool) -> Self {
        let (name, definition) = (known.tool.name(), known.tool.definition().clone());
        Self { server: server.to_owned(), name: name.to_owned(), alias: alias::alias(server, name), definition }
    }
}

impl Gateway {
    /// Lists the tools of one server or of all. With a `query`, only those that match it, the best first.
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
        let mut gathered = ask(caller, server, Use::SomeTools, |permit| self.clone().permitted_tools(permit)).await?;
        gathered.items = search::rank(gathered.items, query.unwrap_or_default()).await?;
        gathered.page(paging, |tool| tool)
    }

    /// Gives one tool.
    ///
    /// # Errors
    /// The caller lacks `call`, there is no such tool, or its server fails.
    pub async fn get_tool(self: &Arc<Self>, caller: &Caller, server: &str, name: &str) -> Result<Tool> {
        caller.require(Scope::Call)?;
        let errand = GetTool { name: name.to_owned(), may_be_expired: false };
        Ok(self.on_session(caller.permit(server, Use::Tool(name))?, errand).await?.0)
    }

    /// Lists the resources of one server or of all.
    ///
    /// # Errors
    /// As [`Gateway::list_tools`].
    pub async fn list_resources(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Resource>> {
        self.entries(caller, server, List::Resources).await?.page(paging, Resource::new)
    }

    /// Lists the resource templates of one server or of all.
    ///
    /// # Errors
    /// As [`Gateway::list_tools`].
    pub async fn list_resource_templates(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Resource>> {
        self.entries(caller, server, List::ResourceTemplates).await?.page(paging, Resource::new)
    }

    /// Lists the prompts of one server or of all.
    ///
    /// # Errors
    /// As [`Gateway::list_tools`].
    pub async fn list_prompts(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        paging: &Paging,
    ) -> Result<Catalog<Prompt>> {
        let prompt = |Entry { server, key, definition }| Prompt { server, name: key, definition };
        self.entries(caller, server, List::Prompts).await?.page(paging, prompt)
    }

    pub(crate) async fn permitted_tools(self: Arc<Self>, permit: Permit) -> Result<Vec<Tool>> {
        Ok(self.tool_list(permit, None).await?.permitted)
    }

    /// The `deadline` starts once the node that holds the session has been found.
    pub(crate) async fn tool_list(self: Arc<Self>, permit: Permit, deadline: Option<Duration>) -> Result<ToolList> {
        Ok(self.on_session(permit, ListTools { deadline }).await?.0)
    }

    /// The instructions of the servers whose tools the caller lists, as one text. A server that fails is left out.
    pub(crate) async fn combined_instructions(self: &Arc<Self>, caller: &Caller) -> Option<String> {
        let list = |permit| self.clone().tool_list(permit, None).map_ok(|list| vec![list]);
        let lists = gather(caller.permits(Use::SomeTools), DEADLINE, list).await.items;
        combine_instructions(lists.iter().filter_map(|list| Some((&*list.server, list.instructions.as_deref()?))))
    }

    /// All that one server or all of them have in a list.
    pub(crate) async fn entries(
        self: &Arc<Self>,
        caller: &Caller,
        server: Option<&str>,
        list: List,
    ) -> Result<Gathered<Entry>> {
        let wanted = if list == List::Tools { Use::SomeTools } else { Use::Content };
        ask(caller, server, wanted, |permit| self.clone().entries_of(permit, list)).await
    }

    async fn entries_of(self: Arc<Self>, permit: Permit, list: List) -> Result<Vec<Entry>> {
        let server = permit.server().name.to_string();
        let entry = |key, definition| Entry { server: server.clone(), key, definition };
        if list == List::Tools {
            return Ok(self
                .permitted_tools(permit)
                .await?
                .into_iter()
                .map(|it| entry(it.name, it.definition))
                .collect());
        }
        let items = self.on_session(permit, ListItems(list)).await?.0.into_iter();
        Ok(items.map(|it| entry(it.field(list.key()).unwrap_or_default(), it)).collect())
    }

    /// Looks a tool up, and on a miss looks again in a new list.
    pub(crate) async fn find_tool(
        &self,
        permit: &Permit,
        session: &Hold,
        name: &str,
        age: Age,
    ) -> Result<Arc<KnownTool>> {
        let (server, pins, asked_at) = (&permit.server().name, &permit.caller().tenant.pins, Instant::now());
        // A server that changes a tool need not say so.
        let age = if matches!(age, Age::Any) && pins.has(server) { Age::Unexpired } else { age };
        let mut is_listed = false;
        for age in [age, Age::FetchedAfter(asked_at)] {
            match self.catalogs.tools(session, age).await?.content.get(name) {
                Some(known) if pins.admit(server, known) => return Ok(known.clone()),
                found => is_listed = found.is_some(),
            }
        }
        if !is_listed {
            return Err(Error::not_found("tool", name));
        }
        let cure = format!("GET /v1/servers/{server}/pin shows the difference, and a PUT with its `digest` accepts it");
        Err(Error::new(
            Code::ToolChanged,
            format!("the tool is new or has changed since its server was pinned; {cure}"),
        ))
    }
}
