//! Tenants, which only the operator manages, and the cached snapshot of what each of them has configured.
//!
//! - A warm request makes no query. All that it needs to know about its tenant is in one `TenantSnapshot`.
//! - Once `invalidate` has returned, nobody gets an older snapshot from the cache.
//! - Each tenant has its own key, which seals its secrets and is itself sealed by the master key.
//! - A tenant is refused from the moment that its deletion begins, however long deleting its rows takes.
//!
//! This part owns the tables `tenants`, `definitions` and `pins`.

mod key_rotation;
pub(crate) mod keyring;
mod manage;
mod pins;
mod rules;
mod shares;
mod snapshot;
pub(crate) mod store;

use std::sync::Arc;

use toolway_egress::{Allowlist, Client};

pub use self::{key_rotation::rotate_master_key, manage::TenantFilter};
pub(crate) use self::{
    pins::{Pinned, Pins},
    shares::{NodeBudgets, RequestShares},
    snapshot::TenantSnapshot,
    store::tenants::{mark_payloads_sealed, next_with_plain_payloads, retention_is_at_most, retentions},
};
use crate::{
    base::{Batcher, Cache, RowCache, TenantId},
    cluster::Cluster,
    policy::CompiledRule,
    settings::Config,
    store::Db,
    vault::MasterKeys,
};

const SNAPSHOT_CACHE_BYTES: u64 = 512 << 20;
const RULE_CACHE_BYTES: u64 = 128 << 20;
const CLIENT_CACHE_BYTES: u64 = 128 << 20;
/// An estimate of what one HTTP client holds in memory.
const CLIENT_BYTES: usize = 512 << 10;

/// Proof that a request has the operator's token. Only authentication gives one out.
#[non_exhaustive]
pub struct Operator;

/// The tenants, and this node's cache of their snapshots.
pub struct Tenants {
    config: Arc<Config>,
    db: Arc<Db>,
    master_keys: Arc<MasterKeys>,
    cluster: Arc<Cluster>,
    /// Keyed by the tenant's name.
    snapshots: RowCache<TenantSnapshot>,
    /// Finds the ids of the tenants that are not cached, by their names.
    ids: Batcher<String, TenantId>,
    /// The HTTP client of the tenants that have no `egress_allow`.
    default_client: Client,
    /// The HTTP clients of the other tenants.
    clients: Cache<Allowlist, Client>,
    /// Rules by their revision, so that reloading a snapshot compiles only those that have changed.
    compiled_rules: Cache<i64, Arc<CompiledRule>>,
    pub(crate) budgets: NodeBudgets,
}

impl Tenants {
    pub(crate) fn new(
        config: Arc<Config>,
        db: Arc<Db>,
        master_keys: Arc<MasterKeys>,
        cluster: Arc<Cluster>,
        http: Client,
    ) -> Arc<Self> {
        Arc::new(Self {
            budgets: NodeBudgets::new(&config),
            config,
            db,
            master_keys,
            cluster,
            snapshots: RowCache::new(SNAPSHOT_CACHE_BYTES, |snapshot| snapshot.bytes),
            ids: Batcher::new(),
            default_client: http,
            compiled_rules: Cache::new(RULE_CACHE_BYTES, |rule: &Arc<CompiledRule>| rule.bytes()),
            clients: Cache::new(CLIENT_CACHE_BYTES, |_| CLIENT_BYTES),
        })
    }
}

/// A tenant's name, for a log line of work that knows only its id. It is the id if the name cannot be read.
pub(crate) async fn name_for_log(db: &Db, id: &TenantId) -> String {
    match store::tenants::name_of(db, id).await {
        Ok(Some(name)) => name.to_string(),
        Ok(None) | Err(_) => id.to_string(),
    }
}
