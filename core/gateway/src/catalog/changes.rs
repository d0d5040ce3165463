//! Tells webhooks that a server's tools have changed, once however many sessions and nodes see the change.

use std::sync::Arc;

use serde::Serialize;
use tokio_util::sync::DropGuard;
use utoipa::ToSchema;

use super::{Catalogs, KnownTool, store};
use crate::{
    base::{Age, Error, Name, Result, digest},
    records::outbox::{Outbox, WebhookEvent},
    sessions::SessionGuard,
    settings::StoredServer,
};

/// The data of the webhook event that is sent when a server's tools have changed.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ToolsChanged {
    /// The name of the server.
    pub server: String,
    /// The end user with whose credential the tools were listed. Null if it was the tenant's credential.
    pub user: Option<String>,
    /// Whether the server is pinned. If it is, `GET /v1/servers/{server}/pin` shows the difference.
    pub pinned: bool,
}

/// A tool list that a session has just fetched.
struct NewList {
    tenant: Name,
    server: Arc<StoredServer>,
    user: Option<String>,
    /// Whether the server may offer this session other tools than the rest, because of MCP Apps or of who is calling.
    may_be_unique: bool,
    /// The list that the same connection had before, if any.
    previous: Option<Vec<Arc<KnownTool>>>,
    current: Vec<Arc<KnownTool>>,
}

fn digest_of(tools: Vec<Arc<KnownTool>>) -> String {
    digest::of_all(tools.iter().map(|known| known.digest()))
}

impl Catalogs {
    /// Fetches the tools of a server which has said that they changed, if a webhook wants to hear of that. Otherwise
    /// they are fetched when a caller next needs them.
    pub(super) fn relist_for_webhooks(self: &Arc<Self>, session: SessionGuard, handling: DropGuard) {
        let catalogs = self.clone();
        tokio::spawn(async move {
            if let Ok(Some(tenant)) = catalogs.tenants.snapshot(&session.tenant_name).await
                && tenant.watches_tools
            {
                let _ = catalogs.tools(&session, Age::Any).await;
            }
            drop(handling);
        });
    }

    /// In the background, queues the webhook event if a new list differs both from the session's previous list and
    /// from the last list of any session.
    pub(super) fn report_if_changed(
        self: &Arc<Self>,
        session: &SessionGuard,
        previous: Option<Vec<Arc<KnownTool>>>,
        current: Vec<Arc<KnownTool>>,
    ) {
        let list = NewList {
            tenant: session.tenant_name.clone(),
            server: session.server.clone(),
            user: session.user().map(str::to_owned),
            may_be_unique: session.has_apps() || session.server.settings.gets_identity(),
            previous,
            current,
        };
        self.lifecycle.tasks.spawn(self.clone().compare_and_report(list));
    }

    async fn compare_and_report(self: Arc<Self>, list: NewList) -> Result<()> {
        let NewList { tenant, server, user, may_be_unique, previous, current } = list;
        let Some(tenant) = self.tenants.snapshot(&tenant).await?.filter(|tenant| tenant.watches_tools) else {
            return Ok(());
        };

        let digests = tokio::task::spawn_blocking(move || (previous.map(digest_of), digest_of(current)));
        let (previous, current) = digests.await.map_err(Error::internal)?;
        // Then only a change of the session's own list counts.
        if may_be_unique && previous.as_ref().is_none_or(|previous| *previous == current) {
            return Ok(());
        }

        let owner = self.credentials.account(&tenant, &server, user.as_deref()).owner;
        let mut tx = self.db.begin_for(&tenant.id).await?;
        // The first digest of a server is no change. It is stored only to be compared with.
        let baseline = previous.as_ref().unwrap_or(&current);
        store::insert_if_absent(&mut tx, &tenant.id, &server.binding, &owner, baseline).await?;

        // A session whose own list has stayed the same reports nothing, even if another session has seen a newer one.
        if previous.as_ref() != Some(&current)
            && store::replace(&mut tx, &server.binding, &owner, &current).await?
            && let Some(outbox) = Outbox::of(&mut tx, WebhookEvent::ToolsChanged).await?
        {
            let changed = ToolsChanged {
                server: server.name.to_string(),
                user: (!owner.is_empty()).then(|| owner.clone()),
                pinned: tenant.pins.has(&server.name),
            };
            outbox.queue(&mut tx, Some(&owner), &changed).await?;
        }
        tx.commit().await
    }
}
