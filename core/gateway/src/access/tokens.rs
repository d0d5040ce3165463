//! JWTs: those that we mint, and the cache of all that have been verified.
//!
//! A minted token is not stored. It is signed with a key that is derived from its tenant's key and the hash of the secret
//! that asked for it. So it is good for that tenant alone, and dies with that secret.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{
    Caller, Patterns, Rights, Scope, StoredCaller, ToolPatterns, authenticate::refused, identity::Issued,
    key_set::KeySets, keys, rights::Wish,
};
use crate::{
    Code, Error, Gateway, Name, Result, Secret, audit,
    cache::{Cache, RowCache},
    document::check_range,
    names,
    tenants::Snapshot,
};

const MAX_BYTES: usize = 16 * 1024;
const DEFAULT_TTL: u32 = 900;
const MAX_TTL: u32 = 86_400;
/// How long a signature counts without another look at the keys that are behind it.
const RECHECK: Duration = Duration::from_secs(60);
const OPERATOR: &str = "operator";

/// A token to mint. It never has more than its maker.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewToken {
    /// The end user to bind it to.
    pub user: Option<String>,
    /// By default its maker's; for a token bound to a user, only `call` and `run`.
    pub scopes: Option<Vec<Scope>>,
    /// The only tools that it may use. A server's resources and prompts need `server.*`.
    pub allowed_tools: Option<ToolPatterns>,
    /// The only models that it may use, as `provider/model`.
    pub allowed_models: Option<Patterns>,
    /// How long it works: up to 86,400, and 900 by default. It ends with its maker if that is sooner.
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
    /// When it stops working.
    pub expires_at: DateTime<Utc>,
}

/// What a verified JWT grants.
#[derive(Serialize, Deserialize)]
pub(super) struct Token {
    /// What any of these allows. A minted token has one, and an identity provider's has one for each group.
    pub(super) rights: Vec<Rights>,
    pub(super) expires_at: DateTime<Utc>,
    /// There unless we have minted it.
    pub(super) issued: Option<Issued>,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    #[serde(skip_serializing_if = "Option::is_none")]
    sub: Option<Arc<str>>,
    exp: i64,
    jti: String,
    rights: Rights,
}

struct Verified {
    caller: StoredCaller,
    at: Instant,
}

pub(crate) struct Tokens {
    /// By the token's hash, so that a warm call checks no signature.
    verified: Cache<String, (usize, Arc<Verified>)>,
    pub(super) key_sets: KeySets,
    /// For each user whose token has been seen: the time before which their tokens are refused, if there is one.
    pub(crate) cutoffs: RowCache<DateTime<Utc>>,
}

impl Tokens {
    pub(crate) fn new() -> Self {
        Self {
            verified: Cache::new(64 << 20, |(bytes, _)| *bytes),
            key_sets: KeySets::new(),
            cutoffs: RowCache::new(32 << 20, |_| 0),
        }
    }
}

fn signing_key(tenant: &Snapshot, makers_hash: &str) -> [u8; 32] {
    tenant.key.derive(&["token", makers_hash])
}

/// When an identity provider issued a token. One that does not say is taken to be a day old at its expiry.
fn time_of_issue(verified_token: &str) -> DateTime<Utc> {
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(verified_token).unwrap_or_default();
    let stated = claims["iat"].as_f64().or(claims["nbf"].as_f64());
    let seconds = stated.unwrap_or_else(|| claims["exp"].as_f64().unwrap_or_default() - f64::from(MAX_TTL));
    DateTime::from_timestamp_secs(seconds as i64).unwrap_or_default()
}

