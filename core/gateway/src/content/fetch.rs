//! Sends a request for content on a session.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toolway_mcp::{CallOptions, RawJson};

use super::Content;
use crate::{
    access::{Permit, Use},
    base::{Result, Trail},
    sessions::{Connection, SessionGuard, SessionRequest},
};

/// A request for content. Each variant holds the `params` of its MCP method.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fetch {
    Resource(RawJson),
    Prompt(RawJson),
    Completion(RawJson),
}

impl Fetch {
    /// Sends the request, and redacts the answer with the rules that are about all of the server's tools.
    pub(crate) async fn send(&self, permit: &Permit, session: &SessionGuard, options: CallOptions) -> Result<RawJson> {
        let Some(screen) = permit.caller().content_screen(&permit.server().name).await? else {
            return self.send_unscreened(session, options).await;
        };

        let mut trail = Trail::default();
        let answer = screen.redact_events(options, &mut trail, |options| self.send_unscreened(session, options)).await;
        screen.answer(answer, &mut trail).await
    }

    async fn send_unscreened(&self, session: &SessionGuard, options: CallOptions) -> Result<RawJson> {
        session.server.ensure_has_content()?;
        let (method, params, prompt) = match self {
            Self::Resource(params) => ("resources/read", params, None),
            Self::Prompt(params) => ("prompts/get", params, params.field::<String>("name")),
            Self::Completion(params) => ("completion/complete", params, None),
        };
        let request = |connection: Arc<Connection>, options| async move {
            connection.mcp()?.request(method, params, options).await
        };
        Ok(session.read_with(method, prompt.as_deref(), &options, request).await?)
    }
}

impl SessionRequest for Fetch {
    const NAME: &str = "fetch";
    type Handler = Content;
    type Output = RawJson;

    fn wanted(&self) -> Use<'_> {
        Use::Content
    }

    async fn run(self, _: &Arc<Content>, permit: Permit, session: SessionGuard) -> Result<RawJson> {
        self.send(&permit, &session, CallOptions::default()).await
    }
}
