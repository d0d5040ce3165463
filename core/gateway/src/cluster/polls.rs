//! Polls the rows that this node's tasks wait for. One query serves all of them, however many they are.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::base::{Result, TenantId};

/// The polled rows of one table. `K` is a row's id, and `S` the few columns that show whether it has changed.
///
/// Every poll reports a row's state, changed or not, and the waiter compares that with what it knows. A change can
/// therefore not be missed, and a waiter whose own read has failed tries again once Postgres answers a poll.
pub(crate) struct Polls<K, S>(Mutex<Waiters<K, S>>);

type Waiters<K, S> = HashMap<(TenantId, K), watch::Sender<Option<S>>>;

impl<K, S> Default for Polls<K, S> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, S: Copy> Polls<K, S> {
    /// The row is polled for as long as the returned value lives.
    pub(crate) fn watch(&self, tenant: &TenantId, id: &K) -> PolledRow<S> {
        PolledRow(self.0.lock().entry((tenant.clone(), id.clone())).or_default().subscribe())
    }

    /// Forgets the rows that nothing waits for any more, and returns whether any are left.
    pub(crate) fn has_waiters(&self) -> bool {
        let mut rows = self.0.lock();
        rows.retain(|_, waiters| !waiters.is_closed());
        !rows.is_empty()
    }

    /// `read` gets the tenant and the id of each row, and returns the state of those that exist.
    pub(crate) async fn poll<F>(&self, read: impl FnOnce(Vec<TenantId>, Vec<K>) -> F) -> Result<()>
    where
        F: Future<Output = Result<Vec<(TenantId, K, S)>>>,
    {
        let asked: Vec<_> = self.0.lock().keys().cloned().collect();
        if asked.is_empty() {
            return Ok(());
        }
        let (tenants, ids) = asked.iter().cloned().unzip();
        let found = read(tenants, ids).await?;
        let states: HashMap<_, _> = found.into_iter().map(|(tenant, id, state)| ((tenant, id), state)).collect();

        let rows = self.0.lock();
        for key in &asked {
            if let Some(waiters) = rows.get(key) {
                waiters.send_replace(states.get(key).copied());
            }
        }
        Ok(())
    }

    /// Makes every waiter look for itself.
    pub(crate) fn wake_all(&self) {
        for waiters in self.0.lock().values() {
            waiters.send_replace(None);
        }
    }
}

/// Receives the polls of one row.
pub(crate) struct PolledRow<S>(watch::Receiver<Option<S>>);

impl<S: Copy> PolledRow<S> {
    /// Waits for the next poll. `None` means that the row is missing or that this node is stopping, so the waiter has
    /// to look for itself. It is safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<S> {
        if self.0.changed().await.is_err() {
            return std::future::pending().await;
        }
        *self.0.borrow_and_update()
    }

    /// Waits for a poll that finds the row missing, or in a state that `is_news` accepts.
    pub(crate) async fn until(&mut self, is_news: impl Fn(S) -> bool) {
        while !self.next().await.is_none_or(&is_news) {}
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_row_is_asked_for_once_and_reported_to_each_of_its_waiters() {
        let polls = Polls::<&str, u8>::default();
        let tenant = TenantId::generate();
        let mut rows = ["a", "a", "gone"].map(|id| polls.watch(&tenant, &id));
        let read = |_, ids: Vec<_>| {
            assert_eq!(ids.len(), 2);
            ready(Ok(vec![(tenant.clone(), "a", 7)]))
        };
        polls.poll(read).await.unwrap();
        assert_eq!(rows.each_mut().map(|row| row.next().now_or_never()), [Some(Some(7)), Some(Some(7)), Some(None)]);
        assert_eq!(rows[0].next().now_or_never(), None);
    }

    #[tokio::test]
    async fn another_tenant_that_names_the_same_id_learns_nothing_of_the_row() {
        let polls = Polls::<&str, u8>::default();
        let tenants = [TenantId::generate(), TenantId::generate()];
        let mut rows = tenants.each_ref().map(|tenant| polls.watch(tenant, &"a"));
        polls.poll(|_, _| ready(Ok(vec![(tenants[1].clone(), "a", 7)]))).await.unwrap();
        assert_eq!([rows[0].next().await, rows[1].next().await], [None, Some(7)]);
    }

    #[test]
    fn a_row_is_forgotten_with_its_last_waiter() {
        let polls = Polls::<&str, u8>::default();
        let row = polls.watch(&TenantId::generate(), &"a");
        assert!(polls.has_waiters());
        drop(row);
        assert!(!polls.has_waiters());
    }
}
