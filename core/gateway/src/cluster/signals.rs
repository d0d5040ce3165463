//! Tells the tasks on this node that wait for a call or a run that it has made progress.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, timeout_at},
};

const CAPACITY: usize = 256;
/// How often a watcher is told to read the stored state, which is how it finds what has happened on other nodes.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Signal<T> {
    /// An event that is not stored, or that saves the watcher a query.
    Live(T),
    /// The stored state has changed, or signals have been lost.
    Changed,
    /// The stored state has not been read for a while, and may have changed on another node.
    Poll,
}

/// One broadcast channel for each id `K` that has watchers.
pub(crate) struct Signals<K, T>(Mutex<HashMap<K, broadcast::Sender<Signal<T>>>>);

impl<K, T> Default for Signals<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, T: Clone> Signals<K, T> {
    /// Never waits: a slow watcher loses the oldest signals.
    pub(crate) fn send(&self, id: &K, signal: Signal<T>) {
        if let Some(channel) = self.0.lock().get(id) {
            let _ = channel.send(signal);
        }
    }

    /// Sends [`Signal::Changed`] to the watchers of every id.
    pub(crate) fn notify_all(&self) {
        for channel in self.0.lock().values() {
            let _ = channel.send(Signal::Changed);
        }
    }

    /// Call this before reading the stored state, so that no change can fall between the two.
    pub(crate) fn watch(self: &Arc<Self>, id: &K) -> Watcher<K, T> {
        let receiver = self.0.lock().entry(id.clone()).or_insert_with(|| broadcast::Sender::new(CAPACITY)).subscribe();
        Watcher {
            signals: self.clone(),
            id: id.clone(),
            receiver: Some(receiver),
            poll_at: Instant::now() + POLL_INTERVAL,
        }
    }
}

/// Receives the signals for one id.
pub(crate) struct Watcher<K: Eq + Hash, T: Clone> {
    signals: Arc<Signals<K, T>>,
    id: K,
    /// `None` only during `drop`.
    receiver: Option<broadcast::Receiver<Signal<T>>>,
    poll_at: Instant,
}

impl<K: Eq + Hash, T: Clone> Watcher<K, T> {
    /// Waits for the next signal. It is safe to cancel.
    pub(crate) async fn next(&mut self) -> Signal<T> {
        let Some(receiver) = &mut self.receiver else { return Signal::Poll };
        let signal = match timeout_at(self.poll_at, receiver.recv()).await {
            Ok(Ok(signal)) => signal,
            Ok(Err(RecvError::Lagged(_) | RecvError::Closed)) => Signal::Changed,
            Err(_) => Signal::Poll,
        };
        if !matches!(signal, Signal::Live(_)) {
            self.poll_at = Instant::now() + POLL_INTERVAL;
        }
        signal
    }
}

impl<K: Eq + Hash, T: Clone> Drop for Watcher<K, T> {
    fn drop(&mut self) {
        let mut channels = self.signals.0.lock();
        self.receiver = None;
        if channels.get(&self.id).is_some_and(|channel| channel.receiver_count() == 0) {
            channels.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn signals() -> Arc<Signals<&'static str, usize>> {
        Arc::default()
    }

    #[tokio::test(start_paused = true)]
    async fn live_signals_do_not_put_off_a_poll() {
        let signals = signals();
        let started = Instant::now();
        let mut watcher = signals.watch(&"a");
        advance(POLL_INTERVAL / 2).await;
        signals.send(&"a", Signal::Live(1));

        assert!(matches!(watcher.next().await, Signal::Live(1)));
        assert!(matches!(watcher.next().await, Signal::Poll));
        assert_eq!(started.elapsed(), POLL_INTERVAL);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watcher_that_has_lost_signals_is_told_to_read_the_stored_state() {
        let signals = signals();
        let mut watcher = signals.watch(&"a");
        for number in 0..=CAPACITY {
            signals.send(&"a", Signal::Live(number));
        }
        assert!(matches!(watcher.next().await, Signal::Changed));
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
