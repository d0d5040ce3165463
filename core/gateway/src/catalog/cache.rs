//! The cache of each connection's lists, and the rules for when a list is too old.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use toolway_mcp::List;

use crate::{
    base::{Age, Cache, Result},
    sessions::SessionGuard,
};

/// How long a list is fresh if its server gives no hint.
pub(super) const DEFAULT_TTL: Duration = Duration::from_secs(15);
const MAX_TTL: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
struct Freshness {
    /// The list's version in its session when it was requested.
    version: u64,
    requested_at: Instant,
    expires_at: Instant,
}

impl Freshness {
    /// A list that its server has called outdated is never new enough.
    fn satisfies(self, age: Age, current_version: u64, now: Instant) -> bool {
        let is_new_enough = match age {
            Age::Any => true,
            Age::Unexpired => now <= self.expires_at,
            Age::FetchedAfter(time) => self.requested_at >= time,
        };
        is_new_enough && self.version >= current_version
    }
}

/// A list that has just come from its server.
pub(super) struct FetchedList<T> {
    pub(super) content: T,
    /// The server's hint on how long the list may be cached.
    pub(super) ttl: Option<Duration>,
    /// An estimate of the memory that it takes.
    pub(super) bytes: usize,
}

pub(crate) struct CachedList<T> {
    pub(crate) content: T,
    freshness: Freshness,
    bytes: usize,
}

/// Lists by their connection's serial number and their kind.
pub(super) struct ListCache<T>(Cache<(u64, List), Arc<CachedList<T>>>);

impl<T: Send + Sync + 'static> ListCache<T> {
    pub(super) fn new(max_bytes: u64) -> Self {
        Self(Cache::new(max_bytes, |list: &Arc<CachedList<T>>| list.bytes))
    }

    /// Returns the session's list, and calls `fetch` if the cached one is missing or too old.
    pub(super) async fn get<F>(
        &self,
        session: &SessionGuard,
        list: List,
        age: Age,
        fetch: impl Fn() -> F,
    ) -> Result<Arc<CachedList<T>>>
    where
        F: Future<Output = Result<FetchedList<T>>>,
    {
        let key = (session.connect().await?.serial, list);
        let current_version = session.list_versions.of(list);
        let now = Instant::now();

        let load = || async {
            let version = session.list_versions.of(list);
            let requested_at = Instant::now();
            let FetchedList { content, ttl, bytes } = fetch().await?;
            let expires_at = Instant::now() + ttl.unwrap_or(DEFAULT_TTL).min(MAX_TTL);
            Ok(Arc::new(CachedList { content, freshness: Freshness { version, requested_at, expires_at }, bytes }))
        };
        self.0.get(&key, |cached| cached.freshness.satisfies(age, current_version, now), load).await
    }

    /// The cached list of the session's open connection, however old it is.
    pub(super) fn peek(&self, session: &SessionGuard, list: List) -> Option<Arc<CachedList<T>>> {
        self.0.peek(&(session.open_connection()?.serial, list))
    }

    pub(super) fn has_unexpired(&self, session: &SessionGuard, list: List) -> bool {
        self.has(session, list, Age::Unexpired)
    }

    pub(super) fn has(&self, session: &SessionGuard, list: List, age: Age) -> bool {
        let version = session.list_versions.of(list);
        self.peek(session, list).is_some_and(|cached| cached.freshness.satisfies(age, version, Instant::now()))
    }

    pub(super) fn remove_connection(&self, serial: u64) {
        for &list in List::ALL {
            self.0.remove(&(serial, list));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn fetched_at(requested_at: Instant) -> Freshness {
        Freshness { version: 3, requested_at, expires_at: requested_at + DEFAULT_TTL }
    }

    #[test]
    fn an_expired_list_does_only_where_any_age_will() {
        let start = Instant::now();
        let later = start + DEFAULT_TTL + SECOND;
        assert_eq!([Age::Any, Age::Unexpired].map(|age| fetched_at(start).satisfies(age, 3, later)), [true, false]);
    }

    #[test]
    fn a_list_that_its_server_has_called_outdated_never_does() {
        let now = Instant::now();
        let ages = [Age::Any, Age::Unexpired, Age::FetchedAfter(now)];
        assert_eq!(ages.map(|age| fetched_at(now).satisfies(age, 4, now)), [false; 3]);
    }

    #[test]
    fn a_list_is_as_old_as_the_request_for_it() {
        let start = Instant::now();
        let ages = [Age::FetchedAfter(start), Age::FetchedAfter(start + SECOND)];
        assert_eq!(ages.map(|age| fetched_at(start).satisfies(age, 3, start + 2 * SECOND)), [true, false]);
    }
}
