//! What an endpoint says about itself.

use serde::{Deserialize, Serialize};
use serde_json::json;
use toolway_mcp::{APPS_EXTENSION, Description, RawJson};

use super::front::Guest;
use crate::{
    Result,
    access::{Permit, Use},
    catalog::Instructions,
    cluster::hop::{Errand, Json},
    sessions::Hold,
};

const LISTS: [&str; 3] = ["tools", "resources", "prompts"];

/// A server's own description, cut to what the caller may use.
#[derive(Serialize, Deserialize)]
pub(crate) struct Describe;

impl Errand for Describe {
    const NAME: &str = "describe";
    type Output = Json<Description>;

    fn wanted(&self) -> Use<'_> {
        Use::SomeTools
    }

    async fn run(self, permit: Permit, session: Hold) -> Result<Self::Output> {
        let server = &permit.server().name;
        let mut description = Description::relaying(session.connect().await?.client.info(), server);
        description.instructions = Instructions::admitted(&permit, &session).await?;
        let has_content = permit.caller().permit(server, Use::Content).is_ok();
        let offered = description.capabilities.members().into_iter();
        let offered = offered.filter(|(name, _)| has_content || matches!(name.as_str(), "tools" | "logging"));
        // A list changes with the server's settings too, whatever the server says of its own.
        let changing = |(name, capability): (String, RawJson)| match LISTS.contains(&name.as_str()) {
            true => (name, capability.with("listChanged", Some(RawJson::of(&true)))),
            false => (name, capability),
        };
        description.capabilities = offered.map(changing).collect();
        Ok(Json(description))
    }
}

impl Guest {
    pub(super) async fn describe(&self) -> Result<Description> {
        let mut description = self.describe_servers().await?;
        if self.caller.apps.is_some() {
            let extensions = RawJson::of(&json!({APPS_EXTENSION: {}}));
            description.capabilities = description.capabilities.with("extensions", Some(extensions));
        }
        Ok(description)
    }

    async fn describe_servers(&self) -> Result<Description> {
        let Some(server) = &self.server else {
            let capabilities = json!({
                "tools": {"listChanged": true},
                "resources": {"listChanged": true, "subscribe": true},
                "prompts": {"listChanged": true},
                "completions": {},
                "logging": {},
            });
            let mut description = Description::new("toolway", env!("CARGO_PKG_VERSION"), RawJson::of(&capabilities));
            description.instructions = self.gateway.combined_instructions(&self.caller).await;
            return Ok(description);
        };
        Ok(self.gateway.on_session(self.caller.permit(server, Use::SomeTools)?, Describe).await?.0)
    }
}
