//! How a part tells a higher layer that something has happened, without depending on that layer.
//!
//! The lower part owns a publisher. `node/events.rs` connects each publisher to its one subscriber at start-up. An
//! event that is published without a subscriber, as in a unit test, is dropped.

use std::sync::OnceLock;

use futures_util::future::BoxFuture;

type Subscriber<E, R> = Box<dyn Fn(E) -> R + Send + Sync>;

/// For events whose subscriber does not wait for anything.
pub(crate) struct Publisher<E>(OnceLock<Subscriber<E, ()>>);

impl<E> Publisher<E> {
    pub(crate) fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn subscribe(&self, subscriber: impl Fn(E) + Send + Sync + 'static) {
        assert!(self.0.set(Box::new(subscriber)).is_ok(), "a publisher has one subscriber");
    }

    /// Returns once the subscriber has handled the event.
    pub(crate) fn publish(&self, event: E) {
        if let Some(subscriber) = self.0.get() {
            subscriber(event);
        }
    }
}

/// For events whose subscriber is asynchronous.
pub(crate) struct AsyncPublisher<E>(OnceLock<Subscriber<E, BoxFuture<'static, ()>>>);

impl<E> AsyncPublisher<E> {
    pub(crate) fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn subscribe(&self, subscriber: impl Fn(E) -> BoxFuture<'static, ()> + Send + Sync + 'static) {
        assert!(self.0.set(Box::new(subscriber)).is_ok(), "a publisher has one subscriber");
    }

    /// Resolves once the subscriber has handled the event.
    pub(crate) async fn publish(&self, event: E) {
        if let Some(subscriber) = self.0.get() {
            subscriber(event).await;
        }
    }
}
