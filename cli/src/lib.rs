//! The `toolway` command line. To embed the gateway in a program of your own, use `toolway-gateway` and `toolway-api`.

mod bridge;
mod client;
mod dev;
mod home;
mod listener;
mod logs;
mod serve;
mod settings;
mod traces;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A multi-tenant MCP gateway.
#[derive(Parser)]
#[command(name = "toolway", version, after_help = client::AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Server(Box<ServerCommand>),
    #[command(flatten)]
    Client(Box<client::Command>),
}

#[derive(Subcommand)]
enum ServerCommand {
    /// Try Toolway on this machine, with its own Postgres, a tenant and a demo server
    Dev(dev::Dev),
    /// Run a gateway node in production, on a Postgres database that has been migrated
    Serve(serve::Serve),
    /// Serve one stdio MCP server over HTTP, with no database
    Bridge(bridge::Bridge),
    /// Apply pending migrations to the database
    Migrate(settings::Database),
    /// Re-encrypt stored secrets from TOOLWAY_PREVIOUS_MASTER_KEY to TOOLWAY_MASTER_KEY, with no downtime
    RotateKey {
        #[command(flatten)]
        database: settings::Database,
        #[command(flatten)]
        keys: settings::MasterKeys,
    },
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    if let Some(invocation) = client::Invocation::detect(Cli::command) {
        return client::execute(invocation.run());
    }

    let cli = Cli::try_parse().unwrap_or_else(|error| settings::exit_with_usage_error::<Cli>(&error));
    let command = match cli.command {
        Command::Server(command) => *command,
        Command::Client(command) => return client::execute(command.run(Cli::command)),
    };

    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // A blocking task, such as a DNS look-up, must not hold up the exit.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("toolway: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: ServerCommand) -> anyhow::Result<()> {
    match command {
        ServerCommand::Dev(dev) => dev.run().await,
        ServerCommand::Serve(serve) => serve.run().await,
        ServerCommand::Bridge(bridge) => bridge.run().await,
        ServerCommand::Migrate(database) => {
            toolway_gateway::migrate(&database.url()?).await?;
            println!("The database is up to date.");
            Ok(())
        }
        ServerCommand::RotateKey { database, keys } => {
            let (new, old) = keys.read()?;
            let count = toolway_gateway::rotate_master_key(&database.url()?, new, old).await?;
            let advice = match count {
                0 => {
                    "All were under TOOLWAY_MASTER_KEY already, so keep that key. If you expected a change, check that \
                     the two keys are not swapped."
                }
                _ => "All are now under TOOLWAY_MASTER_KEY, so the previous key can be removed.",
            };
            println!("Tenants moved: {count}. {advice}");
            Ok(())
        }
    }
}
