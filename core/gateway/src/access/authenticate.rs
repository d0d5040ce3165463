use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Caller, KnownKey, Operator, Overseer, RequestIds, Token, keys};
use crate::{
    Code, Error, Frames, Gateway, Name, Result, names,
    telemetry::Trace,
    tenants::{Snapshot, TenantId},
};

const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a request says about who is asking.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Credentials<'a> {
    /// The operator's token, a tenant's key or a JWT.
    pub token: &'a str,
    /// The tenant to act for.
    pub tenant: Option<&'a str>,
    /// The end user to act as.
    pub user: Option<&'a str>,
    /// The conversation whose sessions to use.
    pub session: Option<&'a str>,
}

/// A caller, as work that outlives its request keeps it. Its key and tenant are looked up again.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    apps: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) trace: Option<Trace>,
}

impl StoredCaller {
    pub(super) fn of_token(tenant: &Snapshot, key_hash: Option<String>, user: Option<Arc<str>>, token: Token) -> Self {
        let (tenant, tenant_id) = (tenant.name.clone(), tenant.id.clone());
        let (token_issued_at, request, conversation, trace) = Default::default();
        Self {
            tenant,
            tenant_id,
            key_hash,
            token: Some(Arc::new(token)),
            token_issued_at,
            request,
            user,
            conversation,
            apps: None,
            trace,
        }
    }

    /// Notes when its token was issued. That matters only for a token which is bound to a user.
    pub(super) fn issued_at(self, time: DateTime<Utc>) -> Self {
        Self { token_issued_at: self.user.is_some().then_some(time), ..self }
    }

    pub(crate) fn within(self, trace: Option<Trace>) -> Self {
        Self { trace, ..self }
    }

    /// For an identity provider's token: when the tenant's settings that it was verified under were made.
    pub(super) fn settings_at(&self) -> Option<DateTime<Utc>> {
        self.token.as_ref()?.issued.as_ref()?.settings_at
    }
}

impl Caller {
    pub(crate) fn stored(&self) -> StoredCaller {
        StoredCaller {
            tenant: self.tenant.name.clone(),
            tenant_id: self.tenant.id.clone(),
            key_hash: self.key.as_ref().map(|key| key.hash.clone()),
            token: self.token.clone(),
            token_issued_at: self.token_issued_at,
            request: self.request.clone(),
            user: self.user.clone(),
            conversation: self.conversation.clone(),
            apps: self.apps.clone(),
            trace: self.trace.clone(),
        }
    }

    fn operator(tenant: Arc<Snapshot>) -> Self {
        let (user, conversation, trace, key, token, token_issued_at, request) = Default::default();
        Self { tenant, user, conversation, apps: None, trace, key, token, token_issued_at, request }
    }
}

