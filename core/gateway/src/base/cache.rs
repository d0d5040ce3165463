//! Caches that are bounded in bytes, and that load each value once however many callers wait for it.

use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use ahash::RandomState;
use quick_cache::{OptionsBuilder, Weighter};
use tokio::{sync::OnceCell, time::Instant};
use toolway_egress::WeakMap;

use super::Result;

/// What an entry costs beside its value: its key, and the cache's own bookkeeping.
const ENTRY_OVERHEAD_BYTES: usize = 256;
/// How many generation counters a [`RowCache`] has.
const GENERATION_COUNTERS: usize = 1024;

/// The outcome of one load, which all callers that wait for it share.
type Load<V> = OnceCell<Result<V>>;

/// How new a cached answer of a server has to be.
#[derive(Clone, Copy)]
pub(crate) enum Age {
    Any,
    /// Its time to live has not run out.
    Unexpired,
    /// The request for it was sent at this time or later.
    FetchedAfter(Instant),
}

pub(crate) struct Cache<K, V> {
    /// Each value with its size in bytes. A hit takes only a read lock.
    values: quick_cache::sync::Cache<K, (V, usize), ByteWeighter, RandomState>,
    size_of: Box<dyn Fn(&V) -> usize + Send + Sync>,
    /// The loads that are under way. They are kept apart from the values, so an old value stays in use during its
    /// reload.
    loads: WeakMap<K, Load<V>>,
}

#[derive(Clone)]
struct ByteWeighter;

impl<K, V> Weighter<K, (V, usize)> for ByteWeighter {
    fn weight(&self, _: &K, (_, bytes): &(V, usize)) -> u64 {
        (bytes + ENTRY_OVERHEAD_BYTES) as u64
    }
}

impl<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> Cache<K, V> {
    pub(crate) fn new(max_bytes: u64, size_of: impl Fn(&V) -> usize + Send + Sync + 'static) -> Self {
        // There is one shard, because a value has to fit into its shard and one catalog can be a large part of the
        // whole.
        let options = OptionsBuilder::new().shards(1).weight_capacity(max_bytes).build().expect("the capacity is set");
        let values =
            quick_cache::sync::Cache::with_options(options, ByteWeighter, RandomState::new(), Default::default());
        Self { values, size_of: Box::new(size_of), loads: WeakMap::default() }
    }

    /// Returns the cached value if it is fresh. Otherwise it returns a value whose load began after this call did.
    pub(crate) async fn get<Q, F>(&self, key: &Q, is_fresh: impl Fn(&V) -> bool, load: impl Fn() -> F) -> Result<V>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + Hash + Eq + ?Sized,
        F: Future<Output = Result<V>>,
    {
        let fresh_value = || self.values.get(key).map(|(value, _)| value).filter(&is_fresh);
        if let Some(value) = fresh_value() {
            return Ok(value);
        }

        // Boxed, so that callers' futures need no room for a miss.
        Box::pin(async {
            let has_loaded_itself = AtomicBool::new(false);
            let load_and_store = || async {
                has_loaded_itself.store(true, SeqCst);
                // Another load may have finished since the check above.
                if let Some(value) = fresh_value() {
                    return Ok(value);
                }
                let value = load().await?;
                self.insert(key.to_owned(), value.clone());
                Ok(value)
            };

            let value = self.join_load(key).get_or_init(&load_and_store).await.clone()?;
            if has_loaded_itself.load(SeqCst) || is_fresh(&value) {
                return Ok(value);
            }
            // The load that this caller joined had begun before a change that it has to see.
            self.join_load(key).get_or_init(&load_and_store).await.clone()
        })
        .await
    }

    /// The load of this key that is under way, or a new one. If the caller that runs a load is cancelled, another of
    /// those that wait for it takes over.
    fn join_load<Q>(&self, key: &Q) -> Arc<Load<V>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + Hash + Eq + ?Sized,
    {
        self.loads.reuse_or_replace(key, |load| !load.initialized(), OnceCell::new)
    }

    /// For a value that never goes stale, and that is computed without waiting.
    pub(crate) fn get_or_compute(&self, key: K, compute: impl FnOnce() -> V) -> V {
        self.values.get(&key).map(|(value, _)| value).unwrap_or_else(|| {
            let value = compute();
            self.insert(key, value.clone());
            value
        })
    }

    pub(crate) fn insert(&self, key: K, value: V) {
        let bytes = (self.size_of)(&value);
        self.values.insert(key, (value, bytes));
    }

