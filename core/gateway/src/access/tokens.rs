//! Authenticates JWTs, both those that Toolway mints and those from a tenant's identity provider, and caches the
//! result.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use jsonwebtoken::Algorithm;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Access, Caller, StoredCaller, identity_provider::ProviderClaims, refused, rights::Rights};
use crate::base::{Code, Result, json};

pub(super) const MAX_TOKEN_BYTES: usize = 16 * 1024;
/// How long an identity provider's signature is trusted before it is checked against the provider's keys again.
const REVERIFY_AFTER: Duration = Duration::from_secs(60);

/// What a verified JWT grants.
#[derive(Serialize, Deserialize)]
pub(super) struct Token {
    /// The token may do whatever any one of these allows. A minted token has one set of rights, and an identity
    /// provider's has one for each of the user's groups.
    pub(super) rights: Vec<Rights>,
    pub(super) expires_at: DateTime<Utc>,
    /// Whether it is bound to an end user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_user: bool,
    /// `None` for a token that Toolway has minted.
    #[serde(rename = "issued")]
    pub(super) provider_claims: Option<ProviderClaims>,
}

/// The cached result of checking a JWT's signature.
pub(super) struct VerifiedToken {
    caller: StoredCaller,
    verified_at: Instant,
    /// An estimate of the memory that this takes.
    pub(super) bytes: usize,
}

impl VerifiedToken {
    /// A minted token never has to be verified again, because each use looks up the key that minted it.
    fn is_fresh(&self) -> bool {
        let is_minted = self.caller.settings_version().is_none();
        is_minted || self.verified_at.elapsed() < REVERIFY_AFTER
    }
}

impl Access {
    /// The caller of a JWT. `hash` is the hash of `token`.
    pub(super) async fn caller_of_jwt(&self, token: &str, hash: &str) -> Result<Caller> {
        let load = || async {
            // Any other error would tell an unauthenticated client something about a tenant.
            let caller = self.verify(token).await.map_err(|error| match error.code {
                Code::Unauthenticated | Code::Unavailable | Code::Overloaded | Code::Internal => error,
                _ => refused(&error.detail),
            })?;
            let bytes = 512 + 2 * json::to_text(&caller).len();
            Ok(Arc::new(VerifiedToken { caller, verified_at: Instant::now(), bytes }))
        };
        let verified = self.verified_tokens.get(hash, |cached| cached.is_fresh(), load).await?;
        let caller = self.reauthenticate(&verified.caller).await?;

        let current_version = caller.tenant.settings.updated_at;
        if verified.caller.settings_version().is_none_or(|version| Some(version) == current_version) {
            return Ok(caller);
        }
        // The tenant's settings have changed since its provider's token was verified, so it is verified again.
        Box::pin(async {
            let is_current = |cached: &Arc<VerifiedToken>| cached.caller.settings_version() == current_version;
            let verified = self.verified_tokens.get(hash, is_current, load).await?;
            self.reauthenticate(&verified.caller).await
        })
        .await
    }

    /// Checks a JWT's signature and claims, without the cache.
    async fn verify(&self, token: &str) -> Result<StoredCaller> {
        let not_a_jwt = || refused("it is neither a key nor a JWT");
        if token.len() > MAX_TOKEN_BYTES {
            return Err(not_a_jwt());
        }
        let header = jsonwebtoken::decode_header(token).map_err(|_| not_a_jwt())?;
        if header.crit.is_some() {
            return Err(refused("it has critical header parameters"));
        }

        if header.alg == Algorithm::HS256 {
            self.verify_minted(token, header.kid.as_deref().unwrap_or_default()).await
        } else {
            self.verify_from_provider(token, &header).await
        }
    }
}
