//! Imports the servers of an MCP client's config file.
//!
//! - A server is never imported with a wrong credential, or without the credential that its entry gives. It is skipped
//!   instead.
//! - The gateway never expands a variable such as `${TOKEN}`: the file refers to its user's environment, and the
//!   gateway's own environment holds the gateway's secrets. The CLI expands variables before it sends a file, with
//!   [`ConfigFile`] and [`Entry::convert`].
//!
//! `syntax` parses the text, `file` finds the entries in it, and `entry` converts each entry to a server's settings.

mod blanks;
mod command;
mod credential;
mod entry;
mod file;
mod leftovers;
mod members;
mod proxy;
mod registry;
mod syntax;
#[cfg(test)]
mod tests;
mod variables;

pub use self::{
    entry::{ConvertedEntry, Entry},
    file::{ConfigFile, entries},
    syntax::SyntaxError,
    variables::{Reference, Resolve},
};

/// The gateway's [`Resolve`] function, which refuses every variable.
pub(crate) fn refuse_variable(reference: &Reference) -> Result<String, String> {
    // A default value may be a secret, so the message leaves it out.
    let shown = if reference.default.is_some() { &reference.name } else { reference.written };
    Err(format!(
        "it uses the variable {shown}, which the gateway does not fill; put the value in, or use `toolway import`"
    ))
}
