//! All that client commands write, and what they ask.
//!
//! Control characters are written as escapes, also into a pipe, since a pipe often ends at a terminal.

mod escape;
mod prompt;
mod spinner;
mod table;

use std::{
    fmt::Display,
    io::{self, ErrorKind, IsTerminal, Write},
};

use toolway_mcp::RawJson;

pub(super) use self::{
    escape::{Layout, json, summary},
    prompt::{ask, confirm, is_attended},
    spinner::Spinner,
    table::{Column, Format, print_table},
};
use super::error::{Exit, Result};

pub(super) fn print(text: &str) -> Result {
    write(escape::text(text).as_bytes())
}

pub(super) fn print_json(value: &RawJson, layout: Layout) -> Result {
    write((json(value, layout) + "\n").as_bytes())
}

/// Into a file or a pipe, the bytes go as they are.
pub(super) fn print_bytes(bytes: &[u8]) -> Result {
    if io::stdout().is_terminal() { print(&String::from_utf8_lossy(bytes)) } else { write(bytes) }
}

fn write(bytes: &[u8]) -> Result {
    spinner::erase();
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        // A reader such as `head` has had all that it wants.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Exit::Other.at("stdout".as_ref())(error)),
        _ => Ok(()),
    }
}

/// Writes a line on stderr.
pub(super) fn note(text: impl Display) {
    spinner::erase();
    tell(&escape::text(&format!("{text}\n")));
}

/// There is nowhere to report that stderr has failed.
fn tell(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
