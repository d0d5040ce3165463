//! Keeps the tools that only an MCP App may call away from models.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use toolway_mcp::RawJson;

use super::{Age, errands::GetTool};
use crate::{Gateway, Result, access::Permit, sessions::Routed};

/// How long a node relies on what the worker that holds a session has said about a tool.
const MEMORY_TIME: Duration = Duration::from_secs(15);

/// Whether a tool's definition lets a model see and call it. It does unless its `_meta.ui.visibility` leaves `model` out.
pub(crate) fn is_for_models(definition: &RawJson) -> bool {
    is_visible_to("model", definition)
}

/// The same for the app that its server provides.
pub(crate) fn is_for_apps(definition: &RawJson) -> bool {
    is_visible_to("app", definition)
}

fn is_visible_to(caller: &str, definition: &RawJson) -> bool {
    let Some(visibility) = definition.get("_meta").and_then(|meta| meta.get("ui")?.get("visibility")) else {
        return true;
    };
    visibility.items().iter().chain([&visibility]).any(|audience| audience.text().is_some_and(|it| it == caller))
}

impl Gateway {
    /// Whether a model may call this tool, going by the definition that the call itself would use.
    pub(crate) async fn is_for_models(self: &Arc<Self>, permit: &Permit, tool: &str) -> Result<bool> {
        let look_up = || async {
            Ok(match self.route(permit, &GetTool { name: tool.to_owned(), may_be_expired: true }).await? {
                Routed::Here(session) => self.find_tool(permit, &session, tool, Age::Any).await?.is_for_models(),
                Routed::There(tool) => is_for_models(&tool.0.definition),
            })
        };
        if self.keeps_to_itself() {
            return look_up().await;
        }
        // The session may be on another node, and each call would otherwise go there twice.
        let caller = permit.caller();
        let key = (caller.tenant.id.to_string(), caller.user.clone(), permit.server().revision, tool.to_owned());
        let is_fresh = |(_, asked_at, _): &(bool, Instant, usize)| asked_at.elapsed() < MEMORY_TIME;
        let bytes = 256 + tool.len() + caller.user_column().len();
        let load = || async { Ok((Box::pin(look_up()).await?, Instant::now(), bytes)) };
        Ok(self.catalogs.visibilities.get(&key, is_fresh, load).await?.0)
    }
}
