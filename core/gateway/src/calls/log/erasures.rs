//! Keeps the calls of an erased user, which may still be queued or in flight, from being logged after the erasure.

use std::{collections::HashMap, time::Duration};

use chrono::{DateTime, Utc};

use crate::base::{TenantId, sha256_hex};

/// How long an erasure is remembered at least. It is longer than any call.
const MEMORY: Duration = Duration::from_secs(2 * 3600);

/// When users were erased, by the id of their tenant and the hash of their own.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Erasures(HashMap<(TenantId, String), DateTime<Utc>>);

impl Erasures {
    pub(super) fn add(&mut self, tenant: &TenantId, user_hash: &str) {
        self.0.insert((tenant.clone(), user_hash.to_owned()), Utc::now());
    }

    /// Whether a call was made before its user was erased, and so must not be logged.
    pub(super) fn covers(&self, tenant: &TenantId, user: &str, made_at: DateTime<Utc>) -> bool {
        if self.0.is_empty() || user.is_empty() {
            return false;
        }
        self.0.get(&(tenant.clone(), sha256_hex(user))).is_some_and(|erased_at| made_at <= *erased_at)
    }

    /// Forgets the old erasures of the tenants that have no calls queued.
    pub(super) fn forget_old(&mut self, has_queued_calls: impl Fn(&TenantId) -> bool) {
        self.0.retain(|(tenant, _), erased_at| *erased_at + MEMORY > Utc::now() || has_queued_calls(tenant));
    }
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    #[test]
    fn an_erasure_covers_only_that_users_earlier_calls() {
        let [acme, globex] = ["ten_1", "ten_2"].map(TenantId::from);
        let now = Utc::now();
        let erasures = Erasures(HashMap::from([((acme.clone(), sha256_hex("alice")), now)]));
        let before = now - TimeDelta::seconds(1);
        assert!(erasures.covers(&acme, "alice", before));
        assert!(!erasures.covers(&acme, "alice", now + TimeDelta::seconds(1)));
        assert!(!erasures.covers(&acme, "bob", before));
        assert!(!erasures.covers(&globex, "alice", before));
    }
}
