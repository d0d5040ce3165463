//! Fetches everything that a pin covers, as the server has it now.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use toolway_mcp::RawJson;

use crate::{
    access::{Permit, Use},
    base::{Age, Result, digest},
    catalog::{Catalogs, Deadlines, instructions::fetch_instructions},
    rpc::Json,
    sessions::{SessionGuard, SessionRequest},
    tenants::store::pins::NewPinRow,
};

const TOOLSET_DEADLINE: Duration = Duration::from_secs(60);

/// All of a server's tools, and its instructions, whatever is pinned.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(super) tools: Vec<OfferedTool>,
    pub(super) instructions: Option<String>,
    pub(super) instructions_digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OfferedTool {
    pub(super) name: String,
    pub(super) definition: RawJson,
    pub(super) digest: String,
}

impl Offer {
    /// One digest for the tools and the instructions together.
    pub(super) fn digest(&self) -> String {
        digest::of_all(self.tools.iter().map(|tool| &*tool.digest).chain(self.instructions_digest.as_deref()))
    }

    pub(super) fn to_row(&self) -> NewPinRow {
        NewPinRow {
            digests: self.tools.iter().map(|tool| (tool.name.clone(), tool.digest.clone())).collect(),
            definitions: self.tools.iter().map(|tool| (tool.name.clone(), tool.definition.clone())).collect(),
            instructions: self.instructions.clone(),
            instructions_digest: self.instructions_digest.clone(),
        }
    }
}

impl Catalogs {
    /// A toolset's instructions are the tenant's own, so its pin covers only its tools.
    pub(super) async fn offer(self: &Arc<Self>, permit: Permit) -> Result<Offer> {
        if permit.toolset().is_none() {
            return Ok(self.sessions.run(self, permit, FetchOffer).await?.0);
        }

        let contents = self.clone().contents(permit, Deadlines::within(TOOLSET_DEADLINE)).await?;
        if let Some(error) = contents.errors.first() {
            return Err(error.to_error());
        }
        let tools = contents.tools.into_iter().map(|(_, tool)| OfferedTool {
            digest: digest::of(&tool.definition),
            name: tool.name,
            definition: tool.definition,
        });
        Ok(Offer { tools: tools.collect(), instructions: None, instructions_digest: None })
    }
}

/// Asks the server for its [`Offer`], without using the cache.
#[derive(Serialize, Deserialize)]
pub(crate) struct FetchOffer;

impl SessionRequest for FetchOffer {
    const NAME: &str = "fetch_offer";
    type Handler = Catalogs;
    type Output = Json<Offer>;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, catalogs: &Arc<Catalogs>, _: Permit, session: SessionGuard) -> Result<Self::Output> {
        let listed = catalogs.tools(&session, Age::FetchedAfter(Instant::now())).await?;
        let instructions = fetch_instructions(&session).await?;

        let tools = listed.all.iter().map(|known| OfferedTool {
            name: known.tool.name().to_owned(),
            definition: known.tool.definition().clone(),
            digest: known.digest().to_owned(),
        });
        Ok(Json(Offer {
            tools: tools.collect(),
            instructions: instructions.text.clone(),
            instructions_digest: instructions.digest.clone(),
        }))
    }
}
