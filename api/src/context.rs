//! The context of the request that the current task is handling. The middleware sets it, in a task-local.

use std::sync::{Arc, OnceLock};

use toolway_gateway::{Error, RequestGuard, access::Caller};

pub(crate) struct RequestContext {
    /// The request's id, as in `X-Request-Id`.
    pub(crate) id: Arc<str>,
    /// The caller's tenant, for the log. It is set once the request has been authenticated.
    pub(crate) tenant: OnceLock<String>,
    /// The gateway's record of the request: its span, its metrics and its share of the node's capacity. Health probes
    /// have none.
    pub(crate) guard: Option<RequestGuard>,
}

tokio::task_local! {
    pub(crate) static CONTEXT: Arc<RequestContext>;
}

/// The id of the request that the current task is handling, for a log line about it.
pub fn current_request_id() -> Option<Arc<str>> {
    CONTEXT.try_with(|context| context.id.clone()).ok()
}

/// Returns the current request's id, or an empty string outside a request.
pub(crate) fn request_id() -> String {
    current_request_id().as_deref().unwrap_or_default().to_owned()
}

/// Counts the current request against the tenant of `caller`, and returns the caller with the request's trace and ids.
///
/// Fails if the node, or the tenant's share of it, is full.
pub(crate) fn attach_caller(caller: Caller) -> Result<Caller, Error> {
    CONTEXT.with(|context| {
        let _ = context.tenant.set(caller.tenant().to_owned());
        match &context.guard {
            Some(guard) => guard.assign(caller, &context.id),
            None => Ok(caller),
        }
    })
}

/// Returns a guard that keeps the current request counted in the node's load until the guard is dropped.
pub(crate) fn load_guard() -> Arc<dyn Send + Sync> {
    CONTEXT.with(Arc::clone)
}

/// Counts memory that the current request's body is about to use. Fails if the node or the tenant has no room for it.
pub(crate) fn reserve_memory(bytes: usize) -> Result<(), Error> {
    CONTEXT.with(|context| match &context.guard {
        Some(guard) => guard.count_request_bytes(bytes),
        None => Ok(()),
    })
}

/// Counts what the current request's stream keeps in memory. A stream is polled outside its request's context.
pub(crate) struct StreamMemory(Arc<RequestContext>);

impl StreamMemory {
    /// Says how many bytes the stream keeps now. Fails if that is more than before, and its caller has no room.
    pub(crate) fn resize(&self, bytes: usize) -> Result<(), Error> {
        self.0.guard.as_ref().map_or(Ok(()), |guard| guard.set_kept_bytes(bytes))
    }
}

pub(crate) fn memory_for_stream() -> StreamMemory {
    StreamMemory(CONTEXT.with(Arc::clone))
}

/// Gives back what [`reserve_memory`] has counted, for a request whose body becomes a run. The run counts it from then
/// on, and must not have to wait for memory that its own request holds.
pub(crate) fn release_memory() {
    CONTEXT.with(|context| context.guard.as_ref().map(RequestGuard::release_request_bytes));
}
