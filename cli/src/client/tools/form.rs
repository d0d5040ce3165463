//! Asks at the terminal for the fields of a server's form.

use toolway_mcp::RawJson;

use super::{flags, shape::Shape};
use crate::client::terminal;

/// An empty answer leaves a field out. `None` is the end of the input.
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
            match read(&line) {
                _ if line.is_empty() => {}
                Ok(value) => content.push((field.name.clone(), value)),
                Err(why) => {
                    terminal::note(why);
                    continue;
                }
            }
            break;
        }
    }
    Some(content.into_iter().collect())
}
