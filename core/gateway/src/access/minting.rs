//! The short-lived JWTs that Toolway mints.
//!
//! A minted token is not stored. Its signing key is derived from its tenant's key and from the hash of the secret that
//! asked for it. So it is valid for that tenant alone, and stops working when that secret does.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Access, Caller, StoredCaller, refused,
    rights::{Grant, RequestedRights, Rights},
    store,
    tokens::{MAX_TOKEN_BYTES, Token},
};
use crate::{
    base::{Attributes, Error, Name, Patterns, Result, Secret, TokenId, ToolPatterns, document::check_range},
    settings::Scope,
    tenants::TenantSnapshot,
};

const DEFAULT_TTL_SECONDS: u32 = 900;
const MAX_TTL_SECONDS: u32 = 86_400;
/// A token's `kid` is the tenant's name, `/` and the id of the key that minted it. This stands in for the id if the
/// operator minted it.
const OPERATOR: &str = "operator";

/// A token to mint. It never has more rights than the key or token that mints it.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewToken {
    /// The end user to bind the token to.
    pub user: Option<String>,
    /// The token's scopes. By default it has those of its creator, or only `call` and `run` if it is bound to a user.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that the token may use. A server's resources and prompts need `server.*`.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that the token may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
    /// The only agents that the token may start. It can then start no other run, and has only `run` by default.
    pub allowed_agents: Option<Patterns>,
    /// Facts about the token's holder. It has its creator's attributes too, and cannot change those.
    pub attributes: Option<Attributes>,
    /// How long the token works: up to 86,400, and 900 by default. If its creator expires sooner, so does the token.
    #[schema(minimum = 1, maximum = 86_400)]
    pub ttl_seconds: Option<u32>,
}

/// A short-lived JWT.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct MintedToken {
    /// The bearer token.
    #[schema(value_type = String)]
    pub token: Secret,
    /// When the token stops working.
    pub expires_at: DateTime<Utc>,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    #[serde(skip_serializing_if = "Option::is_none")]
    sub: Option<Arc<str>>,
    exp: i64,
    jti: TokenId,
    rights: Rights,
}

fn signing_key(tenant: &TenantSnapshot, minters_secret_hash: &str) -> [u8; 32] {
    tenant.key.derive(&["token", minters_secret_hash])
}

impl Access {
    /// Mints a token.
    ///
    /// # Errors
    /// The caller lacks `manage`, or asks for more rights than it has.
    pub async fn create_token(&self, caller: &Caller, new: NewToken) -> Result<MintedToken> {
        let requested = RequestedRights {
            user: new.user,
            scopes: new.scopes,
            tools: new.allowed_tools,
            models: new.allowed_models,
            agents: new.allowed_agents,
            attributes: new.attributes.unwrap_or_default(),
        };
        // The token need not inherit the patterns of the caller's key, since each use of it looks that key up.
        let Grant { user, rights } = caller.grant(requested, None)?;
        check_range("ttl_seconds", new.ttl_seconds, 1..=MAX_TTL_SECONDS)?;
        // A JWT counts in whole seconds, so the current time is rounded up.
        let requested_exp = Utc::now().timestamp() + 1 + i64::from(new.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS));
        let exp = caller.expires_at().map_or(requested_exp, |end| end.timestamp().min(requested_exp));

        // The id records the time of issue. That is compared with a cutoff, so both use the database's clock.
        let mut tx = self.db.begin(caller).await?;
        let claims = Claims { sub: user, exp, jti: TokenId::generate_at(store::now(&mut tx).await?), rights };
        let token = self.sign(caller, &claims)?;
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Error::invalid("a token may have 16 KiB; put long lists of patterns on the key that makes it"));
        }

        let user = claims.sub.as_deref().unwrap_or_default();
        caller.audit("token.created", &claims.jti).about(user).write(&mut tx).await?;
        tx.commit().await?;
        Ok(MintedToken { token: token.into(), expires_at: DateTime::from_timestamp_secs(exp).unwrap_or_default() })
    }

    fn sign(&self, caller: &Caller, claims: &Claims) -> Result<String> {
        let (minter, secret_hash) = match &caller.key {
            Some(key) => (key.id.as_str(), &key.secret_hash),
            None => (OPERATOR, &self.operator_token_hash),
        };
        let mut header = Header::new(Algorithm::HS256);
        header.kid = Some(format!("{}/{minter}", caller.tenant.name));
        let key = EncodingKey::from_secret(&signing_key(&caller.tenant, secret_hash)).map_err(Error::internal)?;
        jsonwebtoken::encode(&header, claims, &key).map_err(Error::internal)
    }

    pub(super) async fn verify_minted(&self, token: &str, kid: &str) -> Result<StoredCaller> {
        let (tenant, minter) = kid.split_once('/').ok_or_else(|| refused("it is signed with a shared secret"))?;
        let tenant: Name = tenant.parse()?;
        let tenant = self.tenants.snapshot(&tenant).await?.ok_or_else(|| refused("its tenant is unknown"))?;
        // After a rotation, any of a key's secrets that still work may have minted the token.
        let secret_hashes = match minter {
            OPERATOR => vec![self.operator_token_hash.clone()],
            id => self.lookups.working_hashes(&tenant.id, id).await?,
        };

        let mut reason = "its maker is unknown".to_owned();
        for hash in secret_hashes {
            let key = DecodingKey::from_secret(&signing_key(&tenant, &hash));
            match key.and_then(|key| jsonwebtoken::decode(token, &key, &Validation::new(Algorithm::HS256))) {
                Ok(decoded) => {
                    let Claims { sub, exp, jti, rights } = decoded.claims;
                    let expires_at = DateTime::from_timestamp_secs(exp).unwrap_or_default();
                    let token =
                        Token { rights: vec![rights], expires_at, has_user: sub.is_some(), provider_claims: None };
                    let key_hash = (minter != OPERATOR).then_some(hash);
                    return Ok(StoredCaller::of_token(&tenant, key_hash, sub, token, jti.time().unwrap_or_default()));
                }
                Err(error) => reason = error.to_string(),
            }
        }
        Err(refused(&reason))
    }
}
