//! `import`: sends the servers of a client's config file to the gateway, with the user's variables filled in.

use std::{collections::HashMap, convert::Infallible, path::PathBuf};

use clap::Args;
use jsonc_parser::ast::{Object, Value as Node};
use serde::Deserialize;
use serde_json::{Value, json};
use toolway_mcp::RawJson;

use super::{
    config::{Document, variables},
    error::{Exit, Result},
    gateway::{Gateway, Tenant},
    terminal::{Column, Format},
};

/// Where files keep their servers. The rest of an editor's settings is nothing that the gateway should see.
const LISTS: [&str; 5] = ["mcpServers", "servers", "mcp", "mcp.servers", "context_servers"];
const MCP2CLI: [&str; 3] = ["name", "server", "auth"];
const COLUMNS: [Column; 4] = [("NAME", "name"), ("STATUS", "status"), ("IGNORED", "ignored"), ("DETAIL", "detail")];

#[derive(Args)]
pub(crate) struct Import {
    /// A file of Claude Desktop, Cursor, Cline, VS Code, Windsurf, Zed or mcp2cli; or - for stdin
    file: PathBuf,
    /// Replace a different server of the same name
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    tenant: Tenant,
}

#[derive(Deserialize)]
struct Report {
    data: Vec<Value>,
}

impl Import {
    pub(super) async fn run(self) -> Result {
        let document = Document::read(&self.file)?;
        let mut root = document.root()?;
        let is_mcp2cli = LISTS.iter().all(|key| root.get(key).is_none());
        let kept = if is_mcp2cli { &MCP2CLI[..] } else { &LISTS };
        root.properties.retain(|member| kept.contains(&member.name.as_str()));
        let mut filler = Filler { is_mcp2cli, unset: HashMap::new() };
        let file = filler.object(&root);

        let gateway = Gateway::to_manage(&self.tenant)?;
        let request = gateway.post(&["import"], file)?.query(self.replace.then_some(("replace", "true")).as_slice());
        let mut report: Report = request.read().await.map_err(|error| match error.exit {
            Exit::Arguments => Exit::Configuration.because(format_args!("{}: {error}", self.file.display())),
            _ => error,
        })?;
        for detail in report.data.iter_mut().filter_map(|server| server.get_mut("detail")) {
            let Some(text) = detail.as_str() else { continue };
            *detail = match filler.unset.iter().find(|(name, _)| text.contains(&format!("${{{name}}}"))) {
                Some((_, (offset, complaint))) => format!("{}: {complaint}", document.place(*offset)).into(),
                None => text.replace("?replace=true", "--replace").into(),
            };
        }
        let rows: Vec<_> = report.data.iter().map(RawJson::of).collect();
        self.format.print(&RawJson::of(&json!({"data": report.data})), &rows, &COLUMNS)?;
        let skipped: Vec<_> = report.data.iter().filter(|server| server["status"] != "imported").collect();
        let Some(first) = skipped.first() else { return Ok(()) };
        let [name, cause] = ["name", "detail"].map(|key| first[key].as_str().unwrap_or_default());
        let (count, all) = (skipped.len(), rows.len());
        Err(Exit::Other.because(format_args!("servers skipped: {count} of {all}. The first is `{name}`: {cause}")))
    }
}

/// Writes a file again as plain JSON, with its variables filled in. One that is not set stays, and the gateway then
/// skips that server alone.
struct Filler {
    /// Such a file also has `$VAR`. In any other, that is a shell's or a password's own.
    is_mcp2cli: bool,
    /// For each of those: where it is first used, and what to say.
    unset: HashMap<String, (usize, String)>,
}

impl Filler {
    /// A key that is written twice stays so, for the gateway to report.
    fn object(&mut self, object: &Object) -> RawJson {
        let is_remote = |word: &Node| word.as_string_lit().is_some_and(|it| it.value.contains("mcp-remote"));
        let args = object.get_array("args").into_iter().flat_map(|args| &args.elements);
        // `mcp-remote` fills its arguments from the entry's own `env`, as the gateway then does.
        let runs_remote = args.chain(object.get("command").map(|it| &it.value)).any(is_remote);
        let own = object.get_object("env").filter(|_| runs_remote);
        let members = object.properties.iter().map(|member| (member.name.as_str(), &member.value));
        members.map(|(key, value)| (key, self.value(value, own.filter(|_| key == "args")))).collect()
    }

    fn value(&mut self, node: &Node, own: Option<&Object>) -> RawJson {
        match node {
            Node::Object(object) => self.object(object),
            Node::Array(array) => RawJson::of(&array.elements.iter().map(|it| self.value(it, own)).collect::<Vec<_>>()),
            Node::NumberLit(it) => RawJson::parse(it.value.to_owned()).unwrap_or_else(|_| RawJson::of(it.value)),
            Node::BooleanLit(it) => RawJson::of(&it.value),
            Node::NullKeyword(_) => RawJson::of(&()),
            Node::StringLit(text) => {
                let Ok(filled) = variables::expand::<Infallible>(&text.value, self.is_mcp2cli, |variable| {
                    let is_own = own.is_some_and(|env| env.get(variable.name).is_some());
                    let value = variable.value().filter(|_| !is_own);
                    if value.is_none() && !is_own {
                        self.unset.entry(variable.name.into()).or_insert((text.range.start, variable.complaint()));
                    }
                    Ok(value.unwrap_or_else(|| format!("${{{}}}", variable.name)))
                });
                RawJson::of(&filled)
            }
        }
    }
}
