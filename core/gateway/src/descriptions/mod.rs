//! The descriptions of OpenAPI services: storing inline ones, fetching the others, and keeping both read in memory.
//!
//! - A description is stored apart from its server's settings, so its size slows no other call or edit.
//! - One that is fetched is refreshed while it is in use. No call waits for that.
//! - The last good copy serves while its host is down or sends a broken one, also after a restart.
//! - One that was fetched with a credential is shown only to those who use that credential.
//!
//! This part owns the table `descriptions`.

mod fetch;
mod inline;
mod known;
mod reader;
mod store;

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use tokio::time::{Instant, timeout_at};
use toolway_openapi::Service;

use self::reader::Reader;
pub(crate) use self::{
    inline::InlineChange,
    known::{Description, Known},
};
use crate::{
    base::{Age, Cache, Error, Result, TenantId},
    masking::Scrubber,
    settings::StoredServer,
    store::Db,
    tenants::{TenantSnapshot, Tenants},
};

const CACHE_BYTES: u64 = 512 * 1024 * 1024;

/// Who may see a description, which depends on the credential that it is fetched with.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Audience {
    /// It is inline, or is fetched without a credential.
    Everyone,
    Tenant(TenantId),
    /// It is fetched as an end user, on the connection with this serial number. It is not stored.
    Connection(u64),
}

/// A server's session revision, which no other server has, and an audience.
pub(crate) type Key = (i64, Audience);

/// All that is needed to load a description.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) tenant: Arc<TenantSnapshot>,
    pub(crate) server: Arc<StoredServer>,
    /// For an audience other than [`Audience::Everyone`]: the service with its credential, and what masks that.
    pub(crate) account: Option<(Arc<Service>, Scrubber)>,
}

impl Source {
    /// Masks the secrets that the description's host may have seen.
    pub(crate) fn scrubber(&self) -> Scrubber {
        self.account.as_ref().map_or_else(|| self.server.settings.scrubber(), |(_, scrubber)| scrubber.clone())
    }
}

pub(crate) struct Descriptions {
    db: Arc<Db>,
    tenants: Arc<Tenants>,
    known: Cache<Key, Arc<Known>>,
    reader: Reader,
}

impl Descriptions {
    pub(crate) fn new(db: Arc<Db>, tenants: Arc<Tenants>) -> Arc<Self> {
        let known = Cache::new(CACHE_BYTES, |known: &Arc<Known>| known.bytes());
        Arc::new(Self { db, tenants, known, reader: Reader::new() })
    }

    /// What is known of a description. If that is older than `age` allows, it is fetched again, and the caller waits for
    /// as long as [`Known::patience`] says. `source` is called only if something has to be loaded.
    pub(crate) async fn get<F>(self: &Arc<Self>, key: &Key, age: Age, source: impl Fn() -> F) -> Result<Arc<Known>>
    where
        F: Future<Output = Result<Source>>,
    {
        // Loading goes on in a task, so that a caller who gives up does not waste it.
        let load = || async {
            let (descriptions, audience, source) = (self.clone(), key.1.clone(), source().await?);
            let key = key.clone();
            let loading = tokio::spawn(async move {
                let known = Arc::new(descriptions.load_stored(&source, &audience).await?);
                descriptions.known.insert(key, known.clone());
                Ok(known)
            });
            loading.await.map_err(Error::internal)?
        };
        let mut known = self.known.get(key, |_| true, load).await?;

        // The first refresh that this joins may have begun too early for `age`.
        for _ in 0..2 {
            if known.is_new_enough(age) {
                break;
            }
            match Box::pin(self.refreshed(key, &known, age, &source)).await? {
                Some(next) => known = next,
                None => break,
            }
        }
        Ok(known)
    }

    /// Fetches the description now, however new it is, and waits for the outcome.
    pub(crate) async fn fetch_now(self: &Arc<Self>, key: &Key, source: Source) -> Result<Arc<Known>> {
        let started = Instant::now();
        let known = self.get(key, Age::Any, || async { Ok(source.clone()) }).await?;
        if !known.was_fetched_before(started) {
            return Ok(known);
        }
        tokio::spawn(self.clone().refresh(key.clone(), known, source)).await.map_err(Error::internal)
    }

    /// Starts or joins the refresh that follows `known`. It is `None` if that takes longer than the caller waits.
    async fn refreshed<F>(
        self: &Arc<Self>,
        key: &Key,
        known: &Arc<Known>,
        age: Age,
        source: impl Fn() -> F,
    ) -> Result<Option<Arc<Known>>>
    where
        F: Future<Output = Result<Source>>,
    {
        let start = || async {
            let task = tokio::spawn(self.clone().refresh(key.clone(), known.clone(), source().await?));
            Ok::<_, Error>((Instant::now(), task.map_err(Error::internal).boxed().shared()))
        };
        let (started, next) = known.next.get_or_try_init(start).await?.clone();
        match known.patience(age) {
            Some(patience) => timeout_at(started + patience, next).await.ok().transpose(),
            None => next.await.map(Some),
        }
    }

    /// The tenant whose row holds the description. A shared server's is the operator's, unless a tenant's credential
    /// has fetched it.
    async fn owner(&self, source: &Source) -> Result<Arc<TenantSnapshot>> {
        if source.server.is_shared && source.account.is_none() {
            return self.tenants.shared_snapshot().await;
        }
        Ok(source.tenant.clone())
    }
}
