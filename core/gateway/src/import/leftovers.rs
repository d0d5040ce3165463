//! Looks for a credential in the members of an entry that the conversion has not used, so that a server is not imported
//! without it.

use serde_json::Value;

use super::members::{Members, normalize};
use crate::{
    base::{Error, Result},
    masking::is_secret_name,
};

/// A shorter value is taken for a setting even under a secret's name, as in `"get_token": "allow"`.
const MIN_SECRET_LENGTH: usize = 8;
/// Keys that describe an entry or its tools, and hold no credential.
const DESCRIPTIVE_KEYS: [&str; 5] = ["tools", "inputs", "meta", "metadata", "description"];

/// Fails if `unread`, the unused members of `entry`, holds a credential.
pub(super) fn refuse_credential(unread: &Members, entry: &Value) -> Result<()> {
    let written = entry.to_string();
    // A name that occurs twice in the entry is a variable that the entry both sets and uses.
    let is_unused = |name: &str| written.matches(name).nth(1).is_none();
    match unread.0.iter().find(|(key, value)| holds_credential(key, value, &is_unused)) {
        Some((key, _)) => Err(Error::invalid(format!(
            "`{key}` holds a credential that its server would not get; move it to `headers` for a URL, to `--header` \
             for a proxy, or to `env` for another command"
        ))),
        None => Ok(()),
    }
}

fn holds_credential(key: &str, value: &Value, is_unused: &impl Fn(&str) -> bool) -> bool {
    match value {
        _ if DESCRIPTIVE_KEYS.contains(&normalize(key).as_str()) => false,
        Value::Object(members) => members.iter().any(|(key, value)| holds_credential(key, value, is_unused)),
        Value::Array(items) => items.iter().any(|item| holds_credential("", item, is_unused)),
        Value::String(text) => {
            let is_secret = text.len() >= MIN_SECRET_LENGTH || text.contains('$');
            text.contains("Bearer ") || (is_secret && is_secret_name(key) && is_unused(key))
        }
        _ => false,
    }
}
