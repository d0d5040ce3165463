//! Stores a caller for work that outlives its request, and checks its rights again later.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Access, Caller, RequestIds, refused, tokens::Token};
use crate::{
    base::{Attributes, Error, Name, Result, TenantId},
    settings::Scope,
    telemetry::Trace,
    tenants::TenantSnapshot,
};

/// How often the caller of an open stream is authenticated again.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The serialized form of a [`Caller`]. It only refers to the key and the tenant, which are looked up again.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredCaller {
    tenant: Name,
    tenant_id: TenantId,
    key_hash: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    token: Option<Arc<Token>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    token_issued_at: Option<DateTime<Utc>>,
    #[serde(default)]
    request: RequestIds,
    user: Option<Arc<str>>,
    conversation: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Attributes::is_empty")]
    sent_attributes: Attributes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    apps: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) trace: Option<Trace>,
}

impl StoredCaller {
    /// The caller of a JWT that has just been verified. `key_hash` is that of the secret that minted it, if a key did.
    pub(super) fn of_token(
        tenant: &TenantSnapshot,
        key_hash: Option<String>,
        user: Option<Arc<str>>,
        token: Token,
        issued_at: DateTime<Utc>,
    ) -> Self {
        Self {
            tenant: tenant.name.clone(),
            tenant_id: tenant.id.clone(),
            key_hash,
            token: Some(Arc::new(token)),
            // The time is compared only with a user's cutoff.
            token_issued_at: user.is_some().then_some(issued_at),
            request: RequestIds::default(),
            user,
            conversation: None,
            sent_attributes: Attributes::default(),
            apps: None,
            trace: None,
        }
    }

    /// The same caller, with its work under another span.
    pub(crate) fn within(self, trace: Option<Trace>) -> Self {
        Self { trace, ..self }
    }

    /// For an identity provider's token: the `updated_at` of the tenant's settings under which it was verified.
    pub(super) fn settings_version(&self) -> Option<DateTime<Utc>> {
        self.token.as_ref()?.provider_claims.as_ref()?.settings_version
    }
}

impl Caller {
    pub(crate) fn stored(&self) -> StoredCaller {
        StoredCaller {
            tenant: self.tenant.name.clone(),
            tenant_id: self.tenant.id.clone(),
            key_hash: self.key.as_ref().map(|key| key.secret_hash.clone()),
            token: self.token.clone(),
            token_issued_at: self.token_issued_at,
            request: self.request.clone(),
            user: self.user.clone(),
            conversation: self.conversation.clone(),
            sent_attributes: self.sent_attributes.clone(),
            apps: self.apps.clone(),
            trace: self.trace.clone(),
        }
    }
}

impl Access {
    /// The caller of a durable call or a run, with the rights and servers that it has now. Such work continues after
    /// its token has expired, and after its key has been rotated.
    pub(crate) async fn restore(&self, stored: &StoredCaller) -> Result<Caller> {
        self.cluster.changes.ensure_current()?;
        let key = match &stored.key_hash {
            Some(hash) => Some(self.valid_key(hash).await?),
            None => None,
        };
        let tenant = self.active_tenant(&stored.tenant, &stored.tenant_id).await?;
        let token = stored.token.as_ref().map(|token| token.under_current_settings(&tenant.settings)).transpose()?;
        if let (Some(user), Some(issued_at)) = (&stored.user, stored.token_issued_at) {
            self.ensure_after_cutoff(&tenant.id, user, issued_at).await?;
        }

        let caller = Caller {
            tenant,
            user: stored.user.clone(),
            conversation: stored.conversation.clone(),
            sent_attributes: stored.sent_attributes.clone(),
            apps: stored.apps.clone(),
            only_servers: None,
            trace: stored.trace.clone(),
            key,
            token,
            token_issued_at: stored.token_issued_at,
            request: stored.request.clone(),
            is_management: false,
        };
        if caller.has_conflicting_attributes() {
            return Err(refused("its key now has another value for one of its attributes"));
        }
        Ok(caller)
    }

