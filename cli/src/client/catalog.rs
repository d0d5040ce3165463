//! The commands `toolway tools`, `toolway call` and `toolway read`.

use std::ffi::OsString;

use clap::Args;
use toolway_mcp::RawJson;

use super::{
    error::Result,
    gateway::{ActingFlags, Gateway, GatewayServer, Unattended},
    terminal::{self, Column, Format, Layout},
    tools::{Style, ToolCommand},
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
    /// List only the tools that match these words, best match first
    #[arg(long, short, value_name = "WORDS")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    acting: ActingFlags,
}

impl Tools {
    pub(super) async fn run(self) -> Result {
        let gateway = Gateway::find(&self.acting)?;
        let search = self.search.as_deref().map(|words| ("q", words));
        let listing = match &self.server {
            Some(server) => {
                let list = async || gateway.list(&["servers", server, "tools"], search.as_slice()).await;
                gateway.with_login(server, list).await?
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
    /// If there is no terminal to prompt at, wait for someone else to approve the call instead of failing
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    acting: ActingFlags,
}

impl Call {
    pub(super) async fn run(mut self) -> Result {
        let gateway = Gateway::find(&self.acting)?;
        let server = self.words.remove(0);
        let server = server.to_string_lossy();
        let unattended = if self.wait { Unattended::Wait } else { Unattended::Fail };

        let layout = if self.pretty { Layout::Indented } else { Layout::Line };
        let style = Style { description: None, shows_output_schema: true, layout };
        let program = ToolCommand { name: format!("toolway call {server}"), is_installed: false, style };
        program.run(&mut GatewayServer::new(&gateway, &server, unattended), &self.words).await
    }
}

#[derive(Args)]
pub(crate) struct Read {
    server: String,
    /// The resource to read. Without it, the server's resources are listed
    uri: Option<String>,
    /// Print the resource's raw bytes instead of the JSON result
    #[arg(long, requires = "uri", conflicts_with = "json")]
    raw: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    acting: ActingFlags,
}

impl Read {
    pub(super) async fn run(self) -> Result {
        let gateway = Gateway::find(&self.acting)?;
        let server = self.server.as_str();
        let read = async || {
            let Some(uri) = &self.uri else {
                let listing = gateway.list(&["servers", server, "resources"], &[]).await?;
                return self.format.print(&RawJson::of(&listing), &listing.data, &RESOURCE_COLUMNS);
            };
            let route = if self.raw { "content" } else { "read" };
            let request = gateway.get(&["servers", server, "resources", route])?.query(&[("uri", uri)]);
            if self.raw {
                terminal::print_bytes(&request.bytes().await?)
            } else {
                terminal::print_json(&request.read().await?, Layout::Line)
            }
        };
        gateway.with_login(server, read).await
    }
}
