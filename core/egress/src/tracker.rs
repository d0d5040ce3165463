//! Tells a caller who stops waiting for a response whether its request has left.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Hears when a request leaves. Until then it may be resolving a name, connecting or waiting for an HTTP/2 stream.
pub trait SendTracker: Sync {
    /// Called just before the request is written, and again if it is repeated. Returning `false` stops the request,
    /// which then fails with [`Error::Withdrawn`](crate::Error::Withdrawn).
    fn mark_sent(&self) -> bool;

    /// Undoes the last [`SendTracker::mark_sent`]: nothing was written after all, or the server has declined it.
    fn mark_unsent(&self);
}

/// Tracks nothing.
impl SendTracker for () {
    fn mark_sent(&self) -> bool {
        true
    }

    fn mark_unsent(&self) {}
}

/// Records whether any of the requests that it tracks has left. Clones share the record.
#[derive(Clone, Debug, Default)]
pub struct SentFlag(Arc<AtomicUsize>);

impl SentFlag {
    /// Whether a request may have reached its server. Drop the request's future first, or it can still leave after
    /// this has returned `false`.
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl SendTracker for SentFlag {
    fn mark_sent(&self) -> bool {
        self.0.fetch_add(1, Relaxed);
        true
    }

    fn mark_unsent(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