impl Gateway {
    /// Mints a token.
    ///
    /// # Errors
    /// The caller lacks `manage`, or asks for more than it has.
    pub async fn create_token(&self, caller: &Caller, new: NewToken) -> Result<MintedToken> {
        let wish = Wish { user: new.user, scopes: new.scopes, tools: new.allowed_tools, models: new.allowed_models };
        // The maker's key is looked up with the token, so its layers need not be in it.
        let (user, rights) = caller.grant(wish, None)?;
        check_range("ttl_seconds", new.ttl_seconds, 1..=MAX_TTL)?;
        // Rounded up, since a JWT counts in whole seconds.
        let wished = Utc::now().timestamp() + 1 + i64::from(new.ttl_seconds.unwrap_or(DEFAULT_TTL));
        let exp = caller.expires_at().map_or(wished, |end| end.timestamp().min(wished));
        let (maker, hash) = caller.key.as_ref().map_or((OPERATOR, &self.admin_hash), |key| (&*key.id, &key.hash));
        let mut header = Header::new(Algorithm::HS256);
        header.kid = Some(format!("{}/{maker}", caller.tenant.name));
        // The id holds the time of issue. That is compared with a cutoff, so both are on the database's clock.
        let mut tx = self.db.begin(caller).await?;
        let now = sqlx::query_scalar("SELECT clock_timestamp()").fetch_one(&mut *tx).await?;
        let claims = Claims { sub: user, exp, jti: names::id_at("tok", now), rights };
        let key = EncodingKey::from_secret(&signing_key(&caller.tenant, hash));
        let token = key.and_then(|key| jsonwebtoken::encode(&header, &claims, &key)).map_err(Error::internal)?;
        if token.len() > MAX_BYTES {
            return Err(Error::invalid("a token may have 16 KiB; put long lists of patterns on the key that makes it"));
        }
        let user = claims.sub.as_deref().unwrap_or_default();
        audit::Change::by(caller, "token.created", &claims.jti).about(user).write(&mut tx).await?;
        tx.commit().await?;
        Ok(MintedToken { token: token.into(), expires_at: DateTime::from_timestamp_secs(exp).unwrap_or_default() })
    }

    /// The caller of a JWT, whose hash is `hash`.
    pub(super) async fn verify(&self, token: &str, hash: &str) -> Result<Caller> {
        let load = || async {
            let caller = self.verify_anew(token).await.map_err(|error| match error.code {
                Code::Unauthenticated | Code::Unavailable | Code::Overloaded | Code::Internal => error,
                _ => refused(&error.detail),
            })?;
            let bytes = 512 + 2 * crate::db::json(&caller).len();
            Ok((bytes, Arc::new(Verified { caller, at: Instant::now() })))
        };
        let is_fresh =
            |(_, it): &(usize, Arc<Verified>)| it.caller.settings_at().is_none() || it.at.elapsed() < RECHECK;
        let (_, verified) = self.tokens.verified.get(hash, is_fresh, load).await?;
        let caller = self.readmit(&verified.caller).await?;
        if verified.caller.settings_at().is_none_or(|at| Some(at) == caller.tenant.settings.updated_at) {
            return Ok(caller);
        }
        let is_newer = |(_, it): &(usize, Arc<Verified>)| it.caller.settings_at() == caller.tenant.settings.updated_at;
        Box::pin(async { self.readmit(&self.tokens.verified.get(hash, is_newer, load).await?.1.caller).await }).await
    }

    async fn verify_anew(&self, token: &str) -> Result<StoredCaller> {
        let header = Some(token).filter(|it| it.len() <= MAX_BYTES).and_then(|it| jsonwebtoken::decode_header(it).ok());
        match header.ok_or_else(|| refused("it is neither a key nor a JWT"))? {
            Header { crit: Some(_), .. } => Err(refused("it has critical header parameters")),
            Header { alg: Algorithm::HS256, kid, .. } => self.verify_minted(token, &kid.unwrap_or_default()).await,
            header => Ok(self.verify_issued(token, &header).await?.issued_at(time_of_issue(token))),
        }
    }

    async fn verify_minted(&self, token: &str, kid: &str) -> Result<StoredCaller> {
        let (tenant, maker) = kid.split_once('/').ok_or_else(|| refused("it is signed with a shared secret"))?;
        let tenant = self.snapshot(&tenant.parse::<Name>()?).await?.ok_or_else(|| refused("its tenant is unknown"))?;
        let hashes = match maker {
            OPERATOR => vec![self.admin_hash.clone()],
            id => keys::working_hashes(&self.db, &tenant.id, id).await?,
        };
        let mut reason = "its maker is unknown".to_owned();
        for hash in hashes {
            let key = DecodingKey::from_secret(&signing_key(&tenant, &hash));
            match key.and_then(|key| jsonwebtoken::decode(token, &key, &Validation::new(Algorithm::HS256))) {
                Ok(decoded) => {
                    let Claims { sub, exp, jti, rights } = decoded.claims;
                    let expires_at = DateTime::from_timestamp_secs(exp).unwrap_or_default();
                    let token = Token { rights: vec![rights], expires_at, issued: None };
                    let caller = StoredCaller::of_token(&tenant, (maker != OPERATOR).then_some(hash), sub, token);
                    return Ok(caller.issued_at(names::time_of(&jti).unwrap_or_default()));
                }
                Err(error) => reason = error.to_string(),
            }
        }
        Err(refused(&reason))
    }
}
