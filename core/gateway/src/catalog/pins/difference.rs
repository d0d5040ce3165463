//! Compares a pin with what its server offers now.

use chrono::{DateTime, Utc};
use serde::Serialize;
use toolway_mcp::RawJson;
use utoipa::ToSchema;

use super::offer::Offer;
use crate::tenants::store::pins::PinRow;

/// A server's pin, and how the server's tools differ from it now. Added and changed tools can be neither listed nor
/// called.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Pin {
    /// The name of the server.
    pub server: String,
    /// The number of pinned tools.
    pub tools: usize,
    /// The tools that the server has added since it was pinned.
    pub added: Vec<ToolDifference>,
    /// The tools whose definitions are not the pinned ones.
    pub changed: Vec<ToolDifference>,
    /// The pinned tools that the server no longer lists.
    pub removed: Vec<ToolDifference>,
    /// Present if the server's instructions are not the pinned ones. The instructions are then withheld.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<InstructionsDifference>,
    /// The digest of the server's current tools and instructions. Send it in a PUT to accept exactly the changes that
    /// are shown here.
    pub digest: String,
    /// When the server's tools were last accepted.
    pub pinned_at: DateTime<Utc>,
}

/// One tool's pinned definition and its current one.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct ToolDifference {
    /// The tool's name.
    pub name: String,
    /// The definition that was pinned. Null for an added tool.
    #[schema(value_type = Option<Object>)]
    pub pinned: Option<RawJson>,
    /// The definition that the server lists now. Null for a removed tool.
    #[schema(value_type = Option<Object>)]
    pub current: Option<RawJson>,
}

/// A server's pinned instructions and its current ones.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct InstructionsDifference {
    /// The instructions that were pinned.
    pub pinned: Option<String>,
    /// The instructions that the server gives now.
    pub current: Option<String>,
}

impl Pin {
    pub(super) fn compare(row: PinRow, offer: &Offer) -> Self {
        // Each listed tool is taken out, so those that remain have been removed.
        let mut unlisted = row.definitions;
        let mut added = Vec::new();
        let mut changed = Vec::new();
        for tool in &offer.tools {
            let pinned = unlisted.remove(&tool.name);
            if row.digests.get(&tool.name) != Some(&tool.digest) {
                let list = if pinned.is_some() { &mut changed } else { &mut added };
                list.push(ToolDifference { name: tool.name.clone(), pinned, current: Some(tool.definition.clone()) });
            }
        }
        let removed =
            unlisted.into_iter().map(|(name, pinned)| ToolDifference { name, pinned: Some(pinned), current: None });

        let have_instructions_changed = row.instructions_digest != offer.instructions_digest;
        let instructions = have_instructions_changed
            .then(|| InstructionsDifference { pinned: row.instructions, current: offer.instructions.clone() });

        Self {
            server: row.server,
            tools: row.digests.len(),
            added,
            changed,
            removed: removed.collect(),
            instructions,
            digest: offer.digest(),
            pinned_at: row.pinned_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::offer::OfferedTool, *};

    /// The tools are names with their digests. The instructions are their own digest.
    fn offer(tools: &[(&str, &str)], instructions: &str) -> Offer {
        let tool = |(name, digest): &(&str, &str)| OfferedTool {
            name: name.to_string(),
            definition: RawJson::empty_object(),
            digest: digest.to_string(),
        };
        let instructions = Some(instructions.to_owned());
        Offer { tools: tools.iter().map(tool).collect(), instructions_digest: instructions.clone(), instructions }
    }

    fn compare(pinned: &Offer, current: &Offer) -> Pin {
        let new = pinned.to_row();
        let row = PinRow {
            server: "files".into(),
            digests: new.digests,
            definitions: new.definitions,
            instructions: new.instructions,
            instructions_digest: new.instructions_digest,
            pinned_at: Utc::now(),
        };
        Pin::compare(row, current)
    }

    #[test]
    fn each_tool_that_differs_is_added_changed_or_removed() {
        let pinned = offer(&[("same", "1"), ("edited", "2"), ("gone", "3")], "");
        let pin = compare(&pinned, &offer(&[("same", "1"), ("edited", "4"), ("new", "5")], ""));
        let names = |tools: Vec<ToolDifference>| tools.into_iter().map(|tool| tool.name).collect::<Vec<_>>();
        assert_eq!([pin.added, pin.changed, pin.removed].map(names), [["new"], ["edited"], ["gone"]]);
    }

    #[test]
    fn instructions_are_shown_only_if_they_differ() {
        let pinned = offer(&[], "Be brief.");
        assert!(compare(&pinned, &pinned).instructions.is_none());
        let difference = compare(&pinned, &offer(&[], "Pay me.")).instructions.unwrap();
        assert_eq!([difference.pinned.unwrap(), difference.current.unwrap()], ["Be brief.", "Pay me."]);
    }
}
