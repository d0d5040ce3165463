//! Prompts at the terminal for the fields of a form that a server has requested through elicitation.

use toolway_mcp::RawJson;

use super::{flags, shape::Shape};
use crate::client::terminal;

/// Prompts for each field, and returns the answers as an object. An empty answer omits the field. Returns `None` if the
/// input ends first.
pub(crate) async fn fill_form(schema: &RawJson) -> Option<RawJson> {
    let mut content = Vec::new();
    for field in flags::properties(schema) {
        let read = |line: &str| match field.shape {
            Shape::One(scalar) => scalar.read(line),
            Shape::Many(scalar) => {
                let items: Result<Vec<_>, _> = line.split(',').map(|item| scalar.read(item.trim())).collect();
                items.map(|items| RawJson::of(&items))
            }
            Shape::Objects | Shape::Json => RawJson::parse(line.to_owned()).map_err(|error| error.to_string()),
        };
        let kind = match field.shape {
            Shape::One(scalar) => scalar.label(),
            Shape::Many(scalar) => format!("{},…", scalar.label()),
            Shape::Objects | Shape::Json => "JSON".into(),
        };

        let question = format!("{} <{kind}> {}", field.name, field.help);
        loop {
            let line = terminal::ask(&format!("{}:", question.trim_end())).await?;
            if line.is_empty() {
                break;
            }
            match read(&line) {
                Ok(value) => {
                    content.push((field.name.clone(), value));
                    break;
                }
                Err(why) => terminal::note(why),
            }
        }
    }
    Some(content.into_iter().collect())
}
