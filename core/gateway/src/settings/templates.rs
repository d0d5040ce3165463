//! The commands that the operator lets tenants run.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    io,
    num::NonZeroU32,
    path::{Path, PathBuf},
    process::Command,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Secrets, endpoint::Workspace};
use crate::{
    base::{Error, Name, Result, StartError},
    masking::{Certainty, Findings, Scrubber},
    sandbox::{self, Network, Owner, Policy, Resources, Totals},
};

/// Stands for the folder of a template's install.
const DIR: &str = "{dir}";
const INSTALL_TIMEOUT: Duration = Duration::from_secs(600);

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
    command: String,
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
    limits: Resources,
    /// A program and its arguments, which each worker runs once before it starts the template's first child.
    install: Option<Vec<String>>,
    /// The install's environment. Children do not get it, so it can hold a registry's token.
    install_env: Option<BTreeMap<String, String>>,
    /// By default, all that the node's egress guard allows.
    install_network: Option<Network>,
    install_seconds: Option<NonZeroU32>,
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
        for (name, spec) in &parsed.templates {
            spec.validate().map_err(|fault| StartError::new(format!("the template `{name}` {fault}")))?;
        }
        Ok(parsed)
    }
}

impl Templates {
    pub(crate) fn with_install(&self) -> impl Iterator<Item = (&Name, &Arc<TemplateSpec>)> {
        self.templates.iter().filter(|(_, spec)| spec.install.is_some())
    }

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
    fn validate(&self) -> Result<(), String> {
        for (field, network) in [("network", &self.network), ("install_network", &self.install_network)] {
            if !self.is_sandboxed() && network.as_ref().is_some_and(|network| *network != Network::Unguarded) {
                return Err(format!(
                    "has `sandbox = false`, so nothing would enforce its `{field}`; \
                     remove `sandbox = false`, or write `{field} = \"unguarded\"`"
                ));
            }
        }

        let has_install_settings =
            self.install_env.is_some() || self.install_network.is_some() || self.install_seconds.is_some();
        match &self.install {
            Some(words) if words.first().is_none_or(String::is_empty) => {
                Err(r#"has an `install` without a program; write a list such as ["npm", "install", "pkg@1.2.3"]"#
                    .into())
            }
            None if has_install_settings => {
                Err("has `install_env`, `install_network` or `install_seconds`, but no `install`".into())
            }
            None if self.command.contains(DIR) => Err(format!("has `{DIR}` in its `command`, but no `install`")),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_sandboxed(&self) -> bool {
        self.sandbox != Some(false)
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

    pub(super) fn totals(&self) -> Totals {
        self.limits.totals()
    }

    /// The command that starts the program, with the template's sandbox and resource limits. It blocks.
    pub(super) fn command(&self, variables: &Secrets, workspace: &Workspace, owner: &Owner) -> io::Result<Command> {
        let mut command = prepare(&self.command, &self.args, &self.env, workspace)?;
        command.current_dir(&workspace.scratch);
        // The operator may have removed a variable from the template since its value was stored.
        let declared = variables.iter().filter(|(name, _)| self.variables.contains_key(*name));
        command.envs(declared.map(|(name, value)| (name, value.expose())));

        let policy = Policy {
            read: self.read.iter().chain(&workspace.installed).cloned().collect(),
            write: self.write.iter().chain([&workspace.scratch]).cloned().collect(),
            network: self.network.clone().unwrap_or_default(),
            owner: owner.clone(),
        };
        self.restrict(command, policy, self.limits)
    }

    /// The command that fills the workspace's `installed` folder. It blocks.
    pub(crate) fn install_command(&self, workspace: &Workspace, owner: &Owner) -> io::Result<Command> {
        let (Some([program, args @ ..]), Some(folder)) = (self.install.as_deref(), &workspace.installed) else {
            return Err(io::Error::other("the template has no `install`"));
        };
        // The rest of the template's `env` can hold the server's secrets, which a package's scripts must not see.
        let mut env = self.install_env.clone().unwrap_or_default();
        if let Some(path) = self.env.get("PATH") {
            env.entry("PATH".into()).or_insert_with(|| path.clone());
        }
        let mut command = prepare(program, args, &env, workspace)?;
        command.current_dir(folder);

        let policy = Policy {
            read: self.read.clone(),
            write: vec![workspace.scratch.clone(), folder.clone()],
            network: self.install_network.clone().unwrap_or(Network::Guarded(None)),
            owner: owner.clone(),
        };
        self.restrict(command, policy, self.limits.for_install())
    }

    pub(crate) fn install_totals(&self) -> Totals {
        self.limits.for_install().totals()
    }

    pub(crate) fn install_timeout(&self) -> Duration {
        self.install_seconds.map_or(INSTALL_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()))
    }

    /// Masks the credentials in the install's arguments and environment.
    pub(crate) fn install_scrubber(&self) -> Scrubber {
        let mut findings = Findings::default();
        for (name, value) in self.install_env.iter().flatten() {
            findings.read_setting(name, value, Certainty::Possible);
        }
        findings.read_arguments(self.install.as_deref().unwrap_or_default());
        let scrubber = Scrubber::default();
        scrubber.remember(findings);
        scrubber
    }

    fn restrict(&self, mut command: Command, mut policy: Policy, limits: Resources) -> io::Result<Command> {
        if self.is_sandboxed() {
            policy.read.push(command.get_program().into());
            sandbox::confine(&mut command, policy).map_err(|error| {
                io::Error::other(format!("it cannot be sandboxed ({error}); the template can set `sandbox = false`"))
            })?;
        }

        // The limits come last. Until `exec`, the child holds all of the gateway's file descriptors, and setting up the
        // sandbox opens more, which a limit on open files would refuse.
        limits.apply_to(&mut command);
        Ok(command)
    }
}

/// A command in whose program, arguments and environment the install's folder has replaced `{dir}`.
fn prepare(
    program: &str,
    args: &[String],
    env: &BTreeMap<String, String>,
    workspace: &Workspace,
) -> io::Result<Command> {
    let fill = |text: &str| match &workspace.installed {
        Some(folder) => text.replace(DIR, &folder.to_string_lossy()),
        None => text.to_owned(),
    };
    let search_path = env.get("PATH").map(|path| fill(path).into()).or_else(|| env::var_os("PATH"));
    let program = find_program(fill(program).as_ref(), &search_path.unwrap_or_default())?;

    let mut command = workspace.command(&program);
    command.args(args.iter().map(|arg| fill(arg)));
    command.envs(env.iter().map(|(name, value)| (name, fill(value))));
    Ok(command)
}

/// The path of the program's file, which the sandbox has to allow.
fn find_program(program: &Path, search_path: &OsString) -> io::Result<PathBuf> {
    if program.components().count() > 1 {
        return std::path::absolute(program);
    }
    let found = env::split_paths(search_path).map(|folder| folder.join(program)).find(|file| file.is_file());
    found.ok_or_else(|| io::Error::other(format!("`{}` is not on the PATH", program.display())))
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
    fn an_install_that_cannot_work_is_refused_with_its_fault() {
        for (settings, fault) in [
            ("command = 'x'\ninstall = []", "without a program"),
            ("command = 'x'\ninstall = 'npm install x'", "expected a sequence"),
            ("command = 'x'\ninstall = ['x']\ninstall_seconds = 0", "nonzero"),
            ("command = 'x'\ninstall_seconds = 5", "but no `install`"),
            ("command = '{dir}/x'", "but no `install`"),
            ("command = 'x'\ninstall = ['x']\nsandbox = false\ninstall_network = true", "its `install_network`"),
        ] {
            let error = format!("[templates.t]\n{settings}").parse::<Templates>().err().expect(settings).to_string();
            assert!(error.contains(fault), "{error}");
        }
    }

    #[test]
    fn an_optional_variable_is_not_missing() {
        assert_eq!(templates().get("crm", "acme").unwrap().missing(&Secrets::new()), Some("TOKEN"));
    }
}
