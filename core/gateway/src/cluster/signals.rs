//! Tells whoever waits on this node that a call or run has moved on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, timeout_at},
};

const CAPACITY: usize = 256;
/// What happens on another node is found by looking this often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Signal<T> {
    /// Something that is not stored, or that spares a query.
    Live(T),
    /// The stored state has changed, or signals were lost.
    Changed,
    /// Nothing has been heard of the stored state for a while.
    Poll,
}

pub(crate) struct Signals<T>(Mutex<HashMap<String, broadcast::Sender<Signal<T>>>>);

impl<T> Default for Signals<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Signals<T> {
    /// Never waits: a slow watcher loses the oldest signals.
    pub(crate) fn send(&self, id: &str, signal: Signal<T>) {
        if let Some(channel) = self.0.lock().get(id) {
            let _ = channel.send(signal);
        }
    }

    /// Has every watcher look again.
    pub(crate) fn stir(&self) {
        self.0.lock().values().for_each(|channel| drop(channel.send(Signal::Changed)));
    }

    /// Watch first and read the stored state second, and no change falls between the two.
    pub(crate) fn watch(self: &Arc<Self>, id: &str) -> Watcher<T> {
        let receiver =
            self.0.lock().entry(id.to_owned()).or_insert_with(|| broadcast::Sender::new(CAPACITY)).subscribe();
        Watcher {
            signals: self.clone(),
            id: id.to_owned(),
            receiver: Some(receiver),
            poll_at: Instant::now() + POLL_INTERVAL,
        }
    }
}

pub(crate) struct Watcher<T: Clone> {
    signals: Arc<Signals<T>>,
    id: String,
    /// `None` only while it is dropped.
    receiver: Option<broadcast::Receiver<Signal<T>>>,
    poll_at: Instant,
}

impl<T: Clone> Watcher<T> {
    /// Safe to cancel.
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

impl<T: Clone> Drop for Watcher<T> {
    fn drop(&mut self) {
        let mut channels = self.signals.0.lock();
        self.receiver = None;
        if channels.get(&self.id).is_some_and(|channel| channel.receiver_count() == 0) {
            channels.remove(&self.id);
        }
    }
}
