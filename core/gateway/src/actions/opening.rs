//! Raises an action.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use toolway_mcp::RawJson;

use super::{Action, ActionKind, ActionStatus, store};
use crate::{
    Result,
    calls::LISTED_BYTES,
    credentials::Need,
    db::{self, Tx},
    names,
    vault::PayloadColumn,
    webhooks::{Outbox, WebhookData, WebhookEvent},
};

/// An action that is about to be stored.
pub(crate) struct Opening {
    id: String,
    kind: ActionKind,
    request: Option<RawJson>,
    need: Option<Arc<Need>>,
    timeout: Duration,
}

impl Opening {
    pub(crate) fn approval(timeout: Duration) -> Self {
        Self { id: names::new_id("act"), kind: ActionKind::Approval, request: None, need: None, timeout }
    }

    pub(crate) fn question(request: RawJson, timeout: Duration) -> Self {
        Self { kind: ActionKind::Input, request: Some(request), ..Self::approval(timeout) }
    }

    pub(crate) fn login(need: &Arc<Need>) -> Self {
        Self { kind: ActionKind::Authorization, need: Some(need.clone()), ..Self::approval(need.timeout) }
    }

    /// As it will be, if it is for a run that has no call yet.
    pub(crate) fn shown(&self, run_id: &str, user: Option<&str>, server: &str) -> Action {
        let created_at = Utc::now();
        Action {
            id: self.id.clone(),
            kind: self.kind,
            status: ActionStatus::Pending,
            run_id: Some(run_id.to_owned()),
            call_id: None,
            user: user.map(str::to_owned),
            server: server.to_owned(),
            tool: None,
            arguments: None,
            request: None,
            authorization_url: self.need.as_ref().and_then(|need| need.url.clone()),
            created_at,
            expires_at: created_at + self.timeout,
            answered_at: None,
        }
    }

    /// Stores it for the call or run with the id `waiter`, and gives its own id.
    pub(crate) async fn insert(&self, tx: &mut Tx, waiter: &str, server: &str) -> Result<String> {
        let insert = sqlx::query(
            "INSERT INTO actions (tenant_id, end_user, call_id, run_id, id, server, kind, status, request, expires_at,
                                  login_url, login_owner, tried_at)
             SELECT waiter.*, $2, $3, $4, 'pending', $5, now() + $6, $7, $8, now() - $9
             FROM (SELECT tenant_id, end_user, id AS call_id, run_id FROM calls WHERE id = $1
                   UNION ALL SELECT tenant_id, end_user, NULL, id FROM runs WHERE id = $1) AS waiter",
        );
        let (need, key) = (self.need.as_ref(), tx.payload_key().await?);
        let request =
            self.request.as_ref().map(|it| key.seal(PayloadColumn::ACTION_REQUEST.of(&self.id), it.as_bytes()));
        let insert = insert.bind(waiter).bind(&self.id).bind(server).bind(db::word(self.kind)).bind(request);
        let insert = insert.bind(self.timeout).bind(need.and_then(|it| it.url.as_ref())).bind(need.map(|it| &it.owner));
        // As an age, so that it is on the database's clock. Postgres counts in microseconds.
        let age = need.map(|need| Duration::from_micros(need.tried_at.elapsed().as_micros() as u64));
        insert.bind(age).execute(&mut **tx).await?;
        if let Some(outbox) = Outbox::of(tx, WebhookEvent::ActionRequired).await?
            && let Some(action) = store::get(tx, &self.id, LISTED_BYTES).await?
        {
            outbox.queue(tx, action.user.clone().as_deref(), WebhookData::Action(Box::new(action))).await?;
        }
        Ok(self.id.clone())
    }
}