    /// Like [`Access::restore`], but succeeds only if a new request with the same bearer token would be accepted.
    pub(crate) async fn reauthenticate(&self, stored: &StoredCaller) -> Result<Caller> {
        if stored.token.as_ref().is_some_and(|token| token.expires_at <= Utc::now()) {
            return Err(refused("it has expired"));
        }
        let caller = self.restore(stored).await?;
        if let Some(key) = &caller.key {
            key.ensure_secret_works()?;
        }
        Ok(caller)
    }

    /// Ends a stream with an error, within a second of when its caller's bearer token stops being accepted or loses
    /// `scope`. The stream also ends after an error of its own.
    pub(crate) fn end_when_revoked<T: Send + 'static, E: Send + 'static>(
        self: &Arc<Self>,
        caller: &Caller,
        scope: Scope,
        items: BoxStream<'static, Result<T, E>>,
        to_error: impl Fn(Error) -> E + Send + 'static,
    ) -> BoxStream<'static, Result<T, E>> {
        let access = self.clone();
        let stored = caller.stored();
        // The check runs as a task. A stream that nobody reads is not polled, and would stall a cache load that the
        // check had begun and that other requests wait for.
        let refusal = AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                sleep(RECHECK_INTERVAL).await;
                if let Err(error) = access.reauthenticate(&stored).await.and_then(|caller| caller.require(scope))
                    && !error.retryable
                {
                    return error;
                }
            }
        }));
        end_on_refusal(items, refusal, to_error)
    }
}

/// Passes on `items` until one of them is an error, or until `refusal` finishes.
fn end_on_refusal<T: Send + 'static, E: Send + 'static>(
    items: BoxStream<'static, Result<T, E>>,
    refusal: AbortOnDropHandle<Error>,
    to_error: impl Fn(Error) -> E + Send + 'static,
) -> BoxStream<'static, Result<T, E>> {
    // The state is `None` once an error has been yielded.
    stream::unfold(Some((items, refusal, to_error)), |state| async move {
        let (mut items, mut refusal, to_error) = state?;
        let item = tokio::select! {
            biased;
            error = &mut refusal => Err(to_error(error.unwrap_or_else(Error::internal))),
            item = items.next() => item?,
        };
        let next_state = item.is_ok().then_some((items, refusal, to_error));
        Some((item, next_state))
    })
    .boxed()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Code;

    /// The items of an endless stream that begins with `first`, and whose caller is refused after a second.
    async fn items_until_refusal(first: Vec<Result<u8, Code>>) -> Vec<Result<u8, Code>> {
        let refusal = AbortOnDropHandle::new(tokio::spawn(async {
            sleep(RECHECK_INTERVAL).await;
            refused("its key has been deleted")
        }));
        let items = stream::iter(first).chain(stream::pending()).boxed();
        end_on_refusal(items, refusal, |error| error.code).collect().await
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_the_last_item_of_a_stream() {
        assert_eq!(items_until_refusal(vec![Ok(1)]).await, [Ok(1), Err(Code::Unauthenticated)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_ends_after_its_own_error() {
        assert_eq!(items_until_refusal(vec![Err(Code::Timeout), Ok(1)]).await, [Err(Code::Timeout)]);
    }

    #[test]
    fn the_stored_form_of_a_providers_token_keeps_its_field_names() {
        let stored = serde_json::json!({
            "tenant": "acme", "tenant_id": "ten_1", "key_hash": null, "user": "ann", "conversation": null,
            "request": {"id": null, "trace_id": null},
            "token": {
                "rights": [{"scopes": ["call"]}],
                "expires_at": "2030-01-01T00:00:00Z",
                "issued": {"issuer": "i", "audience": "a", "groups": [], "settings_at": "2029-01-01T00:00:00Z"},
            },
        });
        let caller: StoredCaller = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(caller).unwrap(), stored);
    }
}
