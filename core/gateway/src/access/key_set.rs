//! Fetches and caches the public keys of identity providers (JWKS).

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method};
use jsonwebtoken::{
    DecodingKey, Header,
    jwk::{Jwk, PublicKeyUse},
};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::{
    base::{Cache, Result, document::http_url, json},
    settings::Jwt,
    tenants::TenantSnapshot,
};

/// How often a key set is fetched again.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// A token with an unknown `kid` causes a fetch, but at most this often, since anyone can send one.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(3);
/// How long the last keys stay in use while their provider is down.
const MAX_STALENESS: Duration = Duration::from_secs(86_400);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 256 * 1024;
/// How many keys are tried on one token.
const MAX_CANDIDATES: usize = 8;

/// Key sets by tenant and URL.
pub(super) struct KeySets(Cache<String, Arc<KeySet>>);

pub(super) struct KeySet {
    keys: Vec<PublicKey>,
    /// When `keys` were fetched.
    fetched_at: Instant,
    /// When the last attempt to fetch them ended, whether or not it succeeded.
    attempted_at: Instant,
}

#[derive(Clone)]
struct PublicKey {
    id: Option<String>,
    /// The only algorithm that the key may be used with, if the provider names one.
    algorithm: Option<String>,
    key: DecodingKey,
}

impl KeySet {
    /// The keys that could have signed a token with this header.
    pub(super) fn keys_for(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let algorithm = json::variant_name(header.alg);
        let fits = move |candidate: &&PublicKey| {
            (header.kid.is_none() || candidate.id == header.kid)
                && candidate.key.family() == header.alg.family()
                && candidate.algorithm.as_ref().is_none_or(|only| *only == algorithm)
        };
        self.keys.iter().filter(fits).map(|candidate| &candidate.key).take(MAX_CANDIDATES)
    }

    fn is_fresh_for(&self, header: &Header) -> bool {
        let has_key = self.keys_for(header).next().is_some();
        self.attempted_at.elapsed() < if has_key { REFRESH_INTERVAL } else { MIN_FETCH_INTERVAL }
    }

    fn new(keys: Vec<PublicKey>) -> Self {
        let now = Instant::now();
        Self { keys, fetched_at: now, attempted_at: now }
    }

    /// The set to use after a fetch has failed: the last one, unless that is too old.
    fn after_failure(last: Option<&Self>) -> Self {
        match last {
            Some(last) if last.fetched_at.elapsed() < MAX_STALENESS => {
                Self { keys: last.keys.clone(), fetched_at: last.fetched_at, attempted_at: Instant::now() }
            }
            _ => Self::new(Vec::new()),
        }
    }
}

impl KeySets {
    pub(super) fn new() -> Self {
        Self(Cache::new(64 << 20, |set: &Arc<KeySet>| 1024 * set.keys.len()))
    }

    /// The provider's keys. They are fetched again if they are old, or if none of them fits `header`.
    pub(super) async fn get(&self, tenant: &TenantSnapshot, jwt: &Jwt, header: &Header) -> Result<Arc<KeySet>> {
        let cache_key = format!("{} {}", tenant.id, jwt.jwks_url);
        let load = || async {
            let fetched = timeout(FETCH_TIMEOUT, fetch(tenant, jwt)).await.unwrap_or(Err("it does not answer".into()));
            Ok(Arc::new(match fetched {
                Ok(keys) => KeySet::new(keys),
                Err(cause) => {
                    tracing::warn!(tenant = &*tenant.name, cause, "cannot fetch `jwt.jwks_url`");
                    KeySet::after_failure(self.0.peek(&cache_key).as_deref())
                }
            }))
        };
        self.0.get(&cache_key, |set| set.is_fresh_for(header), load).await
    }
}

async fn fetch(tenant: &TenantSnapshot, jwt: &Jwt) -> Result<Vec<PublicKey>, String> {
    let url = http_url("jwt.jwks_url", &jwt.jwks_url).map_err(|error| error.to_string())?;
    let response = tenant.http.send(Method::GET, url, HeaderMap::new(), Bytes::new()).await;
    let response = response.map_err(|error| error.to_string())?;
    let status = response.status();
    let body = response.bytes(MAX_DOCUMENT_BYTES).await.map_err(|error| error.to_string())?;

    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    match document["keys"].as_array() {
        Some(keys) if status.is_success() => Ok(keys.iter().filter_map(parse_key).collect()),
        _ => Err(format!("it answered HTTP {status}, and not with a key set")),
    }
}

/// Returns `None` for a key that is not for signatures, or of an unknown kind. The set's other keys are still usable.
fn parse_key(value: &Value) -> Option<PublicKey> {
    let jwk: Jwk = serde_json::from_value(value.clone()).ok()?;
    if jwk.common.public_key_use.as_ref().is_some_and(|purpose| *purpose != PublicKeyUse::Signature) {
        return None;
    }
    let key = DecodingKey::from_jwk(&jwk).ok()?;
    Some(PublicKey { id: jwk.common.key_id, algorithm: value["alg"].as_str().map(str::to_owned), key })
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::Algorithm;
    use tokio::time::advance;

    use super::*;

    fn key_set() -> KeySet {
        let key = DecodingKey::from_secret(&[7; 32]).unwrap();
        KeySet::new(vec![PublicKey { id: Some("known".into()), algorithm: None, key }])
    }

    fn header(kid: &str) -> Header {
        let mut header = Header::new(Algorithm::HS256);
        header.kid = Some(kid.into());
        header
    }

    #[tokio::test(start_paused = true)]
    async fn an_unknown_key_id_causes_a_fetch_only_after_a_pause() {
        let set = key_set();
        assert!(set.is_fresh_for(&header("new")));
        advance(MIN_FETCH_INTERVAL).await;
        assert_eq!([set.is_fresh_for(&header("new")), set.is_fresh_for(&header("known"))], [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_keys_serve_for_a_day_while_the_provider_is_down() {
        let set = key_set();
        advance(MAX_STALENESS / 2).await;
        let set = KeySet::after_failure(Some(&set));
        assert_eq!(set.keys.len(), 1);
        advance(MAX_STALENESS / 2).await;
        assert_eq!(KeySet::after_failure(Some(&set)).keys.len(), 0);
    }
}
