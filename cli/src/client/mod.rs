//! The client commands. Some use a gateway's REST API, and others turn the tools of one MCP server into subcommands.
//!
//! - Results go to stdout, and everything else goes to stderr. Both pass through [`terminal`], which escapes control
//!   characters, so a server or a model cannot control the user's terminal.
//! - Arguments and results stay raw JSON, so a number arrives exactly as it was typed.
//! - A call is retried only if it certainly has not run.

mod browser;
mod catalog;
mod completions;
mod config;
mod direct;
mod error;
mod gateway;
mod import;
mod input;
mod installed;
mod invocation;
mod manage;
mod network;
mod run;
mod terminal;
mod tools;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
};

use clap::Subcommand;
use clap_complete::Shell;

use self::error::{Exit, Result};
pub(crate) use self::invocation::Invocation;

pub(crate) const AFTER_HELP: &str = "\
Client commands find the gateway through TOOLWAY_URL and TOOLWAY_KEY, or else use the `dev` that runs on this machine.

With no gateway, straight to a server of an MCP client's config file (also given by -c or TOOLWAY_CONFIG):
  toolway --config FILE[#SERVER] [tools | TOOL --help | TOOL --flag value]";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the tools of one of the gateway's servers, or of all
    Tools(catalog::Tools),
    /// Call a tool of one of the gateway's servers
    Call(catalog::Call),
    /// Read one of a server's resources, or list them
    Read(catalog::Read),
    /// Have a model answer a prompt, with the gateway's tools
    Run(run::Run),
    /// Add the servers of an MCP client's config file to the gateway
    Import(import::Import),
    #[command(flatten)]
    Manage(manage::Command),
    #[command(flatten)]
    Installed(installed::Command),
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// Print the version
    Version,
}

impl Command {
    pub(crate) async fn run(self, program: fn() -> clap::Command) -> Result {
        match self {
            Self::Tools(command) => command.run().await,
            Self::Call(command) => command.run().await,
            Self::Read(command) => command.run().await,
            Self::Run(command) => command.run().await,
            Self::Import(command) => command.run().await,
            Self::Manage(command) => command.run().await,
            Self::Installed(command) => command.run().await,
            Self::Completions { shell } => completions::print(shell, program()),
            Self::Version => print_version(),
        }
    }
}

fn print_version() -> Result {
    terminal::print(concat!("toolway ", env!("CARGO_PKG_VERSION"), "\n"))
}

/// Runs a client command to completion, prints any error, and returns the exit code. The runtime is single-threaded,
/// because starting more threads would only delay a short command.
pub(crate) fn execute(command: impl Future<Output = Result>) -> ExitCode {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Exit::Internal.because(error))?;
        let outcome = runtime.block_on(command);
        // A blocking task, such as an open prompt, must not hold up the exit.
        runtime.shutdown_background();
        outcome
    };

    let crashed = |_| Err(Exit::Internal.because("this is a fault of Toolway's own"));
    match catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(crashed) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format_args!("toolway: {error}"));
            ExitCode::from(error.exit as u8)
        }
    }
}
