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

use super::{Secrets, endpoint::bare_command};
use crate::{
    base::{Error, Name, Result, StartError},
    masking::{Certainty, Findings, Scrubber},
    sandbox::{self, Network, Owner, Policy},
};

/// The operator's templates, read from TOML.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Templates {
    templates: BTreeMap<Name, Arc<TemplateSpec>>,
}

/// One template, as the operator wrote it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TemplateSpec {
    command: PathBuf,
    description: Option<String>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    variables: BTreeMap<String, Variable>,
    /// The paths that the sandbox lets the program read.
    #[serde(default)]
    read: Vec<PathBuf>,
    /// The paths that the sandbox lets the program write.
    #[serde(default)]
    write: Vec<PathBuf>,
    network: Option<Network>,
    /// The tenants that may use the template. By default all may.
    tenants: Option<Vec<Name>>,
    /// True by default.
    sandbox: Option<bool>,
    #[serde(default)]
    limits: sandbox::Resources,
}

/// A value that a tenant gives a template. The program gets it as an environment variable.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Variable {
    /// What value the variable should be given.
    pub description: Option<String>,
    /// Whether the variable may be left out.
    pub optional: bool,
    /// Whether each end user gives their own value, as their credential for the server.
    pub per_user: bool,
}

/// A template, as a tenant sees it.
#[derive(Debug, Serialize, ToSchema)]
#[non_exhaustive]
pub struct Template {
    /// The template's name.
    pub name: String,
    /// The operator's description of the template.
    pub description: Option<String>,
    /// The variables to fill in.
    pub variables: BTreeMap<String, Variable>,
}

impl FromStr for Templates {
    type Err = StartError;

    fn from_str(text: &str) -> Result<Self, StartError> {
        let parsed: Self = toml::from_str(text).map_err(StartError::new)?;
        if let Some((name, _)) = parsed.templates.iter().find(|(_, spec)| spec.has_unenforced_network()) {
            return Err(StartError::new(format!(
                "the template `{name}` has `sandbox = false`, so nothing would enforce its `network`; \
                 remove `sandbox = false`, or write `network = \"unguarded\"`"
            )));
        }
        Ok(parsed)
    }
}

impl Templates {
    pub(super) fn has_per_user_variables(&self, name: &str) -> bool {
        self.templates.get(name).is_some_and(|spec| spec.variables.values().any(|variable| variable.per_user))
    }

    pub(crate) fn get(&self, name: &str, tenant: &str) -> Result<&Arc<TemplateSpec>> {
        let found = self.templates.get(name).filter(|spec| spec.is_for(tenant));
        found.ok_or_else(|| Error::invalid(format!("there is no template `{name}`; GET /v1/templates lists them")))
    }

    /// The templates that a tenant may use, in the order of their names.
    pub(crate) fn available_to(&self, tenant: &str) -> impl Iterator<Item = Template> {
        self.templates.iter().filter(move |(_, spec)| spec.is_for(tenant)).map(|(name, spec)| Template {
            name: name.to_string(),
            description: spec.description.clone(),
            variables: spec.variables.clone(),
        })
    }
}

impl TemplateSpec {
    fn has_unenforced_network(&self) -> bool {
        self.sandbox == Some(false) && self.network.as_ref().is_some_and(|network| *network != Network::Unguarded)
    }

    fn is_for(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.iter().any(|name| **name == *tenant))
    }

    /// Checks that the template declares each given variable, and that its value can be passed to a program.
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

    /// The first required variable that has not been given.
    pub(crate) fn missing(&self, given: &Secrets) -> Option<&str> {
        let missing = self.variables.iter().find(|(name, variable)| !variable.optional && !given.contains_key(*name));
        missing.map(|(name, _)| name.as_str())
    }

    /// Adds the credentials in the template and in its per-user variables to those that `scrubber` masks. A per-user
    /// variable is that user's credential, whatever its name.
    pub(crate) fn add_secrets_to(&self, scrubber: &Scrubber, variables: &Secrets) {
        let mut findings = Findings::default();
        for (name, value) in variables.iter().filter(|(name, _)| self.is_per_user(name)) {
            findings.read_setting(name, value.expose(), Certainty::Sure);
        }
        for (name, value) in &self.env {
            findings.read_setting(name, value, Certainty::Possible);
        }
        findings.read_arguments(&self.args);
        scrubber.remember(findings);
    }

    /// The command that starts the program, with the template's sandbox and resource limits.
    pub(super) fn command(&self, variables: &Secrets, scratch: &Path, owner: &Owner) -> io::Result<Command> {
        let program = self.program()?;
        let mut command = bare_command(&program, scratch);
        command.args(&self.args).current_dir(scratch).envs(&self.env);
        // The operator may have removed a variable from the template since its value was stored.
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

        // The limits come last. Until `exec`, the child holds all of the gateway's file descriptors, and setting up the
        // sandbox opens more, which a limit on open files would refuse.
        self.limits.apply_to(&mut command);
        Ok(command)
    }

    /// The path of the program's file, which the sandbox has to allow.
    fn program(&self) -> io::Result<PathBuf> {
        if self.command.components().count() > 1 {
            return std::path::absolute(&self.command);
        }
        let path = self.env.get("PATH").map(Into::into).or_else(|| env::var_os("PATH")).unwrap_or_default();
        let found = env::split_paths(&path).map(|folder| folder.join(&self.command)).find(|file| file.is_file());
        found.ok_or_else(|| io::Error::other(format!("`{}` is not on the PATH", self.command.display())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn templates() -> Templates {
        let text = r#"
            [templates.crm]
            command = "crm"
            tenants = ["acme"]
            variables = { REGION = { optional = true }, TOKEN = {} }
        "#;
        text.parse().unwrap()
    }

    #[test]
    fn a_template_does_not_exist_for_a_tenant_that_it_does_not_list() {
        assert!(templates().get("crm", "acme").is_ok());
        assert!(templates().get("crm", "globex").is_err());
    }

    #[test]
    fn an_optional_variable_is_not_missing() {
        assert_eq!(templates().get("crm", "acme").unwrap().missing(&Secrets::new()), Some("TOKEN"));
    }
}
