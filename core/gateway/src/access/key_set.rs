//! The public keys of identity providers.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method};
use jsonwebtoken::{
    DecodingKey, Header,
    jwk::{Jwk, PublicKeyUse},
};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::Jwt;
use crate::{Result, cache::Cache, document::http_url, tenants::Snapshot};

const MAX_AGE: Duration = Duration::from_secs(300);
/// Anyone can send an unknown `kid`, so it causes a fetch only this often.
const MIN_AGE: Duration = Duration::from_secs(3);
/// How long the last keys serve while their provider is down.
const MAX_STALENESS: Duration = Duration::from_secs(86_400);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 256 * 1024;

pub(super) struct KeySets(Cache<String, Arc<KeySet>>);

#[derive(Clone)]
pub(super) struct KeySet {
    keys: Vec<Key>,
    fetched_at: Instant,
    tried_at: Instant,
}

#[derive(Clone)]
struct Key {
    id: Option<String>,
    algorithm: Option<String>,
    key: DecodingKey,
}

impl KeySet {
    pub(super) fn keys_for(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let algorithm = crate::db::word(header.alg);
        let fits = move |it: &&Key| {
            (header.kid.is_none() || it.id == header.kid)
                && it.key.family() == header.alg.family()
                && it.algorithm.as_ref().is_none_or(|only| *only == algorithm)
        };
        self.keys.iter().filter(fits).map(|it| &it.key).take(8)
    }
}

impl KeySets {
    pub(super) fn new() -> Self {
        Self(Cache::new(64 << 20, |set: &Arc<KeySet>| 1024 * set.keys.len()))
    }

    /// The provider's keys, fetched again if they are old or none of them fits `header`.
    pub(super) async fn get(&self, tenant: &Snapshot, jwt: &Jwt, header: &Header) -> Result<Arc<KeySet>> {
        let name = format!("{} {}", &*tenant.id, jwt.jwks_url);
        let is_fresh = |set: &Arc<KeySet>| {
            set.tried_at.elapsed() < if set.keys_for(header).next().is_some() { MAX_AGE } else { MIN_AGE }
        };
        let load = || async {
            let fetched = timeout(TIMEOUT, fetch(tenant, jwt)).await.unwrap_or(Err("it does not answer".into()));
            let now = Instant::now();
            let empty = KeySet { keys: Vec::new(), fetched_at: now, tried_at: now };
            Ok(Arc::new(match fetched {
                Ok(keys) => KeySet { keys, ..empty },
                Err(cause) => {
                    tracing::warn!(tenant = &*tenant.name, cause, "cannot fetch `jwt.jwks_url`");
                    let last = self.0.peek(&name).filter(|last| last.fetched_at.elapsed() < MAX_STALENESS);
                    KeySet { tried_at: now, ..last.map_or(empty, Arc::unwrap_or_clone) }
                }
            }))
        };
        self.0.get(&name, is_fresh, load).await
    }
}

async fn fetch(tenant: &Snapshot, jwt: &Jwt) -> Result<Vec<Key>, String> {
    let url = http_url("jwt.jwks_url", &jwt.jwks_url).map_err(|error| error.to_string())?;
    let response = tenant.http.send(Method::GET, url, HeaderMap::new(), Bytes::new()).await;
    let response = response.map_err(|error| error.to_string())?;
    let (status, body) = (response.status(), response.bytes(MAX_BYTES).await.map_err(|error| error.to_string())?);
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    let listed = document["keys"].as_array().filter(|_| status.is_success());
    // One key of a kind that we do not know must not take the others with it.
    let read = |value: &Value| {
        let jwk: Jwk = serde_json::from_value(value.clone()).ok()?;
        let signs = jwk.common.public_key_use.as_ref().is_none_or(|it| *it == PublicKeyUse::Signature);
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|_| signs)?;
        Some(Key { id: jwk.common.key_id, algorithm: value["alg"].as_str().map(str::to_owned), key })
    };
    Ok(listed.ok_or(format!("it answered HTTP {status}, and not with a key set"))?.iter().filter_map(read).collect())
}
