//! Digests of tools' definitions. Pins store them, so how they are made must never change.

use sha2::{Digest, Sha256};
use toolway_mcp::RawJson;

use crate::{access, names};

/// What lies deeper counts as it is written.
const MAX_DEPTH: usize = 32;

/// The same for definitions that differ only in spacing, escapes and the order of keys.
pub(crate) fn of(definition: &RawJson) -> String {
    let mut hasher = Sha256::new();
    feed(&mut hasher, definition, MAX_DEPTH);
    names::hex_digits(&hasher.finalize()).collect()
}

/// The same for the same tools in any order.
pub(super) fn of_all<'a>(digests: impl Iterator<Item = &'a str>) -> String {
    let mut digests: Vec<_> = digests.collect();
    digests.sort_unstable();
    access::hash(&digests.concat())
}

/// A key that is written twice counts twice, since readers differ in which of the two they take.
fn feed(hasher: &mut Sha256, value: &RawJson, depth: usize) {
    // An object with a key that is no Unicode cannot be taken apart.
    let mut members = if depth > 0 { value.members() } else { Vec::new() };
    match value.as_bytes()[0] {
        b'{' if !members.is_empty() || !value.as_str().contains('"') => {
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
        assert_eq!(pinned, access::hash(r#"{"a"[1;"é";;"b"{;;"#));
        assert_eq!(digest(r#"{ "b": { }, "\u0061": [1, "\u00e9"] }"#), pinned);
        for other in [r#"{"a":["é",1],"b":{}}"#, r#"{"a":[1,"é"],"b":[]}"#, r#"{"a":0,"a":[1,"é"],"b":{}}"#] {
            assert_ne!(digest(other), pinned, "{other}");
        }
        assert_ne!(digest(r#"{"\ud800":1,"a":1}"#), digest(r#"{"\ud800":1,"a":2}"#));
    }
}
