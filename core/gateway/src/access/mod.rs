//! Authentication and authorization: who is asking, and what they may do.
//!
//! - A [`Caller`] comes only from authentication, or from restoring the caller of a durable call or a run.
//! - A session with a server can be acquired only with a `Permit`, so no code path can skip the check.
//! - A server or tool that a caller may not use is reported as not found.
//! - A key or token never has more rights than the caller that created it.
//!
//! This part owns the tables `keys`, `old_secrets` and `token_cutoffs`.

mod authenticate;
mod caller;
mod claims;
mod identity_provider;
mod key_edit;
mod key_set;
mod key_use;
mod keys;
mod lookups;
mod minting;
mod permit;
mod revocation;
mod rights;
mod rotation;
mod store;
mod stored_caller;
mod tokens;
mod toolsets;
mod viewer;

use std::sync::Arc;

use chrono::{DateTime, Utc};

pub use self::{
    authenticate::AuthHeaders,
    caller::Caller,
    keys::{Key, NewKey},
    minting::{MintedToken, NewToken},
    rotation::Rotation,
    viewer::{Me, Viewer},
};
pub(crate) use self::{
    caller::RequestIds,
    permit::{Permit, Use},
    revocation::Revocation,
    stored_caller::StoredCaller,
    toolsets::Hop,
};
use self::{key_set::KeySets, key_use::KeyUses, keys::KnownKey, lookups::Lookups, tokens::VerifiedToken};
use crate::{
    base::{AsyncPublisher, Cache, Code, Error, LogSampler, RowCache, sha256_hex},
    cluster::Cluster,
    limits::Limiter,
    settings::Config,
    store::Db,
    tenants::Tenants,
};

const KEY_CACHE_BYTES: u64 = 32 << 20;
const TOKEN_CACHE_BYTES: u64 = 64 << 20;
const CUTOFF_CACHE_BYTES: u64 = 32 << 20;

/// Authenticates requests, and manages keys and tokens.
pub struct Access {
    config: Arc<Config>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
    limiter: Arc<Limiter>,
    /// Bearer tokens are compared by their hashes, so the time that a comparison takes reveals nothing about them.
    operator_token_hash: String,
    /// API keys, by the hash of a secret.
    keys: RowCache<KnownKey>,
    /// JWTs by their hash, so that a warm call checks no signature.
    verified_tokens: Cache<String, Arc<VerifiedToken>>,
    key_sets: KeySets,
    key_uses: KeyUses,
    lookups: Lookups,
    /// For each user whose token has been seen: the time up to which their tokens are revoked, if there is one.
    token_cutoffs: RowCache<DateTime<Utc>>,
    pub(crate) events: AsyncPublisher<Revocation>,
}

impl Access {
    pub(crate) fn new(
        config: Arc<Config>,
        db: Arc<Db>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
        limiter: Arc<Limiter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            operator_token_hash: sha256_hex(config.admin_token.expose().trim()),
            lookups: Lookups::new(db.clone()),
            config,
            db,
            cluster,
            tenants,
            limiter,
            keys: RowCache::new(KEY_CACHE_BYTES, |key| key.bytes),
            verified_tokens: Cache::new(TOKEN_CACHE_BYTES, |token: &Arc<VerifiedToken>| token.bytes),
            key_sets: KeySets::new(),
            key_uses: KeyUses::default(),
            token_cutoffs: RowCache::new(CUTOFF_CACHE_BYTES, |_| 0),
            events: AsyncPublisher::new(),
        })
    }

    /// Drops the cached key whose secret has this hash.
    pub(crate) fn invalidate_key(&self, hash: &str) {
        self.keys.invalidate(hash);
    }

    /// Drops the cached cutoff that a `Change::TokenCutoff` names.
    pub(crate) fn invalidate_token_cutoff(&self, key: &str) {
        self.token_cutoffs.invalidate(key);
    }

    /// Drops all cached keys and cutoffs. Verified JWTs stay, since each use of one looks up its key and cutoff again.
    pub(crate) fn invalidate_all(&self) {
        self.keys.invalidate_all();
        self.token_cutoffs.invalidate_all();
    }
}

/// The error for a bearer token that is not accepted. Its text is always the same, so that it confirms no guess. Only
/// the log has the reason.
fn refused(reason: &str) -> Error {
    static SAMPLER: LogSampler = LogSampler::new();
    if let Some(sample) = SAMPLER.sample() {
        tracing::info!(reason, skipped = sample.skipped, "a bearer token was refused");
    }
    Error::new(Code::Unauthenticated, "the bearer token is unknown, has expired, or its key has been deleted")
}