/// Tokens are compared by their hashes, so the time that a comparison takes says nothing about them.
pub(crate) fn hash(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// Every refusal reads the same, so that it confirms no guess. Only the log has the reason.
pub(super) fn refused(reason: &str) -> Error {
    tracing::info!(reason, "a bearer token was refused");
    Error::new(Code::Unauthenticated, "the bearer token is unknown, has expired, or its key has been deleted")
}

fn ensure_secret_works(key: &KnownKey) -> Result<()> {
    match key.secret_expires_at {
        Some(end) if end <= Utc::now() => Err(refused("its key has been rotated")),
        _ => Ok(()),
    }
}

impl Gateway {
    /// Finds out who is asking, and counts the request.
    ///
    /// # Errors
    /// The token is not valid, may not act for that tenant or user, or is over `requests_per_second`.
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Caller> {
        self.changes.ensure_current()?;
        let mut caller = match self.identify(credentials.token).await? {
            Some(caller) => caller,
            None => {
                let name = credentials.tenant.or(self.config.default_tenant.as_deref());
                let name =
                    name.ok_or_else(|| Error::invalid("the operator's token needs a `Toolway-Tenant` header here"))?;
                let tenant = self.snapshot(name).await?.filter(|tenant| !tenant.id.is_shared());
                Caller::operator(tenant.ok_or_else(|| Error::not_found("tenant", name))?)
            }
        };
        if credentials.tenant.is_some_and(|named| *named != *caller.tenant.name) {
            return Err(Error::forbidden("only the operator may name another tenant"));
        }
        if let Some(user) = credentials.user.map(|user| names::label("Toolway-User", user)).transpose()?
            && *caller.user.get_or_insert_with(|| user.clone()) != user
        {
            return Err(Error::forbidden(
                "this key or token is bound to a user, and cannot name another in `Toolway-User`",
            ));
        }
        caller.conversation = credentials.session.map(|tag| names::label("Toolway-Session", tag)).transpose()?;
        self.admit_request(&caller).map(|()| caller)
    }

    /// Checks that the operator is asking.
    ///
    /// # Errors
    /// The token is not valid, or is a tenant's.
    pub async fn authenticate_operator(&self, token: &str) -> Result<Operator> {
        match self.identify(token).await? {
            None => Ok(Operator),
            Some(_) => Err(Error::forbidden("this needs the operator's token")),
        }
    }

    /// As [`Gateway::authenticate`], except that an operator who names no tenant or user sees all.
    ///
    /// # Errors
    /// As [`Gateway::authenticate`].
    pub async fn authenticate_overseer(&self, credentials: Credentials<'_>) -> Result<Overseer> {
        if credentials.tenant.or(credentials.user).is_none() && hash(credentials.token) == self.admin_hash {
            return Ok(Overseer(None));
        }
        Ok(Overseer(Some(self.authenticate(credentials).await?)))
    }

    /// The caller whose servers, providers and webhooks are every tenant's.
    ///
    /// # Errors
    /// The database cannot be reached.
    pub async fn shared(&self, _: &Operator) -> Result<Caller> {
        self.shared_snapshot().await.map(Caller::operator)
    }

    /// The caller of stored work, with the rights and servers that it has now. Work outlasts its token's expiry,
    /// and the rotation of its key.
    pub(crate) async fn restore(&self, stored: &StoredCaller) -> Result<Caller> {
        self.changes.ensure_current()?;
        let key = match &stored.key_hash {
            Some(hash) => Some(self.valid_key(hash).await?),
            None => None,
        };
        let tenant = self.active_tenant(&stored.tenant, &stored.tenant_id).await?;
        let token = stored.token.as_ref().map(|token| token.under(&tenant.settings)).transpose()?;
        if let Some((user, issued_at)) = stored.user.as_ref().zip(stored.token_issued_at) {
            self.ensure_after_cutoff(&tenant.id, user, issued_at).await?;
        }
        Ok(Caller {
            tenant,
            user: stored.user.clone(),
            conversation: stored.conversation.clone(),
            apps: stored.apps.clone(),
            trace: stored.trace.clone(),
            key,
            token,
            token_issued_at: stored.token_issued_at,
            request: stored.request.clone(),
        })
    }

    /// The caller, if a request of its own would still be let in.
    pub(crate) async fn readmit(&self, stored: &StoredCaller) -> Result<Caller> {
        if stored.token.as_ref().is_some_and(|token| token.expires_at <= Utc::now()) {
            return Err(refused("it has expired"));
        }
        let caller = self.restore(stored).await?;
        caller.key.as_deref().map_or(Ok(()), ensure_secret_works).map(|()| caller)
    }

    /// Ends a stream within a second of when its caller would no longer be let in.
    pub(crate) fn while_admitted(self: &Arc<Self>, caller: &Caller, frames: Frames) -> Frames {
        let (gateway, stored) = (self.clone(), caller.stored());
        // A task, since a stream that nobody reads is not polled, and must not hold up a load that others wait for.
        let refusal = AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                sleep(RECHECK_INTERVAL).await;
                if let Some(error) = gateway.readmit(&stored).await.err().filter(|error| !error.retryable) {
                    return error;
                }
            }
        }));
        let step = async |state: Option<(Frames, AbortOnDropHandle<Error>)>| {
            let (mut frames, mut refusal) = state?;
            tokio::select! {
                biased;
                error = &mut refusal => Some((Err(error.unwrap_or_else(Error::internal)), None)),
                frame = frames.next() => frame.map(|frame| {
                    let rest = frame.is_ok().then_some((frames, refusal));
                    (frame, rest)
                }),
            }
        };
        stream::unfold(Some((frames, refusal)), step).boxed()
    }

    /// `None` is the operator.
    async fn identify(&self, token: &str) -> Result<Option<Caller>> {
        let hash = hash(token);
        if hash == self.admin_hash {
            return Ok(None);
        }
        if !token.starts_with(keys::PREFIX) {
            return self.verify(token, &hash).await.map(Some);
        }
        let key = self.valid_key(&hash).await?;
        ensure_secret_works(&key)?;
        let tenant = self.active_tenant(&key.tenant, &key.tenant_id).await?;
        Ok(Some(Caller { user: key.user.clone(), key: Some(key), ..Caller::operator(tenant) }))
    }

    async fn valid_key(&self, hash: &str) -> Result<Arc<KnownKey>> {
        match self.keys.get(hash, || keys::find(&self.db, hash)).await? {
            Some(key) if key.expires_at.is_some_and(|end| end <= Utc::now()) => Err(refused("its key has expired")),
            found => found.ok_or_else(|| refused("there is no such key")),
        }
    }

    async fn active_tenant(&self, name: &str, id: &TenantId) -> Result<Arc<Snapshot>> {
        // A tenant that was deleted and made again has another id.
        let tenant = self.snapshot(name).await?.filter(|tenant| tenant.id == *id);
        let tenant = tenant.ok_or_else(|| refused("its tenant has been deleted"))?;
        if tenant.settings.disabled {
            return Err(Error::forbidden("the operator has disabled this tenant"));
        }
        Ok(tenant)
    }
}
