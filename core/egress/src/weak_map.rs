//! A map whose values live only for as long as someone uses them.

use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{Arc, Weak},
};

use ahash::HashMap;
use parking_lot::Mutex;

/// Callers that ask for the same key share one value, until the last of them drops it.
pub struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    /// The key's value if it is in use, and otherwise a new one. The key is copied only for a new one.
    pub fn get_or_insert_with<Q>(&self, key: &Q, make: impl FnOnce() -> V) -> Arc<V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        self.reuse_or_replace(key, |_| true, make)
    }

    /// The key's value if it is in use and passes `is_reusable`, and otherwise a new one.
    pub fn reuse_or_replace<Q>(&self, key: &Q, is_reusable: impl FnOnce(&V) -> bool, make: impl FnOnce() -> V) -> Arc<V>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ToOwned<Owned = K> + ?Sized,
    {
        let mut values = self.0.lock();
        if let Some(value) = values.get(key).and_then(Weak::upgrade).filter(|value| is_reusable(value)) {
            return value;
        }

        // The entries of dropped values are removed whenever the map would otherwise have to grow. If few were, it grows
        // all the same, or every insertion would sweep it.
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
            let in_use = values.len();
            values.reserve(in_use);
        }
        let value = Arc::new(make());
        values.insert(key.to_owned(), Arc::downgrade(&value));
        value
    }

    /// The values that are in use, with their keys.
    pub(crate) fn entries(&self) -> Vec<(K, Arc<V>)>
    where
        K: Clone,
    {
        self.0.lock().iter().filter_map(|(key, value)| Some((key.clone(), value.upgrade()?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_only_while_it_is_in_use() {
        let map = WeakMap::default();
        let held = map.get_or_insert_with("key", || 1);
        assert_eq!(*map.get_or_insert_with("key", || 2), 1);
        drop(held);
        assert_eq!(*map.get_or_insert_with("key", || 3), 3);
    }

    #[test]
    fn a_value_that_is_not_reusable_is_replaced() {
        let map = WeakMap::default();
        let _held = map.get_or_insert_with("key", || 1);
        assert_eq!(*map.reuse_or_replace("key", |value| *value != 1, || 2), 2);
    }

    #[test]
    fn dropped_values_do_not_make_the_map_grow() {
        let map = WeakMap::default();
        for key in 0..1000 {
            map.get_or_insert_with(&key, || ());
        }
        assert!(map.0.lock().len() < 16);
    }
}
