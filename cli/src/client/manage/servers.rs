//! `toolway servers`.

use std::path::Path;

use clap::{Args, Subcommand};
use serde_json::{Value, json};
use toolway_mcp::RawJson;

use super::{AddArgs, Collection, UpdateArgs};
use crate::client::{
    error::{Exit, Result},
    input,
    terminal::{self, Column},
};

pub(super) const COLUMNS: &[Column] = &[
    ("NAME", "name"),
    ("AUTH", "auth.type"),
    ("DISABLED", "disabled"),
    ("SHARED", "shared"),
    ("PLACE", "url|openapi.base_url|openapi|template|command|builtin|tools.tool"),
];
const MAX_DESCRIPTION_MIB: usize = 32;
const STAGE_COLUMNS: &[Column] = &[("STAGE", "name"), ("STATUS", "status"), ("DETAIL", "detail")];

#[derive(Subcommand)]
pub(crate) enum Verb {
    /// List the servers
    List,
    /// Show a server's settings
    Get { name: String },
    /// Add a server: a URL, an OpenAPI service, a template, a toolset, or after `--` a command
    #[command(alias = "create")]
    Add(Box<NewServer>),
    /// Change some of a server's settings
    Update(UpdateArgs),
    /// Connect to a server, and report each stage
    Check { name: String },
    /// Remove a server, with its credentials
    #[command(alias = "delete")]
    Remove { name: String },
}

#[derive(Args)]
pub(crate) struct NewServer {
    #[command(flatten)]
    new: AddArgs,
    /// The server's URL; with --openapi, the base URL in place of the description's
    #[arg(long)]
    url: Option<String>,
    /// The OpenAPI description of a REST API, in JSON or YAML
    #[arg(long, value_name = "URL|FILE")]
    openapi: Option<String>,
    /// A bearer token to send to the server, or - for stdin
    #[arg(long, group = "auth", allow_hyphen_values = true)]
    token: Option<String>,
    /// A header to send to the server; may be repeated
    #[arg(long = "header", group = "auth", value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// Use OAuth; sign in afterwards with `toolway login`
    #[arg(long, group = "auth")]
    oauth: bool,
    /// Send the server a signed token that says who is calling
    #[arg(long, group = "auth")]
    identity: bool,
    /// Have each end user bring their own login or token
    #[arg(long, conflicts_with_all = ["token", "headers", "identity"])]
    per_user: bool,
    /// The operator's template to run
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// A variable for the template, or an environment variable for the command; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Make a toolset that has these tools of other servers, such as 'wiki.*'; may be repeated
    #[arg(long = "tool", value_name = "SERVER.TOOL")]
    tools: Vec<String>,
    /// Require approval for calls to the tools that match; may be repeated
    #[arg(long, value_name = "PATTERN")]
    require_approval: Vec<String>,
    /// Hide the tools that match; may be repeated
    #[arg(long = "disable-tool", value_name = "PATTERN")]
    disabled_tools: Vec<String>,
    /// The program for the gateway to run; this needs the operator's token
    #[arg(last = true)]
    command: Vec<String>,
}

pub(super) async fn run(servers: Collection, verb: Option<Verb>) -> Result {
    match verb.unwrap_or(Verb::List) {
        Verb::List => servers.list(&[]).await,
        Verb::Get { name } => servers.get(&name).await,
        Verb::Add(server) => servers.add(&server.new, server.flags()?).await,
        Verb::Update(change) => servers.update(&change).await,
        Verb::Check { name } => check(&servers, &name).await,
        Verb::Remove { name } => servers.remove(&name).await,
    }
}

/// Parses the name and value pairs of a repeated flag into a JSON object. The error does not quote a pair, because it
/// may contain a secret.
pub(super) fn parse_pairs(words: &[String], separator: char, flag: &str) -> Result<Value> {
    let invalid = || Exit::Arguments.because(format_args!("{flag} takes NAME{separator}VALUE"));
    let trimmed = |value| if separator == ':' { str::trim(value) } else { value };
    words
        .iter()
        .map(|word| word.split_once(separator).map(|(name, it)| (name, trimmed(it))).ok_or_else(invalid))
        .collect()
}

impl NewServer {
    fn flags(&self) -> Result<Value> {
        let kinds = [
            ("oauth", self.oauth),
            ("identity", self.identity),
            ("headers", !self.headers.is_empty()),
            ("bearer", self.token.is_some() || self.per_user),
        ];
        let variables = if self.template.is_some() { "variables" } else { "env" };
        Ok(json!({
            "url": self.url,
            "openapi": self.openapi.as_deref().map(url_or_description).transpose()?,
            "auth": {
                "type": kinds.iter().find_map(|(kind, is_chosen)| is_chosen.then_some(kind)),
                "token": self.token.clone().map(input::argument_or_stdin).transpose()?,
                "headers": parse_pairs(&self.headers, ':', "--header")?,
                "per_user": self.per_user,
            },
            "template": self.template,
            "tools": self.tools.iter().map(|tool| json!({"tool": tool})).collect::<Value>(),
            "command": self.command.first(),
            "args": self.command.get(1..),
            variables: parse_pairs(&self.env, '=', "--env")?,
            "require_approval": self.require_approval,
            "disabled_tools": self.disabled_tools,
        }))
    }
}

/// A URL is left for the gateway to fetch. A file is sent as its text.
fn url_or_description(argument: &str) -> Result<String> {
    if argument.starts_with("http://") || argument.starts_with("https://") {
        return Ok(argument.to_owned());
    }
    let path = Path::new(argument);
    let text = input::text_up_to(path, MAX_DESCRIPTION_MIB).map_err(Exit::Arguments.at(path))?;
    // The gateway would take one line of anything but JSON for a URL.
    if !text.trim().contains(['\n', '\r']) && !text.trim_start().starts_with('{') {
        return Err(Exit::Arguments.because(format_args!("{argument} is no OpenAPI description")));
    }
    Ok(text)
}

async fn check(servers: &Collection, name: &str) -> Result {
    let report: RawJson =
        servers.gateway.post(&[servers.route, name, "check"], RawJson::empty_object())?.read().await?;
    servers.format.print(&report, &report.get("stages").map(|it| it.items()).unwrap_or_default(), STAGE_COLUMNS)?;

    for skipped in report.get("skipped").map(|it| it.items()).unwrap_or_default() {
        let [operation, reason] =
            ["operation", "reason"].map(|field| skipped.field::<String>(field).unwrap_or_default());
        terminal::note(format_args!("Skipped {operation}: {reason}."));
    }

    let text = |field| report.field::<String>(field).unwrap_or_default();
    if report.field("ok") != Some(true) {
        let stderr = Some(text("stderr")).filter(|it| !it.is_empty()).map(|it| format!(". It wrote:\n{it}"));
        return Err(Exit::Connection.because(format_args!("`{name}` does not work{}", stderr.unwrap_or_default())));
    }

    let tools = report.field::<u64>("tools").unwrap_or_default();
    match report.field::<String>("protocol_version") {
        Some(version) => terminal::note(format_args!("{tools} tools, on MCP {version} over {}.", text("transport"))),
        None => terminal::note(format_args!("{tools} tools.")),
    }
    Ok(())
}
