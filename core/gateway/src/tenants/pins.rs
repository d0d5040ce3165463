//! A tenant's pins, as its snapshot holds them. A pin freezes a server's tools and instructions.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Utc};

/// A tenant's pins, by the server's name.
#[derive(Default)]
pub(crate) struct Pins(HashMap<String, Pinned>);

/// The digests of what was accepted when one server was pinned.
pub(crate) struct Pinned {
    /// The digest of each tool's definition, by the tool's name.
    pub(crate) tools: BTreeMap<String, String>,
    /// The digest of the server's instructions, if it had any.
    pub(crate) instructions: Option<String>,
    pub(crate) pinned_at: DateTime<Utc>,
}

impl FromIterator<(String, Pinned)> for Pins {
    fn from_iter<I: IntoIterator<Item = (String, Pinned)>>(pins: I) -> Self {
        Self(pins.into_iter().collect())
    }
}

impl Pins {
    pub(crate) fn has(&self, server: &str) -> bool {
        self.0.contains_key(server)
    }

    pub(crate) fn of(&self, server: &str) -> Option<&Pinned> {
        self.0.get(server)
    }

    /// Whether a tool may be listed and called: its server is not pinned, or the tool is as it was pinned. The tool's
    /// `digest` is computed only if it is needed.
    pub(crate) fn admits<'a>(&self, server: &str, tool: &str, digest: impl FnOnce() -> &'a str) -> bool {
        let Some(pinned) = self.0.get(server) else { return true };
        pinned.tools.get(tool).is_some_and(|accepted| accepted == digest())
    }

    /// An estimate of the memory that the pins take.
    pub(super) fn bytes(&self) -> usize {
        self.0.values().map(|pinned| 256 * (1 + pinned.tools.len())).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pins() -> Pins {
        let tools = BTreeMap::from([("search".to_owned(), "accepted".to_owned())]);
        Pins::from_iter([("crm".to_owned(), Pinned { tools, instructions: None, pinned_at: Utc::now() })])
    }

    #[test]
    fn a_server_that_is_not_pinned_needs_no_digest() {
        assert!(pins().admits("other", "search", || unreachable!()));
    }

    #[test]
    fn a_tool_is_admitted_only_as_it_was_pinned() {
        assert!(pins().admits("crm", "search", || "accepted"));
        assert!(!pins().admits("crm", "search", || "changed"));
    }

    #[test]
    fn a_tool_that_was_added_after_the_pin_is_not_admitted() {
        assert!(!pins().admits("crm", "delete", || "accepted"));
    }
}
