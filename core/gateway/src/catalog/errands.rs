//! What is asked of the node that holds a session, and with it the session's lists.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};
use toolway_mcp::{List, RawJson};

use super::{Age, Instructions, Tool, instructions, too_slow};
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
    /// The server's instructions, masked and cut to their limit. There are none if they differ from its pin, or if the
    /// caller can use nothing of the server.
    #[serde(default)]
    pub(crate) instructions: Option<String>,
}

impl Errand for ListTools {
    const NAME: &str = "list_tools";
    type Output = Json<ToolList>;

    fn wanted(&self) -> Use<'_> {
        Use::SomeTools
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        let (server, pins) = (&permit.server().name, &permit.caller().tenant.pins);
        let own_permit = permit.clone();
        let listing = async move {
            let tools = session.gateway.catalogs.tools(&session, Age::Unexpired).await?;
            Ok::<_, Error>((tools, Instructions::admitted(&own_permit, &session).await?))
        };
        let (tools, instructions) = match self.deadline {
            Some(deadline) => {
                let joined = timeout(deadline, tokio::spawn(listing)).await.map_err(|_| too_slow(server, deadline))?;
                joined.map_err(Error::internal)??
            }
            None => listing.await?,
        };
        let mut list =
            ToolList { server: server.to_string(), permitted: Vec::new(), withheld: Vec::new(), instructions: None };
        for known in &tools.content.all {
            if permit.covers(known.tool.name()) && pins.admit(server, known) {
                list.permitted.push(Tool::new(server, known));
            } else {
                list.withheld.push(known.tool.name().to_owned());
            }
        }
        if !list.permitted.is_empty() || permit.caller().permit(server, Use::Content).is_ok() {
            list.instructions = instructions.map(instructions::cut);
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

/// All tools and the instructions as the server gives them now, whatever is pinned.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListAnew;

/// All that a pin covers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) tools: Vec<Digested>,
    pub(super) instructions: Option<String>,
    pub(super) instructions_digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Digested {
    pub(super) name: String,
    pub(super) definition: RawJson,
    pub(super) digest: String,
}

impl Errand for ListAnew {
    const NAME: &str = "list_anew";
    type Output = Json<Offer>;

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
        let instructions = Instructions::read_anew(&session).await?;
        Ok(Json(Offer {
            tools: digested.collect(),
            instructions: instructions.text.clone(),
            instructions_digest: instructions.digest.clone(),
        }))
    }
}
