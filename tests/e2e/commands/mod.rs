//! The client commands, typed into a shell.

mod approvals;
mod client_files;
mod completions;
mod configs;
mod finding;
mod flags;
mod governance;
mod import;
mod installed;
mod logins;
mod manage;
mod openapi;
mod runs;
mod shell;
mod terminal;
mod tools;

use self::shell::Shell;
use crate::support::*;

/// Starts a scripted server, and two shells in which it is the command `s`. One shell connects to it directly, and the
/// other through a gateway.
async fn both_ways(script: Value) -> (App, Fixture, [Shell; 2]) {
    let app = App::start().await;
    let server = app.fixture("s", script, json!({})).await;
    let direct = Shell::straight_to(&server).await;
    let through = Shell::at(&app);
    through.run("toolway install s").await.ok();
    (app, server, [direct, through])
}

/// A tool of the scripted server, which answers with its arguments.
fn tool(name: &str, schema: Value) -> Value {
    json!({"name": name, "inputSchema": merged(json!({"type": "object"}), schema)})
}

fn forecast() -> Value {
    let properties = json!({
        "city": {"type": "string", "description": "Where to look"},
        "days": {"type": "integer", "maximum": 14},
        "unit": {"enum": ["celsius", "kelvin"]},
    });
    let output = json!({"type": "object", "properties": {"humidity": {"type": "number"}}});
    let more = json!({"description": "Tells the weather.", "outputSchema": output});
    merged(tool("forecast", json!({"properties": properties, "required": ["city"]})), more)
}
