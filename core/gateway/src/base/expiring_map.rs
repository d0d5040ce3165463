//! A bounded map for facts that are worth remembering for a while, and that can be found out again.

use std::{
    hash::{Hash, RandomState},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use quick_cache::{UnitWeighter, sync::Cache};
use tokio::time::Instant;

/// When an entry is forgotten.
#[derive(Clone, Copy)]
pub(crate) enum Expiry {
    AfterWrite(Duration),
    /// Each read puts it off.
    AfterUse(Duration),
}

/// A full map evicts the entries that are used least.
pub(crate) struct ExpiringMap<K, V> {
    entries: Cache<K, Arc<Entry<V>>, UnitWeighter, RandomState>,
    expiry: Expiry,
    /// Makes `get_or_insert_with` atomic.
    inserting: Mutex<()>,
}

struct Entry<V> {
    value: V,
    expires_at: Mutex<Instant>,
}

impl<K: Hash + Eq + Clone, V: Clone> ExpiringMap<K, V> {
    pub(crate) fn new(max_entries: u64, expiry: Expiry) -> Self {
        let options = quick_cache::OptionsBuilder::new().shards(1).weight_capacity(max_entries).build();
        let options = options.expect("the capacity is set");
        let entries = Cache::with_options(options, UnitWeighter, RandomState::new(), Default::default());
        Self { entries, expiry, inserting: Mutex::new(()) }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let entry = self.entries.get(key)?;
        let now = Instant::now();
        let mut expires_at = entry.expires_at.lock();
        if *expires_at <= now {
            return None;
        }
        if let Expiry::AfterUse(lifetime) = self.expiry {
            *expires_at = now + lifetime;
        }
        Some(entry.value.clone())
    }

    pub(crate) fn insert(&self, key: K, value: V) {
        let (Expiry::AfterWrite(lifetime) | Expiry::AfterUse(lifetime)) = self.expiry;
        self.entries.insert(key, Arc::new(Entry { value, expires_at: Mutex::new(Instant::now() + lifetime) }));
    }

    /// Of several concurrent callers with the same key, only one runs `make`.
    pub(crate) fn get_or_insert_with(&self, key: K, make: impl FnOnce() -> V) -> V {
        let _inserting = self.inserting.lock();
        self.get(&key).unwrap_or_else(|| {
            let value = make();
            self.insert(key, value.clone());
            value
        })
    }

    pub(crate) fn remove(&self, key: &K) {
        self.entries.remove(key);
    }

    /// Frees the expired entries. They are never returned, but stay in memory until this is called or the map is full.
    pub(crate) fn remove_expired(&self) {
        let now = Instant::now();
        self.entries.retain(|_, entry| *entry.expires_at.lock() > now);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const LIFETIME: Duration = Duration::from_secs(60);

    /// Reads an entry twice, each time after two thirds of its lifetime.
    async fn two_reads(expiry: Expiry) -> [Option<u8>; 2] {
        let map = ExpiringMap::new(10, expiry);
        map.insert("key", 1);
        advance(LIFETIME * 2 / 3).await;
        let first = map.get(&"key");
        advance(LIFETIME * 2 / 3).await;
        [first, map.get(&"key")]
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_puts_off_only_an_expiry_after_use() {
        assert_eq!(two_reads(Expiry::AfterUse(LIFETIME)).await, [Some(1), Some(1)]);
        assert_eq!(two_reads(Expiry::AfterWrite(LIFETIME)).await, [Some(1), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_entry_is_made_again() {
        let map = ExpiringMap::new(10, Expiry::AfterWrite(LIFETIME));
        assert_eq!([map.get_or_insert_with("key", || 1), map.get_or_insert_with("key", || 2)], [1, 1]);
        advance(LIFETIME).await;
        assert_eq!(map.get_or_insert_with("key", || 3), 3);
    }
}
