//! What is asked of the node that holds a session, and with it the session's lists.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};
use toolway_mcp::{List, RawJson};

use super::{Age, Tool, too_slow};
use crate::{
    Error, Result,
    access::{Permit, Use},
    cluster::hop::{Errand, Json},
    sessions::Hold,
};

/// The tools that the caller may call.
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
    /// The names of the other tools. They are never shown to the caller.
    pub(crate) withheld: Vec<String>,
}

impl Errand for ListTools {
    const NAME: &str = "list_tools";
    type Output = Json<ToolList>;

    fn wanted(&self) -> Use<'_> {
        Use::SomeTools
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        let (server, pins) = (&permit.server().name, &permit.caller().tenant.pins);
        let listing = async move { session.gateway.catalogs.tools(&session, Age::Unexpired).await };
        let tools = match self.deadline {
            Some(deadline) => {
                let joined = timeout(deadline, tokio::spawn(listing)).await.map_err(|_| too_slow(server, deadline))?;
                joined.map_err(Error::internal)??
            }
            None => listing.await?,
        };
        let mut list = ToolList { server: server.to_string(), permitted: Vec::new(), withheld: Vec::new() };
        for known in &tools.content.all {
            if permit.covers(known.tool.name()) && pins.admit(server, known) {
                list.permitted.push(Tool::new(server, known));
            } else {
                list.withheld.push(known.tool.name().to_owned());
            }
        }
        Ok(Json(list))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GetTool {
    pub(super) name: String,
    /// Whether a definition from an expired list will do, as it does for a call.
    pub(super) may_be_expired: bool,
}

impl Errand for GetTool {
    const NAME: &str = "get_tool";
    type Output = Json<Tool>;

    fn wanted(&self) -> Use<'_> {
        Use::Tool(&self.name)
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        let age = if self.may_be_expired { Age::Any } else { Age::Unexpired };
        let known = session.gateway.find_tool(&permit, &session, &self.name, age).await?;
        Ok(Json(Tool::new(&permit.server().name, &known)))
    }
}

/// Resources, their templates, or prompts.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListItems(pub(super) List);

impl Errand for ListItems {
    const NAME: &str = "list_items";
    type Output = Json<Vec<RawJson>>;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, _: Permit, session: Hold) -> Result<Self::Output> {
        Ok(Json(session.gateway.catalogs.others(&session, self.0, Age::Unexpired).await?.content.clone()))
    }
}

/// All tools as the server lists them now, whatever is pinned.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListAnew;

#[derive(Serialize, Deserialize)]
pub(crate) struct Digested {
    pub(super) name: String,
    pub(super) definition: RawJson,
    pub(super) digest: String,
}

impl Errand for ListAnew {
    const NAME: &str = "list_anew";
    type Output = Json<Vec<Digested>>;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, _: Permit, session: Hold) -> Result<Self::Output> {
        let tools = session.gateway.catalogs.tools(&session, Age::FetchedAfter(Instant::now())).await?;
        let digested = tools.content.all.iter().map(|known| Digested {
            name: known.tool.name().to_owned(),
            definition: known.tool.definition().clone(),
            digest: known.digest().to_owned(),
        });
        Ok(Json(digested.collect()))
    }
}
