//! The secrets that are sent to a server on behalf of a tenant or an end user: tokens, headers, template variables,
//! OAuth grants and identity tokens.
//!
//! - On a `per_user` server, a user's calls carry that user's credential, or they fail. There is no fallback.
//! - A credential goes only to the destination that it was stored for. It is set aside if its server points elsewhere.
//! - Deleting an OAuth credential revokes its tokens at their issuer.
//! - A session reads its credential when it connects, and is retired when that credential is replaced.
//! - An OAuth grant becomes a credential only when the tenant and user that began the login complete it.
//! - One node at a time refreshes a grant, and it stores the new grant before anyone uses it.
//!
//! This part owns the tables `credentials`, `logins`, `oauth_clients`, `revocations` and `signing_keys`.

mod account;
mod bearer;
mod client;
mod client_credentials;
mod connection;
mod credential;
mod deletion;
mod described;
mod identity;
mod link;
mod login;
mod manage;
mod refresh;
mod return_url;
mod revocation;
mod signing_key;
mod store;
mod stored;

use std::sync::Arc;

use toolway_mcp::oauth::Grant;

use self::signing_key::SigningKey;
pub(crate) use self::{
    account::Account,
    connection::ConnectionCredentials,
    store::{
        credentials::{any_under_binding, delete_tenants_own},
        oauth_clients::unbind_issuer,
    },
};
pub use self::{
    credential::{Credential, CredentialFailed, CredentialFilter, NewCredential},
    login::{Authorization, AuthorizationCode, AuthorizationRequest},
    signing_key::{PublicKey, PublicKeys},
};
use crate::{
    base::{AsyncPublisher, Cache, Lifecycle, Result, TenantId},
    cluster::Cluster,
    descriptions::Descriptions,
    limits::Limiter,
    settings::Config,
    store::Db,
    tenants::Tenants,
};

const CLIENT_GRANT_CACHE_BYTES: u64 = 32 << 20;
/// An estimate of what one grant holds in memory.
const GRANT_BYTES: usize = 4096;
const SIGNING_KEY_CACHE_BYTES: u64 = 32 << 20;
const SIGNING_KEY_BYTES: usize = 8192;

/// A credential of this tenant has been stored, so whatever waits for a login may be able to continue.
pub(crate) struct CredentialStored(pub(crate) TenantId);

/// The stored credentials, and the OAuth logins that create them.
pub struct Credentials {
    config: Arc<Config>,
    lifecycle: Arc<Lifecycle>,
    db: Arc<Db>,
    cluster: Arc<Cluster>,
    tenants: Arc<Tenants>,
    limiter: Arc<Limiter>,
    descriptions: Arc<Descriptions>,
    /// The grants of `client_credentials` servers, by tenant and server revision. They are cheap to replace, so they
    /// are not stored.
    client_grants: Cache<(TenantId, i64), Arc<Grant>>,
    signing_keys: Cache<TenantId, Arc<SigningKey>>,
    /// Locked while a signing key is being generated.
    key_generation: Arc<tokio::sync::Mutex<()>>,
    pub(crate) events: AsyncPublisher<CredentialStored>,
}

impl Credentials {
    pub(crate) fn new(
        config: Arc<Config>,
        lifecycle: Arc<Lifecycle>,
        db: Arc<Db>,
        cluster: Arc<Cluster>,
        tenants: Arc<Tenants>,
        limiter: Arc<Limiter>,
        descriptions: Arc<Descriptions>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            lifecycle,
            db,
            cluster,
            tenants,
            limiter,
            descriptions,
            client_grants: Cache::new(CLIENT_GRANT_CACHE_BYTES, |_| GRANT_BYTES),
            signing_keys: Cache::new(SIGNING_KEY_CACHE_BYTES, |_| SIGNING_KEY_BYTES),
            key_generation: Arc::default(),
            events: AsyncPublisher::new(),
        })
    }

    /// Deletes the logins that have expired.
    pub(crate) async fn prune(&self) -> Result<()> {
        store::logins::prune(&self.db).await
    }

    /// Has no database behind it, and the public URL `https://toolway.test`.
    #[cfg(test)]
    pub(crate) fn for_test() -> Arc<Self> {
        let mut config = Config::for_test();
        config.public_url = "https://toolway.test".parse().ok();
        let config = Arc::new(config);
        let db = Db::for_test();
        let cluster = Cluster::for_test();
        let master_keys = Arc::new(crate::vault::MasterKeys::new(config.master_key.clone(), None));
        let http = toolway_egress::Client::new(&config.egress).expect("the default options are valid");
        let tenants = Tenants::new(config.clone(), db.clone(), master_keys, cluster.clone(), http);
        let limiter = Limiter::new(db.clone(), crate::telemetry::Metrics::new(), cluster.clone());
        let descriptions = Descriptions::new(db.clone(), tenants.clone());
        Self::new(config, Arc::default(), db, cluster, tenants, limiter, descriptions)
    }
}
