//! Runs the work on descriptions off the runtime's threads, and shares those threads between tenants.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use tokio::sync::{Mutex, Semaphore};
use toolway_egress::WeakMap;
use toolway_openapi::{Api, ReadError};
use url::Url;

use super::{Description, Source};
use crate::{
    base::{Code, Error, Result, TenantId},
    tenants::TenantSnapshot,
};

/// Smaller descriptions have a queue of their own, so that they never wait for a large one.
const LARGE_BYTES: usize = 256 * 1024;
const THREADS_PER_QUEUE: usize = 2;
/// Reading holds the text, its JSON and its tools at once.
const MEMORY_PER_BYTE: usize = 3;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

pub(super) struct Reader {
    /// For small and for large descriptions.
    threads: [Arc<Semaphore>; 2],
    /// A tenant has one place in each queue.
    turns: WeakMap<(TenantId, bool), Mutex<()>>,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self { threads: [(); 2].map(|()| Arc::new(Semaphore::new(THREADS_PER_QUEUE))), turns: WeakMap::default() }
    }

    /// Runs `work` on a description of this many bytes, when it is the tenant's turn.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        tenant: &TenantSnapshot,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let is_large = bytes > LARGE_BYTES;
        let memory = tenant.http.reserve();
        memory.add(MEMORY_PER_BYTE * bytes).map_err(Error::no_memory)?;

        let queue = self.turns.reuse_or_replace(&(tenant.id.clone(), is_large), |_| true, Mutex::default);
        let turn = queue.lock_owned().await;
        let thread = self.threads[usize::from(is_large)].clone().acquire_owned().await.map_err(Error::internal)?;
        let run = move || {
            let _held_until_done = (memory, turn, thread);
            work()
        };
        tokio::task::spawn_blocking(run).await.map_err(Error::internal)
    }
}

/// A description's bytes, and what is known about them.
pub(super) struct Unread {
    pub(super) content: Bytes,
    pub(super) digest: String,
    pub(super) location: Option<Url>,
    pub(super) stored_at: DateTime<Utc>,
}

impl Unread {
    /// This blocks.
    pub(super) fn read(self, source: &Source) -> Result<Arc<Description>> {
        let Self { content, digest, location, stored_at } = self;
        let options = source.server.settings.read_options(location.clone());
        let read = toolway_openapi::parse(&content).and_then(|json| Api::read(&json, &options));
        let api = read.map_err(|error| {
            let cause = match error {
                // Tenants cannot see where a shared server is.
                ReadError::ForeignOrigin(_) if source.server.is_shared => ReadError::ForeignOrigin("[redacted]".into()),
                error => error,
            };
            let cause = source.scrubber().scrub(&cause.to_string());
            Error::new(Code::UpstreamError, format!("server `{}`: {cause}", source.server.name))
        })?;
        Ok(Arc::new(Description { serial: NEXT_SERIAL.fetch_add(1, Relaxed), api, digest, location, stored_at }))
    }
}
