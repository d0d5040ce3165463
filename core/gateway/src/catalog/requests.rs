//! The requests that read a session's lists. They run on the node that holds the session, where its lists are cached.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use toolway_mcp::{List, RawJson};

use super::{
    Catalogs, ServerError, Tool,
    cache::{CachedList, FetchedList},
    gather::too_slow,
    instructions, permitted_instructions,
};
use crate::{
    access::{Permit, Use},
    base::{Age, Result},
    rpc::Json,
    sessions::{Connection, SessionGuard, SessionRequest},
};

/// The memory that a resource or prompt takes beside its definition.
const ITEM_OVERHEAD_BYTES: usize = 32;

/// Lists the tools that the caller may call.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListTools {
    /// How long to wait for the server. A listing that takes longer goes on, and fills the cache.
    pub(super) deadline: Option<Duration>,
}

/// One server's tools, as one caller sees them.
#[derive(Serialize, Deserialize)]
pub(crate) struct ToolList {
    pub(crate) server: String,
    pub(crate) permitted: Vec<Tool>,
    /// The names of the server's other tools. They are never shown to the caller.
    pub(crate) withheld: Vec<String>,
    /// The server's instructions, masked and truncated. There are none if they differ from the server's pin, or if the
    /// caller may use nothing of the server.
    pub(crate) instructions: Option<String>,
    /// For a toolset: its sources that have failed.
    #[serde(skip)]
    pub(crate) errors: Vec<ServerError>,
    /// For a toolset: whether all of its sources have failed.
    #[serde(skip)]
    pub(crate) has_failed: bool,
}

impl SessionRequest for ListTools {
    const NAME: &str = "list_tools";
    type Handler = Catalogs;
    type Output = Json<ToolList>;

    fn wanted(&self) -> Use<'_> {
        Use::SomeTools
    }

    async fn run(self, catalogs: &Arc<Catalogs>, permit: Permit, session: SessionGuard) -> Result<Self::Output> {
        let server = permit.server().name.clone();
        let listing = catalogs.clone().list_for_caller(permit, session);
        let list = match self.deadline {
            Some(deadline) => timeout(deadline, listing).await.map_err(|_| too_slow(&server, deadline))?,
            None => listing.await,
        };
        list.map(Json)
    }
}

impl Catalogs {
    async fn list_for_caller(self: Arc<Self>, permit: Permit, session: SessionGuard) -> Result<ToolList> {
        let server = &permit.server().name;
        self.prefetch(&session, List::Tools).await?;
        let tools = self.tools(&session, Age::Any).await?;
        let instructions = permitted_instructions(&permit, &session).await?;

        let mut permitted = Vec::new();
        let mut withheld = Vec::new();
        for known in &tools.all {
            if permit.covers(known.tool.name()) && known.passes_pin(&permit) {
                permitted.push(Tool::new(server, known));
            } else {
                withheld.push(known.tool.name().to_owned());
            }
        }

        let may_use_server = !permitted.is_empty() || permit.covers_content();
        let instructions = if may_use_server { instructions.map(instructions::truncate) } else { None };
        Ok(ToolList {
            server: server.to_string(),
            permitted,
            withheld,
            instructions,
            errors: Vec::new(),
            has_failed: false,
        })
    }
}

/// Finds one tool by its name.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetTool {
    pub(super) name: String,
}

impl SessionRequest for GetTool {
    const NAME: &str = "get_tool";
    type Handler = Catalogs;
    type Output = Json<Tool>;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.name)
    }

    async fn run(self, catalogs: &Arc<Catalogs>, permit: Permit, session: SessionGuard) -> Result<Self::Output> {
        let known = catalogs.find_tool(&permit, &session, permit.own_name(&self.name), Age::Unexpired).await?;
        Ok(Json(Tool::new(&permit.server().name, &known)))
    }
}

/// Lists resources, resource templates or prompts.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListItems(pub(super) List);

impl SessionRequest for ListItems {
    const NAME: &str = "list_items";
    type Handler = Catalogs;
    type Output = Json<Vec<RawJson>>;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, catalogs: &Arc<Catalogs>, _: Permit, session: SessionGuard) -> Result<Self::Output> {
        let Self(list) = self;
        catalogs.prefetch(&session, list).await?;
        Ok(Json(catalogs.items(&session, list, Age::Any).await?.content.clone()))
    }
}

impl Catalogs {
    /// All resources, resource templates or prompts of the session's server.
    pub(super) async fn items(
        &self,
        session: &SessionGuard,
        list: List,
        age: Age,
    ) -> Result<Arc<CachedList<Vec<RawJson>>>> {
        let fetch = || async {
            let request = |connection: Arc<Connection>| async move { connection.mcp()?.list(list).await };
            let listing = session.read(list.method(), request).await?;
            let bytes = listing.items.iter().map(|item| item.as_bytes().len() + ITEM_OVERHEAD_BYTES).sum();
            Ok(FetchedList { content: listing.items, ttl: listing.ttl, bytes })
        };
        self.other_lists.get(session, list, age, fetch).await
    }
}
