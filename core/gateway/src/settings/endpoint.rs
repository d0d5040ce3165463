//! Turns a server's settings into an endpoint that the MCP client can connect to.

use std::{
    env, io,
    path::{Path, PathBuf},
    process::Command,
};

use toolway_egress::Client;
use toolway_mcp::{Endpoint, Options};
use toolway_openapi::{Credential, Service};

use super::{
    Auth, Config, Server, ServerKind, SessionScope, Transport, server_validation::ensure_commands_are_allowed,
};
use crate::{
    base::{Code, Error, Name, Result, document::http_url},
    sandbox::{Mark, Owner, Totals},
};

/// What the MCP client needs to open a connection.
pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) options: Options,
}

pub(crate) enum Address {
    Endpoint(Endpoint),
    /// An OpenAPI service, which needs no connection.
    Service(Box<Service>),
    /// A child process, which has to be admitted before it gets an endpoint.
    Program(Program),
}

type MakeCommand = dyn Fn(&Workspace) -> io::Result<Command> + Send + Sync;

pub(crate) struct Program {
    pub(crate) template: Option<String>,
    pub(crate) limits: Totals,
    /// It blocks.
    pub(crate) make_command: Box<MakeCommand>,
}

/// What one child is given to run in.
#[derive(Clone)]
pub(crate) struct Workspace {
    /// The child's private folder.
    pub(crate) scratch: PathBuf,
    /// The folder of its template's install.
    pub(crate) installed: Option<PathBuf>,
    pub(crate) mark: Mark,
}

impl Workspace {
    /// A command that inherits nothing of the gateway's environment but `PATH`.
    pub(super) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", &self.scratch).env("TMPDIR", &self.scratch).env("LANG", "C.UTF-8");
        self.mark.apply_to(&mut command);
        command
    }
}

/// `http` is the tenant's client. The node's settings may have changed since the server was saved, so this checks
/// again that its template, command or built-in server is allowed.
pub(crate) fn target(server: &Server, tenant: &Name, http: &Client, config: &Config) -> Result<Target> {
    let mut options = options(server, config)?;
    options.memory = Some(http.reserve().share().clone());

    let address = match server.kind()? {
        ServerKind::OpenApi { auth } => {
            let home = server.home_url().ok_or_else(|| Error::internal("an OpenAPI service has no URL"))?;
            let mut credential = Credential::default();
            credential.query = home.query().map(str::to_owned);
            match auth.and_then(|auth| auth.token.as_ref()) {
                Some(token) => credential.token = Some(token.expose().trim().to_owned()),
                None => credential.headers = auth.map(Auth::headers).transpose()?.unwrap_or_default(),
            }
            Address::Service(Box::new(Service::new(http.clone(), home.origin(), credential, options.clone())))
        }
        ServerKind::Url { url, transport, auth } => {
            let headers = auth.map(Auth::headers).transpose()?.unwrap_or_default();
            let new_endpoint = match transport {
                Transport::Auto => Endpoint::url,
                Transport::StreamableHttp => Endpoint::streamable_http,
                Transport::Sse => Endpoint::sse,
            };
            Address::Endpoint(new_endpoint(http.clone(), http_url("url", url)?, headers))
        }
        ServerKind::Template { name, variables } => {
            let template = config.templates.get(name, tenant).map_err(no_longer_offered)?.clone();
            let variables = variables.cloned().unwrap_or_default();
            let owner = Owner { tenant: tenant.to_string(), template: name.to_owned(), egress: http.policy().clone() };
            Address::Program(Program {
                template: Some(name.to_owned()),
                limits: template.totals(),
                make_command: Box::new(move |workspace| template.command(&variables, workspace, &owner)),
            })
        }
        ServerKind::Command { program, args, env, cwd } => {
            ensure_commands_are_allowed(config)?;
            let program = program.to_owned();
            let args = args.to_vec();
            let env = env.cloned().unwrap_or_default();
            let cwd = cwd.map(str::to_owned);
            let make_command = Box::new(move |workspace: &Workspace| {
                let mut command = workspace.command(program.as_ref());
                command.args(&args).envs(env.iter().map(|(name, value)| (name, value.expose())));
                if let Some(cwd) = &cwd {
                    // Without this check, a missing folder would give the same error as a missing program.
                    std::fs::read_dir(cwd).map_err(|error| io::Error::other(format!("`cwd`: {error}")))?;
                    command.current_dir(cwd);
                }
                Ok(command)
            });
            Address::Program(Program { template: None, limits: Totals::UNLIMITED, make_command })
        }
        ServerKind::Toolset => return Err(Error::invalid("a toolset has no session of its own")),
        ServerKind::Builtin(name) => {
            let Some(new_endpoint) = config.builtins.get(name) else {
                return Err(no_longer_offered(Error::invalid("this node does not have that built-in server")));
            };
            Address::Endpoint(new_endpoint())
        }
    };
    Ok(Target { address, options })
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
