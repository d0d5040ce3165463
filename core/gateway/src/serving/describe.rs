//! An endpoint's name, capabilities and instructions, which a client gets when it connects.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use toolway_mcp::{APPS_EXTENSION, Description, RawJson};

use super::{Serving, handler::RequestContext};
use crate::{
    access::{Permit, Use},
    base::{Error, Result},
    catalog::permitted_instructions,
    rpc::Json,
    sessions::{SessionGuard, SessionRequest},
    settings::StoredServer,
};

const LIST_CAPABILITIES: [&str; 3] = ["tools", "resources", "prompts"];

/// Asks for a server's own description, without the capabilities that the caller may not use.
#[derive(Serialize, Deserialize)]
pub(crate) struct Describe;

impl SessionRequest for Describe {
    const NAME: &str = "describe";
    type Handler = Serving;
    type Output = Json<Description>;

    fn wanted(&self) -> Use<'_> {
        Use::SomeTools
    }

    async fn run(self, _: &Arc<Serving>, permit: Permit, session: SessionGuard) -> Result<Self::Output> {
        let server = &permit.server().name;
        let connection = session.connect().await?;
        let mut description = Description::relaying(connection.mcp().map_err(Error::internal)?.info(), server);
        description.instructions = permitted_instructions(&permit, &session).await?;

        let mut capabilities = description.capabilities.members();
        if !permit.covers_content() {
            capabilities.retain(|(name, _)| matches!(name.as_str(), "tools" | "logging"));
        }
        for (name, capability) in &mut capabilities {
            // Editing the server's settings can change a list, even one that the server itself never changes.
            if LIST_CAPABILITIES.contains(&name.as_str()) {
                *capability = capability.with("listChanged", Some(RawJson::of(&true)));
            }
        }
        description.capabilities = capabilities.into_iter().collect();
        Ok(Json(description))
    }
}

impl RequestContext {
    pub(super) async fn describe(&self) -> Result<Description> {
        let mut description = match &self.server {
            Some(server) => {
                let permit = self.caller.permit(server, Use::SomeTools)?;
                if permit.server().has_only_tools() {
                    describe_tools_only(permit.server())
                } else {
                    self.serving.sessions.run(&self.serving, permit, Describe).await?.0
                }
            }
            None => self.describe_gateway().await,
        };
        if self.caller.apps.is_some() {
            let extensions = RawJson::of(&json!({APPS_EXTENSION: {}}));
            description.capabilities = description.capabilities.with("extensions", Some(extensions));
        }
        Ok(description)
    }

    /// The description of the endpoint for all servers.
    async fn describe_gateway(&self) -> Description {
        let capabilities = json!({
            "tools": {"listChanged": true},
            "resources": {"listChanged": true, "subscribe": true},
            "prompts": {"listChanged": true},
            "completions": {},
            "logging": {},
        });
        let mut description = Description::new("toolway", env!("CARGO_PKG_VERSION"), RawJson::of(&capabilities));
        description.instructions = self.serving.catalogs.combined_instructions(&self.caller).await;
        description
    }
}

/// For a toolset or an OpenAPI service, which have no MCP handshake of their own.
fn describe_tools_only(server: &StoredServer) -> Description {
    let capabilities = RawJson::of(&json!({"tools": {"listChanged": true}, "logging": {}}));
    let mut description = Description::new(server.name.as_str(), env!("CARGO_PKG_VERSION"), capabilities);
    description.instructions.clone_from(&server.settings.instructions);
    description
}
