//! Turns a server's settings into something to connect to.

use std::{env, io, path::Path, process::Command, sync::Arc};

use tempfile::TempDir;
use toolway_mcp::{Endpoint, Options};

use super::{Server, SessionScope, Transport, sandbox::Owner, settings::commands_are_off};
use crate::{Code, Config, Error, Result, document::http_url, tenants::Snapshot};

pub(crate) struct Target {
    pub(crate) endpoint: Endpoint,
    pub(crate) options: Options,
    /// A child's own folder, which is removed when this is dropped.
    pub(crate) _scratch: Option<TempDir>,
}

/// The operator's settings may have changed since the server was saved, so they are checked again.
pub(crate) fn target(server: &Server, tenant: &Snapshot, config: &Config) -> Result<Target> {
    let mut scratch = None;
    let mut new_scratch = || -> Result<Arc<Path>> {
        let mut builder = tempfile::Builder::new();
        let made =
            builder.prefix("toolway-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir();
        Ok(scratch.insert(made.map_err(|error| Error::internal(format!("no scratch folder: {error}")))?).path().into())
    };
    let endpoint = match server {
        Server { url: Some(url), auth, transport, .. } => {
            let headers = auth.as_ref().map(super::Auth::headers).transpose()?.unwrap_or_default();
            let endpoint = match transport {
                Some(Transport::StreamableHttp) => Endpoint::streamable_http,
                Some(Transport::Sse) => Endpoint::sse,
                _ => Endpoint::url,
            };
            endpoint(tenant.http.clone(), http_url("url", url)?, headers)
        }
        Server { template: Some(name), variables, .. } => {
            let template = config.templates.get(name, &tenant.name).map_err(no_longer_offered)?.clone();
            let (variables, scratch) = (variables.clone().unwrap_or_default(), new_scratch()?);
            let owner = Owner {
                tenant: tenant.name.to_string(),
                template: name.to_string(),
                egress: tenant.http.gate().clone(),
            };
            Endpoint::command(move || template.command(&variables, &scratch, &owner))
        }
        Server { command: Some(_), .. } if !config.allow_commands => return Err(commands_are_off()),
        Server { command: Some(program), .. } => {
            let (program, server, scratch) = (program.clone(), server.clone(), new_scratch()?);
            Endpoint::command(move || operators_command(&program, &server, &scratch))
        }
        Server { builtin, .. } => {
            let make = builtin.as_ref().and_then(|name| config.builtins.get(name));
            make.ok_or_else(|| no_longer_offered(Error::invalid("this node does not have that built-in server")))?()
        }
    };
    Ok(Target { endpoint, options: options(server, config)?, _scratch: scratch })
}

fn no_longer_offered(error: Error) -> Error {
    error.with(|failure| failure.code = Code::UpstreamUnavailable)
}

fn options(server: &Server, config: &Config) -> Result<Options> {
    let mut options = Options::default();
    options.revision = server.revision_to_offer()?;
    options.features = server.features();
    options.roots.clone_from(&server.roots);
    options.timeout = server.timeout();
    options.connect_timeout = options.connect_timeout.max(server.timeout());
    options.max_result_bytes = config.max_result_bytes;
    options.shared = server.session_scope == SessionScope::Tenant;
    Ok(options)
}

fn operators_command(program: &str, server: &Server, scratch: &Path) -> io::Result<Command> {
    let mut command = bare_command(program.as_ref(), scratch);
    command.args(server.args.iter().flatten());
    command.envs(server.env.iter().flatten().map(|(name, value)| (name, value.expose())));
    if let Some(cwd) = &server.cwd {
        // Spawning would report the same error as for a missing program.
        std::fs::read_dir(cwd).map_err(|error| io::Error::other(format!("`cwd`: {error}")))?;
        command.current_dir(cwd);
    }
    Ok(command)
}

/// A command that inherits nothing of the gateway's environment but `PATH`.
pub(super) fn bare_command(program: &Path, scratch: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("HOME", scratch).env("TMPDIR", scratch).env("LANG", "C.UTF-8");
    command
}
