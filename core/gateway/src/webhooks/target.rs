//! The secret half of a webhook: its URL and its signing key.

use http::HeaderMap;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    base::{DeliveryId, Result, Secret, WebhookId},
    vault::{SealingKey, signature},
};

/// It is stored sealed under the key of the tenant that owns the webhook.
#[derive(Serialize, Deserialize)]
pub(super) struct Target {
    pub(super) url: Url,
    key: [u8; 32],
}

impl Target {
    /// A target with a new signing key.
    pub(super) fn generate(url: Url) -> Self {
        Self { url, key: rand::random() }
    }

    pub(super) fn seal(&self, tenant_key: &SealingKey, id: &WebhookId) -> Vec<u8> {
        tenant_key.seal_json(&["webhook", id], self)
    }

    pub(super) fn open(tenant_key: &SealingKey, id: &WebhookId, sealed: &[u8]) -> Result<Self> {
        tenant_key.open_json(&["webhook", id], sealed)
    }

    /// The signing key, in the form that Standard Webhooks libraries take.
    pub(super) fn signing_secret(&self) -> Secret {
        signature::secret_of(&self.key)
    }

    pub(super) fn signed_headers(&self, delivery: &DeliveryId, payload: &str) -> Result<HeaderMap> {
        signature::headers(&self.key, delivery, payload.as_bytes())
    }
}
