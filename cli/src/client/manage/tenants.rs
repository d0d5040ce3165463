//! `toolway tenants`.

use clap::Subcommand;
use serde_json::json;

use super::{AddArgs, Collection, UpdateArgs};
use crate::client::{
    error::{Exit, Result},
    terminal::{self, Column},
};

pub(super) const COLUMNS: &[Column] =
    &[("NAME", "name"), ("DISABLED", "disabled"), ("CREATED", "created_at"), ("LIMITS", "limits")];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the tenants
    List,
    /// Show a tenant's settings
    Get { name: String },
    /// Add a tenant
    #[command(alias = "create")]
    Add(AddArgs),
    /// Change some of a tenant's settings
    Update(UpdateArgs),
    /// Erase a tenant, with all that it has
    #[command(alias = "delete")]
    Remove {
        name: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

pub(super) async fn run(tenants: Collection, verb: Option<Verb>) -> Result {
    match verb.unwrap_or(Verb::List) {
        Verb::List => tenants.list(&[]).await,
        Verb::Get { name } => tenants.get(&name).await,
        Verb::Add(new) => tenants.add(&new, json!({})).await,
        Verb::Update(change) => tenants.update(&change).await,
        Verb::Remove { name, yes } => {
            let question = format!("Erase `{name}`, with its keys, servers, credentials, calls and runs?");
            if yes || (terminal::is_interactive() && terminal::confirm(&question).await) {
                return tenants.remove(&name).await;
            }
            Err(Exit::Other.because(format_args!("`{name}` is kept; --yes erases it with all that it has")))
        }
    }
}
