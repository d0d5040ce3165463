//! `toolway import`: sends the servers of an MCP client's config file to the gateway, with variables expanded from the
//! user's environment.
//!
//! The rest of the file, such as an editor's settings or a history of prompts, is not sent.

use std::path::PathBuf;

use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};
use toolway_gateway::import::{ConvertedEntry, Entry, Reference};
use toolway_mcp::RawJson;

use super::{
    config::{Document, variables},
    error::{Exit, Result},
    gateway::{Gateway, Tenant},
    terminal::{Column, Format},
};

const COLUMNS: [Column; 4] = [("NAME", "name"), ("STATUS", "status"), ("IGNORED", "ignored"), ("DETAIL", "detail")];

#[derive(Args)]
pub(crate) struct Import {
    /// The config file of Claude, Cursor, VS Code, Codex, Gemini CLI or another MCP client; or - for stdin
    file: PathBuf,
    /// Replace a different server of the same name
    #[arg(long)]
    replace: bool,
    /// Take values as they are, even one that looks like $VARIABLE or YOUR_API_KEY
    #[arg(long)]
    literal: bool,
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
        let entries = document.entries()?;
        let resolve = |reference: &Reference| value_of(reference, &document);
        let converted: Vec<_> = entries.iter().map(|entry| entry.convert(&resolve, self.literal)).collect();

        let ready = entries.iter().zip(&converted).filter_map(|(entry, it)| Some((entry, it.as_ref().ok()?)));
        let mut answers = self.send(ready.collect()).await?.into_iter();

        // The gateway has answered only for the converted entries. Merge the others back in, in the file's order.
        let mut reports = Vec::new();
        for (entry, converted) in entries.iter().zip(converted) {
            let (mut report, ignored) = match converted {
                Ok(converted) => (answers.next().filter(Value::is_object).unwrap_or_default(), converted.ignored),
                Err(error) => (json!({"status": "skipped", "code": error.code, "detail": error.detail}), Vec::new()),
            };
            let detail = report["detail"].as_str().map(|text| text.replace("?replace=true", "--replace"));
            reports.push(json!({
                "source_name": entry.source_name,
                "name": entry.name,
                "status": report["status"].take(),
                "code": report["code"].take(),
                "detail": detail,
                "ignored": ignored,
            }));
        }
        self.print(&reports)
    }

    /// Sends the servers to the gateway, and returns its report on each.
    async fn send(&self, servers: Vec<(&Entry, &ConvertedEntry)>) -> Result<Vec<Value>> {
        if servers.is_empty() {
            return Ok(Vec::new());
        }

        let servers: RawJson = servers.iter().map(|(entry, it)| (&*entry.name, RawJson::of(&it.to_entry()))).collect();
        let gateway = Gateway::to_manage(&self.tenant)?;
        let request = gateway.post(&["import"], [("servers", servers)].into_iter().collect())?;
        // The values are expanded already, so the gateway must not take a `$` in them for another variable.
        let request = request.query(&[("literal", "true"), ("replace", &self.replace.to_string())]);
        Ok(request.read::<Report>().await?.data)
    }

    /// Prints the reports, and fails if any server was skipped.
    fn print(&self, reports: &[Value]) -> Result {
        let rows: Vec<_> = reports.iter().map(RawJson::of).collect();
        self.format.print(&RawJson::of(&json!({"data": reports})), &rows, &COLUMNS)?;

        let skipped: Vec<_> = reports.iter().filter(|server| server["status"] != "imported").collect();
        let Some(first) = skipped.first() else { return Ok(()) };
        let name = first["name"].as_str().unwrap_or_default();
        let cause = first["detail"].as_str().unwrap_or_default();
        let count = skipped.len();
        let all = rows.len();
        Err(Exit::Other.because(format_args!("servers skipped: {count} of {all}. The first is `{name}`: {cause}")))
    }
}

/// A variable's value from the user's environment, or the reason to skip the server that uses it.
fn value_of(reference: &Reference, document: &Document) -> Result<String, String> {
    let problem = match variables::value(reference) {
        Some(value) if value.trim().is_empty() && reference.default.is_none() && reference.is_secret() => "is empty",
        Some(value) => return Ok(value),
        None if reference.is_braced() || reference.written == reference.name => "is not set",
        None => "is not set; if this is no variable, use --literal",
    };
    Err(format!("{}: the variable {} {problem}", document.location_of(reference.written), reference.name))
}
