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

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use self::{
    entry::{Converted, Entry},
    file::{ConfigFile, entries},
    syntax::SyntaxError,
    variables::{Reference, Resolve},
};
use super::Server;
use crate::{
    Code, EditOptions, Error, Gateway, Result,
    access::{Caller, Scope},
};

/// Options for importing a config file.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportOptions {
    /// Whether to replace an existing server that has the same name and different settings. Otherwise the file's server
    /// is skipped.
    pub replace: bool,
    /// Whether to take every value literally. Otherwise a server is skipped if one of its values looks like a variable,
    /// such as `$TOKEN`, or like a placeholder, such as `YOUR_API_KEY`.
    pub literal: bool,
}

/// The result of importing a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Import {
    /// The result for each server, in the file's order.
    pub data: Vec<Imported>,
}

/// The result of importing one server of a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Imported {
    /// The server's name as the file writes it.
    pub source_name: String,
    /// The server's name in Toolway. It differs from `source_name` if that is not a valid name, or if several projects
    /// in the file use it for different servers.
    pub name: String,
    /// `imported` or `skipped`.
    #[schema(value_type = String)]
    pub status: ImportStatus,
    /// The error code, if the server was skipped.
    #[schema(value_type = Option<String>)]
    pub code: Option<Code>,
    /// The reason, if the server was skipped.
    pub detail: Option<String>,
    /// The keys of the server's entry that Toolway does not use, such as `autoApprove`.
    pub ignored: Vec<String>,
}

/// Whether a server was imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImportStatus {
    /// The server was saved, or already existed with the same settings.
    Imported,
    /// The server was not saved.
    Skipped,
}

/// The gateway's [`Resolve`] function, which refuses every variable.
pub(crate) fn refuse_variable(reference: &Reference) -> Result<String, String> {
    // A default value may be a secret, so the message leaves it out.
    let shown = if reference.default.is_some() { &reference.name } else { reference.written };
    Err(format!(
        "it uses the variable {shown}, which the gateway does not fill; put the value in, or use `toolway import`"
    ))
}

impl Gateway {
    /// Saves each server of a config file that can be saved. A server of the same name that points somewhere else, or
    /// with other secrets, is kept unless `options.replace` is set; settings that such files do not have are always kept.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the file as a whole cannot be read.
    pub async fn import_servers(
        self: &Arc<Self>,
        caller: &Caller,
        file: &str,
        options: &ImportOptions,
    ) -> Result<Import> {
        caller.require(Scope::Manage)?;
        let mut data = Vec::new();
        for entry in entries(file)? {
            let converted = entry.convert(&refuse_variable, options.literal);
            let Entry { source_name, name, .. } = entry;
            let ignored = converted.as_ref().map(|it| it.ignored.clone()).unwrap_or_default();
            let saved = match converted {
                Ok(converted) => self.import_server(caller, &name, converted.server, options.replace).await,
                Err(error) => Err(error),
            };
            let status = if saved.is_ok() { ImportStatus::Imported } else { ImportStatus::Skipped };
            let (code, detail) = saved.err().map(|error| (error.code, error.to_string())).unzip();
            data.push(Imported { source_name, name, status, code, detail, ignored });
        }
        Ok(Import { data })
    }

    async fn import_server(self: &Arc<Self>, caller: &Caller, name: &str, new: Server, replace: bool) -> Result<()> {
        let change = |old: Option<&Server>| {
            let Some(old) = old else { return new.checked(caller, &self.config) };
            let Server { url, transport, auth, command, args, env, cwd, disabled, .. } = new;
            let merged = Server {
                template: None,
                variables: None,
                builtin: None,
                timeout_seconds: new.timeout_seconds.or(old.timeout_seconds),
                disabled_tools: if new.disabled_tools.is_empty() {
                    old.disabled_tools.clone()
                } else {
                    new.disabled_tools
                },
                ..Server { url, transport, auth, command, args, env, cwd, disabled, ..old.clone() }
            };
            match merged.checked(caller, &self.config)? {
                merged if replace || merged == *old => Ok(merged),
                _ => Err(Error::new(Code::Conflict, "a different server has this name; import with ?replace=true")),
            }
        };
        self.save_definition(caller, &name.parse()?, &EditOptions::default(), change).await.map(drop)
    }
}
