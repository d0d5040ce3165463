//! Lets a command use one server from another MCP client's config file, by translating its entry to Toolway's format.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use toolway_gateway::import::{ConvertedEntry, Entry, Reference};

use super::{Document, variables::quote};
use crate::client::{
    error::{Exit, Result},
    terminal,
};

const MAX_NAMES_SHOWN: usize = 20;

/// Reads a config file. A file in Toolway's format is returned unchanged. From another client's file, one server is
/// translated: the one that `FILE#NAME` names, or else the only one, or else the `preferred` one.
pub(crate) fn document(path: &Path, preferred: Option<&str>) -> Result<Document> {
    let (path, named) = split_name(path);
    let document = Document::read(&path)?;
    let entries = match document.entries() {
        Ok(entries) if !entries.iter().any(Entry::is_mcp2cli) => entries,
        Err(error) if !looks_like_own_format(&document) => return Err(error),
        _ => return Ok(document),
    };

    let config_error =
        |why: &dyn std::fmt::Display| Exit::Configuration.because(format_args!("{}: {why}", path.display()));
    let entry = choose(&entries, named.as_deref(), preferred).map_err(|why| config_error(&why))?;

    let config_error = |why: &dyn std::fmt::Display| config_error(&format_args!("`{}`: {why}", entry.name));
    let is_literal = false;
    let converted = entry.convert(&keep_variable, is_literal).map_err(|error| config_error(&error))?;
    if converted.server.url.is_none() {
        return Err(config_error(
            &"it is a command, and only a URL can be reached directly; `toolway import` adds it to a gateway",
        ));
    }
    if converted.server.disabled_tools != Default::default() {
        terminal::note(format_args!("toolway: `{}`: its list of tools applies only at a gateway", entry.name));
    }

    let text =
        serde_json::to_string_pretty(&translation(&entry.name, &converted)).map_err(|error| config_error(&error))?;
    Ok(Document::translated(format_args!("{}: `{}`", path.display(), entry.name), text + "\n"))
}

/// Splits `FILE#NAME`. If a file exists under the whole path, the `#` is part of that file's name.
fn split_name(path: &Path) -> (PathBuf, Option<String>) {
    let bytes = path.as_os_str().as_bytes();
    match bytes.iter().rposition(|byte| *byte == b'#') {
        Some(at) if !path.exists() => {
            let file = OsStr::from_bytes(&bytes[..at]);
            let name = String::from_utf8_lossy(&bytes[at + 1..]);
            (file.into(), Some(name.into()))
        }
        _ => (path.into(), None),
    }
}

/// Whether the file has a top-level key of Toolway's format, so that its errors should be reported for that format.
fn looks_like_own_format(document: &Document) -> bool {
    let is_own_key = |key: &str| ["server", "gateway"].iter().any(|own| key.eq_ignore_ascii_case(own));
    document.root().is_ok_and(|root| root.properties.iter().any(|member| is_own_key(member.name.as_str())))
}

fn choose<'a>(entries: &'a [Entry], named: Option<&str>, preferred: Option<&str>) -> Result<&'a Entry, String> {
    let entries: Vec<_> = entries.iter().filter(|entry| !entry.is_shadowed()).collect();
    let find = |name: &str| {
        let by_name = entries.iter().find(|entry| entry.name == name);
        by_name.or_else(|| entries.iter().find(|entry| entry.source_name == name)).copied()
    };
    let chosen = match (named, &entries[..]) {
        (Some(name), _) => find(name),
        (None, [only]) => Some(*only),
        (None, _) => preferred.and_then(find),
    };
    chosen.ok_or_else(|| {
        let names: Vec<_> = entries.iter().take(MAX_NAMES_SHOWN).map(|entry| entry.name.as_str()).collect();
        format!("choose one of its servers by writing FILE#NAME: {}", names.join(", "))
    })
}

/// Rewrites a variable in Toolway's syntax instead of expanding it. It is expanded when the command runs, so `install`
/// never writes a secret to disk.
fn keep_variable(Reference { name, default, .. }: &Reference) -> Result<String, String> {
    Ok(default.map_or_else(|| format!("${{{name}}}"), |default| format!("${{{name}:-{default}}}")))
}

/// The server as a config file in Toolway's format.
fn translation(name: &str, ConvertedEntry { server, callback_port, .. }: &ConvertedEntry) -> Value {
    let mut config = json!({"name": name, "server": {"url": server.url}});
    if let Some(seconds) = server.timeout_seconds {
        config["server"]["timeout_seconds"] = seconds.into();
    }
    if let Some(auth) = &server.auth {
        config["auth"] = json!(auth);
        if let Some(port) = callback_port {
            config["auth"]["callback_port"] = (*port).into();
        }
    }
    quote_all(&mut config);
    config
}

fn quote_all(value: &mut Value) {
    match value {
        Value::String(text) => *text = quote(text),
        Value::Array(items) => items.iter_mut().for_each(quote_all),
        Value::Object(members) => members.values_mut().for_each(quote_all),
        _ => {}
    }
}
