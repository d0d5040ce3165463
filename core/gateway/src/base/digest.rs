//! SHA-256 digests of text and of JSON. Pins and keys store them, so the way they are computed must never change.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};
use toolway_mcp::RawJson;

/// JSON that is nested deeper than this is hashed as it is written.
const MAX_DEPTH: usize = 32;

/// The SHA-256 of a text, in hexadecimal.
pub(crate) fn sha256_hex(content: &(impl AsRef<[u8]> + ?Sized)) -> String {
    hex::encode(Sha256::digest(content))
}

/// The digest of a JSON value. Spacing, escapes and the order of keys do not change it.
pub(crate) fn of(definition: &RawJson) -> String {
    let mut hasher = Sha256::new();
    feed(&mut hasher, definition, MAX_DEPTH);
    hex::encode(hasher.finalize())
}

/// One digest for a set of digests, whatever their order.
pub(crate) fn of_all<'a>(digests: impl Iterator<Item = &'a str>) -> String {
    let mut digests: Vec<_> = digests.collect();
    digests.sort_unstable();
    sha256_hex(&digests.concat())
}

/// A key that is written twice counts twice, since readers differ in which of the two they take.
fn feed(hasher: &mut Sha256, value: &RawJson, depth: usize) {
    let can_be_taken_apart = || match depth {
        0 => !value.as_str().contains('"'),
        // A key that is no Unicode would be passed over.
        _ => value.read::<HashMap<String, IgnoredAny>>().is_ok(),
    };
    match value.as_bytes()[0] {
        b'{' if can_be_taken_apart() => {
            let mut members = value.members();
            members.sort_by(|a, b| a.0.cmp(&b.0));
            hasher.update("{");
            for (key, member) in members {
                hasher.update(RawJson::of(&key).as_bytes());
                feed(hasher, &member, depth - 1);
            }
        }
        b'[' if depth > 0 => {
            hasher.update("[");
            value.items().iter().for_each(|item| feed(hasher, item, depth - 1));
        }
        _ => hasher.update(value.read::<String>().map_or_else(|_| value.clone(), |text| RawJson::of(&text)).as_bytes()),
    }
    hasher.update(";");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(json: &'static str) -> String {
        of(&RawJson::parse(json).unwrap())
    }

    #[test]
    fn only_a_change_of_meaning_changes_the_digest() {
        let pinned = digest(r#"{"a":[1,"é"],"b":{}}"#);
        assert_eq!(pinned, sha256_hex(r#"{"a"[1;"é";;"b"{;;"#));
        assert_eq!(digest(r#"{ "b": { }, "\u0061": [1, "\u00e9"] }"#), pinned);
        for other in [r#"{"a":["é",1],"b":{}}"#, r#"{"a":[1,"é"],"b":[]}"#, r#"{"a":0,"a":[1,"é"],"b":{}}"#] {
            assert_ne!(digest(other), pinned, "{other}");
        }
        for other in [r#"{"\ud800":1,"a":2}"#, r#"{"\ud800":2,"a":1}"#] {
            assert_ne!(digest(other), digest(r#"{"\ud800":1,"a":1}"#), "{other}");
        }
    }
}