    /// The cached value, however old it is.
    pub(crate) fn peek(&self, key: &K) -> Option<V> {
        self.values.peek(key).map(|(value, _)| value)
    }

    pub(crate) fn remove<Q: Hash + Eq + ?Sized>(&self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.values.remove(key);
    }
}

/// A cache of database rows, which also remembers that a row does not exist.
///
/// Once `invalidate` has returned, no caller gets an older value, not even from a load that was already under way.
pub(crate) struct RowCache<V> {
    /// Each row with the generation in which its load began.
    values: Cache<String, (u64, Option<Arc<V>>)>,
    /// `invalidate` raises a key's generation. Keys share counters by their hash, which takes no memory for each key
    /// and causes a needless reload now and then.
    generations: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl<V: Send + Sync + 'static> RowCache<V> {
    pub(crate) fn new(max_bytes: u64, size_of: fn(&V) -> usize) -> Self {
        Self {
            values: Cache::new(max_bytes, move |(_, row): &(u64, Option<Arc<V>>)| row.as_deref().map_or(0, size_of)),
            generations: (0..GENERATION_COUNTERS).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::new(),
        }
    }

    fn generation(&self, key: &str) -> &AtomicU64 {
        &self.generations[self.hasher.hash_one(key) as usize % GENERATION_COUNTERS]
    }

    pub(crate) async fn get<F>(&self, key: &str, load: impl Fn() -> F) -> Result<Option<Arc<V>>>
    where
        F: Future<Output = Result<Option<V>>>,
    {
        let generation = self.generation(key);
        let wanted = generation.load(SeqCst);
        let load = || async { Ok((generation.load(SeqCst), load().await?.map(Arc::new))) };
        loop {
            let (loaded_in, row) = self.values.get(key, |(loaded_in, _)| *loaded_in >= wanted, &load).await?;
            if loaded_in >= wanted {
                return Ok(row);
            }
        }
    }

    pub(crate) fn invalidate(&self, key: &str) {
        self.generation(key).fetch_add(1, SeqCst);
        // Nobody asks for a deleted row again, so its secrets would stay in memory without this.
        self.values.remove(key);
    }

    pub(crate) fn invalidate_all(&self) {
        for generation in &self.generations {
            generation.fetch_add(1, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Notify;

    use super::*;

    #[tokio::test]
    async fn a_load_that_began_before_a_change_is_not_served_after_it() {
        let cache = RowCache::new(1 << 20, |_| 0);
        let release = Notify::new();
        let slow = cache.get("k", || async {
            release.notified().await;
            Ok(Some("old"))
        });
        let after_change = async {
            cache.invalidate("k");
            release.notify_one();
            cache.get("k", || async { Ok(Some("new")) }).await
        };
        let (before, after) = tokio::join!(biased; slow, after_change);
        assert_eq!((*before.unwrap().unwrap(), *after.unwrap().unwrap()), ("old", "new"));
    }

    /// Takes a second, and returns the number of loads so far.
    async fn counted_load(loads: &AtomicU64) -> Result<u64> {
        let number = loads.fetch_add(1, SeqCst) + 1;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        Ok(number)
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_callers_share_one_load() {
        let cache = Cache::<u8, u64>::new(1 << 20, |_| 0);
        let loads = AtomicU64::new(0);
        let get = || cache.get(&1, |_| true, || counted_load(&loads));
        let (first, second) = tokio::join!(get(), get());
        assert_eq!([first.unwrap(), second.unwrap(), loads.load(SeqCst)], [1, 1, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiting_caller_takes_over_a_cancelled_load() {
        let cache = Cache::<u8, u64>::new(1 << 20, |_| 0);
        let loads = AtomicU64::new(0);
        let get = || cache.get(&1, |_| true, || counted_load(&loads));
        let impatient = tokio::time::timeout(std::time::Duration::from_millis(1), get());
        let (cancelled, patient) = tokio::join!(biased; impatient, get());
        assert_eq!((cancelled.is_err(), patient.unwrap()), (true, 2));
    }

    #[tokio::test]
    async fn a_failed_load_is_not_remembered() {
        let cache = Cache::<u8, u64>::new(1 << 20, |_| 0);
        assert!(cache.get(&1, |_| true, || async { Err(crate::base::Error::invalid("no")) }).await.is_err());
        assert_eq!(cache.get(&1, |_| true, || async { Ok(7) }).await.unwrap(), 7);
    }
}
