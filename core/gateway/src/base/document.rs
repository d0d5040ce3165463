//! Reads, patches and checks the JSON documents that callers store: tenants, servers and providers.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{Error, Result, json};

const MAX_METADATA_BYTES: usize = 16 * 1024;

/// The outcome of a PUT.
#[derive(Debug)]
#[non_exhaustive]
pub struct Saved<T> {
    /// What is stored now.
    pub value: T,
    /// Whether the request created it.
    pub created: bool,
}

/// Any JSON object of yours, up to 16 KiB. Toolway stores it and returns it unchanged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Map<String, Value>")]
#[schema(value_type = HashMap<String, Value>)]
pub struct Metadata(Map<String, Value>);

impl Metadata {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl TryFrom<Map<String, Value>> for Metadata {
    type Error = &'static str;

    fn try_from(members: Map<String, Value>) -> Result<Self, Self::Error> {
        if json::to_text(&members).len() > MAX_METADATA_BYTES {
            Err("it is larger than 16 KiB")
        } else {
            Ok(Self(members))
        }
    }
}

/// Applies an RFC 7396 merge patch.
pub(crate) fn patched<T: Serialize + DeserializeOwned>(old: &T, patch: &Value) -> Result<T> {
    if !patch.is_object() {
        return Err(Error::invalid("a patch must be a JSON object"));
    }
    let mut document = serde_json::to_value(old).map_err(Error::internal)?;
    json_patch::merge(&mut document, patch);
    from_value(document)
}

/// Deserializes a value that a caller sent. The error names the field that is wrong.
pub(crate) fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(Error::from_serde)
}

/// The members of a struct, as it is serialized.
pub(crate) fn members(document: &impl Serialize) -> Map<String, Value> {
    match serde_json::to_value(document) {
        Ok(Value::Object(members)) => members,
        _ => Map::new(),
    }
}

pub(crate) fn check_range(field: &str, value: Option<u32>, range: RangeInclusive<u32>) -> Result<()> {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(Error::invalid(format!("`{field}` must be {} to {}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}

/// Parses a URL that a credential will be sent to. Errors do not quote the URL, because its query may be a secret.
pub(crate) fn http_url(field: &str, text: &str) -> Result<url::Url> {
    let invalid = |why: &str| Error::invalid(format!("`{field}` {why}"));
    let mut url =
        url::Url::parse(text).map_err(|error| invalid(&format!("is not a URL such as https://host/path: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(invalid("must start with http:// or https://"));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(invalid("must not hold a user or password; send them in an Authorization header"));
    }
    url.set_fragment(None);
    Ok(url)
}
