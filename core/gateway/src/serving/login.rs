//! Sends a client's user to sign in at a server, in the middle of a request.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;
use toolway_mcp::{Feature, Peer, RawJson};

use super::front::Guest;
use crate::{Error, Result, access::Use, credentials::Account};

/// How long a user has to sign in.
const MAX_WAIT: Duration = Duration::from_secs(600);

impl Guest {
    /// If a login would cure the error and the user signs in, gives the guest to try again as. Otherwise the error stays.
    pub(super) async fn log_in(&self, server: &str, error: Error, peer: &Peer) -> Result<Self> {
        match self.send_to_page(server, &error, peer).await {
            Some(()) => self.restored().await,
            None => Err(error),
        }
    }

    async fn send_to_page(&self, server: &str, error: &Error, peer: &Peer) -> Option<()> {
        let need = error.need.as_ref().filter(|_| error.dispatched != Some(true))?;
        let page = json!({"mode": "url", "url": need.url.as_ref()?, "message": format!("Sign in to use `{server}`.")});
        let permit = self.caller.permit(server, Use::SomeTools).ok()?;
        let account = Account::new(&self.gateway, &self.caller.tenant, permit.server(), self.caller.user.as_deref());
        let signed_in = async {
            accepted("login", &page, peer).await?;
            tokio::select! {
                () = account.connected_after(need.tried_at) => Some(()),
                // Without a page of the tenant's own to complete the login, the browser shows a code.
                completed = self.complete_by_code(server, peer), if self.caller.tenant.settings.return_urls.is_empty() => completed,
            }
        };
        self.gateway.draining.run_until_cancelled(timeout(MAX_WAIT, signed_in)).await?.ok()?
    }

    /// The code is no credential: it works once, and only for the caller who began the login.
    async fn complete_by_code(&self, server: &str, peer: &Peer) -> Option<()> {
        let fields = json!({"code": {"type": "string", "title": "Code"}});
        let form = json!({"message": format!("Enter the code that the page showed when you signed in to `{server}`."),
            "requestedSchema": {"type": "object", "properties": fields, "required": ["code"]}});
        let code = accepted("code", &form, peer).await?.field("content")?;
        self.gateway.complete_authorization(&self.caller, server, code).await.ok().map(drop)
    }
}

async fn accepted(key: &str, question: &Value, peer: &Peer) -> Option<RawJson> {
    let response = peer.ask_as(Some(key.to_owned()), Feature::Elicitation, RawJson::of(question)).await?;
    (response.field::<String>("action")? == "accept").then_some(response)
}
