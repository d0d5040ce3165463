//! Finds the servers in a config file.

use jsonc_parser::{
    CollectOptions, ParseOptions, Scanner, ScannerOptions,
    ast::{Object, Value as Node},
};
use serde_json::Value;

use crate::{Code, Error, Result};

const MAX_SERVERS: usize = 1000;
/// Parsed, each takes some hundred bytes.
const MAX_TOKENS: usize = 1_000_000;
/// Claude, Cursor, Cline and Windsurf; VS Code's `mcp.json`; its `settings.json`, in both spellings; and Zed.
const PLACES: [&[&str]; 5] =
    [&["mcpServers"], &["servers"], &["mcp", "servers"], &["mcp.servers"], &["context_servers"]];

/// Each server's name and entry, in the file's order. A name that is written twice is there twice.
pub(crate) fn entries(file: &str) -> Result<Vec<(String, Value)>> {
    let file = file.trim_start_matches('\u{feff}');
    let mut scanner = Scanner::new(file, &ScannerOptions::default());
    if std::iter::from_fn(|| scanner.scan().ok()?).nth(MAX_TOKENS).is_some() {
        return Err(Error::new(Code::TooLarge, format!("the file has more than {MAX_TOKENS} JSON tokens")));
    }
    let parsed = jsonc_parser::parse_to_ast(file, &CollectOptions::default(), &ParseOptions::default());
    let parsed = parsed.map_err(|error| Error::invalid(format!("the file is not JSON: {error}")))?;
    let Some(Node::Object(root)) = parsed.value else { return Err(no_servers()) };
    let tables: Vec<&Object> = PLACES.iter().flat_map(|path| objects_at(&root, path)).collect();
    if tables.is_empty() {
        return mcp2cli(value_of(&Node::Object(root))).map(|entry| vec![entry]).ok_or_else(no_servers);
    }
    let members = tables.into_iter().flat_map(|table| &table.properties);
    let entries: Vec<_> = members.map(|member| (member.name.as_str().to_owned(), value_of(&member.value))).collect();
    if entries.len() > MAX_SERVERS {
        return Err(Error::invalid(format!("the file has more than {MAX_SERVERS} servers")));
    }
    Ok(entries)
}

/// A number that reading would change, such as the version `1.10`, is kept as the text that was written.
fn value_of(node: &Node) -> Value {
    match node {
        Node::NumberLit(number) => number.value.parse::<u32>().map_or_else(|_| number.value.into(), Value::from),
        Node::Array(array) => array.elements.iter().map(value_of).collect(),
        Node::Object(object) => object.properties.iter().map(|it| (it.name.as_str(), value_of(&it.value))).collect(),
        other => other.clone().into(),
    }
}

/// All of them, since a snippet that was pasted into a file can repeat a key.
fn objects_at<'a, 'b>(object: &'a Object<'b>, path: &[&str]) -> Vec<&'a Object<'b>> {
    let Some((key, rest)) = path.split_first() else { return vec![object] };
    let members = object.properties.iter().filter(|member| member.name.as_str() == *key);
    members.filter_map(|member| member.value.as_object()).flat_map(|inner| objects_at(inner, rest)).collect()
}

/// An mcp2cli file is about one server, and keeps its name and credential beside it.
fn mcp2cli(mut root: Value) -> Option<(String, Value)> {
    let mut entry = root.get_mut("server")?.as_object_mut().map(std::mem::take)?;
    entry.extend(root.get_mut("auth").map(|auth| ("auth".to_owned(), auth.take())));
    Some((root["name"].as_str()?.to_owned(), entry.into()))
}

fn no_servers() -> Error {
    Error::invalid("the file has no object `mcpServers` or `servers`, and no `name` and `server` as mcp2cli writes")
}
