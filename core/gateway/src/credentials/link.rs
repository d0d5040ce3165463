//! The link in a 424 or an action. It costs nothing to make, and begins a login only when it is opened.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use url::Url;

use super::Account;
use crate::{Error, Gateway, Name, Result};

const MIN_LIFETIME: Duration = Duration::from_secs(3600);
const PLACE: [&str; 1] = ["ticket"];

/// It grants nothing: a login that it begins still has to be completed by its owner.
#[derive(Serialize, Deserialize)]
struct Ticket(Name, String, String, i64);

impl Account {
    /// It lasts as long as an action that shows it.
    pub(super) fn link(&self) -> Result<String> {
        let end = Utc::now() + self.server.settings.action_timeout().max(MIN_LIFETIME);
        let ticket = Ticket(self.server.name.clone(), self.server.binding.clone(), self.owner.clone(), end.timestamp());
        let sealed = URL_SAFE_NO_PAD.encode(self.tenant.key.seal_json(&PLACE, &ticket));
        Ok(self.gateway.public_url(&format!("/oauth/start?ticket={}.{sealed}", self.tenant.name))?.into())
    }
}

impl Gateway {
    /// Begins the login of an `authorization_url`, and gives the page to send the browser to.
    ///
    /// # Errors
    /// The link is not valid any more, or the authorization server cannot be found.
    pub async fn follow_link(self: &Arc<Self>, ticket: &str, return_url: Option<&str>) -> Result<Url> {
        let invalid = || Error::invalid("this link has expired or is damaged; ask the application for a new one");
        let (tenant, sealed) = ticket.split_once('.').ok_or_else(invalid)?;
        let tenant = self.snapshot(&tenant.parse::<Name>().map_err(|_| invalid())?).await?;
        let tenant = tenant.filter(|tenant| !tenant.settings.disabled).ok_or_else(invalid)?;
        let plain = URL_SAFE_NO_PAD.decode(sealed).ok().and_then(|sealed| tenant.key.open(&PLACE, &sealed));
        let Ticket(server, binding, owner, end) =
            serde_json::from_slice(&plain.ok_or_else(invalid)?).map_err(|_| invalid())?;
        let server = tenant.servers.get(&server).filter(|it| it.binding == binding && Utc::now().timestamp() < end);
        let account = Account { owner, ..Account::new(self, &tenant, server.ok_or_else(invalid)?, None) };
        account.begin_login(return_url).await
    }
}
