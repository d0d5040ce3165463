//! Saves the servers of an MCP client's config file. The `import` part reads the file.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Servers;
use crate::{
    access::Caller,
    base::{Code, EditOptions, Error, Result},
    import::{Entry, entries, refuse_variable},
    settings::{Scope, Server},
};

/// How to import a config file.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct ImportOptions {
    /// Whether to replace an existing server that has the same name and different settings.
    pub replace: bool,
    /// Whether to take every value as it is, even one that looks like a variable or like `YOUR_API_KEY`.
    pub literal: bool,
}

/// The result of importing a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Import {
    /// One report for each server, in the file's order.
    pub data: Vec<Imported>,
}

/// The result of importing one server of a config file.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Imported {
    /// The server's name in the file.
    pub source_name: String,
    /// The server's name in Toolway.
    pub name: String,
    /// Whether the server was `imported` or `skipped`.
    #[schema(value_type = String)]
    pub status: ImportStatus,
    /// The error code, if the server was skipped.
    #[schema(value_type = Option<String>)]
    pub code: Option<Code>,
    /// Why the server was skipped, if it was.
    pub detail: Option<String>,
    /// The keys of the server's entry that have no meaning in Toolway, such as `autoApprove`.
    pub ignored: Vec<String>,
}

/// Whether a server was imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImportStatus {
    /// The server has been saved, or an equal one existed already.
    Imported,
    /// The server has not been saved.
    Skipped,
}

impl Servers {
    /// Saves each server of a config file that can be saved, and skips the others.
    ///
    /// An existing server of the same name that has another destination or other secrets is kept, unless
    /// `options.replace` is set. Even then it keeps the settings that config files do not have.
    ///
    /// # Errors
    /// The caller lacks `manage`, or the file as a whole cannot be read.
    pub async fn import(&self, caller: &Caller, file: &str, options: &ImportOptions) -> Result<Import> {
        caller.require(Scope::Manage)?;
        let mut data = Vec::new();
        for entry in entries(file)? {
            let converted = entry.convert(&refuse_variable, options.literal);
            let Entry { source_name, name, .. } = entry;
            let mut report = Imported {
                source_name,
                name,
                status: ImportStatus::Imported,
                code: None,
                detail: None,
                ignored: Vec::new(),
            };

            let saved = match converted {
                Ok(converted) => {
                    report.ignored = converted.ignored;
                    self.save_imported(caller, &report.name, converted.server, options).await
                }
                Err(error) => Err(error),
            };
            if let Err(error) = saved {
                report.status = ImportStatus::Skipped;
                report.code = Some(error.code);
                report.detail = Some(error.to_string());
            }
            data.push(report);
        }
        Ok(Import { data })
    }

    async fn save_imported(&self, caller: &Caller, name: &str, new: Server, options: &ImportOptions) -> Result<()> {
        let edit = |old: Option<&Server>| {
            let Some(old) = old else { return new.checked(caller, &self.config) };
            let merged = merge(new, old).checked(caller, &self.config)?;
            if !options.replace && merged != *old {
                return Err(Error::new(Code::Conflict, "a different server has this name; import with ?replace=true"));
            }
            Ok(merged)
        };
        self.definitions.save(caller, &name.parse()?, &EditOptions::default(), edit).await?;
        Ok(())
    }
}

/// Takes the settings that a config file can express from `imported`, and the rest from `old`.
fn merge(imported: Server, old: &Server) -> Server {
    let disabled_tools =
        if imported.disabled_tools.is_empty() { old.disabled_tools.clone() } else { imported.disabled_tools };
    Server {
        url: imported.url,
        transport: imported.transport,
        auth: imported.auth,
        command: imported.command,
        args: imported.args,
        env: imported.env,
        cwd: imported.cwd,
        template: None,
        variables: None,
        builtin: None,
        tools: None,
        instructions: None,
        disabled: imported.disabled,
        disabled_tools,
        timeout_seconds: imported.timeout_seconds.or(old.timeout_seconds),
        ..old.clone()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_import_replaces_the_destination_but_keeps_the_rules() {
        let old = Server::from_json(json!({"builtin": "demo", "require_approval": ["*"], "disabled_tools": ["a"]}));
        let imported = Server::from_json(json!({"url": "https://example.com/"}));
        let expected = json!({"url": "https://example.com/", "require_approval": ["*"], "disabled_tools": ["a"]});
        assert_eq!(merge(imported, &old), Server::from_json(expected));
    }
}
