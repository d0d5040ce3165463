//! Caches that are bounded in bytes and load each value once, however many callers wait.

use std::{
    borrow::Borrow,
    hash::{BuildHasher, Hash, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use quick_cache::{OptionsBuilder, Weighter};

use crate::Result;

/// A key and the cache's own bookkeeping.
const ENTRY_BYTES: usize = 256;
const STRIPES: usize = 1024;

pub(crate) struct Cache<K, V> {
    /// With their sizes. A hit takes only a read lock, where moka would also queue work for its next clean-up.
    values: quick_cache::sync::Cache<K, (V, usize), Size, RandomState>,
    bytes: Box<dyn Fn(&V) -> usize + Send + Sync>,
    /// Loads meet here and nothing is kept, so that an old value stays in use until a new one has come.
    loads: moka::future::Cache<K, V>,
}

#[derive(Clone)]
struct Size;

impl<K, V> Weighter<K, (V, usize)> for Size {
    fn weight(&self, _: &K, (_, bytes): &(V, usize)) -> u64 {
        (bytes + ENTRY_BYTES) as u64
    }
}

impl<K: Hash + Eq + Send + Sync + 'static, V: Clone + Send + Sync + 'static> Cache<K, V> {
    pub(crate) fn new(max_bytes: u64, bytes: impl Fn(&V) -> usize + Send + Sync + 'static) -> Self {
        // A value has to fit into a shard, and one catalog can be a good part of the whole.
        let options = OptionsBuilder::new().shards(1).weight_capacity(max_bytes).build().expect("the capacity is set");
        let values = quick_cache::sync::Cache::with_options(options, Size, RandomState::new(), Default::default());
        Self { values, bytes: Box::new(bytes), loads: moka::future::Cache::new(0) }
    }

    /// The cached value if it is fresh, or else one whose load began after this call did.
    pub(crate) async fn get<Q, F>(&self, key: &Q, is_fresh: impl Fn(&V) -> bool, load: impl Fn() -> F) -> Result<V>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + Hash + Eq + ?Sized,
        F: Future<Output = Result<V>>,
    {
        let fresh = || self.values.get(key).map(|(value, _)| value).filter(&is_fresh);
        if let Some(value) = fresh() {
            return Ok(value);
        }
        // Boxed, so that the callers' futures are sized for a hit.
        Box::pin(async {
            let is_own = AtomicBool::new(false);
            let own_load = || async {
                is_own.store(true, SeqCst);
                // Another load may have ended since the look above.
                if let Some(value) = fresh() {
                    return Ok(value);
                }
                let value = load().await?;
                self.values.insert(key.to_owned(), (value.clone(), (self.bytes)(&value)));
                Ok(value)
            };
            let value = self.loads.try_get_with_by_ref(key, own_load()).await.map_err(Arc::unwrap_or_clone)?;
            if is_own.load(SeqCst) || is_fresh(&value) {
                return Ok(value);
            }
            // That load was under way before the change which this caller has to see.
            self.loads.try_get_with_by_ref(key, own_load()).await.map_err(Arc::unwrap_or_clone)
        })
        .await
    }

    pub(crate) fn insert(&self, key: K, value: V) {
        let bytes = (self.bytes)(&value);
        self.values.insert(key, (value, bytes));
    }

    /// The cached value, however old.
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

/// A cache of database rows, and of their absence. Once `invalidate` returns, no caller gets an older value, not even
/// from a load that was under way.
pub(crate) struct RowCache<V> {
    values: Cache<String, (u64, Option<Arc<V>>)>,
    /// Keys share counters by their hash, which costs a needless reload now and then and no memory for each key.
    generations: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl<V: Send + Sync + 'static> RowCache<V> {
    pub(crate) fn new(max_bytes: u64, bytes: fn(&V) -> usize) -> Self {
        Self {
            values: Cache::new(max_bytes, move |(_, value): &(u64, Option<Arc<V>>)| value.as_deref().map_or(0, bytes)),
            generations: (0..STRIPES).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::new(),
        }
    }

    fn generation(&self, key: &str) -> &AtomicU64 {
        &self.generations[self.hasher.hash_one(key) as usize % STRIPES]
    }

    pub(crate) async fn get<F>(&self, key: &str, load: impl Fn() -> F) -> Result<Option<Arc<V>>>
    where
        F: Future<Output = Result<Option<V>>>,
    {
        let generation = self.generation(key);
        let wanted = generation.load(SeqCst);
        let load = || async { Ok((generation.load(SeqCst), load().await?.map(Arc::new))) };
        loop {
            let (loaded_in, value) = self.values.get(key, |(loaded_in, _)| *loaded_in >= wanted, &load).await?;
            if loaded_in >= wanted {
                return Ok(value);
            }
        }
    }

    pub(crate) fn invalidate(&self, key: &str) {
        self.generation(key).fetch_add(1, SeqCst);
        // A deleted row is not asked for again, and its secrets should not stay.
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
        let (cache, release) = (RowCache::new(1 << 20, |_| 0), Notify::new());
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
}
