//! Turns a server's settings into an endpoint that the MCP client can connect to.

use std::{env, fs::Permissions, io, os::unix::fs::PermissionsExt, path::Path, process::Command};

use tempfile::TempDir;
use toolway_egress::Client;
use toolway_mcp::{Endpoint, Options};

use super::{
    Auth, Config, Server, ServerKind, SessionScope, Transport, server_validation::ensure_commands_are_allowed,
};
use crate::{
    base::{Code, Error, Name, Result, document::http_url},
    sandbox::Owner,
};

/// Everything that the MCP client needs to open a connection.
pub(crate) struct Target {
    pub(crate) endpoint: Endpoint,
    pub(crate) options: Options,
    /// A child process's private folder, which is removed when this is dropped.
    pub(crate) _scratch: Option<TempDir>,
}

/// `http` is the tenant's client. The node's settings may have changed since the server was saved, so this checks
/// again that its template, command or built-in server is allowed.
pub(crate) fn target(server: &Server, tenant: &Name, http: &Client, config: &Config) -> Result<Target> {
    let mut scratch = None;
    let endpoint = match server.kind()? {
        ServerKind::Url { url, transport, auth } => {
            let headers = auth.map(Auth::headers).transpose()?.unwrap_or_default();
            let new_endpoint = match transport {
                Transport::Auto => Endpoint::url,
                Transport::StreamableHttp => Endpoint::streamable_http,
                Transport::Sse => Endpoint::sse,
            };
            new_endpoint(http.clone(), http_url("url", url)?, headers)
        }
        ServerKind::Template { name, variables } => {
            let template = config.templates.get(name, tenant).map_err(no_longer_offered)?.clone();
            let variables = variables.cloned().unwrap_or_default();
            let folder = scratch.insert(new_scratch_folder()?).path().to_owned();
            let owner = Owner { tenant: tenant.to_string(), template: name.to_owned(), egress: http.policy().clone() };
            Endpoint::command(move || template.command(&variables, &folder, &owner))
        }
        ServerKind::Command { program, args, env, cwd } => {
            ensure_commands_are_allowed(config)?;
            let folder = scratch.insert(new_scratch_folder()?).path().to_owned();
            let program = program.to_owned();
            let args = args.to_vec();
            let env = env.cloned().unwrap_or_default();
            let cwd = cwd.map(str::to_owned);
            Endpoint::command(move || {
                let mut command = bare_command(program.as_ref(), &folder);
                command.args(&args).envs(env.iter().map(|(name, value)| (name, value.expose())));
                if let Some(cwd) = &cwd {
                    // Without this check, a missing folder would give the same error as a missing program.
                    std::fs::read_dir(cwd).map_err(|error| io::Error::other(format!("`cwd`: {error}")))?;
                    command.current_dir(cwd);
                }
                Ok(command)
            })
        }
        ServerKind::Builtin(name) => {
            let Some(new_endpoint) = config.builtins.get(name) else {
                return Err(no_longer_offered(Error::invalid("this node does not have that built-in server")));
            };
            new_endpoint()
        }
    };
    Ok(Target { endpoint, options: options(server, config)?, _scratch: scratch })
}

fn new_scratch_folder() -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("toolway-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .map_err(|error| Error::internal(format!("no scratch folder: {error}")))
}

fn no_longer_offered(error: Error) -> Error {
    error.with_code(Code::UpstreamUnavailable)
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

/// A command that inherits nothing of the gateway's environment but `PATH`.
pub(super) fn bare_command(program: &Path, scratch: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("HOME", scratch).env("TMPDIR", scratch).env("LANG", "C.UTF-8");
    command
}
