//! `toolway keys`.

use clap::{Args, Subcommand};
use serde_json::json;
use toolway_mcp::RawJson;

use super::{Collection, UpdateArgs, servers::parse_pairs};
use crate::client::{
    error::Result,
    input,
    terminal::{self, Column, Layout},
};

pub(super) const COLUMNS: &[Column] = &[
    ("ID", "id"),
    ("NAME", "name"),
    ("USER", "user"),
    ("SCOPES", "scopes"),
    ("TOOLS", "allowed_tools"),
    ("EXPIRES", "expires_at"),
    ("USED", "last_used_at"),
];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the keys
    List,
    /// Create a key, and print its secret
    #[command(alias = "create")]
    Add(NewKey),
    /// Change a key's name, restrictions or attributes
    #[command(mut_arg("name", |id| id.value_name("ID").index(1)), mut_arg("patch", |patch| patch.index(2)))]
    Update(UpdateArgs),
    /// Give a key a new secret, and print it
    Rotate {
        id: String,
        /// How long the old secret keeps working; use 0 if it has leaked [default: 3600]
        #[arg(long, value_name = "SECONDS")]
        overlap_seconds: Option<u32>,
    },
    /// Revoke a key
    #[command(alias = "delete")]
    Remove { id: String },
}

#[derive(Args)]
pub(crate) struct NewKey {
    /// The key's name
    name: Option<String>,
    /// call, run, approve or manage; may be repeated [default: all; for a user, call and run]
    #[arg(long = "scope", value_name = "SCOPE", value_delimiter = ',')]
    scopes: Vec<String>,
    /// Allow only the tools that match, such as 'github.*'; may be repeated
    #[arg(long = "allow-tool", value_name = "PATTERN")]
    allowed_tools: Vec<String>,
    /// Allow only the models that match, such as 'openai/*'; may be repeated
    #[arg(long = "allow-model", value_name = "PATTERN")]
    allowed_models: Vec<String>,
    /// Allow only runs of the agents that match, with no options of their own; may be repeated
    #[arg(long = "allow-agent", value_name = "PATTERN")]
    allowed_agents: Vec<String>,
    /// Bind the key to this end user
    #[arg(long, value_name = "ID")]
    user: Option<String>,
    /// Give the key an attribute whose value is text, for toolsets and rules to read; may be repeated
    #[arg(long = "attribute", value_name = "NAME=VALUE")]
    attributes: Vec<String>,
    /// When the key expires, such as 2030-01-31T00:00:00Z
    #[arg(long, value_name = "TIME")]
    expires_at: Option<String>,
}

pub(super) async fn run(keys: Collection, verb: Option<Verb>) -> Result {
    match verb.unwrap_or(Verb::List) {
        Verb::List => keys.list(&[]).await,
        Verb::Add(new) => add(&keys, new).await,
        Verb::Update(change) => keys.update(&change).await,
        Verb::Rotate { id, overlap_seconds } => {
            let body = input::body(json!({"overlap_seconds": overlap_seconds}), None)?;
            let key = keys.gateway.post(&[keys.route, &id, "rotate"], body)?.read().await?;
            print_secret(&keys, "Rotated", &key)
        }
        Verb::Remove { id } => keys.remove(&id).await,
    }
}

async fn add(keys: &Collection, new: NewKey) -> Result {
    let flags = json!({
        "name": new.name,
        "scopes": new.scopes,
        "allowed_tools": new.allowed_tools,
        "allowed_models": new.allowed_models,
        "allowed_agents": new.allowed_agents,
        "user": new.user,
        "attributes": parse_pairs(&new.attributes, '=', "--attribute")?,
        "expires_at": new.expires_at,
    });
    let key: RawJson = keys.gateway.post(&[keys.route], input::body(flags, None)?)?.read().await?;
    print_secret(keys, "Made", &key)
}

/// Prints a new secret. Only the secret goes to stdout, so that `KEY=$(toolway keys add)` works.
fn print_secret(keys: &Collection, done: &str, key: &RawJson) -> Result {
    if keys.format.json {
        return terminal::print_json(key, Layout::Line);
    }

    let id = key.field::<String>("id").unwrap_or_default();
    let secret = key.field::<String>("secret").unwrap_or_default();
    terminal::note(format_args!("{done} {id}. Its secret is shown only this once."));
    terminal::print(&format!("{secret}\n"))
}
