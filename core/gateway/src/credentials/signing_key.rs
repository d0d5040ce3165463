//! The keys that sign identity tokens. Each issuer has its own, which is generated when it is first needed.
//!
//! They are RSA keys, because RS256 is the one algorithm that every JWT library verifies by default.

use std::sync::Arc;

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{KeyPair as _, RSA_PKCS1_SHA256},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{Credentials, store::signing_keys};
use crate::{
    base::{Error, Name, Result, json, sha256_hex},
    tenants::TenantSnapshot,
};

const SEALING_CONTEXT: &[&str] = &["signing key"];

/// The public keys with which a server verifies one issuer's identity tokens, as a JSON Web Key Set.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct PublicKeys {
    /// The keys.
    pub keys: Vec<PublicKey>,
}

/// A public key, as a JSON Web Key.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct PublicKey {
    /// The kind of key: `RSA`.
    pub kty: &'static str,
    /// What the key is for: `sig`.
    pub r#use: &'static str,
    /// The algorithm: `RS256`.
    pub alg: &'static str,
    /// The key's id, which is in the header of each token that it has signed.
    pub kid: String,
    /// The modulus.
    pub n: String,
    /// The exponent.
    pub e: String,
}

pub(super) struct SigningKey {
    pair: KeyPair,
    public: PublicKey,
}

impl SigningKey {
    fn from_pkcs8(der: &[u8]) -> Result<Self> {
        let pair = KeyPair::from_pkcs8(der).map_err(Error::internal)?;
        let n = URL_SAFE_NO_PAD.encode(pair.public_key().modulus().big_endian_without_leading_zero());
        let e = URL_SAFE_NO_PAD.encode(pair.public_key().exponent().big_endian_without_leading_zero());
        let public = PublicKey { kty: "RSA", r#use: "sig", alg: "RS256", kid: sha256_hex(&n)[..16].to_owned(), n, e };
        Ok(Self { pair, public })
    }

    /// A JWT with these claims.
    pub(super) fn sign(&self, claims: &impl Serialize) -> Result<String> {
        let header = json!({"typ": "JWT", "alg": self.public.alg, "kid": self.public.kid});
        let signed = [header.to_string(), json::to_text(claims)].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
        let mut signature = vec![0; self.pair.public_modulus_len()];
        self.pair
            .sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(Error::internal)?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}

impl Credentials {
    /// The public keys of a tenant's issuer, or with `None` of the issuer for shared servers. Anyone may read them.
    ///
    /// # Errors
    /// There is no such tenant.
    pub async fn public_keys(&self, tenant: Option<&str>) -> Result<PublicKeys> {
        let owner = match tenant {
            Some(name) => {
                let missing = || Error::not_found("tenant", name);
                self.tenants.snapshot(&name.parse::<Name>().map_err(|_| missing())?).await?.ok_or_else(missing)?
            }
            None => self.tenants.shared_snapshot().await?,
        };
        Ok(PublicKeys { keys: vec![self.signing_key(&owner).await?.public.clone()] })
    }

    pub(super) async fn signing_key(&self, owner: &TenantSnapshot) -> Result<Arc<SigningKey>> {
        let load = || async {
            let stored = signing_keys::find(&mut self.db.begin_for(&owner.id).await?).await?;
            let sealed = match stored {
                Some(sealed) => sealed,
                None => self.create_signing_key(owner).await?,
            };
            let der = owner.key.open(SEALING_CONTEXT, &sealed);
            SigningKey::from_pkcs8(&der.ok_or_else(|| Error::internal("a signing key cannot be unsealed"))?)
                .map(Arc::new)
        };
        self.signing_keys.get(&owner.id, |_| true, load).await
    }

    /// Returns the sealed key that is stored afterwards, which may be another node's.
    async fn create_signing_key(&self, owner: &TenantSnapshot) -> Result<Vec<u8>> {
        // Generating takes a tenth of a second, and anyone can ask for a tenant's keys. So a node makes one at a time.
        let turn = self.key_generation.clone().lock_owned().await;
        let generated = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            KeyPair::generate(KeySize::Rsa2048)?.as_der().map(|der| der.as_ref().to_vec())
        });
        let der = generated.await.map_err(Error::internal)?.map_err(Error::internal)?;

        let mut tx = self.db.begin_for(&owner.id).await?;
        signing_keys::insert(&mut tx, &owner.id, &owner.key.seal(SEALING_CONTEXT, &der)).await?;
        let stored = signing_keys::find(&mut tx).await?;
        tx.commit().await?;
        stored.ok_or_else(|| Error::internal("a signing key was not stored"))
    }
}
