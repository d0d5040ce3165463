//! Recognises a request that repeats an idempotency key.
//!
//! Requests are compared as they were sent. What they take from their agent or their conversation may have changed
//! between the first try and the second.

use std::sync::Arc;

use toolway_mcp::RawJson;

use super::{RunRequest, store};
use crate::{
    access::Caller,
    base::{Code, Result, RunId, digest},
    limits::Room,
    store::{Tx, idempotency},
};

/// An idempotency key, and a digest of the request that it came with.
pub(super) struct RequestKey {
    pub(super) key: Arc<str>,
    pub(super) digest: String,
}

impl RequestKey {
    /// The digest is keyed, so that a short request cannot be guessed from it.
    pub(super) fn new(caller: &Caller, key: Arc<str>, request: &RunRequest) -> Self {
        let plain = digest::of(&RawJson::of(&(request, &request.origin)));
        Self { key, digest: hex::encode(caller.tenant.key.derive(&["run", &plain])) }
    }
}

/// The run that already holds the key. It fails if that run was started by another request or for other attributes,
/// or is hidden from the caller.
pub(super) async fn holder(
    tx: &mut Tx,
    caller: &Caller,
    key: Option<&RequestKey>,
    request: &RunRequest,
    room: &mut Room,
) -> Result<Option<RunId>> {
    let Some(RequestKey { key, digest }) = key else { return Ok(None) };
    let Some(holder) = store::key_holder(tx, caller.user_column(), key).await? else { return Ok(None) };

    // An end user's token shares its keys with a backend that acts as that user. No error may name the other's run.
    if let Some(tag) = store::required_tag(caller)
        && let Err(error) = store::status(tx, &holder, Some(tag)).await
    {
        return Err(if error.code == Code::NotFound { idempotency::mismatch() } else { error });
    }

    let stored = store::key_digests(tx, &holder).await?;
    let is_same = match stored.request_digest {
        Some(stored) => stored == *digest,
        // Release 0.1.0 stored only the request with what it had inherited, so that has to hold all that this one gives.
        None => {
            let stored = RawJson::of(&store::request(tx, &holder, room).await?.with_instructions(tx).await?);
            let is_stored = |(name, value): &(String, RawJson)| {
                stored.get(name).map_or(value.as_str() == "{}", |stored| idempotency::is_same(&stored, value))
            };
            RawJson::of(request).members().iter().all(is_stored)
        }
    };
    if is_same && stored.attributes_digest == caller.attributes_digest() {
        Ok(Some(holder))
    } else {
        Err(idempotency::mismatch())
    }
}
