//! The errors of client commands, and their exit codes.

use std::{fmt::Display, io, path::Path};

use toolway_gateway::{Code, Failure};

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The exit code of a failed command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Other = 1,
    Arguments = 2,
    Connection = 3,
    Tool = 4,
    Configuration = 5,
    Internal = 6,
    /// The code that shells report for a command that Ctrl-C has ended.
    Interrupted = 130,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub(super) exit: Exit,
    pub(super) message: String,
    /// The problem that the gateway returned, if this error came from the gateway.
    pub(super) problem: Option<Box<Failure>>,
}

impl Exit {
    /// Builds an error with this exit code.
    pub(super) fn because(self, message: impl Display) -> Error {
        Error { exit: self, message: message.to_string(), problem: None }
    }

    /// Returns a function that converts an I/O error on `path` into an error with this exit code.
    pub(super) fn at(self, path: &Path) -> impl Fn(io::Error) -> Error {
        move |error| self.because(format_args!("{}: {error}", path.display()))
    }
}

impl Error {
    /// Whether this is a problem from the gateway with this code.
    pub(super) fn is(&self, code: Code) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.code == code)
    }

    /// Appends a clause to the message, such as advice on what to do.
    pub(super) fn adding(self, more: impl Display) -> Self {
        Self { message: format!("{}; {more}", self.message), ..self }
    }
}

impl From<Failure> for Error {
    fn from(problem: Failure) -> Self {
        let exit = match problem.code {
            Code::InvalidRequest | Code::InvalidArguments | Code::NotFound | Code::TooLarge => Exit::Arguments,
            Code::Unauthenticated => Exit::Configuration,
            Code::AuthorizationRequired
            | Code::EgressDenied
            | Code::OutcomeUnknown
            | Code::Overloaded
            | Code::ResultTooLarge
            | Code::Timeout
            | Code::Unavailable
            | Code::UpstreamError
            | Code::UpstreamUnavailable => Exit::Connection,
            Code::Internal => Exit::Internal,
            _ => Exit::Other,
        };
        let message = match &problem.rule {
            Some(rule) if !problem.detail.contains(&format!("`{rule}`")) => {
                format!("denied by the rule `{rule}`: {}", problem.detail)
            }
            _ => problem.detail.clone(),
        };
        Self { exit, message, problem: Some(Box::new(problem)) }
    }
}

/// Runs `work`, but stops it with an error on Ctrl-C. The process stays alive, so the caller can cancel what it started
/// on the gateway.
pub(super) async fn unless_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err(Exit::Interrupted.because("interrupted")),
        outcome = work => outcome,
    }
}
