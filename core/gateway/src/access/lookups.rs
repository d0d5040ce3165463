//! The queries that a client can cause before it has been authenticated. They are made in batches, so that a flood of
//! made-up tokens takes one connection for a moment now and then.

use std::sync::Arc;

use super::{
    keys::KnownKey,
    store::{self, SecretRow},
};
use crate::{
    base::{Batcher, KeyId, Name, Result, TenantId},
    store::Db,
    tenants::store::tenants::{Audiences, names_by_audience},
};

pub(super) struct Lookups {
    db: Arc<Db>,
    keys: Batcher<String, Arc<SecretRow>>,
    working_hashes: Batcher<(TenantId, KeyId), Vec<String>>,
    audiences: Batcher<Audiences, Vec<Name>>,
}

/// Postgres would refuse a whole batch over one NUL, and nothing that is stored has one.
fn cannot_be_stored(text: &str) -> bool {
    text.contains('\0')
}

impl Lookups {
    pub(super) fn new(db: Arc<Db>) -> Self {
        Self { db, keys: Batcher::new(), working_hashes: Batcher::new(), audiences: Batcher::new() }
    }

    /// The key that has or once had the secret with this hash.
    pub(super) async fn key(&self, hash: &str) -> Result<Option<KnownKey>> {
        let row = self.keys.get(hash.to_owned(), |hashes| store::find_by_secrets(&self.db, hashes)).await?;
        row.map(|row| row.to_key()).transpose()
    }

    /// The hashes of those secrets of a key that still work, the current one first.
    pub(super) async fn working_hashes(&self, tenant: &TenantId, key: &str) -> Result<Vec<String>> {
        if cannot_be_stored(key) {
            return Ok(Vec::new());
        }
        let query = |keys| store::working_hashes(&self.db, keys);
        Ok(self.working_hashes.get((tenant.clone(), key.into()), query).await?.unwrap_or_default())
    }

    /// The tenants whose identity provider has this issuer and one of these lookup keys.
    pub(super) async fn tenants_of(&self, issuer: &str, mut lookup_keys: Vec<String>) -> Result<Vec<Name>> {
        if cannot_be_stored(issuer) {
            return Ok(Vec::new());
        }
        lookup_keys.retain(|key| !cannot_be_stored(key));
        let token = Audiences { issuer: issuer.to_owned(), lookup_keys };
        Ok(self.audiences.get(token, |tokens| names_by_audience(&self.db, tokens)).await?.unwrap_or_default())
    }
}
