//! Reads the `server.json` of an MCP registry, which describes one server.

use serde_json::{Map, Value, json};

use super::{
    entry::{Dialect, Entry},
    file::name_for,
    syntax::Node,
};

/// As the second half of `com.example/mcp`, these do not tell servers apart.
const GENERIC_NAMES: [&str; 5] = ["mcp", "server", "mcp-server", "remote", "remote-mcp"];
const MAX_VARIABLES: usize = 8;
const MAX_VALUE_BYTES: usize = 2048;

/// `None` if this is no such file. The remotes are ways to one server, so one is taken and the others are ignored.
pub(super) fn entry(file: &Node) -> Option<Entry> {
    let source_name =
        file.text_at(&["name"]).filter(|_| ["remotes", "packages"].iter().any(|it| file.at(&[it]).is_some()))?;
    let remotes = file.at(&["remotes"]).map(Node::to_value).unwrap_or_default();
    let remotes = remotes.as_array().map_or(&[][..], Vec::as_slice);
    let chosen = remotes.iter().position(|remote| remote["type"] != "sse").unwrap_or(0);
    let mut members = remotes.get(chosen).map_or_else(|| Map::from_iter([("packages".into(), true.into())]), remote);
    let others = (0..remotes.len()).filter(|index| *index != chosen);
    members.extend(others.map(|index| (format!("remotes[{index}]"), true.into())));

    let (namespace, own) = source_name.split_once('/').unwrap_or((source_name, source_name));
    let name = if GENERIC_NAMES.contains(&own) { namespace.rsplit('.').next().unwrap_or(own) } else { own };
    Some(Entry { name: name_for(name), dialect: Dialect::Registry, ..Entry::new(source_name, members.into()) })
}

fn remote(remote: &Value) -> Map<String, Value> {
    let url = with_variables(remote["url"].as_str().unwrap_or_default(), &remote["variables"]);
    let (mut members, mut headers) = (Map::from_iter([("url".into(), json!(url))]), Map::new());
    for header in remote["headers"].as_array().into_iter().flatten() {
        let name = header["name"].as_str().unwrap_or_default();
        // Earlier versions of the format write these keys in snake case.
        let switch = |camel: &str, snake: &str| header[camel].as_bool().or(header[snake].as_bool());
        let is_needed = switch("isRequired", "is_required").or(switch("isSecret", "is_secret")) == Some(true);
        match given(header) {
            Some(value) => headers.insert(name.into(), with_variables(value, &header["variables"]).into()),
            None if is_needed => headers.insert(name.into(), input(name).into()),
            None => members.insert(format!("headers[{name}]"), true.into()),
        };
    }
    members.insert("headers".into(), headers.into());
    members
}

fn given(input: &Value) -> Option<&str> {
    ["value", "default"].into_iter().find_map(|key| input[key].as_str().filter(|text| !text.is_empty()))
}

/// What the user has to supply is written as VS Code writes it.
fn input(name: &str) -> String {
    format!("${{input:{name}}}")
}

/// Replaces each `{name}`. Past the limits, one stays, and the server is then skipped for it.
fn with_variables(template: &str, variables: &Value) -> String {
    let mut parts = template.splitn(MAX_VARIABLES + 1, '{');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
        match part.split_once('}').filter(|(name, _)| is_name(name) && !text.ends_with('$')) {
            Some((name, rest)) => {
                let value = given(&variables[name]).filter(|value| value.len() <= MAX_VALUE_BYTES);
                text.extend([&value.map_or_else(|| input(name), str::to_owned), rest]);
            }
            None => text.extend(["{", part]),
        }
    }
    text
}
