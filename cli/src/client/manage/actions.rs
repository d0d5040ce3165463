//! `toolway actions`.

use clap::Subcommand;
use http::Method;
use serde_json::json;
use toolway_mcp::RawJson;

use super::Collection;
use crate::client::{
    error::{Exit, Result},
    input,
    terminal::Column,
};

pub(super) const COLUMNS: &[Column] = &[
    ("ID", "id"),
    ("KIND", "kind"),
    ("STATUS", "status"),
    ("USER", "user"),
    ("SERVER", "server"),
    ("TOOL", "tool"),
    ("ARGUMENTS", "arguments"),
];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the actions that wait for an answer
    List,
    /// Show an action, with all of its arguments
    Get { id: String },
    /// Approve a call
    Approve {
        id: String,
        /// The arguments to send in place of the call's own: a JSON object, @FILE, or - for stdin
        #[arg(long, value_name = "JSON")]
        arguments: Option<String>,
    },
    /// Deny a call, or decline a question or a login
    Deny {
        id: String,
        /// The reason for the denial, which is passed to the model
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub(super) async fn run(actions: Collection, verb: Option<Verb>) -> Result {
    let (id, answer) = match verb.unwrap_or(Verb::List) {
        Verb::List => return actions.list(&[("status", "pending")]).await,
        Verb::Get { id } => return actions.get(&id).await,
        Verb::Approve { id, arguments } => {
            let arguments = arguments.as_deref().map(input::object).transpose();
            let arguments = arguments.map_err(|why| Exit::Arguments.because(format_args!("--arguments: {why}")))?;
            (id, RawJson::of(&json!({"approve": true})).with("arguments", arguments))
        }
        Verb::Deny { id, reason } => (id, RawJson::of(&json!({"approve": false, "reason": reason}))),
    };
    actions.send(Method::POST, &id, answer).await
}
