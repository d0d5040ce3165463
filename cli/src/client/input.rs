//! Reads what a user hands over: files, stdin, and JSON on the command line.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde_json::Value;
use toolway_mcp::{Arguments, RawJson};

use super::error::{Exit, Result};

/// As much as the gateway takes in one request.
const MAX_BYTES: usize = 8 << 20;

/// The text of a file, or of stdin for `-`.
pub(super) fn text(path: &Path) -> io::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(io::Error::other("it is larger than the limit of 8 MiB"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_malformed) {
        Some(offset) => Err(io::Error::other(format!("{}: this is not UTF-8; save it as that", place(&text, offset)))),
        None => Ok(text.into_owned()),
    }
}

pub(super) fn place(text: &str, offset: usize) -> String {
    let before = &text[..text.floor_char_boundary(offset)];
    let column = before.chars().rev().take_while(|it| *it != '\n').count() + 1;
    format!("line {}, column {column}", before.matches('\n').count() + 1)
}

/// A word as it is, or for `-` what stdin holds. That keeps a secret out of the list of processes.
pub(super) fn word_or_stdin(word: String) -> Result<String> {
    if word != "-" {
        return Ok(word);
    }
    let text = text(word.as_ref()).map_err(Exit::Arguments.at("stdin".as_ref()))?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

/// JSON as it was written: in the word itself, in `@FILE`, or for `-` on stdin.
pub(super) fn json(word: &str) -> Result<RawJson, String> {
    let text = match word.strip_prefix('@').or((word == "-").then_some(word)) {
        Some(path) => text(path.as_ref()).map_err(|error| format!("{path}: {error}"))?,
        None => word.to_owned(),
    };
    RawJson::parse(text).map_err(|error| format!("this is not JSON: {error}"))
}

/// The same, for an object that repeats no key.
pub(super) fn object(word: &str) -> Result<RawJson, String> {
    let object = json(word)?;
    if !object.is_object() {
        return Err("this is not a JSON object".into());
    }
    Arguments::of(Some(object.clone())).map(|_| object).map_err(|error| error.to_string())
}

/// A request's body: the members of `flags` that were given, and then those of `--settings`.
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

/// Gives whether anything is left.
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
