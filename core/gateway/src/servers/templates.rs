//! The commands that the operator lets tenants run.

use std::{
    collections::BTreeMap,
    env, io,
    path::{Path, PathBuf},
    process::Command,
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    endpoint::bare_command,
    sandbox::{self, Network, Owner, Policy},
    settings::Secrets,
};
use crate::{
    Error, Gateway, Name, Page, Paging, Result, StartError,
    access::{Caller, Scope},
};

/// The operator's templates, read from TOML.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Templates {
    templates: BTreeMap<Name, Arc<Recipe>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Recipe {
    command: PathBuf,
    description: Option<String>,
    #[serde(default)]
    pub(super) args: Vec<String>,
    #[serde(default)]
    pub(super) env: BTreeMap<String, String>,
    #[serde(default)]
    variables: BTreeMap<String, Variable>,
    #[serde(default)]
    read: Vec<PathBuf>,
    #[serde(default)]
    write: Vec<PathBuf>,
    network: Option<Network>,
    /// All of them, if this is left out.
    tenants: Option<Vec<Name>>,
    sandbox: Option<bool>,
    #[serde(default)]
    limits: sandbox::Resources,
}

/// A value that a tenant gives a template. The program gets it as an environment variable.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Variable {
    /// What to put there.
    pub description: Option<String>,
    /// Whether it may be left out.
    pub optional: bool,
    /// Whether each end user gives their own, as their credential for the server.
    pub per_user: bool,
}

/// A template, as a tenant sees it.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Template {
    /// Its name.
    pub name: String,
    /// What it is.
    pub description: Option<String>,
    /// The variables to fill in.
    pub variables: BTreeMap<String, Variable>,
}

impl FromStr for Templates {
    type Err = StartError;

    fn from_str(text: &str) -> Result<Self, StartError> {
        let parsed: Self = toml::from_str(text).map_err(StartError::new)?;
        if let Some((name, _)) = parsed.templates.iter().find(|(_, recipe)| recipe.has_unenforced_network()) {
            return Err(StartError::new(format!(
                "the template `{name}` has `sandbox = false`, so nothing would enforce its `network`; \
                 remove `sandbox = false`, or write `network = \"unguarded\"`"
            )));
        }
        Ok(parsed)
    }
}

impl Templates {
    pub(super) fn is_per_user(&self, name: &str) -> bool {
        self.templates.get(name).is_some_and(|recipe| recipe.variables.values().any(|variable| variable.per_user))
    }

    pub(crate) fn get(&self, name: &str, tenant: &str) -> Result<&Arc<Recipe>> {
        let found = self.templates.get(name).filter(|recipe| recipe.is_for(tenant));
        found.ok_or_else(|| Error::invalid(format!("there is no template `{name}`; GET /v1/templates lists them")))
    }
}

impl Recipe {
    fn has_unenforced_network(&self) -> bool {
        self.sandbox == Some(false) && self.network.as_ref().is_some_and(|network| *network != Network::Unguarded)
    }

    fn is_for(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.iter().any(|name| **name == *tenant))
    }

    pub(crate) fn check(&self, given: Option<&Secrets>) -> Result<()> {
        for (name, value) in given.into_iter().flatten() {
            if !self.variables.contains_key(name) {
                let declared: Vec<_> = self.variables.keys().collect();
                return Err(Error::invalid(format!("the template has no variable `{name}`; it has {declared:?}")));
            }
            if value.expose().contains('\0') {
                return Err(Error::invalid(format!("`variables.{name}` holds a NUL character")));
            }
        }
        Ok(())
    }

    pub(crate) fn has_variables(&self) -> bool {
        !self.variables.is_empty()
    }

    pub(crate) fn is_per_user(&self, variable: &str) -> bool {
        self.variables.get(variable).is_some_and(|variable| variable.per_user)
    }

    /// A variable that it cannot start without.
    pub(crate) fn missing(&self, given: &Secrets) -> Option<&str> {
        let missing = self.variables.iter().find(|(name, variable)| !variable.optional && !given.contains_key(*name));
        missing.map(|(name, _)| name.as_str())
    }

    pub(super) fn command(&self, variables: &Secrets, scratch: &Path, owner: &Owner) -> io::Result<Command> {
        let program = self.program()?;
        let mut command = bare_command(&program, scratch);
        command.args(&self.args).current_dir(scratch).envs(&self.env);
        // The template may have dropped a variable since it was given.
        let declared = variables.iter().filter(|(name, _)| self.variables.contains_key(*name));
        command.envs(declared.map(|(name, value)| (name, value.expose())));
        if self.sandbox != Some(false) {
            let policy = Policy {
                read: self.read.iter().cloned().chain([program]).collect(),
                write: self.write.iter().cloned().chain([scratch.to_owned()]).collect(),
                network: self.network.clone().unwrap_or_default(),
                owner: owner.clone(),
            };
            sandbox::confine(&mut command, policy).map_err(|error| {
                io::Error::other(format!("it cannot be sandboxed ({error}); the template can set `sandbox = false`"))
            })?;
        }
        // This comes last: until `exec` the child has all of the gateway's descriptors, and the sandbox opens more.
        self.limits.impose(&mut command);
        Ok(command)
    }

    /// The sandbox has to know the program's file.
    fn program(&self) -> io::Result<PathBuf> {
        if self.command.components().count() > 1 {
            return std::path::absolute(&self.command);
        }
        let path = self.env.get("PATH").map(Into::into).or_else(|| env::var_os("PATH")).unwrap_or_default();
        let found = env::split_paths(&path).map(|folder| folder.join(&self.command)).find(|file| file.is_file());
        found.ok_or_else(|| io::Error::other(format!("`{}` is not on the PATH", self.command.display())))
    }
}

impl Gateway {
    /// Lists the templates that the caller's tenant may use, by name.
    ///
    /// # Errors
    /// The caller lacks `manage`.
    pub fn list_templates(&self, caller: &Caller, paging: &Paging) -> Result<Page<Template>> {
        caller.require(Scope::Manage)?;
        let all = self.config.templates.templates.iter();
        let shown =
            all.filter(|(name, recipe)| recipe.is_for(caller.tenant()) && paging.admits(name)).map(|(name, recipe)| {
                Template {
                    name: name.to_string(),
                    description: recipe.description.clone(),
                    variables: recipe.variables.clone(),
                }
            });
        paging.page(shown, |template| template.name.clone())
    }
}
