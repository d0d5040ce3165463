//! All terminal output and prompts of the client commands.
//!
//! Control characters are escaped even when the output goes to a pipe, because a pipe often ends at a terminal.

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
    prompt::{ask, confirm, is_interactive},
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

/// Prints raw bytes. They are unchanged if stdout is a file or a pipe, and escaped if it is a terminal.
pub(super) fn print_bytes(bytes: &[u8]) -> Result {
    if io::stdout().is_terminal() { print(&String::from_utf8_lossy(bytes)) } else { write(bytes) }
}

fn write(bytes: &[u8]) -> Result {
    spinner::erase();
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        // A broken pipe is not an error: a reader such as `head` has read all that it wants.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Exit::Other.at("stdout".as_ref())(error)),
        _ => Ok(()),
    }
}

/// Writes a line on stderr.
pub(super) fn note(text: impl Display) {
    spinner::erase();
    write_stderr(&escape::text(&format!("{text}\n")));
}

/// Writes to stderr without escaping. Errors are ignored, because there is nowhere left to report them.
fn write_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
