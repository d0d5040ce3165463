//! Tells the tasks on this node that wait for a call or a run that it has made progress.
//!
//! A signal about a change on another node needs Redis, and may be lost. `polls` finds those changes.

use std::{hash::Hash, sync::Arc};

use ahash::HashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use toolway_egress::{Reservation, Share};

const CAPACITY: usize = 256;

#[derive(Clone)]
pub(crate) enum Signal<T> {
    /// An event that is not stored, or that saves the watcher a query.
    Live(T),
    /// The stored state has changed, or signals have been lost.
    Changed,
}

/// A signal, and the memory that is reserved for it until every watcher has received or lost it.
type Queued<T> = (Signal<T>, Option<Arc<Reservation>>);

struct Channel<T> {
    sender: broadcast::Sender<Queued<T>>,
    /// The share of the watchers' user in the node's memory.
    memory: Option<Share>,
}

/// One broadcast channel for each id `K` that has watchers.
pub(crate) struct Signals<K, T>(Mutex<HashMap<K, Channel<T>>>);

impl<K, T> Default for Signals<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, T: Clone> Signals<K, T> {
    /// Never waits: a slow watcher loses the oldest signals.
    pub(crate) fn send(&self, id: &K, signal: Signal<T>) {
        if let Some(channel) = self.0.lock().get(id) {
            let _ = channel.sender.send((signal, None));
        }
    }

    /// Sends a live event that holds this many bytes. It is dropped if its watchers have no room for it.
    pub(crate) fn send_if_room(&self, id: &K, event: T, bytes: usize) {
        if let Some(channel) = self.0.lock().get(id)
            && let Ok(reservation) = channel.memory.as_ref().map(|memory| memory.try_take(bytes)).transpose()
        {
            let _ = channel.sender.send((Signal::Live(event), reservation.map(Arc::new)));
        }
    }

    /// Sends [`Signal::Changed`] to the watchers of every id.
    pub(crate) fn notify_all(&self) {
        for channel in self.0.lock().values() {
            let _ = channel.sender.send((Signal::Changed, None));
        }
    }

    /// Call this before reading the stored state, so that no change can fall between the two.
    pub(crate) fn watch(self: &Arc<Self>, id: &K) -> Watcher<K, T> {
        self.subscribe(id, None)
    }

    /// Like [`Signals::watch`], for a watcher that may be slow. The events that wait for it count against `memory`.
    pub(crate) fn watch_within(self: &Arc<Self>, id: &K, memory: Share) -> Watcher<K, T> {
        self.subscribe(id, Some(memory))
    }

    fn subscribe(self: &Arc<Self>, id: &K, memory: Option<Share>) -> Watcher<K, T> {
        let mut channels = self.0.lock();
        let new_channel = || Channel { sender: broadcast::Sender::new(CAPACITY), memory: None };
        let channel = channels.entry(id.clone()).or_insert_with(new_channel);
        channel.memory = channel.memory.take().or(memory);
        let receiver = channel.sender.subscribe();
        Watcher { signals: self.clone(), id: id.clone(), receiver: Some(receiver) }
    }
}

/// Receives the signals for one id.
pub(crate) struct Watcher<K: Eq + Hash, T: Clone> {
    signals: Arc<Signals<K, T>>,
    id: K,
    /// `None` only during `drop`.
    receiver: Option<broadcast::Receiver<Queued<T>>>,
}

impl<K: Eq + Hash, T: Clone> Watcher<K, T> {
    /// Waits for the next signal. It is safe to cancel.
    pub(crate) async fn next(&mut self) -> Signal<T> {
        let Some(receiver) = &mut self.receiver else { return Signal::Changed };
        receiver.recv().await.map_or(Signal::Changed, |(signal, _)| signal)
    }
}

impl<K: Eq + Hash, T: Clone> Drop for Watcher<K, T> {
    fn drop(&mut self) {
        let mut channels = self.signals.0.lock();
        self.receiver = None;
        if channels.get(&self.id).is_some_and(|channel| channel.sender.receiver_count() == 0) {
            channels.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signals() -> Arc<Signals<&'static str, usize>> {
        Arc::default()
    }

    #[tokio::test]
    async fn a_watcher_that_has_lost_signals_is_told_to_read_the_stored_state() {
        let signals = signals();
        let mut watcher = signals.watch(&"a");
        for number in 0..=CAPACITY {
            signals.send(&"a", Signal::Live(number));
        }
        assert!(matches!(watcher.next().await, Signal::Changed));
    }

    #[tokio::test]
    async fn events_count_against_memory_until_they_are_received() {
        let budget = toolway_egress::Budget::new(100);
        let signals = signals();
        let mut watcher = signals.watch_within(&"a", budget.share("tenant"));
        for number in 1..=3 {
            signals.send_if_room(&"a", number, 30);
        }
        assert_eq!(budget.used(), 60);
        assert!(matches!(watcher.next().await, Signal::Live(1)));
        assert_eq!(budget.used(), 30);
        drop(watcher);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn a_channel_goes_with_its_last_watcher() {
        let signals = signals();
        let [first, second] = [signals.watch(&"a"), signals.watch(&"a")];
        drop(first);
        assert_eq!(signals.0.lock().len(), 1);
        drop(second);
        assert_eq!(signals.0.lock().len(), 0);
    }
}
