//! Lets the waiters that one change has woken share their reads of it.

use std::{
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use toolway_egress::WeakMap;

use crate::base::{Error, Result};

/// Runs one read at a time for each key `K`. All who ask while it is under way share the next one.
pub(crate) struct SharedReads<K, V>(WeakMap<K, Queue<V>>);

struct Queue<V> {
    /// How many reads have begun.
    begun: AtomicU64,
    /// The latest read that has ended, with its number. Whoever reads holds the lock.
    latest: Mutex<Option<(u64, Result<Arc<V>>)>>,
}

impl<K, V> Default for SharedReads<K, V> {
    fn default() -> Self {
        Self(WeakMap::default())
    }
}

impl<K: Clone + Eq + Hash, V: Send + Sync + 'static> SharedReads<K, V> {
    /// Returns the outcome of a read that began after this call did. `read` runs only if there is no other such read.
    pub(crate) async fn get(&self, key: K, read: impl Future<Output = Result<V>> + Send + 'static) -> Result<Arc<V>> {
        let queue = self.0.get_or_insert_with(&key, || Queue { begun: AtomicU64::new(0), latest: Mutex::new(None) });
        let begun_earlier = queue.begun.load(SeqCst);
        let share_or_read = async move {
            let mut latest = queue.latest.lock().await;
            if let Some((number, outcome)) = &*latest
                && *number > begun_earlier
            {
                return outcome.clone();
            }
            *latest = None;
            let number = queue.begun.fetch_add(1, SeqCst) + 1;
            let outcome = read.await.map(Arc::new);
            *latest = Some((number, outcome.clone()));
            outcome
        };
        // It runs as a task. A stream that nobody reads is not polled, and would keep the lock and a connection.
        AbortOnDropHandle::new(tokio::spawn(share_or_read)).await.map_err(Error::internal)?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    /// Takes a second, and returns the number of reads that had begun when it did.
    async fn counted_read(reads: Arc<AtomicU64>) -> Result<u64> {
        let number = reads.fetch_add(1, SeqCst) + 1;
        sleep(Duration::from_secs(1)).await;
        Ok(number)
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_during_a_read_share_the_next_one() {
        let shared = SharedReads::default();
        let reads = Arc::<AtomicU64>::default();
        let ask_after = async |millis| {
            sleep(Duration::from_millis(millis)).await;
            *shared.get("key", counted_read(reads.clone())).await.unwrap()
        };
        assert_eq!(join_all([0, 0, 100, 200, 1500].map(ask_after)).await, [1, 1, 2, 2, 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn another_waiter_reads_if_the_reading_one_leaves() {
        let shared = SharedReads::default();
        let reads = Arc::<AtomicU64>::default();
        let ask = || shared.get("key", counted_read(reads.clone()));
        let (left, stayed) = tokio::join!(biased; timeout(Duration::from_millis(1), ask()), ask());
        assert_eq!((left.is_err(), *stayed.unwrap()), (true, 2));
    }
}
