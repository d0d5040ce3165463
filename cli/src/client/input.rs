//! Reads the user's input from files, from stdin, and from JSON on the command line.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde_json::Value;
use toolway_mcp::{Arguments, RawJson};

use super::error::{Exit, Result};

/// The size limit for input. It matches the gateway's limit on a tool's arguments.
const MAX_MIB: usize = 8;

/// Reads a UTF-8 file, or stdin if the path is `-`.
pub(super) fn text(path: &Path) -> io::Result<String> {
    text_up_to(path, MAX_MIB)
}

pub(super) fn text_up_to(path: &Path, max_mib: usize) -> io::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take((max_mib << 20) as u64 + 1).read_to_end(&mut bytes)? > max_mib << 20 {
        return Err(io::Error::other(format!("it is larger than the limit of {max_mib} MiB")));
    }

    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed && let Some(offset) = text.find(char::REPLACEMENT_CHARACTER) {
        return Err(io::Error::other(format!("{}: this is not UTF-8; save it as that", place(&text, offset))));
    }
    Ok(text.into_owned())
}

/// Describes a byte offset in `text` as a line and a column.
pub(super) fn place(text: &str, offset: usize) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let column = before.chars().rev().take_while(|it| *it != '\n').count() + 1;
    format!("line {}, column {column}", before.matches('\n').count() + 1)
}

/// Returns the argument itself, or the text on stdin if the argument is `-`. Passing a secret on stdin keeps it out of
/// the process list.
pub(super) fn argument_or_stdin(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let text = text(argument.as_ref()).map_err(Exit::Arguments.at("stdin".as_ref()))?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

/// Reads JSON without changing its text. The argument is the JSON itself, `@FILE`, or `-` for stdin.
pub(super) fn json(argument: &str) -> Result<RawJson, String> {
    let path = if argument == "-" { Some(argument) } else { argument.strip_prefix('@') };
    let text = match path {
        Some(path) => text(path.as_ref()).map_err(|error| format!("{path}: {error}"))?,
        None => argument.to_owned(),
    };
    RawJson::parse(text).map_err(|error| format!("this is not JSON: {error}"))
}

/// Like [`json`], but requires an object with no duplicate keys.
pub(super) fn object(argument: &str) -> Result<RawJson, String> {
    let object = json(argument)?;
    if !object.is_object() {
        return Err("this is not a JSON object".into());
    }
    Arguments::of(Some(object.clone())).map_err(|error| error.to_string())?;
    Ok(object)
}

/// Builds a request body from the fields of `flags` that are set, followed by the fields of `--settings`. It is an
/// error if both have the same field.
pub(super) fn body(mut flags: Value, settings: Option<&str>) -> Result<RawJson> {
    drop_unset(&mut flags);
    let settings =
        settings.map(object).transpose().map_err(|why| Exit::Arguments.because(format!("--settings: {why}")))?;
    let others: Vec<_> = settings.iter().flat_map(RawJson::members).collect();

    if let Some((key, _)) = others.iter().find(|(key, _)| flags.get(key).is_some()) {
        return Err(Exit::Arguments.because(format_args!("--settings: a flag gives `{key}` too; give it in one place")));
    }
    Ok(RawJson::of(&flags).members().into_iter().chain(others).collect())
}

/// Removes nulls, `false` and empty containers from objects, recursively. Returns whether `value` still holds anything.
fn drop_unset(value: &mut Value) -> bool {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| drop_unset(member));
            !members.is_empty()
        }
        Value::Array(items) => !items.is_empty(),
        other => !matches!(other, Value::Null | Value::Bool(false)),
    }
}
