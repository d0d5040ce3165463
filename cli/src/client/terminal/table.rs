//! Prints lists, as tables for people or as JSON for scripts.

use std::io::Write;

use chrono::{DateTime, Local};
use clap::Args;
use tabwriter::TabWriter;
use toolway_mcp::RawJson;

use super::{Layout, escape, print_json, write};
use crate::client::error::{Exit, Result};

/// A column's heading, and the path of the field that it shows, such as `auth.type`. With `a|b`, the first field that
/// exists is shown. A path that leads through an array shows that field of each item.
pub(crate) type Column = (&'static str, &'static str);

#[derive(Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints `document` as JSON with `--json`, and otherwise prints `items` as a table.
    pub(crate) fn print(self, document: &RawJson, items: &[RawJson], columns: &[Column]) -> Result {
        if self.json { print_json(document, Layout::Line) } else { print_table(items, columns) }
    }
}

pub(crate) fn print_table(items: &[RawJson], columns: &[Column]) -> Result {
    let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
    let rows = items.iter().map(|item| columns.iter().map(|(_, paths)| cell(item, paths)).collect::<Vec<_>>());
    let mut table = TabWriter::new(Vec::new());
    let written = [headings].into_iter().chain(rows).try_for_each(|row| writeln!(table, "{}", row.join("\t")));
    written.map_err(|error| Exit::Internal.because(error))?;
    write(&table.into_inner().map_err(|error| Exit::Internal.because(error))?)
}

fn cell(item: &RawJson, paths: &str) -> String {
    let found = paths.split('|').find_map(|path| path.split('.').try_fold(item.clone(), field_of));
    let text = found.as_ref().map(cell_text).unwrap_or_default();
    match DateTime::parse_from_rfc3339(&text) {
        _ if text.trim().is_empty() => "-".into(),
        Ok(time) if paths.ends_with("_at") => time.with_timezone(&Local).format("%Y-%m-%d %H:%M").to_string(),
        _ if paths.ends_with("description") || paths == "arguments" => escape::summary(&text),
        _ => escape::one_line(&text),
    }
}

fn field_of(parent: RawJson, key: &str) -> Option<RawJson> {
    if parent.as_str().starts_with('[') {
        Some(RawJson::array(parent.items().iter().filter_map(|item| item.get(key))))
    } else {
        parent.get(key)
    }
}

fn cell_text(value: &RawJson) -> String {
    match value.as_str() {
        "true" => "yes".into(),
        "false" => "no".into(),
        text => value.read().or_else(|_| value.read::<Vec<String>>().map(|it| it.join(","))).unwrap_or(text.into()),
    }
}
