//! `toolway providers`.

use clap::Subcommand;
use serde_json::json;

use super::{AddArgs, Collection, servers::parse_pairs};
use crate::client::{error::Result, input, terminal::Column};

pub(super) const COLUMNS: &[Column] = &[("NAME", "name"), ("KIND", "kind"), ("SHARED", "shared"), ("URL", "base_url")];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the providers
    List,
    /// Show a provider's settings
    Get { name: String },
    /// Add a provider
    #[command(alias = "create")]
    Add {
        #[command(flatten)]
        new: AddArgs,
        /// The provider's API: openai_chat, openai_responses or anthropic
        #[arg(long, required_unless_present = "settings")]
        kind: Option<String>,
        /// The base URL, as the vendor's own SDK takes it [default: the vendor's]
        #[arg(long, value_name = "URL")]
        base_url: Option<String>,
        /// The provider's API key, or - for stdin
        #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
        api_key: Option<String>,
        /// A header to send to the provider, such as Azure's api-key; may be repeated
        #[arg(long = "header", value_name = "NAME: VALUE")]
        headers: Vec<String>,
    },
    /// Remove a provider
    #[command(alias = "delete")]
    Remove { name: String },
}

pub(super) async fn run(providers: Collection, verb: Option<Verb>) -> Result {
    match verb.unwrap_or(Verb::List) {
        Verb::List => providers.list(&[]).await,
        Verb::Get { name } => providers.get(&name).await,
        Verb::Add { new, kind, base_url, api_key, headers } => {
            let api_key = api_key.map(input::argument_or_stdin).transpose()?;
            let headers = parse_pairs(&headers, ':', "--header")?;
            providers
                .add(&new, json!({"kind": kind, "base_url": base_url, "api_key": api_key, "headers": headers}))
                .await
        }
        Verb::Remove { name } => providers.remove(&name).await,
    }
}
