//! The login link that an `authorization_required` error or an action shows.
//!
//! Making a link stores nothing and sends no request. The login begins only when someone opens the link.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Account, Credentials};
use crate::base::{BindingId, Error, Name, Result};

const MIN_LIFETIME: Duration = Duration::from_secs(3600);
const SEALING_CONTEXT: [&str; 1] = ["ticket"];

/// What is sealed into a link: the server, its binding, the account's owner, and the expiry in seconds since 1970.
///
/// A ticket grants nothing, because the owner still has to complete the login that it begins.
#[derive(Serialize, Deserialize)]
struct Ticket(Name, BindingId, String, i64);

impl Account {
    /// The link works for at least as long as an action that shows it can wait.
    pub(super) fn login_link(&self) -> Result<String> {
        let server = &self.server;
        let expires_at = Utc::now() + server.settings.action_timeout().max(MIN_LIFETIME);
        let ticket = Ticket(server.name.clone(), server.binding.clone(), self.owner.clone(), expires_at.timestamp());
        let sealed = URL_SAFE_NO_PAD.encode(self.tenant.key.seal_json(&SEALING_CONTEXT, &ticket));
        let path = format!("/oauth/start?ticket={}.{sealed}", self.tenant.name);
        Ok(self.credentials.config.public_url(&path)?.into())
    }
}

impl Credentials {
    /// Begins the login that an `authorization_url` stands for, and returns the page to send the browser to.
    ///
    /// # Errors
    /// The link is not valid any more, or the authorization server cannot be found.
    pub async fn follow_link(self: &Arc<Self>, ticket: &str, return_url: Option<&str>) -> Result<Url> {
        let invalid = || Error::invalid("this link has expired or is damaged; ask the application for a new one");
        let (tenant_name, encoded) = ticket.split_once('.').ok_or_else(invalid)?;
        let tenant_name: Name = tenant_name.parse().map_err(|_| invalid())?;
        let tenant = self.tenants.snapshot(&tenant_name).await?;
        let tenant = tenant.filter(|tenant| !tenant.settings.disabled).ok_or_else(invalid)?;

        let sealed = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| invalid())?;
        let plain = tenant.key.open(&SEALING_CONTEXT, &sealed).ok_or_else(invalid)?;
        let Ticket(server, binding, owner, expires_at) = serde_json::from_slice(&plain).map_err(|_| invalid())?;
        if expires_at <= Utc::now().timestamp() {
            return Err(invalid());
        }

        let server = tenant.servers.get(&server).filter(|server| server.binding == binding).ok_or_else(invalid)?;
        self.account(&tenant, server, None).with_owner(&owner).begin_login(return_url).await
    }
}
