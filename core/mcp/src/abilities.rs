use serde::{Deserialize, Serialize};

use crate::{Feature, RawJson};

/// The name of the MCP Apps extension.
pub const APPS_EXTENSION: &str = "io.modelcontextprotocol/ui";
/// Sessions keep the extension's settings.
const MAX_APPS_BYTES: usize = 1024;

/// What one client can be asked, in the words of its own capabilities.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities(pub(crate) RawJson);

impl Default for Abilities {
    fn default() -> Self {
        Self(RawJson::empty_object())
    }
}

impl Abilities {
    /// What is left of them within `features`.
    #[must_use]
    pub fn within(&self, features: &[Feature]) -> Self {
        if features.is_empty() { Self::default() } else { Self(self.declared(features).collect()) }
    }

    /// Whether the client takes a request for `feature` that has these parameters.
    pub fn allow(&self, feature: Feature, params: &RawJson) -> bool {
        let Some(declared) = self.0.get(feature.name()) else { return false };
        let has = |part| declared.get(part).is_some();
        match feature {
            Feature::Elicitation if params.field::<String>("mode").is_some_and(|mode| mode == "url") => has("url"),
            // An object that names no mode stands for forms.
            Feature::Elicitation => has("form") || !has("url"),
            Feature::Sampling => has("tools") || params.get("tools").is_none(),
            Feature::Roots => true,
        }
    }

    /// The client's settings of the MCP Apps extension, if it has declared that. Odd or long ones count as empty.
    pub(crate) fn apps(&self) -> Option<RawJson> {
        let settings = self.0.get("extensions")?.get(APPS_EXTENSION)?;
        let is_usable = settings.is_object() && settings.as_bytes().len() <= MAX_APPS_BYTES;
        // A copy, since a part would keep its whole request in memory.
        Some(if is_usable { RawJson::of(&settings) } else { RawJson::empty_object() })
    }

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
            Abilities(RawJson::of(&declared)).allow(feature, &RawJson::of(&params))
        };
        assert!(allow(json!({"elicitation": {}}), Feature::Elicitation, json!({"mode": "form"})));
        assert!(!allow(json!({"elicitation": {}}), Feature::Elicitation, json!({"mode": "url"})));
        assert!(!allow(json!({"elicitation": {"url": {}}}), Feature::Elicitation, json!({})));
        assert!(!allow(json!({"sampling": {}}), Feature::Sampling, json!({"tools": []})));
        assert!(allow(json!({"sampling": {"tools": {}}}), Feature::Sampling, json!({"tools": []})));
        assert!(!allow(json!({"sampling": {}}), Feature::Roots, json!({})));
    }
}
