//! Signs requests to webhooks and hooks, as the Standard Webhooks specification says.

use base64::{Engine, engine::general_purpose::STANDARD};
use chrono::Utc;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::hmac;
use crate::base::{Error, Result, Secret};

const SECRET_PREFIX: &str = "whsec_";

/// A signing key, in the form that Standard Webhooks libraries take.
pub(crate) fn secret_of(key: &[u8]) -> Secret {
    format!("{SECRET_PREFIX}{}", STANDARD.encode(key)).into()
}

pub(crate) fn key_of(secret: &Secret) -> Result<Vec<u8>> {
    let key = secret.expose().strip_prefix(SECRET_PREFIX).and_then(|key| STANDARD.decode(key).ok());
    key.filter(|key| (24..=64).contains(&key.len()))
        .ok_or_else(|| Error::invalid(format!("`secret` must be `{SECRET_PREFIX}` and 24 to 64 bytes in base64")))
}

/// The headers for posting the JSON in `payload` now.
pub(crate) fn headers(key: &[u8], id: &str, payload: &[u8]) -> Result<HeaderMap> {
    let timestamp = Utc::now().timestamp();
    let signature = hmac(key, &[format!("{id}.{timestamp}.").as_bytes(), payload]);

    let mut headers = HeaderMap::new();
    for (name, value) in [
        ("content-type", "application/json".to_owned()),
        ("webhook-id", id.to_owned()),
        ("webhook-timestamp", timestamp.to_string()),
        ("webhook-signature", format!("v1,{}", STANDARD.encode(signature))),
    ] {
        headers.insert(HeaderName::from_static(name), HeaderValue::try_from(value).map_err(Error::internal)?);
    }
    Ok(headers)
}
