//! Sends a client's user to sign in at a server, in the middle of a request.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;
use toolway_mcp::{Feature, Peer, RawJson};

use super::handler::RequestContext;
use crate::base::{Error, LoginNeeded};

/// How long a user has to sign in.
const MAX_WAIT: Duration = Duration::from_secs(600);

impl RequestContext {
    /// If signing in would fix the error, asks the user to. Returns whether they have, so that the request can be made
    /// again.
    pub(super) async fn sign_in(&self, server: &str, error: &Error, peer: &Peer) -> bool {
        let Some(login) = &error.login else { return false };
        let signing_in = timeout(MAX_WAIT, self.send_to_login_page(server, login, peer));
        matches!(self.serving.lifecycle.draining.run_until_cancelled(signing_in).await, Some(Ok(Some(()))))
    }

    /// Returns `Some` once the credential has been stored.
    async fn send_to_login_page(&self, server: &str, login: &LoginNeeded, peer: &Peer) -> Option<()> {
        let Self { serving, caller, .. } = self;
        let page = json!({"mode": "url", "url": login.url.as_ref()?, "message": format!("Sign in to use `{server}`.")});

        let account =
            serving.credentials.account(&caller.tenant, caller.reachable_server(server)?, caller.user.as_deref());
        elicit("login", &page, peer).await?;

        // If the tenant has no page of its own that completes the login, the browser shows a code.
        let shows_code = caller.tenant.settings.return_urls.is_empty();
        tokio::select! {
            () = account.connected_after(login.tried_at) => Some(()),
            completed = self.complete_with_code(server, peer), if shows_code => completed,
        }
    }

    /// The code may be asked for in a form, because it is no credential: it works once, and only for the caller who
    /// began the login.
    async fn complete_with_code(&self, server: &str, peer: &Peer) -> Option<()> {
        let form = json!({
            "message": format!("Enter the code that the page showed when you signed in to `{server}`."),
            "requestedSchema": {
                "type": "object",
                "properties": {"code": {"type": "string", "title": "Code"}},
                "required": ["code"],
            },
        });
        let code = elicit("code", &form, peer).await?.field("content")?;
        self.serving.credentials.complete_authorization(&self.caller, server, code).await.ok().map(drop)
    }
}

/// Puts an elicitation to the client, and returns the response if its user has accepted.
async fn elicit(key: &str, question: &Value, peer: &Peer) -> Option<RawJson> {
    let response = peer.ask_with_key(Some(key.to_owned()), Feature::Elicitation, RawJson::of(question)).await?;
    (response.field::<String>("action")? == "accept").then_some(response)
}
