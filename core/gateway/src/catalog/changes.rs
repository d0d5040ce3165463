//! Tells webhooks that a server's tools have changed, once however many sessions and nodes see it.

use std::sync::Arc;

use super::{KnownTool, digest};
use crate::{
    Error,
    credentials::Account,
    sessions::Hold,
    webhooks::{Outbox, ToolsChanged, WebhookData, WebhookEvent},
};

type Listed = Vec<Arc<KnownTool>>;

/// Compares a list that has just been fetched with the session's last, and with the last of any session.
pub(super) fn announce(session: &Hold, before: Option<Listed>, now: Listed) {
    let (gateway, tenant, server) = (session.gateway.clone(), session.tenant_name.clone(), session.server.clone());
    let (user, has_apps) = (session.user().map(str::to_owned), session.has_apps());
    session.gateway.tasks.spawn(async move {
        let Some(tenant) = gateway.snapshot(&tenant).await?.filter(|tenant| tenant.watches_tools) else {
            return Ok(());
        };
        let digest = |tools: Listed| digest::of_all(tools.iter().map(|known| known.digest()));
        let digests = tokio::task::spawn_blocking(move || (before.map(digest), digest(now)));
        let (before, now) = digests.await.map_err(Error::internal)?;
        // A host of apps may be offered other tools than the rest, so only a change of its own list is news.
        if has_apps && before.as_ref().is_none_or(|before| *before == now) {
            return Ok(());
        }
        let owner = Account::new(&gateway, &tenant, &server, user.as_deref()).owner;
        let mut tx = gateway.db.begin_for(&tenant.id).await?;
        // The first digest is only something to compare with. A session whose own list is the same has no news.
        let first = sqlx::query("INSERT INTO seen_tools VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING");
        let first = first.bind(&*tenant.id).bind(&server.binding).bind(&owner).bind(before.as_ref().unwrap_or(&now));
        first.execute(&mut *tx).await?;
        let update =
            sqlx::query("UPDATE seen_tools SET digest = $3 WHERE binding = $1 AND end_user = $2 AND digest <> $3");
        let update = update.bind(&server.binding).bind(&owner).bind(&now);
        if before.as_ref() != Some(&now)
            && update.execute(&mut *tx).await?.rows_affected() > 0
            && let Some(outbox) = Outbox::of(&mut tx, WebhookEvent::ToolsChanged).await?
        {
            let (user, pinned) = (Some(owner.clone()).filter(|it| !it.is_empty()), tenant.pins.has(&server.name));
            let changed = ToolsChanged { server: server.name.to_string(), user, pinned };
            outbox.queue(&mut tx, Some(&owner), WebhookData::Tools(changed)).await?;
        }
        tx.commit().await
    });
}
