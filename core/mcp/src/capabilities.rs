//! The capabilities that a client has declared.

use serde::{Deserialize, Serialize};

use crate::{Feature, RawJson};

/// The name of the MCP Apps extension.
pub const APPS_EXTENSION: &str = "io.modelcontextprotocol/ui";
/// The size limit of a client's MCP Apps settings. They are limited because a session keeps them in memory.
const MAX_APPS_BYTES: usize = 1024;

/// A client's `capabilities` object, which says what kinds of input a server may request from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientCapabilities(pub(crate) RawJson);

impl Default for ClientCapabilities {
    fn default() -> Self {
        Self(RawJson::empty_object())
    }
}

impl ClientCapabilities {
    /// Returns only the capabilities that belong to one of `features`.
    #[must_use]
    pub fn within(&self, features: &[Feature]) -> Self {
        if features.is_empty() { Self::default() } else { Self(self.declared(features).collect()) }
    }

    /// Whether the client has declared support for a `feature` request with these parameters.
    pub fn allow(&self, feature: Feature, params: &RawJson) -> bool {
        let Some(declared) = self.0.get(feature.name()) else { return false };
        let has = |part| declared.get(part).is_some();
        match feature {
            Feature::Elicitation if params.field::<String>("mode").is_some_and(|mode| mode == "url") => has("url"),
            // An `elicitation` capability that names no mode means form mode.
            Feature::Elicitation => has("form") || !has("url"),
            Feature::Sampling => has("tools") || params.get("tools").is_none(),
            Feature::Roots => true,
        }
    }

    /// The client's settings for the MCP Apps extension, if it has declared the extension. Settings that are too long
    /// or are not an object are replaced by `{}`.
    pub(crate) fn apps(&self) -> Option<RawJson> {
        let settings = self.0.get("extensions")?.get(APPS_EXTENSION)?;
        let is_usable = settings.is_object() && settings.as_bytes().len() <= MAX_APPS_BYTES;
        // Copy the settings: a slice of the request would keep the whole request in memory.
        Some(if is_usable { RawJson::of(&settings) } else { RawJson::empty_object() })
    }

    /// The name and settings of each of `features` that the client has declared.
    pub(crate) fn declared(&self, features: &[Feature]) -> impl Iterator<Item = (&'static str, RawJson)> {
        features.iter().filter_map(|feature| Some((feature.name(), self.0.get(feature.name())?)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_mode_or_sampling_with_tools_needs_its_own_declaration() {
        let allow = |declared: Value, feature, params: Value| {
            ClientCapabilities(RawJson::of(&declared)).allow(feature, &RawJson::of(&params))
        };
        assert!(allow(json!({"elicitation": {}}), Feature::Elicitation, json!({"mode": "form"})));
        assert!(!allow(json!({"elicitation": {}}), Feature::Elicitation, json!({"mode": "url"})));
        assert!(!allow(json!({"elicitation": {"url": {}}}), Feature::Elicitation, json!({})));
        assert!(!allow(json!({"sampling": {}}), Feature::Sampling, json!({"tools": []})));
        assert!(allow(json!({"sampling": {"tools": {}}}), Feature::Sampling, json!({"tools": []})));
        assert!(!allow(json!({"sampling": {}}), Feature::Roots, json!({})));
    }
}
