//! The kinds of server.

use super::{Auth, Secrets, Server, Transport};
use crate::base::{Error, Result};

/// How a server is reached, with the settings that belong to that kind. In JSON these are optional fields of
/// [`Server`].
#[derive(Clone, Copy)]
pub(crate) enum ServerKind<'a> {
    /// A remote server.
    Url { url: &'a str, transport: Transport, auth: Option<&'a Auth> },
    /// A REST API with an OpenAPI description.
    OpenApi { auth: Option<&'a Auth> },
    /// A child process that is started from one of the operator's templates.
    Template { name: &'a str, variables: Option<&'a Secrets> },
    /// A child process whose command the operator has saved. It is not sandboxed.
    Command { program: &'a str, args: &'a [String], env: Option<&'a Secrets>, cwd: Option<&'a str> },
    /// An in-process server, by its name.
    Builtin(&'a str),
    /// Tools of other servers. It has no sessions of its own.
    Toolset,
}

impl Server {
    /// Fails unless the settings name exactly one kind. Settings that have been saved always do.
    pub(crate) fn kind(&self) -> Result<ServerKind<'_>> {
        match (&self.url, &self.template, &self.command, &self.builtin, &self.tools) {
            (_, None, None, None, None) if self.is_openapi() => Ok(ServerKind::OpenApi { auth: self.auth.as_ref() }),
            _ if self.is_openapi() => Err(not_one_kind()),
            (Some(url), None, None, None, None) => Ok(ServerKind::Url {
                url,
                transport: self.transport.unwrap_or(Transport::Auto),
                auth: self.auth.as_ref(),
            }),
            (None, Some(name), None, None, None) => {
                Ok(ServerKind::Template { name, variables: self.variables.as_ref() })
            }
            (None, None, Some(program), None, None) => Ok(ServerKind::Command {
                program,
                args: self.args.as_deref().unwrap_or_default(),
                env: self.env.as_ref(),
                cwd: self.cwd.as_deref(),
            }),
            (None, None, None, Some(name), None) => Ok(ServerKind::Builtin(name)),
            (None, None, None, None, Some(_)) => Ok(ServerKind::Toolset),
            _ => Err(not_one_kind()),
        }
    }
}

fn not_one_kind() -> Error {
    Error::invalid("a server has exactly one of `url`, `openapi`, `template`, `command`, `builtin` and `tools`")
}

impl ServerKind<'_> {
    /// The JSON field that selects this kind.
    pub(super) fn field(self) -> &'static str {
        match self {
            Self::Url { .. } => "url",
            Self::OpenApi { .. } => "openapi",
            Self::Template { .. } => "template",
            Self::Command { .. } => "command",
            Self::Builtin(_) => "builtin",
            Self::Toolset => "tools",
        }
    }
}
