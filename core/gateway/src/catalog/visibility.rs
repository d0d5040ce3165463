//! Reads from a tool's definition who may call it: a model, its server's MCP App, or both.

use toolway_mcp::RawJson;

/// Whether a model may see and call the tool. It may, unless the tool's `_meta.ui.visibility` leaves `model` out.
pub(crate) fn is_for_models(definition: &RawJson) -> bool {
    is_visible_to("model", definition)
}

/// Whether the app that the tool's server provides may call the tool.
pub(crate) fn is_for_apps(definition: &RawJson) -> bool {
    is_visible_to("app", definition)
}

fn is_visible_to(audience: &str, definition: &RawJson) -> bool {
    let Some(visibility) = definition.get("_meta").and_then(|meta| meta.get("ui")?.get("visibility")) else {
        return true;
    };
    // A single string counts as a list of one.
    visibility.items().iter().chain([&visibility]).any(|listed| listed.text().is_some_and(|text| text == audience))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn audiences(definition: &'static str) -> [bool; 2] {
        let definition = RawJson::parse(definition).unwrap();
        [is_for_models(&definition), is_for_apps(&definition)]
    }

    #[test]
    fn a_tool_without_a_visibility_is_for_both() {
        assert_eq!(audiences(r#"{"name":"a","_meta":{"ui":{}}}"#), [true, true]);
    }

    #[test]
    fn a_visibility_leaves_out_whom_it_does_not_name() {
        assert_eq!(audiences(r#"{"_meta":{"ui":{"visibility":["app"]}}}"#), [false, true]);
        assert_eq!(audiences(r#"{"_meta":{"ui":{"visibility":"model"}}}"#), [true, false]);
    }
}
