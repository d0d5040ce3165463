//! Imports the servers of an MCP client's config file.
//!
//! - A server is never imported with a wrong credential, or without the one that its entry gives. It is skipped instead.
//! - The gateway fills no variable: its own environment is the wrong one, and holds its secrets. The command line uses
//!   [`entries`] and [`Entry::convert`] to fill the user's.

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
    file::entries,
    variables::{Reference, Resolve},
};
use super::Server;
use crate::{
    Code, EditOptions, Error, Gateway, Result,
    access::{Caller, Scope},
};

/// How a config file is imported.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportOptions {
    /// Whether a different server of the same name is replaced.
    pub replace: bool,
    /// Whether values are taken as they are, even one that looks like a variable or like `YOUR_API_KEY`.
    pub literal: bool,
}

/// What became of a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Import {
    /// One report for each server, in the file's order.
    pub data: Vec<Imported>,
}

/// What became of one server of a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Imported {
    /// Its name in the file.
    pub source_name: String,
    /// Its name in Toolway.
    pub name: String,
    /// `imported` or `skipped`.
    #[schema(value_type = String)]
    pub status: ImportStatus,
    /// If it was skipped: the kind of failure.
    #[schema(value_type = Option<String>)]
    pub code: Option<Code>,
    /// If it was skipped: why.
    pub detail: Option<String>,
    /// The keys of its entry that mean nothing here, such as `autoApprove`.
    pub ignored: Vec<String>,
}

/// Whether a server was imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImportStatus {
    /// It is saved, or was already.
    Imported,
    /// It is not.
    Skipped,
}

pub(crate) fn refuse_variable(reference: &Reference) -> Result<String, String> {
    // A default may be a secret.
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
