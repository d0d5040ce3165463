//! Answers many look-ups with one query, so that a flood of them costs little more than a few.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep_until},
};

use super::Result;

/// How long the next query waits after one in which a key was not found. A client can make up any number of such keys.
const PAUSE_AFTER_MISS: Duration = Duration::from_millis(50);

/// Runs one query at a time, for all the keys that have been asked for since the last one began.
pub(crate) struct Batcher<K, V> {
    /// The batch that still takes keys.
    open: Mutex<Arc<Batch<K, V>>>,
    /// The earliest time for the next query. It is locked for the whole of a query.
    next_query_at: tokio::sync::Mutex<Instant>,
}

struct Batch<K, V> {
    keys: Mutex<HashSet<K>>,
    found: OnceCell<Result<HashMap<K, V>>>,
}

impl<K, V> Default for Batch<K, V> {
    fn default() -> Self {
        Self { keys: Mutex::default(), found: OnceCell::new() }
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Batcher<K, V> {
    pub(crate) fn new() -> Self {
        Self { open: Mutex::default(), next_query_at: tokio::sync::Mutex::new(Instant::now()) }
    }

    /// Looks a key up with a query that begins after this call. If the caller that runs the query is cancelled, another
    /// of those that wait for it takes over.
    pub(crate) async fn get<F>(&self, key: K, query: impl FnOnce(Vec<K>) -> F) -> Result<Option<V>>
    where
        F: Future<Output = Result<HashMap<K, V>>>,
    {
        let batch = {
            let open = self.open.lock();
            open.keys.lock().insert(key.clone());
            open.clone()
        };

        let run_query = || async {
            let mut next_query_at = self.next_query_at.lock().await;
            if *next_query_at > Instant::now() {
                sleep_until(*next_query_at).await;
            }
            let keys = self.close(&batch);
            let asked = keys.len();
            let found = query(keys).await?;
            if found.len() < asked {
                *next_query_at = Instant::now() + PAUSE_AFTER_MISS;
            }
            Ok(found)
        };
        match batch.found.get_or_init(run_query).await {
            Ok(found) => Ok(found.get(&key).cloned()),
            Err(error) => Err(error.clone()),
        }
    }

    /// Makes later keys go into a new batch, and returns those of this one.
    fn close(&self, batch: &Arc<Batch<K, V>>) -> Vec<K> {
        let mut open = self.open.lock();
        if Arc::ptr_eq(&open, batch) {
            *open = Arc::default();
        }
        batch.keys.lock().iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    const QUERY_TIME: Duration = Duration::from_millis(10);

    /// Finds the even numbers, and records the size of each query.
    struct Table {
        batcher: Batcher<u32, u32>,
        queries: Mutex<Vec<usize>>,
    }

    impl Table {
        fn new() -> Self {
            Self { batcher: Batcher::new(), queries: Mutex::default() }
        }

        async fn get(&self, key: u32) -> Option<u32> {
            let query = async |keys: Vec<u32>| {
                self.queries.lock().push(keys.len());
                sleep(QUERY_TIME).await;
                Ok(keys.into_iter().filter(|key| key % 2 == 0).map(|key| (key, key * 10)).collect())
            };
            self.batcher.get(key, query).await.unwrap()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn keys_that_come_during_a_query_share_the_next() {
        let table = Table::new();
        assert_eq!(join_all((0..4).map(|key| table.get(key))).await, [Some(0), None, Some(20), None]);
        assert_eq!(*table.queries.lock(), [1, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_miss_delays_the_next_query() {
        let table = Table::new();
        let started = Instant::now();
        for key in [0, 1, 2] {
            table.get(key).await;
        }
        assert_eq!(started.elapsed(), 3 * QUERY_TIME + PAUSE_AFTER_MISS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiting_caller_takes_over_a_cancelled_query() {
        let table = Table::new();
        let impatient = timeout(QUERY_TIME * 3 / 2, table.get(2));
        let (_, cancelled, patient) = tokio::join!(biased; table.get(0), impatient, table.get(4));
        assert_eq!((cancelled.is_err(), patient), (true, Some(40)));
    }
}
