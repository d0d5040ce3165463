//! `tools`, `call` and `read`.

use std::ffi::OsString;

use clap::Args;
use toolway_mcp::RawJson;

use super::{
    error::Result,
    gateway::{Acting, Gateway, Server},
    terminal::{self, Column, Format, Layout},
    tools::{Program, Style},
};

const TOOL_COLUMNS: [Column; 3] = [("SERVER", "server"), ("TOOL", "name"), ("DESCRIPTION", "definition.description")];
const RESOURCE_COLUMNS: [Column; 4] = [
    ("URI", "uri"),
    ("NAME", "definition.name"),
    ("TYPE", "definition.mimeType"),
    ("DESCRIPTION", "definition.description"),
];

#[derive(Args)]
pub(crate) struct Tools {
    server: Option<String>,
    /// List only the tools that match these words, the best first
    #[arg(long, short, value_name = "WORDS")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    acting: Acting,
}

impl Tools {
    pub(super) async fn run(self) -> Result {
        let (gateway, search) = (Gateway::find(&self.acting)?, self.search.as_deref().map(|words| ("q", words)));
        let listing = match &self.server {
            Some(server) => {
                let list = async || gateway.list(&["servers", server, "tools"], search.as_slice()).await;
                gateway.signed_in(server, list).await?
            }
            None => gateway.list(&["tools"], search.as_slice()).await?,
        };
        self.format.print(&RawJson::of(&listing), &listing.data, &TOOL_COLUMNS)
    }
}

#[derive(Args)]
#[command(override_usage = "toolway call [OPTIONS] <SERVER> <TOOL> [--flag value]...")]
pub(crate) struct Call {
    /// The server, the tool, and the tool's own flags, which `toolway call SERVER TOOL --help` lists
    #[arg(required = true, trailing_var_arg = true, value_name = "SERVER")]
    words: Vec<OsString>,
    /// Indent the result
    #[arg(long)]
    pretty: bool,
    /// With no terminal to ask at, wait until someone else gives an approval
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    acting: Acting,
}

impl Call {
    pub(super) async fn run(mut self) -> Result {
        let (gateway, server) = (Gateway::find(&self.acting)?, self.words.remove(0));
        let (server, layout) = (server.to_string_lossy(), if self.pretty { Layout::Indented } else { Layout::Line });
        let style = Style { description: None, shows_output_schema: true, layout };
        let program = Program { name: format!("toolway call {server}"), is_installed: false, style };
        program.run(&mut Server::new(&gateway, &server, self.wait), &self.words).await
    }
}

#[derive(Args)]
pub(crate) struct Read {
    server: String,
    /// Without it, the server's resources are listed
    uri: Option<String>,
    /// Print the resource's own bytes in place of the JSON result
    #[arg(long, requires = "uri", conflicts_with = "json")]
    raw: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    acting: Acting,
}

impl Read {
    pub(super) async fn run(self) -> Result {
        let (gateway, server) = (Gateway::find(&self.acting)?, self.server.as_str());
        let read = async || {
            let Some(uri) = &self.uri else {
                let listing = gateway.list(&["servers", server, "resources"], &[]).await?;
                return self.format.print(&RawJson::of(&listing), &listing.data, &RESOURCE_COLUMNS);
            };
            let form = if self.raw { "content" } else { "read" };
            let request = gateway.get(&["servers", server, "resources", form])?.query(&[("uri", uri)]);
            if self.raw {
                terminal::print_bytes(&request.bytes().await?)
            } else {
                terminal::print_json(&request.read().await?, Layout::Line)
            }
        };
        gateway.signed_in(server, read).await
    }
}
