//! Converts an MCP registry's `server.json`, which describes one server, to an ordinary entry.

use serde_json::{Map, Value, json};

use super::{
    entry::{Dialect, Entry},
    file::to_server_name,
    syntax::Node,
};

/// Names that do not tell servers apart. A server such as `com.example/mcp` is named after its namespace instead.
const GENERIC_NAMES: [&str; 5] = ["mcp", "server", "mcp-server", "remote", "remote-mcp"];
/// How many variables are replaced in one URL or header.
const MAX_VARIABLES: usize = 8;
/// The longest value of a variable that is taken from the file.
const MAX_VALUE_BYTES: usize = 2048;

/// Returns `None` if `file` is not a `server.json`. Its `remotes` are alternative ways to reach one server, so one is
/// chosen, preferably not SSE, and the others are reported as ignored.
pub(super) fn entry(file: &Node) -> Option<Entry> {
    let source_name = file.text_at(&["name"])?;
    if file.at(&["remotes"]).is_none() && file.at(&["packages"]).is_none() {
        return None;
    }

    let remotes = file.at(&["remotes"]).map(Node::to_value).unwrap_or_default();
    let remotes = remotes.as_array().map_or(&[][..], Vec::as_slice);
    let chosen = remotes.iter().position(|remote| remote["type"] != "sse").unwrap_or(0);
    let mut members = match remotes.get(chosen) {
        Some(remote) => members_of_remote(remote),
        None => Map::from_iter([("packages".into(), true.into())]),
    };
    let others = (0..remotes.len()).filter(|index| *index != chosen);
    members.extend(others.map(|index| (format!("remotes[{index}]"), true.into())));

    let (namespace, own) = source_name.split_once('/').unwrap_or((source_name, source_name));
    let name = if GENERIC_NAMES.contains(&own) { namespace.rsplit('.').next().unwrap_or(own) } else { own };
    Some(Entry { name: to_server_name(name), dialect: Dialect::Registry, ..Entry::new(source_name, members.into()) })
}

/// Converts one of the `remotes` to an entry's members. An optional header without a value is reported as ignored.
fn members_of_remote(remote: &Value) -> Map<String, Value> {
    let url = with_variables(remote["url"].as_str().unwrap_or_default(), &remote["variables"]);
    let mut members = Map::from_iter([("url".into(), json!(url))]);
    let mut headers = Map::new();
    for header in remote["headers"].as_array().into_iter().flatten() {
        let name = header["name"].as_str().unwrap_or_default();
        // Earlier versions of the format write these keys in snake case.
        let flag = |camel: &str, snake: &str| header[camel].as_bool().or(header[snake].as_bool());
        let is_needed = flag("isRequired", "is_required").or(flag("isSecret", "is_secret")) == Some(true);
        match given_value(header) {
            Some(value) => headers.insert(name.into(), with_variables(value, &header["variables"]).into()),
            None if is_needed => headers.insert(name.into(), input_variable(name).into()),
            None => members.insert(format!("headers[{name}]"), true.into()),
        };
    }
    members.insert("headers".into(), headers.into());
    members
}

/// The value or default that the file gives for a header or a variable.
fn given_value(input: &Value) -> Option<&str> {
    ["value", "default"].into_iter().find_map(|key| input[key].as_str().filter(|text| !text.is_empty()))
}

/// A variable in VS Code's syntax, for a value that the user has to supply.
fn input_variable(name: &str) -> String {
    format!("${{input:{name}}}")
}

/// Replaces each `{name}` with the value that the file gives, or else with a variable for the user to supply. Beyond
/// [`MAX_VARIABLES`], a `{name}` stays in the text, and the server is then skipped for having a blank.
fn with_variables(template: &str, variables: &Value) -> String {
    let mut parts = template.splitn(MAX_VARIABLES + 1, '{');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
        match part.split_once('}') {
            Some((name, rest)) if is_name(name) && !text.ends_with('$') => {
                let value = given_value(&variables[name]).filter(|value| value.len() <= MAX_VALUE_BYTES);
                text.extend([&value.map_or_else(|| input_variable(name), str::to_owned), rest]);
            }
            _ => text.extend(["{", part]),
        }
    }
    text
}
