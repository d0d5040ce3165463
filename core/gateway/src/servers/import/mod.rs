//! Imports the servers of an MCP client's config file.

pub(crate) mod entry;
pub(crate) mod file;

use std::{collections::HashMap, sync::Arc};

use serde::Serialize;
use utoipa::ToSchema;

use super::Server;
use crate::{
    Code, EditOptions, Error, Gateway, Name, Result,
    access::{self, Caller, Scope},
};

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

/// Each run of other characters becomes a `-`. A name with nothing left is replaced by its hash.
pub(crate) fn name_for(source: &str) -> String {
    if source.parse::<Name>().is_ok() {
        return source.to_owned();
    }
    let words: Vec<_> = source.split(|character| !Name::allows(character)).filter(|word| !word.is_empty()).collect();
    match words.join("-").trim_start_matches(['_', '-']) {
        "" => format!("server-{}", &access::hash(source)[..8]),
        name => name.chars().take(Name::MAX_LENGTH).collect(),
    }
}

impl Gateway {
    /// Saves each server of a config file that can be saved. A server of the same name that points somewhere else, or
    /// with other secrets, is kept unless `replace` is set; settings that such files do not have are always kept.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the file as a whole cannot be read.
    pub async fn import_servers(self: &Arc<Self>, caller: &Caller, file: &str, replace: bool) -> Result<Import> {
        caller.require(Scope::Manage)?;
        let (mut data, mut sources) = (Vec::new(), HashMap::<String, String>::new());
        for (source_name, value) in file::entries(file)? {
            let name = name_for(&source_name);
            let (server, ignored) = entry::read(value);
            let saved = match (sources.get(&name), server) {
                (Some(earlier), _) => Err(Error::new(Code::Conflict, format!("`{earlier}` has this name; rename one"))),
                (None, Ok(server)) => self.import_server(caller, &name, server, replace).await,
                (None, Err(error)) => Err(error),
            };
            sources.entry(name.clone()).or_insert_with(|| source_name.clone());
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
